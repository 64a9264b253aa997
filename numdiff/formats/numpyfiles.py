"""NumPy's .npy and .npz files."""

import ast
import math
import re
import warnings
from functools import lru_cache
from typing import Any

import numpy as np

from numdiff.errors import DamagedError
from numdiff.formats.containers.archives import Archive
from numdiff.formats.containers.spans import Span
from numdiff.formats.contents import Contents, Damaged
from numdiff.formats.records import array_contents
from numdiff.formats.torch_pickle.reader import pickle_part
from numdiff.formats.unread import blocks, digest_of
from numdiff.formats.views import checked_counts
from numdiff.snapshot.manifest import Unread
from numdiff.snapshot.storage.safetensors_io import refuse_lfs_pointer

MAX_HEADER_BYTES = 1 << 16  # NumPy's own default is 10,000.
NPY_MAGIC = b"\x93NUMPY"

_USUAL_HEADER = 128


def npy_part(span: Span) -> tuple[Contents, int]:
    """Return the leaves of the array at the start of a span, and how many bytes it takes."""
    header, data = _header(span)
    dtype, shape = header["descr"], checked_counts(header["shape"], "shape", span.where)
    if dtype.hasobject:  # A pickle follows: ``numpy.save`` was given a dict or a ragged list.
        contents, size = pickle_part(data)
    else:
        size = min(math.prod(shape) * dtype.itemsize, data.size)
        contents = array_contents(data.part(0, size), dtype, shape, fortran=header["fortran_order"])
    return contents, span.size - data.size + size


def npy_contents(span: Span) -> Contents:
    """Return the leaves of the one array that fills a span."""
    contents, size = npy_part(span)
    if size < span.size:
        raise DamagedError(
            f"{span.where} has bytes after its array: its header is false, or it holds several"
        )
    return contents


def npz_contents(archive: Archive) -> Contents:
    """Return the leaves of a .npz file."""
    if archive.members and not any(member.endswith(".npy") for member in archive.members):
        raise DamagedError(
            f"{archive.span.where} is a zip file, but not one from torch.save or NumPy: "
            "it has no data.pkl and no .npy member"
        )
    contents = Contents()
    for member, span in archive.members.items():
        name = member.removesuffix(".npy")
        try:
            if name == member:
                contents.add(name, Unread("it is not a .npy member", digest_of(blocks(span))))
            else:
                contents.include(name, npy_contents(span))
        except DamagedError as error:
            contents.add(name, Damaged(f"{error} (in {member!r})"))
    return contents


def _header(span: Span) -> tuple[dict[str, Any], Span]:
    start = span.head(_USUAL_HEADER)
    refuse_lfs_pointer(start, span.where)
    if not start.startswith(NPY_MAGIC) or len(start) < 12:
        fault = (
            "empty" if not start else "truncated" if NPY_MAGIC.startswith(start[:6]) else "not a .npy file"
        )
        raise DamagedError(f"{span.where} is {fault}")
    if start[6] not in (1, 2, 3):
        raise DamagedError(f"{span.where} has the unknown .npy version {start[6]}")
    first = 10 if start[6] == 1 else 12
    end = first + int.from_bytes(start[8:first], "little")
    if end > MAX_HEADER_BYTES:
        raise DamagedError(f"{span.where} has a header past the limit of {MAX_HEADER_BYTES:,} bytes")
    text = start[first:end] if end <= len(start) else span.read(first, end).tobytes()
    header = _parsed(text.decode("utf-8" if start[6] == 3 else "latin-1", "replace"))
    if header is None:
        raise DamagedError(f"{span.where} has a header that gives no dtype, order and shape")
    return header, span.part(end, span.size - end)


@lru_cache(256)
def _parsed(text: str) -> dict[str, Any] | None:
    source = re.sub(r"(?<=\d)L(?=[,)])", "", text).strip()  # Python 2 wrote ``3L``.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            header = ast.literal_eval(source)
            header = {**header, "descr": np.lib.format.descr_to_dtype(header["descr"])}
    except (ValueError, SyntaxError, TypeError, LookupError, MemoryError, RecursionError, OverflowError):
        return None
    sound = header.keys() == {"descr", "fortran_order", "shape"}
    return header if sound and type(header["fortran_order"]) is bool else None
