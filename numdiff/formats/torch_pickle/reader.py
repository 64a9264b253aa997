"""Reading ``torch.save`` files, in the zip and the legacy format, and plain pickles."""

import re
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from numdiff.dtypes import DTYPES, DType
from numdiff.errors import DamagedError
from numdiff.formats.containers.archives import Archive
from numdiff.formats.containers.spans import Cursor, Span
from numdiff.formats.contents import Contents, NotUnderstoodError
from numdiff.formats.torch_pickle.tensors import Rebuilder, Storage
from numdiff.formats.torch_pickle.unpickler import PERSISTENT, Call, Global, Machine, called
from numdiff.formats.torch_pickle.walk import find_leaves
from numdiff.formats.unread import blocks, digest_of
from numdiff.formats.views import item_bytes
from numdiff.snapshot.manifest import Unread

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_NESTED_BUFFER = 1024  # The pickles before a nested storage's bytes take about 250.
_STORAGE_MODULES = ("torch", "torch.cuda", "torch.storage")
_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "QInt8Storage": "int8",
    "QUInt8Storage": "uint8",
    "QInt32Storage": "int32",
    "UntypedStorage": "uint8",
}
# The members of an archive that describe the archive itself, or map TorchScript's code to its source.
_BOOKKEEPING = re.compile(
    r"byteorder|(\.data/)?version|\.format_version|\.storage_alignment|\.data/serialization_id|.*\.debug_pkl"
)
_CONSTANTS = re.compile(r"(?:^  \w+ : Final\[.*\n)+", re.MULTILINE)
_MAX_CODE_BYTES = 64 << 20
_Stored = Callable[[Call], Storage]


def pickle_part(span: Span) -> tuple[Contents, int]:
    """Return the leaves of the pickle or legacy ``torch.save`` file at the start of a span, and its size."""
    machine = Machine(Cursor(span))
    root = machine.load()
    stored: _Stored = _refuse_persistent
    if type(root) is int and root == _LEGACY_MAGIC:
        root, stored = _legacy(machine)
    return find_leaves(root, machine, Rebuilder(span, stored, _nested_storage)), machine.cursor.position


def is_torch_archive(archive: Archive) -> bool:
    """Return whether a zip archive is from ``torch.save`` or ``torch.jit.save``."""
    return any(name.partition("/")[2] == "data.pkl" for name in archive.members)


def zip_contents(archive: Archive) -> Contents:
    """Return the leaves of such an archive. Members that no pickle accounts for are one unread leaf."""
    found = {name.partition("/")[2] or name: span for name, span in archive.members.items()}
    where, left = archive.span.where, {name for name in found if not _BOOKKEEPING.fullmatch(name)}
    big_endian = "byteorder" in found and found["byteorder"].head(8) == b"big"

    def leaves(name: str) -> Contents:
        def stored(reference: Call) -> Storage:
            key, dtype, device, size = _identity(reference, where)
            if f"{name}/{key}" not in found:
                raise DamagedError(f"{where} is damaged: it lacks the storage {key!r}")
            left.discard(f"{name}/{key}")
            return Storage(found[f"{name}/{key}"].part(0, size), dtype, device, big_endian)

        left.discard(f"{name}.pkl")
        machine = Machine(Cursor(found[f"{name}.pkl"]))
        return find_leaves(machine.load(), machine, Rebuilder(archive.span, stored, _nested_storage))

    contents = leaves("data")
    if "constants.pkl" in found:  # TorchScript keeps the tensors of a traced or frozen module there.
        contents.include("constants", leaves("constants"))
    if left:
        digest = digest_of(chain.from_iterable(_member_pieces(name, found[name]) for name in sorted(left)))
        contents.add("other_members", Unread(f"the archive holds other files, such as {min(left)!r}", digest))
    return contents


def _member_pieces(name: str, member: Span) -> Iterable[memoryview | str]:
    """Return what is digested of a member. TorchScript lists a class's constants in another order in each process."""
    if not name.startswith("code/") or member.size > _MAX_CODE_BYTES:
        return blocks(member, name)
    code = member.head(member.size).decode("latin-1")
    return [name, _CONSTANTS.sub(lambda lines: "".join(sorted(lines[0].splitlines(keepends=True))), code)]


def _legacy(machine: Machine) -> tuple[Any, _Stored]:
    """Read what follows the magic number: a version, the system, the object, the storages' keys, then each storage."""
    cursor, where = machine.cursor, machine.cursor.span.where
    _, _, root, keys = (machine.load() for _ in range(4))
    storages = [each for each in machine.persistent if _is_storage(each)]
    try:
        identities = {identity[0]: identity for identity in (_identity(each, where) for each in storages)}
    except NotUnderstoodError as error:  # Without its size, the storages after it cannot be found.
        raise DamagedError(f"{where} cannot be read: {error}") from None
    if type(keys) is not list or not all(type(key) is str and key in identities for key in keys):
        raise DamagedError(f"{where} is damaged: its list of storages is false")
    data = {key: cursor.skip(machine.number(8) * item_bytes(identities[key][1])) for key in keys}

    def stored(reference: Call) -> Storage:
        key, dtype, device, size = _identity(reference, where)
        if key not in data:
            raise DamagedError(f"{where} is damaged: it lacks the storage {key!r}")
        return Storage(data[key].part(0, size), dtype, device)

    return root, stored


def _nested_storage(span: Span) -> Storage:
    """Read a storage in a plain pickle, where each is a whole legacy file of its own."""
    machine = Machine(Cursor(span, _NESTED_BUFFER))
    magic = machine.load()
    if type(magic) is int and magic == _LEGACY_MAGIC:
        root, stored = _legacy(machine)
        if called(root) == str(PERSISTENT):
            return stored(root)
    raise NotUnderstoodError("the pickle inside it is not a storage")


def _is_storage(reference: Call) -> bool:
    identity = reference.arguments[0] if reference.arguments else None
    return type(identity) is tuple and len(identity) >= 5 and identity[0] == "storage"


def _identity(reference: Call, where: str) -> tuple[str, DType, str, int]:
    """Return a storage's key, dtype, device and size in bytes."""
    if not _is_storage(reference):
        raise NotUnderstoodError("it refers to something outside the pickle")
    _, kind, key, device, count, *view = reference.arguments[0][:6]
    if (type(kind), type(key), type(device), type(count)) != (Global, str, str, int) or count < 0:
        raise DamagedError(f"{where} is damaged: it describes a storage wrongly")
    if kind.module not in _STORAGE_MODULES or kind.name not in _STORAGE_DTYPES or view not in ([], [None]):
        raise NotUnderstoodError(f"it is a tensor on a {kind}, which numdiff does not read")
    dtype = DTYPES[_STORAGE_DTYPES[kind.name]]
    return key[:200], dtype, device[:100], count * item_bytes(dtype)


def _refuse_persistent(reference: Call) -> Storage:
    raise NotUnderstoodError("it refers to something outside the pickle")
