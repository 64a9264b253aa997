"""Recognising patterns in what the wrong values are, such as zeros, a constant factor or lost precision."""

import math
from dataclasses import dataclass

import numpy as np

from numdiff.arrays import Floats
from numdiff.diagnosis.sample import Mask, Pattern, Sample, coarser, matrix, quantile
from numdiff.diagnosis.spatial import rows_text
from numdiff.dtypes import DType
from numdiff.judge.tolerance.assumed_noise import BIAS
from numdiff.text import counted

_FEWEST = 32  # Values, for a claim about their statistics.
_WILD = 2.0**24  # Times larger or smaller than the values around it.
_TWO_ROUNDINGS = 0.75  # In epsilons: about the most that rounding n, and then 1/n, shifts a value.
_ALLOWED_TF32 = "TF32, which the settings allow, in a matmul"
_FORMATS = {23: "float32", 10: "TF32 or float16", 7: "bfloat16", 3: "float8_e4m3", 2: "float8_e5m2"}


def unwritten(count: int) -> Pattern:
    """Return the pattern for elements that were never written."""
    said = f"{counted(count, 'element')} came from unwritten memory"
    return Pattern("unwritten", said, "a store that is masked off or never reached")


def integer_rounding(sample: Sample) -> Pattern | None:
    """Recognise narrow integers, such as pixels, of which some are 1 off. Wider ones are mostly indices."""
    dtype, measured = sample.pair.new.dtype, sample.assessment
    if dtype.kind not in ("int", "uint") or dtype.bits > 16 or measured.max_abs_error != 1:
        return None
    # Truncating instead of rounding changes half of the values. A tensor of 0 and 1 is a mask.
    if measured.exceeding > max(0.6 * sample.pair.old.size, 1) or sample.size.max() <= 1:
        return None
    said = f"{counted(measured.exceeding, 'value')} off by 1 and none by more, which looks like rounding"
    cause = f"a float that was rounded to {dtype.name} the other way; a rule with atol = 1, or --atol 1, allows it"
    return Pattern("rounding", said, cause)


def value_pattern(sample: Sample, *, placed: bool, tf32: bool) -> Pattern | None:
    """Return the pattern in the wrong values. ``placed`` says that they lie together, and ``tf32`` that new may use
    TF32.
    """
    if not sample.bad.any():
        return None
    found = _nan_rows(sample) or _zeros(sample)
    if found or sample.new.dtype.kind == "c" or sample.base.dtype.kind == "c":
        return found
    if placed or sample.pair.new.dtype.kind != "float":
        return _junk(sample) or _scale(sample, placed)
    return (
        _junk(sample)
        or _truncation(sample, tf32=tf32)
        or _short_mantissas(sample)
        or short_products(sample, tf32=tf32)
        or _rounded_factor(sample)
        or _scale(sample, placed)
    )


def _nan_rows(sample: Sample) -> Pattern | None:
    count = sample.assessment.nonfinite
    if not count:
        return None
    nan = np.isnan(sample.new)
    fresh = nan & ~np.isnan(sample.old)
    if count == sample.pair.old.size and fresh.all():
        return Pattern("nan", "every value became NaN")
    hit = nan.all(axis=1) & fresh.any(axis=1)
    if min(matrix(sample.shape)) < 2 or not hit.any() or fresh[~hit].any():
        return None
    # A softmax or its gradient makes a fully masked row all zeros, where it does not make it NaN.
    cause = "0/0 or inf - inf in a fully masked row" * (not np.nan_to_num(sample.old[hit]).any())
    return Pattern("nan_rows", f"whole rows became NaN: {rows_text(sample, hit)}", cause)


def _zeros(sample: Sample) -> Pattern | None:
    wrong = np.count_nonzero(sample.bad)
    zeros = np.count_nonzero(sample.bad & (sample.new == 0) & (sample.old != 0))
    if zeros < 0.95 * wrong or (zeros < 4 and not sample.pair.new.dtype.inexact):
        return None
    if not sample.new.any():
        said = f"every {'' if sample.whole else 'sampled '}value became zero"
        return Pattern("zeros", said)
    tiny = sample.size[sample.bad].max() < 2.0 ** (sample.pair.new.dtype.min_exponent)
    cause = "subnormal values flushed to zero" * bool(tiny)
    said = (
        f"{'all' if zeros == wrong else 'nearly all'} the wrong values {'' if sample.whole else 'sampled '}"
    )
    return Pattern("zeros", f"{said}are exactly 0", cause)


