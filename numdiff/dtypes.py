"""Every dtype that numdiff stores: its names, its spacing, and how its bytes decode without torch.

The table is our own because ``torch.finfo`` is wrong for float8_e5m2fnuz and NumPy lacks the narrow types.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from numdiff.errors import unknown

Kind = Literal["float", "complex", "int", "uint", "bool"]


@dataclass(frozen=True, eq=False)
class DType:
    """One element type. For a complex type, the float properties are those of each part."""

    name: str  # As torch spells it.
    kind: Kind
    bits: int  # Of one value: 4 for packed float4, 128 for complex128.
    code: str | None  # In a safetensors header; None where that format has no such type.
    mantissa: int = 0  # Stored fraction bits.
    min_exponent: int = 0  # Of the smallest normal value.
    max: float = 0.0  # The largest finite value.

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as the table's own object, since dtypes are compared by identity."""
        return _named, (self.name,)

    @property
    def inexact(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def eps(self) -> float:
        """The distance from 1 to the next value."""
        return 2.0**-self.mantissa

    @property
    def part(self) -> "DType":
        """The type of a complex number's parts; any other type is its own part."""
        return DTYPES[f"float{self.bits // 2}"] if self.kind == "complex" else self


_F64 = (52, -1022, float(np.finfo(np.float64).max))
_F32 = (23, -126, float(np.finfo(np.float32).max))
_F16 = (10, -14, 65504.0)

DTYPES: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        DType("float64", "float", 64, "F64", *_F64),
        DType("float32", "float", 32, "F32", *_F32),
        DType("float16", "float", 16, "F16", *_F16),
        DType("bfloat16", "float", 16, "BF16", 7, -126, (2 - 2.0**-7) * 2.0**127),
        DType("float8_e4m3fn", "float", 8, "F8_E4M3", 3, -6, 448.0),
        DType("float8_e4m3fnuz", "float", 8, "F8_E4M3FNUZ", 3, -7, 240.0),
        DType("float8_e5m2", "float", 8, "F8_E5M2", 2, -14, 57344.0),
        DType("float8_e5m2fnuz", "float", 8, "F8_E5M2FNUZ", 2, -15, 57344.0),
        DType("float8_e8m0fnu", "float", 8, "F8_E8M0", 0, -127, 2.0**127),
        DType("float4_e2m1fn_x2", "float", 4, "F4", 1, 0, 6.0),
        DType("complex128", "complex", 128, None, *_F64),
        DType("complex64", "complex", 64, "C64", *_F32),
        DType("complex32", "complex", 32, None, *_F16),
        *(DType(f"int{bits}", "int", bits, f"I{bits}") for bits in (8, 16, 32, 64)),
        *(DType(f"uint{bits}", "uint", bits, f"U{bits}") for bits in (8, 16, 32, 64)),
        DType("bool", "bool", 8, "BOOL"),
    )
}
BY_CODE: dict[str, DType] = {dtype.code: dtype for dtype in DTYPES.values() if dtype.code}

_SHORT_NAMES = {
    "float64": "double fp64 f64",
    "float32": "float fp32 f32 single",
    "float16": "half fp16 f16",
    "bfloat16": "bf16 bfloat",
    "float8_e4m3fn": "e4m3 e4m3fn fp8_e4m3 fp8_e4m3fn float8_e4m3",
    "float8_e4m3fnuz": "e4m3fnuz fp8_e4m3fnuz",
    "float8_e5m2": "e5m2 fp8_e5m2",
    "float8_e5m2fnuz": "e5m2fnuz fp8_e5m2fnuz",
    "float8_e8m0fnu": "e8m0 e8m0fnu",
    "float4_e2m1fn_x2": "fp4 float4 e2m1",
    "complex128": "cdouble",
    "complex64": "cfloat",
    "complex32": "chalf",
    "int64": "long",
    "int32": "int",
    "int16": "short",
}
_SPELLINGS = {
    **{short: DTYPES[name] for name, shorts in _SHORT_NAMES.items() for short in shorts.split()},
    **{code.lower(): dtype for code, dtype in BY_CODE.items()},
    **DTYPES,
}


def find_dtype(text: str) -> DType | None:
    """The dtype that ``text`` names as people type it: ``bf16``, ``BFloat16``, ``torch.bfloat16``."""
    return _SPELLINGS.get(text.strip().lower().removeprefix("torch."))


def parse_dtype(text: str) -> DType:
    dtype = find_dtype(text)
    if dtype is None:
        raise unknown("dtype", text, DTYPES)
    return dtype


def decode(raw: NDArray[np.uint8], dtype: DType) -> NDArray[Any]:
    """The values in little-endian ``raw``, exactly, in a NumPy type: a view where NumPy has the type."""
    if dtype.name == "bfloat16":
        return (raw.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype.name == "complex32":
        return raw.view("<f2").astype(np.float32).view(np.complex64)
    if dtype.kind == "bool":
        return raw.astype(np.bool_)
    if dtype.bits == 4:
        return value_table(dtype)[np.stack([raw & 15, raw >> 4], axis=-1).reshape(-1)]
    if dtype.kind == "float" and dtype.bits == 8:
        return value_table(dtype)[raw]
    return raw.view(np.dtype(dtype.name).newbyteorder("<"))


@cache
def value_table(dtype: DType) -> NDArray[np.float32]:
    """The value of each bit pattern of a float type of 8 bits or fewer."""
    codes = np.arange(1 << dtype.bits)
    if dtype.name == "float8_e8m0fnu":  # Only an exponent: no sign, no zero.
        return np.where(codes == 255, np.nan, np.ldexp(1.0, codes - 127)).astype(np.float32)
    sign, magnitude = np.divmod(codes, 1 << (dtype.bits - 1))
    exponent, fraction = np.divmod(magnitude, 1 << dtype.mantissa)
    significand = fraction / (1 << dtype.mantissa) + (exponent > 0)
    values = np.ldexp(significand, np.maximum(exponent, 1) - 1 + dtype.min_exponent)
    beyond = values > dtype.max
    values[beyond] = np.where(fraction[beyond] == 0, np.inf, np.nan)
    if dtype.name.endswith("fnuz"):  # The pattern of -0 is the only NaN.
        values[128] = np.nan
    return np.where(sign == 1, -values, values).astype(np.float32)


def _named(name: str) -> DType:
    return DTYPES[name]
