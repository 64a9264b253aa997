"""Reading and writing safetensors files without torch.

The safetensors library does the writing. Its loaders copy the data and refuse the narrow types in NumPy, so this
module reads the header itself.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from numdiff.arrays import Array, Bytes, MemorySource
from numdiff.dtypes import BY_CODE, DTYPES
from numdiff.errors import DamagedError
from numdiff.snapshot.storage.folder import MAP_FROM, FileSource, Folder, system_path

MAX_HEADER_BYTES = 100_000_000  # The library's own limit.
MAX_DIMENSIONS = 64  # As in torch and NumPy.
METADATA = "__metadata__"

_LFS_POINTER = b"version https://git-lfs"
_FIRST_READ = 4096


def refuse_lfs_pointer(start: bytes, where: str) -> None:
    """Raise ``DamagedError`` if a file's first bytes show that it is a Git LFS pointer."""
    if start.startswith(_LFS_POINTER):
        raise DamagedError(f"{where} is a Git LFS pointer, not the data: run 'git lfs pull'")


@dataclass(frozen=True)
class UnknownTensor:
    """A tensor of a dtype that numdiff lacks, such as ``F6_E2M3``."""

    code: str
    shape: tuple[int, ...]
    data: Array  # Its bytes.


@dataclass(frozen=True)
class SafetensorsFile:
    """What a safetensors header lists. Tensors are by name, in the order of their bytes."""

    arrays: dict[str, Array]
    unknown: dict[str, UnknownTensor]
    metadata: dict[str, Any]


def read_tensors(folder: Folder, path: str) -> dict[str, Array]:
    """Return the tensors of a file that numdiff wrote, in which an unknown dtype is damage."""
    stored = read_safetensors(folder, path)
    for name, tensor in stored.unknown.items():
        raise DamagedError(f"{folder.describe(path)} gives {name!r} the unknown dtype {tensor.code!r}")
    return stored.arrays


def read_safetensors(folder: Folder, path: str) -> SafetensorsFile:
    """Open any safetensors file. Only the header is read, and it is checked."""
    where, size = folder.describe(path), folder.size(path)
    header, data_start = _read_header(folder, path, size)
    metadata = header.pop(METADATA, None)
    stored, position = SafetensorsFile({}, {}, metadata if isinstance(metadata, dict) else {"": metadata}), 0
    spans = sorted([_parse_header_record(name, record, where) for name, record in header.items()])
    for start, stop, name, code, shape in spans:
        if start != position:
            raise DamagedError(f"{where} has a false header: {name!r} overlaps its neighbour or leaves a gap")
        source, position = folder.source(path, data_start + start), stop
        if code in BY_CODE:
            stored.arrays[name] = Array(BY_CODE[code], shape, source)
        else:
            stored.unknown[name] = UnknownTensor(code, shape, Array(DTYPES["uint8"], (stop - start,), source))
    if data_start + position != size:
        fault = "is truncated" if data_start + position > size else "has bytes after its last tensor"
        raise DamagedError(
            f"{where} {fault}: {size:,} bytes, where its header says {data_start + position:,}"
        )
    return stored


def _read_header(folder: Folder, path: str, size: int) -> tuple[dict[str, Any], int]:
    where, source = folder.describe(path), folder.source(path)
    first = source.read(0, min(size, _FIRST_READ)).tobytes()
    refuse_lfs_pointer(first, where)
    if size < 9:
        raise DamagedError(f"{where} is {'truncated' if size else 'empty'}")
    end = 8 + int.from_bytes(first[:8], "little")
    if not first[8:].lstrip().startswith(b"{"):
        raise DamagedError(f"{where} is not a safetensors file")
    if end > MAX_HEADER_BYTES:
        raise DamagedError(f"{where} has a false header: it claims a length of {end - 8:,} bytes")
    if end > size:
        raise DamagedError(f"{where} is truncated: it ends inside its header")
    try:
        text = first[8:end] if end <= len(first) else source.read(8, end).tobytes()
        return json.loads(text.decode()), end
    except (ValueError, RecursionError):
        raise DamagedError(f"{where} has a header that is not valid JSON") from None


