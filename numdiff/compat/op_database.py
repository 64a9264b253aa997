"""Reading ``op_db``, the operator database that torch ships with its own tests.

This imports little of numdiff, since a script that reproduces a finding carries a copy of it.
"""

import importlib.util
import sys
import unittest
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from numdiff.errors import IncompatibleError

_DATABASE = "torch.testing._internal.common_methods_invocations"


def operator_entries() -> list[Any]:
    """Return the ``OpInfo`` of each operator. Unlike in torch's tests, a random one does not seed the generator."""
    # The import would forbid, for the whole process, assignments such as ``torch.backends.cudnn.benchmark = True``.
    with _expecttest(), mock.patch("torch.backends.disable_global_flags"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        database = importlib.import_module(_DATABASE)
    if not hasattr(database, "op_db"):
        raise IncompatibleError("torch", str(torch.__version__), f"{_DATABASE}.op_db")
    vars(database)["wrapper_set_seed"] = _call
    return list(database.op_db)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@contextmanager
def _expecttest() -> Iterator[None]:
    """Stand in for expecttest where it is not installed. It is only the base class of torch's ``TestCase``."""
    if importlib.util.find_spec("expecttest"):
        yield
        return
    module = sys.modules["expecttest"] = ModuleType("expecttest")
    vars(module).update(TestCase=unittest.TestCase, ACCEPT=False)
    try:
        yield
    finally:
        del sys.modules["expecttest"]


def is_untraceable(error: Exception) -> bool:
    """Return whether ``torch.compile`` declined to trace a function. Any other error is a fault of the compiler."""
    from torch._dynamo.exc import Unsupported, UserError

    return isinstance(error, Unsupported | UserError)
