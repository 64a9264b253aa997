"""NumPy's .npy and .npz files."""

import ast
import re
import warnings
from functools import lru_cache
from typing import Any

from numdiff.errors import DamagedError
from numdiff.formats.contents import Contents, Damaged, NotUnderstoodError
from numdiff.formats.spans import Span, file_span
from numdiff.formats.views import numpy_tensor
from numdiff.snapshot.storage.folder import Folder
from numdiff.snapshot.storage.safetensors_io import refuse_lfs_pointer

MAX_HEADER_BYTES = 1 << 16  # NumPy's own default is 10,000.

_MAGIC = b"\x93NUMPY"
_USUAL_HEADER = 128


def read_npy(folder: Folder, path: str) -> Contents:
    return npy_contents(file_span(folder, path))


def npy_contents(span: Span) -> Contents:
    header, data = _header(span)
    if header["descr"] == "|O":  # A pickle follows: ``numpy.save`` was given a dict or a ragged list.
        from numdiff.formats.torch_pickle.reader import pickle_contents

        return pickle_contents(data)
    try:
        return Contents(
            {"": numpy_tensor(data, header["descr"], header["shape"], fortran=header["fortran_order"])}
        )
    except NotUnderstoodError as error:
        return Contents(unread={"": str(error)})


def read_npz(folder: Folder, path: str) -> Contents:
    from numdiff.formats.archives import members

    archive, contents = file_span(folder, path), Contents()
    refuse_lfs_pointer(archive.head(64), archive.where)
    for member, span in members(archive).items():
        name = member.removesuffix(".npy")
        try:
            found = npy_contents(span) if name != member else Contents(unread={"": "it is not a .npy member"})
        except DamagedError as error:
            found = Contents({"": Damaged(f"{error} (in {member!r})")})
        contents.include(name, found)
    return contents


def _header(span: Span) -> tuple[dict[str, Any], Span]:
    start = span.head(_USUAL_HEADER)
    refuse_lfs_pointer(start, span.where)
    if not start.startswith(_MAGIC) or len(start) < 12:
        fault = "empty" if not start else "truncated" if _MAGIC.startswith(start[:6]) else "not a .npy file"
        raise DamagedError(f"{span.where} is {fault}")
    if start[6] not in (1, 2, 3):
        raise DamagedError(f"{span.where} has the unknown .npy version {start[6]}")
    first = 10 if start[6] == 1 else 12
    end = first + int.from_bytes(start[8:first], "little")
    if end > MAX_HEADER_BYTES:
        raise DamagedError(f"{span.where} has a header past the limit of {MAX_HEADER_BYTES:,} bytes")
    header = _parsed(start[first:end] if end <= len(start) else span.read(first, end).tobytes())
    if header is None:
        raise DamagedError(f"{span.where} has a header that gives no dtype, order and shape")
    return header, span.part(end, span.size - end)


@lru_cache(256)
def _parsed(text: bytes) -> dict[str, Any] | None:
    source = re.sub(r"(?<=\d)L(?=[,)])", "", text.decode("latin-1")).strip()  # Python 2 wrote ``3L``.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            header = ast.literal_eval(source)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, OverflowError):
        return None
    sound = type(header) is dict and header.keys() == {"descr", "fortran_order", "shape"}
    return header if sound and type(header["fortran_order"]) is bool else None