def _parse_header_record(name: str, record: Any, where: str) -> tuple[int, int, str, str, tuple[int, ...]]:
    try:
        code, shape, (start, stop) = record["dtype"], record["shape"], record["data_offsets"]
        sound = type(shape) is list and type(code) is str and start <= stop
        for count in (start, stop, *shape):
            sound = sound and type(count) is int and 0 <= count < 2**63
        dtype = BY_CODE.get(code)
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound or len(shape) > MAX_DIMENSIONS:
        raise DamagedError(f"{where} has a false header: {name!r} has no valid dtype, shape and offsets")
    if dtype and math.prod(shape) * dtype.bits != (stop - start) * 8:
        claim = f"{dtype.name} of shape {shape} in {stop - start:,} bytes"
        raise DamagedError(f"{where} has a false header: {name!r} cannot be {claim}")
    return start, stop, name, code, tuple(shape)


def as_stored(array: Array) -> Array:
    """Return an array as it is stored. A complex type that safetensors lacks becomes its parts, in a last axis of
    2.
    """
    return array if array.dtype.code else Array(array.dtype.part, (*array.shape, 2), array.source)


def as_declared(array: Array, dtype_name: str) -> Array:
    """Undo ``as_stored``. In every other respect the file's own header is believed."""
    dtype = DTYPES.get(dtype_name)
    if dtype and not dtype.code and array.dtype is dtype.part and array.shape[-1:] == (2,):
        return Array(dtype, array.shape[:-1], array.source)
    return array


def write_tensors(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write a file with the permissions that the umask gives. Raises ``OSError``."""
    import safetensors

    data = {name: array.raw(0, array.size) for name, array in arrays.items()}
    specs = {name: _tensor_spec(as_stored(array), data[name]) for name, array in arrays.items()}
    path = Path(system_path(str(path)))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.touch()  # The library's files are private; this one shows what the umask allows.
    mode = path.stat().st_mode
    try:
        safetensors.serialize_file(specs, str(path))
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    os.chmod(path, mode)


def _tensor_spec(array: Array, data: Bytes) -> Any:
    import safetensors

    shape = list(array.shape)
    if array.dtype.bits == 4:  # The library doubles it again.
        shape[-1] //= 2
    if not hasattr(safetensors, "TensorSpec"):  # Before 0.8.
        return {"dtype": array.dtype.name, "shape": shape, "data": data.tobytes()}
    return safetensors.TensorSpec(
        dtype=array.dtype.name, shape=shape, data_ptr=data.ctypes.data, data_len=data.size
    )


# Many small tensors are read at once, so that neighbours in a file take one system call.

_FileRange = tuple[int, int, Array]  # Its first byte in the file, and the one after its last.
_GAP = 4096  # Reading so many bytes in vain takes less than opening the file again.


def preload(arrays: Iterable[Array]) -> dict[Array, Array]:
    """Read small arrays into host memory, and return the copies by original. Unreadable ones are left out."""
    found: dict[Array, Array] = {}
    files: dict[str, list[_FileRange]] = defaultdict(list)
    for array in dict.fromkeys(arrays):
        source = array.source
        if isinstance(source, FileSource):
            files[source.path].append((source.offset, source.offset + array.nbytes, array))
        else:
            with suppress(DamagedError):
                found[array] = Array(array.dtype, array.shape, MemorySource(source.read(0, array.nbytes)))
    for path, spans in files.items():
        for first, last, run in _group_reads(spans):
            with suppress(DamagedError):
                data = FileSource(path, 0).read(first, last)
                for start, stop, array in run:
                    found[array] = Array(
                        array.dtype, array.shape, MemorySource(data[start - first : stop - first])
                    )
    return found


def _group_reads(spans: list[_FileRange]) -> Iterator[tuple[int, int, list[_FileRange]]]:
    """Group neighbouring ranges into reads that are short enough to be copied. A mapping would keep its file open."""
    spans.sort(key=itemgetter(0))
    run: list[_FileRange] = []
    first = last = spans[0][0]
    for span in spans:
        start, stop, _ = span
        if run and (start > last + _GAP or stop - first >= MAP_FROM):
            yield first, last, run
            first, last, run = start, start, []
        run.append(span)
        last = max(last, stop)
    yield first, last, run
