"""Recognising the format of a file, and calling its reader. Each reader is imported when it is first needed."""

import re
from importlib import import_module
from typing import TYPE_CHECKING

from numdiff.errors import DamagedError
from numdiff.formats.containers.spans import file_span
from numdiff.formats.contents import Contents, damaged_file
from numdiff.formats.unread import blocks, digest_of
from numdiff.snapshot.manifest import Unread
from numdiff.snapshot.storage.folder import Folder
from numdiff.snapshot.storage.safetensors_io import refuse_lfs_pointer

if TYPE_CHECKING:
    from numdiff.formats.containers.compression import CompressedFile

UNSUPPORTED = "unsupported"  # May hold tensors, in a format that has no reader here.
READABLE = "safetensors, .npy, .npz, torch.save, pickle and Polygraphy files"

_READERS = {
    "safetensors": ("safetensors_files", "read_safetensors_file"),
    **dict.fromkeys(("npy", "npz", "torch", "pickle"), ("sequences", "read_saved")),
    "polygraphy": ("tools.polygraphy", "read_polygraphy"),
}
_BY_EXTENSION = {
    "safetensors": "safetensors",
    "npy": "npy",
    "npz": "npz",
    **dict.fromkeys(("pt", "pth"), "torch"),
    **dict.fromkeys(("pkl", "pickle"), "pickle"),
}
_COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "xz": "lzma"}  # The module that reads each.
_OTHER_TENSORS = re.compile(
    r"arrow|bin|bz2|ckpt|csv|dat|data(-\d+-of-\d+)?|distcp|feather|ggml|gguf|gz|h5|hdf5?|joblib|keras|mat|msgpack"
    r"|nc|onnx|onnx_data|ot|parquet|pb|pt2|pte|raw|tar|tflite|tgz|tsv|xz|zip|zst"
    r"|(bf|fp?|i|u)(8|16|32|64)|avro|lz4|mtx|orc|tensor|tfrecords?|weights"
)
_OTHER_MAGIC = (b"\x89HDF", b"GGUF")
_DROPPED = {*_BY_EXTENSION, "bin", "ckpt", "json"}
_LEGACY_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # Its magic number, pickled.
_POLYGRAPHY = re.compile(rb'"polygraphy_class"|"polygraphy_serialized_json_ndarray"')
# Text that is only numbers, as from ``numpy.savetxt`` or a list in JSON. A single one may be a counter or a version.
_TABLE = re.compile(
    rb"(?:#[^\n]*\n)*[\s[]*(?:[-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|infinity|inf)(?:[\s,;[\]]+|\Z)){2,}",
    re.IGNORECASE,
)
_SNIFFED = 512


def extension(path: str) -> str:
    """Return a path's extension in lower case, without the dot."""
    start, _, last = path.rpartition("/")[2].rpartition(".")
    return last.lower() if start else ""


def stem(path: str) -> str:
    """Return a path without its extension, if that names a format. ``step.100`` stays whole."""
    path = _unpacked_name(path)
    return path.rpartition(".")[0] if extension(path) in _DROPPED else path


def _unpacked_name(path: str) -> str:
    """Return ``a.pkl`` for ``a.pkl.gz``, and any path that names no compressed tensor file as it is."""
    inner = path.rpartition(".")[0]
    return inner if extension(path) in _COMPRESSIONS and extension(inner) in _BY_EXTENSION else path


def kind_of(folder: Folder, path: str) -> str | None:
    """Return a file's format, by its first bytes or else its extension. Return None if it cannot hold tensors."""
    if (inner := _unpacked_name(path)) != path:
        return _BY_EXTENSION[extension(inner)]
    suffix = extension(path)
    named = _BY_EXTENSION.get(suffix) or (UNSUPPORTED if _OTHER_TENSORS.fullmatch(suffix) else None)
    if named in ("safetensors", "npy"):  # Nothing else goes by these names, and there may be very many.
        return named
    try:
        return _sniff(folder, path, named) or named
    except DamagedError:
        if named is None:  # Only its bytes could have told.
            return UNSUPPORTED if suffix in ("", "json") else None
        return "torch" if named == UNSUPPORTED else named  # The reader will say what is wrong.


def _sniff(folder: Folder, path: str, named: str | None) -> str | None:
    size, source = folder.size(path), folder.source(path)
    start = source.read(0, min(size, _SNIFFED)).tobytes()
    refuse_lfs_pointer(start, path)
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start.startswith(b"PK\x03\x04"):
        first = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        return "npz" if first.endswith(b".npy") else "torch" if first.endswith(b"/data.pkl") else None
    if re.match(rb"\x80[\x02-\x05]", start):
        if _LEGACY_TORCH in start[:32]:
            return "torch"
        return "pickle" if source.read(size - 1, size).tobytes() == b"." or named == "torch" else None
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
        end = source.read(max(size - _SNIFFED, 0), size).tobytes()
        if _POLYGRAPHY.search(start + end) or re.search(rb'\A\W*"lst"|"array": "k05VTVBZ', start):
            return "polygraphy"
    table = _TABLE.match(start)
    is_table = table is not None and table.end() >= (size if size <= _SNIFFED else _SNIFFED - 32)
    return UNSUPPORTED if is_table or start.startswith(_OTHER_MAGIC) else None


def read_contents(folder: Folder, path: str, kind: str) -> Contents:
    """Read a file's leaves. A damaged file does not raise: it becomes one tensor, named ``""``, that cannot be
    opened.
    """
    if kind == UNSUPPORTED:
        reason = f"numdiff does not read this kind of file, only {READABLE}"
        return Contents(unread={"": Unread(reason, _file_digest(folder, path))})
    try:
        folder = _decompressed(folder, path) if _unpacked_name(path) != path else folder
        module, function = _READERS[kind]
        return getattr(import_module(f"numdiff.formats.{module}"), function)(folder, path)
    except DamagedError as error:
        return damaged_file(str(error))


def _decompressed(folder: Folder, path: str) -> "CompressedFile":
    from numdiff.formats.containers.compression import CompressedFile

    return CompressedFile(folder, path, _COMPRESSIONS[extension(path)])


def _file_digest(folder: Folder, path: str) -> str | None:
    """Return the digest of a file's content. That of a compressed file leaves out the time in gzip's header."""
    if extension(path) in _COMPRESSIONS and (found := digest_of(_decompressed(folder, path).pieces())):
        return found
    try:
        return digest_of(blocks(file_span(folder, path)))
    except DamagedError:
        return None