def _junk(sample: Sample) -> Pattern | None:
    """Recognise stray bits, whose exponents come from the whole range."""
    ratios = np.abs(sample.new[sample.bad]) / sample.scale[sample.bad]
    large, small = (np.count_nonzero(each) for each in (ratios > _WILD, (ratios < 1 / _WILD) & (ratios > 0)))
    if min(large, small) < 2 or large + small < 0.6 * ratios.size:
        return None
    return Pattern(
        "unwritten", "the wrong values are of every magnitude, like random bits", "unwritten memory"
    )


def _scale(sample: Sample, placed: bool) -> Pattern | None:
    chosen = (sample.size > 0.25 * sample.scale) & (sample.bad if placed else True)
    base = sample.base[chosen]
    if base.size < _FEWEST // 4 or np.unique(base[:256]).size < 6:
        return None
    ratios = sample.new[chosen] / base
    factor = quantile(ratios, 0.5)
    spread = quantile(np.abs(ratios - factor), 0.95)
    # Noise that buries a few values can leave them all on one side, but not this close together.
    if not spread < min(abs(factor - 1) * (0.55 if base.size >= _FEWEST else 0.1), 0.1 * abs(factor)):
        return None
    factor = float(ratios[np.abs(ratios - factor) <= spread].mean())
    if abs(factor - 1) < _harmless_shift(sample):
        return None
    digits = 3 + max(0, math.ceil(-math.log10(abs(factor - 1))))
    said = f"{'the wrong values' if placed else 'values'} are off by a constant scale factor of {factor:.{digits}g}"
    return Pattern("scale", said, "a wrong or missing multiplier, divisor or normaliser")


def _harmless_shift(sample: Sample) -> float:
    """Return the relative change of every value that the limits allow, and that so cannot be why they failed."""
    limits = sample.assessment.limits
    if "step" in limits:
        return BIAS * limits["step"]
    return limits.get("rtol", 0.0) if limits.keys() <= {"rtol", "atol", "outliers"} else 0.0


def _rounded_factor(sample: Sample) -> Pattern | None:
    """Say how to tell a rounded factor from a slightly wrong one, since the values alone cannot."""
    dtype, chosen = coarser(sample.pair), sample.size > 0.25 * sample.scale
    if dtype.bits != 16 or sample.gross.any() or np.count_nonzero(chosen) < _FEWEST:
        return None
    shift = float((sample.new[chosen] / sample.base[chosen]).mean()) - 1
    if not sample.assessment.limits.get("bias", math.inf) < abs(shift) / dtype.eps <= _TWO_ROUNDINGS:
        return None
    said = f"values are {abs(shift):.2%} too {'large' if shift > 0 else 'small'} on average, under 1 ULP"
    cause = f"a factor such as 1/n rounded to {dtype.name}, or a wrong one if float32 shows it too"
    return Pattern("scale", said, cause)


def _mantissa_bits(values: Floats, dtype: DType) -> int | None:
    """Return the fewest fraction bits that hold all the normal values, or None if too few differ to tell."""
    values = values[np.isfinite(values) & (np.abs(values) >= 2.0**dtype.min_exponent)]
    if np.unique(values[:: (values.size >> 12) | 1]).size < _FEWEST // 2:
        return None
    used = int(np.bitwise_or.reduce(values.view(np.uint64))) | 1 << 52
    return 53 - (used & -used).bit_length()


def _truncation(sample: Sample, *, tf32: bool) -> Pattern | None:
    dtype, bits = sample.pair.new.dtype, _mantissa_bits(sample.new, sample.pair.new.dtype)
    if bits is None or bits not in (dtype.mantissa, *_FORMATS):
        return None
    chosen = (sample.size > sample.scale / 8) & (sample.size >= 2.0**dtype.min_exponent)
    if np.count_nonzero(chosen) < _FEWEST:
        return None
    for base in (sample.old, *([] if sample.reference is None else [sample.reference])):
        fractions, exponents = np.frexp(base[chosen])
        moves = np.ldexp((sample.new[chosen] - base[chosen]) * np.sign(fractions), bits + 1 - exponents)
        if _is_truncated(moves, np.abs(fractions) < 0.7):
            narrower = "" if bits == dtype.mantissa else f" {bits} mantissa bits"
            said = f"rounding toward zero{narrower and ' to'}{narrower}: values shrank by up to 1 ULP"
            said += f", {-moves.clip(-2, 2).mean():.2f} on average"
            if tf32 and narrower and bits == 10:  # A product with ones shows how tensor cores cut an operand.
                return Pattern("precision", said, _ALLOWED_TF32)
            target = _FORMATS[bits] if narrower else dtype.name
            cause = f"a cast to {target} that truncates instead of rounding to nearest"
            return Pattern("truncation", said, cause)
    return None


