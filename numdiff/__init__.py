"""Numeric regression diffing for PyTorch and Triton kernels.

The names in ``__all__`` are the public API. Every submodule is private and may change in any release.
Names are imported on first use, so that comparing never imports torch.

PYTEST_DONT_REWRITE: under ``numdiff run`` this package is imported before pytest, which would otherwise warn of that.
"""

from importlib import import_module

__version__ = "0.1.0"

TYPE_CHECKING = False  # Spares every command the import of ``typing``.
if TYPE_CHECKING:
    from numdiff.api.equivalence import assert_equivalent
    from numdiff.api.gating import release
    from numdiff.api.models import dump, record
    from numdiff.api.snapshots import compare, render, verify
    from numdiff.api.tensors import assert_close
    from numdiff.capture.kernel import Kernel, Skip, compiled
    from numdiff.capture.rng import Rng
    from numdiff.errors import NumdiffError
    from numdiff.judge.results import Comparison, Finding
    from numdiff.rule import Rule

__all__ = [
    "Comparison",
    "Finding",
    "Kernel",
    "NumdiffError",
    "Rng",
    "Rule",
    "Skip",
    "assert_close",
    "assert_equivalent",
    "compare",
    "compiled",
    "dump",
    "record",
    "release",
    "render",
    "verify",
]

_HOMES = {
    "Comparison": "judge.results",
    "Finding": "judge.results",
    "Kernel": "capture.kernel",
    "NumdiffError": "errors",
    "Rng": "capture.rng",
    "Rule": "rule",
    "Skip": "capture.kernel",
    "assert_close": "api.tensors",
    "assert_equivalent": "api.equivalence",
    "compare": "api.snapshots",
    "compiled": "capture.kernel",
    "dump": "api.models",
    "record": "api.models",
    "release": "api.gating",
    "render": "api.snapshots",
    "verify": "api.snapshots",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'numdiff' has no attribute {name!r}")
    return getattr(import_module(f"numdiff.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
