"""The private names of torch that recording and setting the environment use."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from numdiff.compat.torch_private import _get

INDUCTOR_AUTOTUNER_MODULE = "torch._inductor.runtime.triton_heuristics"

_CONFIG_MODULES = {
    "inductor": "torch._inductor.config",
    "dynamo": "torch._dynamo.config",
    "functorch": "torch._functorch.config",
    "compiler": "torch.compiler.config",
}


def unfrozen_flags() -> AbstractContextManager[None]:
    """Return a context in which ``torch.backends`` can be set, even after torch's test suite has frozen it."""
    return _get(torch, "backends.__allow_nonbracketed_mutation")()


def compiler_settings() -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the value and the starting value of each setting of ``torch.compile`` that may have changed.

    The starting value allows for environment variables. A module that is not loaded has no changed settings.
    """
    for prefix, name in _CONFIG_MODULES.items():
        if (module := sys.modules.get(name)) is not None:
            unset = _get(torch, "utils._config_module._UNSET_SENTINEL")
            for key, value in _get(module, "_get_dict")(skip_default=True).items():
                entry = _get(module, "_config")[key]
                starts = (_get(entry, field) for field in ("env_value_force", "env_value_default", "default"))
                yield f"{prefix}.{key}", value, next(each for each in starts if each is not unset)
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is not None:
        yield "dynamo.stance", _get(frames, "_stance.stance"), "default"


def inductor_autotuner_class() -> Any:
    """Return the class whose ``bench`` times one configuration of a kernel that Inductor launches."""
    _get(sys.modules[INDUCTOR_AUTOTUNER_MODULE], "CachingAutotuner.bench")
    return sys.modules[INDUCTOR_AUTOTUNER_MODULE].CachingAutotuner


def generated_source(graph: Any) -> str:
    """Return the module that Inductor generated for a compiled graph."""
    return _get(graph, "source_code")


def tuned_settings(kernel: Any) -> dict[str, Any]:
    """Return the configuration that Inductor has settled on for a Triton kernel, or {} for anything else."""
    if INDUCTOR_AUTOTUNER_MODULE not in sys.modules or not isinstance(kernel, inductor_autotuner_class()):
        return {}
    if len(launchers := _get(kernel, "launchers")) != 1:  # It has not run yet.
        return {}
    options = {option: _get(launchers[0], f"config.{option}") for option in ("num_warps", "num_stages")}
    return {**_get(launchers[0], "config.kwargs"), **options}
