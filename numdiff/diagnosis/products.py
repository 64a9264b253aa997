"""Full mantissas, with the error of a sum of products of short ones: TF32, above all.

Such an error is Gaussian, like any noise. It is a pattern only if more speaks for it: the settings, or the
shrinkage that truncated operands leave. Its size alone is a hint.
"""

import math
from dataclasses import dataclass

import numpy as np

from numdiff.diagnosis.sample import Floats, Pattern, Sample, quantile

_FEWEST = 32  # Values, for a claim about their statistics.
# A product of two operands that were rounded to b bits has a relative RMS error of 0.21 * sqrt(2) * 2^-b,
# however long the sum. Operands that were truncated also shrink it by 0.72 * 2^-b.
_PRODUCT_ERROR, _PRODUCT_SHRINK = (0.2, 0.47), (0.3, 1.2)
_CHAIN_ERROR = (0.08, 4.0)  # Where TF32 is known to be on, a kernel may hold several products, or average.
_GAUSSIAN = (0.57, 0.78)  # Its median magnitude is 0.67 of its RMS; heavier tails give less.
_OPERANDS = {10: "TF32 (or float16)", 7: "bfloat16"}


@dataclass(frozen=True)
class _Error:
    """Relative to the RMS of the values."""

    total: float
    shrink: float  # The part that is a common factor.
    noise: float  # The rest.
    evenness: float
    gaussian: bool
    count: int

    def is_of(self, bits: int) -> bool:
        return self.gaussian and _within(self.noise * 2**bits, _PRODUCT_ERROR)


def short_products(sample: Sample, *, tf32: bool) -> Pattern | None:
    """``tf32``: the recorded settings allow it."""
    error = _measured(sample)
    if error is None:
        return None
    said = "precision fell to about {} mantissa bits: relative RMS error {:.1e}, spread evenly".format
    even = error.evenness > 0.1 and error.noise > error.total / 100
    if tf32 and even and _within(error.total * 2**10, _CHAIN_ERROR):
        return Pattern("precision", said(10, error.total), "TF32, which the settings allow, in a matmul")
    for bits, name in _OPERANDS.items():
        certain = error.shrink > 5 * error.noise / math.sqrt(error.count)
        if error.is_of(bits) and certain and _within(error.shrink * 2**bits, _PRODUCT_SHRINK):
            shrank = f"{said(bits, error.total)}, and values shrank as truncated operands make them"
            return Pattern("precision", shrank, f"{name} operands in a matmul")
    return None


def product_hint(sample: Sample) -> str | None:
    error = _measured(sample)
    for bits, name in _OPERANDS.items():
        if error and error.is_of(bits) and abs(error.shrink) * 2**bits < _PRODUCT_SHRINK[0]:
            return (
                f"even noise of relative RMS {error.total:.1e} is what {name} operands give a matmul or convolution;"
                " only its size suggests it"
            )
    return None


def _measured(sample: Sample) -> _Error | None:
    chosen, dtype = sample.size > 0, sample.pair.new.dtype
    real = dtype.kind == "float" and sample.base.dtype.kind != "c" and not sample.assessment.nonfinite
    if not real or dtype.bits < 32 or np.count_nonzero(chosen) < _FEWEST:
        return None
    scale = sample.size.max()
    base, change = sample.base[chosen] / scale, (sample.new - sample.base)[chosen] / scale
    shrink, size = -(change @ base) / (base @ base), _rms(base)
    rest = np.abs(change + shrink * base)
    evenness, chance = quantile(rest, 0.5) / _rms(rest), 1.5 / math.sqrt(base.size)
    # A product's error follows its row and column, not its own value: it is even where the values are.
    middle = quantile(np.abs(base), 0.5)
    additive = middle > 0.4 * size and _rms(rest[np.abs(base) <= middle]) > 0.7 * _rms(rest)
    gaussian = bool(additive and _GAUSSIAN[0] - chance < evenness < _GAUSSIAN[1] + chance)
    return _Error(_rms(change) / size, shrink, _rms(rest) / size, evenness, gaussian, base.size)


def _rms(values: Floats) -> np.float64:
    return np.float64(math.sqrt(values @ values / values.size))


def _within(value: float, band: tuple[float, float]) -> bool:
    return bool(band[0] < value < band[1])
