"""Converting the values of a sweep's axis to the text in a key, and from the text that people type after ``--set``."""

import enum
import math
import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np
import torch

from numdiff.dtypes import find_dtype, parse_dtype
from numdiff.errors import NumdiffError, unknown

_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
_TOP_LEVEL_COMMA = re.compile(r",(?![^(\[]*[)\]])")
_GROUPED = re.compile(r"\d{1,3}(?:,\d{3})+")  # As a number is written with a comma between its thousands.


def axis_text(value: Any) -> str:
    """Return a value as text that is the same in every process, and so never holds an address."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
        return str(value).removeprefix("torch.")
    if isinstance(value, tuple | list):
        return "x".join(map(axis_text, value)) or "()"
    if isinstance(value, torch.Tensor):
        return axis_text(value.shape)
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def parse_values(axis: str, text: str, declared: Sequence[Any]) -> list[Any]:
    """Return the values in ``text``, converted to the kind that the kernel declares for this axis."""
    known = {axis_text(value): value for value in reversed(declared)}
    if text in known:
        return [known[text]]
    pieces = [piece.strip().strip("'\"") for piece in _TOP_LEVEL_COMMA.split(_unbracketed(text, declared))]
    if len(pieces) > 1 and not pieces[-1]:
        pieces.pop()
    _refuse_ambiguous(axis, text, pieces, declared)
    return [known[piece] if piece in known else _parse(axis, piece, declared) for piece in pieces]


def _unbracketed(text: str, declared: Sequence[Any]) -> str:
    text = text.strip()
    holds_tuples = any(isinstance(value, tuple | list) for value in declared)
    return text[1:-1] if not holds_tuples and text[:1] + text[-1:] in ("[]", "()") else text


def _refuse_ambiguous(axis: str, text: str, pieces: list[str], declared: Sequence[Any]) -> None:
    if any(isinstance(value, str | bool) for value in declared) or len(pieces) < 2:
        return
    given = f"--set {axis}={text} is ambiguous"
    fractional = any(isinstance(value, float) for value in declared)
    if fractional and re.fullmatch(r"[-+]?\d+,\d+(e[-+]?\d+)?", text.strip(), re.IGNORECASE):
        whole, part = pieces
        two = f"{whole}.0,{part}" + ("" if "e" in part.lower() else ".0")
        raise NumdiffError(f"{given}: write {whole}.{part} for one value, or {two} for two")
    if any(re.fullmatch(r"0\d+", piece) for piece in pieces[1:]):
        raise NumdiffError(f"{given}: a comma separates values, so write a large number as 4096 or 4_096")
    if all(isinstance(value, tuple | list) for value in declared):
        if all(map(str.isdigit, pieces)):
            raise NumdiffError(f"{given}: a comma separates values, so write one shape as {'x'.join(pieces)}")
        if any(map(str.isdigit, pieces)) and all(len(value) > 1 for value in declared):
            raise NumdiffError(f"{given}: a comma separates shapes, so write their sizes as in 4x16384")
    wholes = _grouped(text, declared)
    if wholes and all(whole in declared or _is_round(whole) for whole in wholes):
        one, several = ",".join(map(str, wholes)), ", ".join(pieces)
        raise NumdiffError(f"{given}: write {axis}={one}, or '{axis}={several}' for {len(pieces)} values")


def reading_note(axis: str, text: str, declared: Sequence[Any]) -> str | None:
    """Return a note on how a list was read, if it could also be one larger number, as ``50,257`` could."""
    if not (wholes := _grouped(text, declared)):
        return None
    values, one = text.strip().split(","), ",".join(map(str, wholes))
    return f"{axis}={text} is read as {len(values)} values, {' and '.join(values)}; if you meant {one}, write that"


def _grouped(text: str, declared: Sequence[Any]) -> list[int]:
    """Return the numbers that the text holds if its commas mark thousands, or [] if it lists the kernel's own
    sizes.
    """
    text = text.strip()
    groups, sizes = _GROUPED.findall(text), [value for value in declared if value is not None]
    if (
        not groups
        or ",".join(groups) != text
        or not all(isinstance(each, int | np.integer) for each in sizes)
    ):
        return []
    if all(int(piece) in sizes for piece in text.split(",")):
        return []
    return [int(group.replace(",", "")) for group in groups]


def _is_round(size: int) -> bool:
    """Return whether a size is a power of two, its neighbour or a small multiple of one, such as 8,191 or 14,336."""
    return any(each.bit_count() == 1 for each in (size - 1, size + 1)) or size < 16 * (size & -size)


def _parse(axis: str, text: str, declared: Sequence[Any]) -> Any:
    if not text:
        raise NumdiffError(f"--set {axis}= lacks a value")
    examples = [
        value.item() if isinstance(value, np.generic) else value for value in declared if value is not None
    ]
    if text.lower() == "none" and len(examples) < len(declared):
        return None
    if any(isinstance(value, torch.dtype) for value in examples):
        return _torch_dtype(text)
    if examples and all(isinstance(value, bool) for value in examples):
        if text.lower() not in _TRUTH:
            raise NumdiffError(f"{axis} is True or False, not {text!r}")
        return _TRUTH[text.lower()]
    if examples and all(type(value) is str for value in examples):
        return _string(text, examples)
    if all(type(value) in (int, float) for value in examples):
        return _number(axis, text, examples)
    if all(isinstance(value, tuple | list) for value in examples):
        sizes = re.split(r"\s*[x,]\s*", text.strip("()[], "))
        items = [item for value in examples for item in value]
        return type(examples[0])(_parse(axis, size, items) for size in sizes)
    raise unknown(f"value of {axis}", text, map(axis_text, declared))


def _torch_dtype(text: str) -> torch.dtype:
    name = parse_dtype(text).name
    if not hasattr(torch, name):
        raise NumdiffError(f"torch {torch.__version__} has no dtype {name}")
    return getattr(torch, name)


def _string(text: str, examples: list[str]) -> str:
    if all(map(find_dtype, examples)):  # Dtypes by name.
        dtype = parse_dtype(text)
        return next((name for name in examples if find_dtype(name) is dtype), dtype.name)
    return next((name for name in examples if name.lower() == text.lower()), text)


def _number(axis: str, text: str, examples: list[Any]) -> int | float:
    try:
        number = Decimal(text)
    except InvalidOperation:
        raise NumdiffError(f"{axis} is a number, not {text!r}") from None
    whole = number.is_finite() and math.isfinite(number) and number == number.to_integral_value()
    if any(isinstance(value, float) for value in examples) or (not examples and not whole):
        return next((value for value in examples if value == float(number)), float(number))
    if not whole:
        raise NumdiffError(f"{axis} is a whole number, not {text!r}")
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise NumdiffError(f"--set {axis}={text} is ambiguous: write {int(number)} or {int(number * 1000)}")
    return int(number)
