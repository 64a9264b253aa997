"""``torch.compile`` as a backend that cannot turn into eager unnoticed."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from numdiff.errors import NumdiffError


def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """``torch.compile(function, fullgraph=True, dynamic=False)``, raising where torch would run eager.

    Nothing is compiled, nor the compiler imported, before the first call. ``options`` go to
    ``torch.compile``. A module's parameters are still captured.

    >>> backends = {"eager": rms_norm, "compile": numdiff.compiled(rms_norm)}
    """

    @functools.cache
    def build() -> Any:
        return torch.compile(function, **{"fullgraph": True, "dynamic": False, **options})

    def call(*args: Any, **kwargs: Any) -> Any:
        if build() is function or torch._dynamo.config.disable:
            raise NumdiffError(
                "torch.compile is switched off: unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE"
            )
        with torch._dynamo.config.patch(suppress_errors=False):
            return build()(*args, **kwargs)

    return functools.update_wrapper(call, function, updated=())


def reset_compiler() -> None:
    """Forget compiled graphs, so that no case depends on those before it.

    Otherwise the second shape compiles a dynamic graph, and the ninth runs eager with only a log line.
    """
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()
