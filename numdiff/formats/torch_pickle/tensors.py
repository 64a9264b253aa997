"""Stand-ins for the functions that torch and NumPy name in their pickles to rebuild a tensor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from numdiff.arrays import Array
from numdiff.dtypes import DTYPES, DType
from numdiff.errors import DamagedError
from numdiff.formats import sparse
from numdiff.formats.containers.spans import Span, memory_span
from numdiff.formats.contents import FileTensor, NotUnderstoodError
from numdiff.formats.torch_pickle.unpickler import PERSISTENT, Call, Global, called, fields
from numdiff.formats.views import checked_counts, item_bytes, numpy_tensor, view

MAX_WRAPPERS = 8  # A parameter around a subclass around a jagged tensor around its values is four.
# Indices, sparse values and decoded text are held in memory: this much, and four times the file's size.
MAX_HELD_BYTES = 256 << 20

_LOAD_FROM_BYTES = "torch.storage._load_from_bytes"
_NUMPY_CORES = ("numpy.core", "numpy._core")
RECONSTRUCT = {f"{core}.multiarray._reconstruct" for core in _NUMPY_CORES}
SCALAR = {f"{core}.multiarray.scalar" for core in _NUMPY_CORES}
FROM_BUFFER = {f"{core}.numeric._frombuffer" for core in _NUMPY_CORES}
BYTES = {"_codecs.encode", "builtins.bytes", "builtins.bytearray"}
_FROM_TYPE = {"torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"}
_PARAMETER = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}


@dataclass(frozen=True, slots=True)
class Storage:
    """The bytes of one pickled storage."""

    data: Span
    dtype: DType
    device: str | None
    big_endian: bool = False


def torch_dtype(node: Any) -> DType:
    """Return the dtype that a pickle names."""
    if type(node) is not Global:
        raise TypeError
    if node.module != "torch" or node.name not in DTYPES:
        raise NotUnderstoodError(f"it is a tensor of dtype {node}, which numdiff cannot measure")
    return DTYPES[node.name]


def numpy_description(node: Any) -> str:
    """Return a pickled NumPy dtype as text, such as ``<f4``."""
    if called(node) != "numpy.dtype" or type(node.arguments[0]) is Global:
        raise NotUnderstoodError("it is a NumPy array of a dtype that numdiff cannot measure")
    code, order = node.arguments[0], node.state[1]
    if type(code) is not str or type(order) is not str:
        raise TypeError
    return order[:1] + code[:40]


class Rebuilder:
    """Rebuilds the tensors of one pickle. ``stored`` finds a persistent storage, and ``nested`` reads an embedded
    one.
    """

    def __init__(
        self, file: Span, stored: Callable[[Call], Storage], nested: Callable[[Span], Storage]
    ) -> None:
        self.file, self.where = file, file.where
        self._stored, self._nested = stored, nested
        self._room = MAX_HELD_BYTES + 4 * file.size
        self._depth = 0
        self._made: dict[int, Any] = {}  # By the ``id`` of a node, so that a shared one costs once.

    def tensor(self, node: Any) -> FileTensor:
        """Return the tensor that a node describes. Raises ``NotUnderstoodError`` or ``DamagedError``."""
        name = called(node)
        if name not in STAND_INS:
            raise NotUnderstoodError(f"it is made by {name or 'a call'}, which numdiff does not read")
        if self._depth >= MAX_WRAPPERS:
            raise DamagedError(f"{self.where} has a tensor inside more than {MAX_WRAPPERS} wrappers")
        self._depth += 1
        try:
            return STAND_INS[name](self, node)
        except (TypeError, ValueError, LookupError, AttributeError):
            raise DamagedError(f"{self.where} is damaged: it gives {name} the wrong arguments") from None
        finally:
            self._depth -= 1

    def storage(self, node: Any) -> Storage:
        if called(node) == str(PERSISTENT):
            return self._stored(node)
        if called(node) != _LOAD_FROM_BYTES:
            raise NotUnderstoodError("it is a tensor on a kind of storage that numdiff does not read")
        data = self.data(node.arguments[0])
        if id(data) not in self._made:
            try:
                self._made[id(data)] = data, self._nested(data)
            except (DamagedError, NotUnderstoodError) as error:
                self._made[id(data)] = data, error
        found = self._made[id(data)][1]
        if isinstance(found, Exception):
            raise found.with_traceback(None)
        return found

    def data(self, node: Any) -> Span:
        """Return the bytes that a node holds, however the pickle's protocol spells them."""
        for _ in range(2):  # ``bytearray(encode(text, "latin1"))``
            if called(node) in BYTES:
                node = node.arguments[0] if node.arguments else ""
        if type(node) is Span:
            return node
        if id(node) not in self._made:
            self._hold(len(node))
            self._made[id(node)] = memory_span(str.encode(node, "latin-1"), self.where)
        return self._made[id(node)]

    def held(self, node: Any) -> Array:
        """Return a tensor that is about to be read into memory."""
        array = self.tensor(node).array
        self._hold(array.nbytes)
        return array

    def _hold(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise DamagedError(f"{self.where} is past the limit on sparse values and indices held in memory")


def attribute_states(node: Call) -> Iterator[Any]:
    """Yield what a sound tensor's pickle holds besides its values: its attributes, or a subclass's own state."""
    name = called(node)
    if name in _FROM_TYPE:
        yield from attribute_states(Call(node.arguments[0], node.arguments[2]))
        yield node.arguments[3]
    elif name in _PARAMETER:
        yield from attribute_states(node.arguments[0])
        yield _optional(node.arguments, 3)
    if name not in RECONSTRUCT:
        yield node.state


def _strided(
    made: Rebuilder, arguments: tuple[Any, ...], dtype: DType | None, lazy: Any = None
) -> FileTensor:
    storage, offset, shape, strides = made.storage(arguments[0]), *arguments[1:4]
    (offset,) = checked_counts([offset], "offset", made.where)
    shape, strides = checked_counts(shape, "shape", made.where), checked_counts(strides, "stride", made.where)
    conj, neg = (fields(lazy).get(flag) is True for flag in ("conj", "neg"))
    array = view(
        storage.data,
        dtype or storage.dtype,
        shape,
        strides,
        offset=offset,
        big_endian=storage.big_endian,
        conj=conj,
        neg=neg,
    )
    details = {"stride": list(strides), "offset": offset, "device": storage.device, "conj": conj, "neg": neg}
    return FileTensor(array, {**details, "requires_grad": _optional(arguments, 4) is True})


def _optional(arguments: tuple[Any, ...], index: int) -> Any:
    return arguments[index] if index < len(arguments) else None


def _with(tensor: FileTensor, **details: Any) -> FileTensor:
    return replace(tensor, details={**tensor.details, **details})


def _whole_storage(made: Rebuilder, node: Call) -> FileTensor:
    storage = made.storage(node)
    return _strided(made, (node, 0, (storage.data.size // item_bytes(storage.dtype),), (1,)), None)


def _parameter(made: Rebuilder, node: Call) -> FileTensor:
    return _with(made.tensor(node.arguments[0]), requires_grad=node.arguments[1] is True)


def _from_type(made: Rebuilder, node: Call) -> FileTensor:
    """Rebuild a subclass, or a tensor with attributes."""
    function, _, arguments, _ = node.arguments
    if type(arguments) is not tuple:
        raise TypeError
    return made.tensor(Call(function, arguments))


def _from_cpu(made: Rebuilder, node: Call) -> FileTensor:
    """Rebuild a tensor from a device that has no storages, such as XLA's."""
    data, dtype, device, requires_grad = node.arguments
    tensor = made.tensor(data)
    if torch_dtype(dtype) is not tensor.array.dtype or type(device) is not str:
        raise NotUnderstoodError("it was stored in another dtype than its own")
    return _with(tensor, device=device[:100], requires_grad=requires_grad is True)


def _meta(made: Rebuilder, node: Call) -> FileTensor:
    raise NotUnderstoodError("it is on the meta device, so it has no values")


def _sparse(made: Rebuilder, node: Call) -> FileTensor:
    kind, parts = node.arguments
    name = kind.arguments[0] if called(kind) == "torch.serialization._get_layout" else None
    if name == "torch.sparse_coo":
        indices, (values, size) = sparse.integers(made.held(parts[0]), 2, made.where), parts[1:3]
    elif name in ("torch.sparse_csr", "torch.sparse_csc"):
        compressed, plain, (values, size) = made.held(parts[0]), made.held(parts[1]), parts[2:4]
        indices = sparse.expand_compressed(
            compressed, plain, by_column=name.endswith("csc"), where=made.where
        )
    else:
        raise NotUnderstoodError("it is a sparse tensor in blocks")
    made.held(values)
    shape = checked_counts(size.arguments[0] if called(size) == "torch.Size" else size, "shape", made.where)
    return sparse.sparse_tensor(made.tensor(values), indices, shape, name.removeprefix("torch."), made.where)


def _jagged(made: Rebuilder, node: Call) -> FileTensor:
    given = fields(node.arguments[0])
    lengths = None if given.get("lengths") is None else made.held(given["lengths"])
    values, offsets = made.tensor(given["values"]), made.held(given["offsets"])
    tensor = sparse.jagged_tensor(values, offsets, lengths, given.get("_ragged_idx", 1), made.where)
    return _with(tensor, requires_grad=given.get("requires_grad") is True)


def _numpy_array(made: Rebuilder, node: Call) -> FileTensor:
    if type(node.state) is not tuple or len(node.state) != 5:
        raise NotUnderstoodError("it is a NumPy array in a form that numdiff does not read")
    _, shape, dtype, fortran, data = node.state
    description = numpy_description(dtype)
    if type(data) is list:
        raise NotUnderstoodError("it is a NumPy array of objects")
    return numpy_tensor(made.data(data), description, shape, fortran=fortran is True)


def _numpy_buffer(made: Rebuilder, node: Call) -> FileTensor:
    data, dtype, shape, order = node.arguments[:4]
    span, description = made.data(data), numpy_description(dtype)
    if order in ("C", "F"):
        return numpy_tensor(span, description, shape, fortran=order == "F")
    # Any other order of axes: ``shape`` is as stored, and is then transposed.
    stored, axes = numpy_tensor(span, description, shape, fortran=False), node.arguments[4]
    if sorted(checked_counts(axes, "order of axes", made.where)) != list(range(len(shape))):
        raise ValueError
    strides = tuple(stored.details["stride"][axis] for axis in axes)
    plain = Span(stored.array.source, 0, stored.array.nbytes, made.where)
    array = view(plain, stored.array.dtype, tuple(shape[axis] for axis in axes), strides)
    return FileTensor(array, {"stride": list(strides)})


def _numpy_scalar(made: Rebuilder, node: Call) -> FileTensor:
    dtype, data = node.arguments
    return numpy_tensor(made.data(data), numpy_description(dtype), (), fortran=False)


STAND_INS: dict[str, Callable[[Rebuilder, Call], FileTensor]] = {
    "torch._utils._rebuild_tensor": lambda made, node: _strided(made, node.arguments, None),
    "torch._utils._rebuild_tensor_v2": lambda made, node: _strided(
        made, node.arguments, None, _optional(node.arguments, 6)
    ),
    "torch._utils._rebuild_tensor_v3": lambda made, node: _strided(
        made, node.arguments, torch_dtype(node.arguments[6]), _optional(node.arguments, 7)
    ),
    **dict.fromkeys(_PARAMETER, _parameter),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_cpu,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_cpu,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    **dict.fromkeys(_FROM_TYPE, _from_type),
    "torch.nested._internal.nested_tensor._rebuild_njt": _jagged,
    _LOAD_FROM_BYTES: _whole_storage,
    str(PERSISTENT): _whole_storage,
    **dict.fromkeys(RECONSTRUCT, _numpy_array),
    **dict.fromkeys(SCALAR, _numpy_scalar),
    **dict.fromkeys(FROM_BUFFER, _numpy_buffer),
}
