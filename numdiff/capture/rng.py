"""Random tensors whose bits are the same on every version of torch and NumPy, every CPU and every device.

Words come from SplitMix64, a counter passed through integer mixing. They become floats through operations
that IEEE 754 defines exactly (add, multiply, divide, square root, scale), never through a library's
logarithm or cosine, and are rounded to the dtype here, once.
"""

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from numdiff.arrays import Floats
from numdiff.dtypes import DTYPES, DType, value_table
from numdiff.errors import NumdiffError

Shape = int | Sequence[int]
Words = NDArray[np.uint64]

_BLOCK = 1 << 16  # Values made at a time: their temporaries stay in the cache.
_LARGEST_REAL_DRAW = 1 << 16  # When only sizes are wanted, draws are real up to here: they may set lengths.
_LN2 = 0.6931471805599453
# ln(m) = 2 atanh(z), z = (m - 1) / (m + 1). |z| <= 0.172, so 11 terms reach float64 precision.
_ATANH = [2 / (2 * k + 1) for k in reversed(range(11))]
# sin(x) / x for |x| <= pi / 2, likewise.
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(11))]


class Rng:
    """The source of random inputs that ``inputs`` gets when it names ``rng``. Its tensors are on the CPU.

    >>> rng = numdiff.Rng("any seed")
    >>> x = rng.normal((64, 1025), dtype=torch.bfloat16).requires_grad_()
    >>> target = rng.integers(64, high=1025)
    """

    def __init__(self, seed: int | str = 0, *, _sizes_only: bool = False) -> None:
        self._seed = seed
        self._draws = 0
        self._sizes_only = _sizes_only

    def normal(
        self, shape: Shape, *, dtype: torch.dtype = torch.float32, mean: float = 0.0, std: float = 1.0
    ) -> torch.Tensor:
        """Return normally distributed values, rounded to ``dtype``. A complex type gets them in each part."""
        return self._floats(shape, dtype, lambda key, at: _normal(key, at) * std + mean)

    def uniform(
        self, shape: Shape, low: float = 0.0, high: float = 1.0, *, dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        """Return values from ``low`` to ``high``, rounded to ``dtype``. Rounding may give ``high`` itself."""
        return self._floats(shape, dtype, lambda key, at: _unit(_words(key, at)) * (high - low) + low)

    def integers(
        self, shape: Shape, low: int = 0, high: int | None = None, *, dtype: torch.dtype = torch.int64
    ) -> torch.Tensor:
        """Return integers that are at least ``low`` and less than ``high``."""
        ours = _ours(dtype)
        if ours.inexact:
            raise NumdiffError(f"rng.integers makes integers or bools, not {ours.name}")
        least, most = (0, 1) if ours.kind == "bool" else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if high is None or not least <= low < high <= most + 1:
            wanted = f"{least} <= low < high <= {most + 1} for {ours.name}"
            raise NumdiffError(f"rng.integers(shape, low={low}, high={high}) needs {wanted}")
        span, first = high - low, np.uint64(low % 2**64)

        def draw(key: np.uint64, at: Words) -> NDArray[Any]:
            words = _words(key, at)
            return ((words % np.uint64(span) if span < 2**64 else words) + first).astype(f"u{ours.bits // 8}")

        return self._tensor(shape, dtype, draw)

    def _floats(
        self, shape: Shape, dtype: torch.dtype, draw: Callable[[np.uint64, Words], Floats]
    ) -> torch.Tensor:
        ours = _ours(dtype)
        if not ours.inexact:
            raise NumdiffError(f"{ours.name} is not a floating-point type: use rng.integers")
        return self._tensor(shape, dtype, lambda key, at: _encode(draw(key, at), ours.part))

    def _tensor(
        self,
        shape: Shape,
        dtype: torch.dtype,
        draw: Callable[[np.uint64, Words], NDArray[Any]],
    ) -> torch.Tensor:
        size = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        digest = hashlib.sha256(f"{self._seed}/{self._draws}".encode(errors="surrogatepass")).digest()
        key = np.uint64(int.from_bytes(digest[:8], "little"))
        self._draws += 1
        tensor = torch.empty(size, dtype=dtype, device="cpu")
        if tensor.numel() and not (self._sizes_only and tensor.numel() > _LARGEST_REAL_DRAW):
            raw = tensor.reshape(-1).view(torch.uint8).numpy()
            _fill(raw, _ours(dtype).part.bits, lambda at: draw(key, at))
        return tensor


def _ours(dtype: torch.dtype) -> DType:
    ours = DTYPES.get(str(dtype).removeprefix("torch.")) if isinstance(dtype, torch.dtype) else None
    if ours is None:
        raise NumdiffError(f"rng needs a torch dtype such as torch.float32, not {dtype!r}")
    return ours


def _fill(raw: NDArray[np.uint8], bits: int, draw: Callable[[Words], NDArray[Any]]) -> None:
    count = raw.size * 8 // bits

    def fill_block(start: int) -> None:
        stop = min(start + _BLOCK, count)
        raw[start * bits // 8 : stop * bits // 8] = draw(np.arange(start, stop, dtype=np.uint64)).view(
            np.uint8
        )

    def fill_lane(lane: int) -> None:
        for start in range(lane * _BLOCK, count, lanes * _BLOCK):
            fill_block(start)

    lanes = 1 if count < 8 * _BLOCK else min(os.cpu_count() or 1, 8, count // (4 * _BLOCK))
    if lanes == 1:
        fill_lane(0)
        return
    with ThreadPoolExecutor(lanes) as pool:
        list(pool.map(fill_lane, range(lanes)))


def _words(key: np.uint64, at: Words) -> Words:
    z = (at + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + key
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def _unit(words: Words) -> Floats:
    """Turn words into multiples of 2^-53 in [0, 1)."""
    return (words >> np.uint64(11)).view(np.int64).astype(np.float64) * 2.0**-53


def _normal(key: np.uint64, at: Words) -> Floats:
    """Return normal values by the Box-Muller transform, with the angle drawn from half a turn."""
    fraction, exponent = np.frexp(1.0 - _unit(_words(key, at * np.uint64(2))))
    small = fraction < math.sqrt(0.5)
    fraction = np.where(small, fraction * 2, fraction)
    z = (fraction - 1) / (fraction + 1)
    logarithm = z * _horner(_ATANH, z * z) + (exponent - small) * _LN2
    angle = (_unit(_words(key, at * np.uint64(2) + np.uint64(1))) - 0.5) * math.pi
    values: Floats = np.sqrt(-2 * logarithm) * (angle * _horner(_SINE, angle * angle))
    return values


def _horner(coefficients: list[float], x: Floats) -> Floats:
    """Evaluate a polynomial. Multiplying and adding are separate NumPy calls, so that no CPU can fuse them."""
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total *= x
        total += coefficient
    return total


def _encode(values: Floats, dtype: DType) -> NDArray[Any]:
    """Return the bit patterns of the nearest values in ``dtype``. Ties go to even, and large values saturate."""
    if dtype.bits == 64:
        return values
    if dtype.name == "float8_e8m0fnu":  # Positive powers of two only.
        values = np.maximum(np.abs(values), 2.0**dtype.min_exponent)
    values = np.clip(values, -dtype.max, dtype.max)
    spacing = np.maximum(np.frexp(values)[1] - 1, dtype.min_exponent) - dtype.mantissa
    exact = np.ldexp(np.rint(np.ldexp(values, -spacing)), spacing).astype(np.float32)
    if dtype.name == "bfloat16":
        return (exact.view(np.uint32) >> np.uint32(16)).astype(np.uint16)
    if dtype.bits > 8:
        return exact.astype(dtype.name)
    table = value_table(dtype)
    order = np.argsort(table, kind="stable")  # Stable: +0 comes before -0, and is the zero that is found.
    codes = order[np.searchsorted(table[order], exact)].astype(np.uint8)
    return codes[0::2] | codes[1::2] << np.uint8(4) if dtype.bits == 4 else codes
