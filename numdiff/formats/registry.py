"""Recognising the format of a file, and calling its reader. Each reader is imported when it is first needed."""

import re
from importlib import import_module

from numdiff.errors import DamagedError
from numdiff.formats.contents import Contents, FileTensor, damaged_file
from numdiff.snapshot.storage.folder import Folder
from numdiff.snapshot.storage.safetensors_io import read_tensors, refuse_lfs_pointer

UNSUPPORTED = "unsupported"  # May hold tensors, in a format that has no reader here.
READABLE = "safetensors, .npy, .npz, torch.save, pickle and Polygraphy files"

_READERS = {
    "npy": ("numpyfiles", "read_npy"),
    "npz": ("numpyfiles", "read_npz"),
    "torch": ("torch_pickle.reader", "read_torch"),
    "pickle": ("torch_pickle.reader", "read_torch"),
    "polygraphy": ("polygraphy", "read_polygraphy"),
}
_BY_EXTENSION = {
    "safetensors": "safetensors",
    "npy": "npy",
    "npz": "npz",
    **dict.fromkeys(("pt", "pth"), "torch"),
    **dict.fromkeys(("pkl", "pickle"), "pickle"),
}
_OTHER_TENSORS = re.compile(
    r"arrow|bin|bz2|ckpt|csv|dat|data(-\d+-of-\d+)?|distcp|feather|ggml|gguf|gz|h5|hdf5?|joblib|keras|mat|msgpack"
    r"|nc|onnx|onnx_data|ot|parquet|pb|pt2|pte|raw|tar|tflite|tgz|tsv|xz|zip|zst"
)
_OTHER_MAGIC = (b"\x89HDF", b"GGUF")
_DROPPED = {*_BY_EXTENSION, "bin", "ckpt", "json"}
_LEGACY_TORCH = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # Its magic number, pickled.
_POLYGRAPHY = re.compile(rb'"polygraphy_class"|"polygraphy_serialized_json_ndarray"')
_SNIFFED = 512


def extension(path: str) -> str:
    """Return a path's extension in lower case, without the dot."""
    start, _, last = path.rpartition("/")[2].rpartition(".")
    return last.lower() if start else ""


def stem(path: str) -> str:
    """Return a path without its extension, if that names a format. ``step.100`` stays whole."""
    return path.rpartition(".")[0] if extension(path) in _DROPPED else path


def kind_of(folder: Folder, path: str) -> str | None:
    """Return a file's format, by its first bytes or else its extension. Return None if it cannot hold tensors."""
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
    return UNSUPPORTED if start.startswith(_OTHER_MAGIC) else None


def read_contents(folder: Folder, path: str, kind: str) -> Contents:
    """Read a file's leaves. A damaged file does not raise: it becomes one tensor, named ``""``, that cannot be
    opened.
    """
    if kind == UNSUPPORTED:
        return Contents(unread={"": f"numdiff does not read this kind of file, only {READABLE}"})
    try:
        if kind == "safetensors":
            return Contents({name: FileTensor(array) for name, array in read_tensors(folder, path).items()})
        module, function = _READERS[kind]
        return getattr(import_module(f"numdiff.formats.{module}"), function)(folder, path)
    except DamagedError as error:
        return damaged_file(str(error))
