"""Reading the pickled NumPy arrays that are several leaves: masked arrays, and arrays of records."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from numdiff.formats.contents import Contents, NotUnderstoodError
from numdiff.formats.records import array_contents
from numdiff.formats.torch_pickle.tensors import (
    FROM_BUFFER,
    RECONSTRUCT,
    SCALAR,
    Rebuilder,
    numpy_description,
)
from numdiff.formats.torch_pickle.unpickler import Call, called

MAX_DTYPES = 4096  # In one record, nested ones included. Shared references could make them countless.

_MASKED = "numpy.ma.core._mareconstruct"


def compound_array(made: Rebuilder, node: Any) -> Contents | None:
    """Return the leaves of a masked array or an array of records, and None for anything else."""
    name = called(node)
    try:
        if name == _MASKED:
            return _masked(made, *node.state[1:])
        if name in RECONSTRUCT:
            _, shape, dtype, fortran, data = node.state
        elif name in FROM_BUFFER:
            data, dtype, shape, order = node.arguments
            fortran = order == "F"
        elif name in SCALAR:
            (dtype, data), shape, fortran = node.arguments, (), False
        else:
            return None
        if dtype.state[3] is None:  # It has no fields.
            return None
        record = _dtype(dtype, iter(range(MAX_DTYPES)))
        return array_contents(made.data(data), record, shape, fortran=fortran is True)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError):
        return None  # It is then read as any unknown object is.
    except NotUnderstoodError:
        return None


def _masked(
    made: Rebuilder, shape: Any, description: Call, fortran: Any, data: Any, mask: Any, fill: Any
) -> Contents | None:
    dtype = _dtype(description, iter(range(MAX_DTYPES)))
    if dtype.kind not in "biufc" or dtype.char in "gG":
        return None
    contents = array_contents(made.data(data), dtype, shape, fortran=fortran is True)
    contents.include("mask", array_contents(made.data(mask), np.dtype(bool), shape, fortran=fortran is True))
    # NumPy stores None until the default is first asked for.
    value = np.ma.default_fill_value(dtype) if fill is None else made.held(fill).values(0, 1)
    with np.errstate(all="ignore"):
        contents.add_value("fill_value", np.asarray(value).astype(dtype).item())
    return contents


def _dtype(node: Any, allowance: Iterator[int]) -> np.dtype[Any]:
    """Rebuild a pickled dtype. Each nested one takes an item of ``allowance``."""
    if next(allowance, None) is None:
        raise ValueError
    subarray, names, fields, size = node.state[2:6]
    if subarray is not None:
        return np.dtype((_dtype(subarray[0], allowance), subarray[1]))
    if names is None:
        description = numpy_description(node)
        if description[1:2] == "O":
            raise ValueError
        if description[1:2] in ("m", "M"):  # The unit of a date or a duration is stored apart.
            unit, count = node.state[8][1][:2]
            return np.dtype(f"{description}[{count}{_text(unit)}]")
        return np.dtype(description)
    places = {
        name: place
        for name, place in zip(fields.pairs[::2], fields.pairs[1::2], strict=True)
        if type(name) is str
    }
    if not all(type(name) is str for name in names):
        raise TypeError
    formats = [_dtype(places[name][0], allowance) for name in names]
    offsets = [places[name][1] for name in names]
    return np.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": size})


def _text(node: Any) -> str:
    """Return short bytes as text, however the pickle's protocol spells them."""
    return node.arguments[0] if type(node) is Call else node.head(8).decode()