def _is_truncated(moves: Floats, low: Mask) -> bool:
    """Return whether values were truncated. That loses half a ULP anywhere in a binade, and a factor more at its
    top.
    """
    moved = np.count_nonzero(moves)
    if moved < _FEWEST // 2 or np.count_nonzero(~((moves > -1.25) & (moves < 0.25))) > 0.1 * moved:
        return False
    moves, chance = moves.clip(-2, 2), 2 / math.sqrt(moves.size)
    if not 0.22 < -moves.mean() < 0.6 + chance:
        return False
    return bool(low.all() or not low.any() or abs(moves[low].mean() - moves[~low].mean()) < 0.08 + 2 * chance)


def _short_mantissas(sample: Sample) -> Pattern | None:
    was, now = (_mantissa_bits(each, sample.pair.new.dtype) for each in (sample.old, sample.new))
    if was is None or now is None or not 0 < now <= min(was, sample.pair.new.dtype.mantissa) - 2:
        return None
    if quantile((sample.error / sample.scale).reshape(-1), 0.9) > 16 * 2.0**-now:
        return None
    if np.mean(sample.error > sample.size) > 0.5:  # What a cancellation leaves has few bits too.
        return None
    said = f"precision fell to {now} mantissa bits: no {'' if sample.whole else 'sampled '}value uses more"
    return Pattern("precision", said, f"a cast through {_FORMATS.get(now, 'a narrower type')}")


# Full mantissas, with the error of a sum of products of short ones: TF32, above all.
#
# Such an error is Gaussian, like any noise. It is a pattern only if more speaks for it: the settings, or the
# shrinkage that truncated operands leave. Its size alone is a hint.

# A product of two operands that were rounded to b bits has a relative RMS error of 0.21 * sqrt(2) * 2^-b,
# however long the sum. Operands that were truncated also shrink it by 0.72 * 2^-b.
_PRODUCT_ERROR, _PRODUCT_SHRINK = (0.2, 0.47), (0.3, 1.2)
_CHAIN_ERROR = (0.08, 4.0)  # Where TF32 is known to be on, a kernel may hold several products, or average.
_GAUSSIAN = (0.57, 0.78)  # Its median magnitude is 0.67 of its RMS; heavier tails give less.
_OPERANDS = {10: "TF32 (or float16)", 7: "bfloat16"}


@dataclass(frozen=True)
class _Error:
    """The size of an error, relative to the RMS of the values."""

    total: float
    shrink: float  # The part that is a common factor.
    noise: float  # The rest.
    evenness: float
    gaussian: bool
    count: int

    def is_of(self, bits: int) -> bool:
        return self.gaussian and _within(self.noise * 2**bits, _PRODUCT_ERROR)


def short_products(sample: Sample, *, tf32: bool) -> Pattern | None:
    """Recognise products of short mantissas. ``tf32`` says that the recorded settings allow TF32."""
    error = _measured(sample)
    if error is None:
        return None
    said = "precision fell to about {} mantissa bits: relative RMS error {:.1e}, spread evenly".format
    even = error.evenness > 0.1 and error.noise > error.total / 100
    if tf32 and even and _within(error.total * 2**10, _CHAIN_ERROR):
        return Pattern("precision", said(10, error.total), _ALLOWED_TF32)
    for bits, name in _OPERANDS.items():
        certain = error.shrink > 5 * error.noise / math.sqrt(error.count)
        if error.is_of(bits) and certain and _within(error.shrink * 2**bits, _PRODUCT_SHRINK):
            shrank = f"{said(bits, error.total)}, and values shrank as truncated operands make them"
            return Pattern("precision", shrank, f"{name} operands in a matmul")
    return None


def product_hint(sample: Sample) -> str | None:
    """Return a hint where the error fits such products, but the data cannot tell them from noise."""
    error = _measured(sample)
    for bits, name in _OPERANDS.items():
        if error and error.is_of(bits) and abs(error.shrink) * 2**bits < _PRODUCT_SHRINK[0]:
            return (
                f"even noise of relative RMS {error.total:.1e} is what {name} operands give a matmul or convolution;"
                " only its size suggests it, so pass over this if the kernel has neither"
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
