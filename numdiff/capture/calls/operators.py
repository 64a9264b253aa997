"""Telling the operators that compute from all others. Only those are collected, and only those are replayed."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable
from importlib.machinery import ExtensionFileLoader
from operator import attrgetter
from typing import Any

import torch

from numdiff.compat import torch_dispatcher

# These copy, fill, allocate or keep count. Views are known by their schemas.
_COPIES = re.compile(
    r"(_foreach_)?(clone|copy|zero|fill)_?|\w+_like|new_\w+|_new_zeros\w+|_to_copy|_copy_from\w*|_unsafe_view"
    r"|unsafe_split\w*|cat|stack|repeat|flip|roll|constant_pad_nd|(slice|select|diagonal)_(backward|scatter)"
    r"|(?!index_)\w+_copy|as_strided\w*|(resize|resize_as|set|detach|t|transpose|squeeze|unsqueeze)_"
    r"|_?pin_memory|_lazy_clone|_reshape_alias|_amp_update_scale_?"
)
# Each of these picks one of several private operators, whose arguments and unused results change from version to
# version. So they are collected whole, and their cases run those operators forward and backward.
_WHOLE = (
    *("scaled_dot_product_attention", "batch_norm", "instance_norm", "embedding_bag", "ctc_loss"),
    *(
        "lstm",
        "gru",
        "rnn_tanh",
        "rnn_relu",
        "linalg_solve",
        "linalg_solve_ex",
        "linalg_det",
        "linalg_slogdet",
    ),
)
_PARTS_OF_WHOLE = re.compile(
    r"\w*(scaled_dot_product|flash_attention|efficient_attention|rnn|batch_norm|embedding_bag|ctc_loss)\w*backward\w*"
)
_ELEMENTWISE_LISTS = re.compile(r"aten::_foreach_(?!norm|powsum|mm)")
# The one result to keep. The others are scratch space, or vectors whose signs any version may choose anew.
ONLY_RESULTS = {
    "aten.embedding_bag": 0,
    "aten.embedding_bag.padding_idx": 0,
    "aten._linalg_svd": 1,
    "aten._linalg_eigh": 0,
    "aten.linalg_eig": 0,
}
NOT_COMPUTING = "views, copies and other operators that compute no tensor from tensors"
IN_FORWARD_CASE = "backward operators that the forward operator's case runs"
DROPOUT_ARGUMENTS = ("dropout_p", "dropout")  # Of those that are collected whole.

# The module whose import defined each operator, by its name without the overload.
_definers: dict[str, str] = {}


def kernel_name(name: str) -> str:
    """Return the name in ids, such as ``aten.add.Tensor``, of an operator such as ``aten::add.Tensor``."""
    return name.replace("::", ".")


def operator_finder(kernel: str) -> Callable[[], Any]:
    """Return a function that finds a kernel's operator in ``torch.ops``. A library may define its operator anew."""
    return functools.partial(attrgetter(kernel + ".default" * (kernel.count(".") == 1)), torch.ops)


def is_whole(schema: Any) -> bool:
    """Return whether an operator is collected in place of the operators that it calls."""
    return schema.name.startswith("aten::") and schema.name.removeprefix("aten::") in _WHOLE


def is_elementwise(operator: Any) -> bool:
    """Return whether an operator treats each element alone, so that its rounding hardly depends on the shapes."""
    return torch.Tag.pointwise in operator.tags or bool(_ELEMENTWISE_LISTS.match(operator.name()))


def written_arguments(schema: Any) -> list[str]:
    """Return the names of the arguments that an operator declares that it changes."""
    return [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]


def only_moves_data(schema: Any) -> bool:
    """Return whether an ATen operator is a view or a copy, or takes no tensor to compute from."""
    is_view = any(each.alias_info and not each.alias_info.is_write for each in schema.returns)
    return (
        is_view or bool(_COPIES.fullmatch(schema.name.removeprefix("aten::"))) or not _takes_tensors(schema)
    )


def gives_tensors(schema: Any) -> bool:
    """Return whether an operator returns a tensor or changes one."""
    return bool(written_arguments(schema)) or any("Tensor" in str(each.type) for each in schema.returns)


def _takes_tensors(schema: Any) -> bool:
    return any("Tensor" in str(each.type) and not each.is_out for each in schema.arguments)


def why_not_replayed(operator: Any) -> str | None:
    """Return what kind of operator this is if it must not be replayed, as a plural, or None if it may be."""
    schema = torch_dispatcher.schema_of(operator)
    namespace, _, name = schema.name.partition("::")
    computes = _takes_tensors(schema) and gives_tensors(schema)
    if not computes or (namespace == "aten" and only_moves_data(schema)):
        return NOT_COMPUTING
    if is_internal(schema.name):
        return "PyTorch's operators outside ATen, such as collectives"
    if namespace == "aten" and _PARTS_OF_WHOLE.fullmatch(name):
        return IN_FORWARD_CASE
    if torch.Tag.nondeterministic_seeded in operator.tags and not is_whole(schema):
        return "random operators"
    return None


def is_internal(name: str) -> bool:
    """Return whether an operator is PyTorch's but not ATen's. Its collectives and profiler's operators are such."""
    return not name.startswith("aten::") and definer_of(name).partition(".")[0] == "torch"


def definer_of(name: str) -> str:
    """Return the module that defined an operator such as ``mylib::scale``. If that was not seen, it is torch."""
    return _definers.get(name.partition(".")[0], "torch")


def track_definitions(on_new: Callable[[str], None] = lambda name: None) -> None:
    """Note which module defines each operator. Those that exist now count as torch's.

    ``on_new`` is given the full name of each operator, such as ``aten::add.Tensor``, now or when it is defined.
    """
    known: set[str] = set()

    def claim(names: Iterable[str], module: str) -> None:
        for name in names:
            if name not in known:
                known.add(name)
                _definers.setdefault(name.partition(".")[0], module)
                on_new(name)

    define = torch.library.Library.define

    @functools.wraps(define)
    def tracked_define(library: Any, schema: str, *args: Any, **kwargs: Any) -> Any:
        result = define(library, schema, *args, **kwargs)
        name = schema.partition("(")[0].rpartition("::")[2].strip()
        claim([f"{library.ns}::{name}"], _importing_module())
        return result

    def tracked(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def tracked_load(*args: Any, **kwargs: Any) -> Any:
            result = load(*args, **kwargs)
            claim(torch_dispatcher.operator_names(), _importing_module())
            return result

        return tracked_load

    claim(torch_dispatcher.operator_names(), "torch")
    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.library.Library, "define", tracked_define),
        # A compiled library defines its operators as it is loaded.
        (torch.ops, "load_library", tracked(torch.ops.load_library)),
        (ExtensionFileLoader, "create_module", tracked(ExtensionFileLoader.create_module)),
    ]
    for owner, attribute, replacement in replacements:
        setattr(owner, attribute, replacement)


def _importing_module() -> str:
    """Return the innermost module that is being imported, or the program's ``__main__``."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return "__main__" if frame is None else str(frame.f_globals.get("__name__"))
