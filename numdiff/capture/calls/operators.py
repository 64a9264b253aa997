"""Telling the operators that compute from all others. Only those are collected, and only those are replayed."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from numdiff.compat import torch_dispatcher

# These copy, fill or allocate. Views are known by their schemas.
_COPIES = re.compile(
    r"(_foreach_)?(clone|copy|zero|fill)_?|\w+_like|new_\w+|_new_zeros\w+|_to_copy|_copy_from\w*|_unsafe_view"
    r"|unsafe_split\w*|cat|stack|repeat|flip|roll|constant_pad_nd|(slice|select|diagonal)_(backward|scatter)"
    r"|(?!index_)\w+_copy|as_strided\w*|(resize|resize_as|set|detach|t|transpose|squeeze|unsqueeze)_"
    r"|_?pin_memory|_lazy_clone|_reshape_alias"
)
# Each of these picks one of several private operators, whose arguments and unused results change from version to
# version. So they are collected whole, and their cases run those operators forward and backward.
_WHOLE = (
    *("scaled_dot_product_attention", "batch_norm", "instance_norm", "embedding_bag", "ctc_loss"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
)
_PARTS_OF_WHOLE = re.compile(
    r"\w*(scaled_dot_product|flash_attention|efficient_attention|rnn|batch_norm|embedding_bag|ctc_loss)\w*backward\w*"
)
NOT_COMPUTING = "views, copies and other operators that compute no tensor from tensors"
DROPOUT_ARGUMENTS = ("dropout_p", "dropout")  # Of those that are collected whole.

_definers: dict[
    str, str
] = {}  # The module whose import defined each operator, by its name without the overload.


def kernel_name(schema: Any) -> str:
    """Return an operator's name in ids, such as ``aten.mm`` or ``aten.add.Tensor``."""
    return ".".join(filter(None, [*schema.name.split("::"), schema.overload_name]))


def is_whole(schema: Any) -> bool:
    """Return whether an operator is collected in place of the operators that it calls."""
    return schema.name.startswith("aten::") and schema.name.removeprefix("aten::") in _WHOLE


def written_arguments(schema: Any) -> list[str]:
    """Return the names of the arguments that an operator declares that it changes."""
    return [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]


def only_moves_data(schema: Any) -> bool:
    """Return whether an ATen operator is a view or a copy, or takes no tensor to compute from."""
    is_view = any(each.alias_info and not each.alias_info.is_write for each in schema.returns)
    return (
        is_view or bool(_COPIES.fullmatch(schema.name.removeprefix("aten::"))) or not _takes_tensors(schema)
    )


def _takes_tensors(schema: Any) -> bool:
    return any("Tensor" in str(each.type) and not each.is_out for each in schema.arguments)


def why_not_replayed(operator: Any) -> str | None:
    """Return what kind of operator this is if it must not be replayed, as a plural, or None if it may be."""
    schema = torch_dispatcher.schema_of(operator)
    namespace, _, name = schema.name.partition("::")
    gives_tensors = written_arguments(schema) or any("Tensor" in str(each.type) for each in schema.returns)
    if not gives_tensors or not _takes_tensors(schema) or (namespace == "aten" and only_moves_data(schema)):
        return NOT_COMPUTING
    if namespace != "aten" and (definer_of(schema.name) or "").partition(".")[0] == "torch":
        return "PyTorch's operators outside ATen, such as collectives"
    if torch.Tag.nondeterministic_seeded in operator.tags and not is_whole(schema):
        return "random operators"
    if namespace == "aten" and _PARTS_OF_WHOLE.fullmatch(name):
        return "backward operators that the forward operator's case runs"
    return None


def definer_of(name: str) -> str | None:
    """Return the module that defined an operator such as ``mylib::scale``, or None if that was not seen."""
    return _definers.get(name)


@functools.cache
def track_definitions() -> None:
    """Note which module defines each operator. Those that exist at the first call count as torch's."""
    _claim_new_operators("torch")
    define, load = torch.library.Library.define, torch.ops.load_library

    @functools.wraps(define)
    def tracked_define(library: Any, *args: Any, **kwargs: Any) -> Any:
        name = define(library, *args, **kwargs)
        _definers[f"{library.ns}::{name.rpartition('::')[2].partition('.')[0]}"] = _importing_module()
        return name

    @functools.wraps(load)
    def tracked_load(*args: Any, **kwargs: Any) -> None:
        load(*args, **kwargs)
        _claim_new_operators(_importing_module())

    replacements: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.library.Library, "define", tracked_define),
        (torch.ops, "load_library", tracked_load),
    ]
    for owner, attribute, replacement in replacements:
        setattr(owner, attribute, replacement)


def _claim_new_operators(module: str) -> None:
    for name in torch_dispatcher.operator_names():
        _definers.setdefault(name.partition(".")[0], module)


def _importing_module() -> str:
    """Return the innermost module that is being imported, or the program's ``__main__``."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return "__main__" if frame is None else str(frame.f_globals.get("__name__"))
