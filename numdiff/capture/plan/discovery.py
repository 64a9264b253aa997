"""Loading the ``Kernel`` objects that the user named. This imports the user's code, so it runs in the worker."""

import functools
import hashlib
import importlib.util
import os
import random
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from numdiff.capture.devices import seed_generators
from numdiff.capture.failures import summary_of, user_frames
from numdiff.capture.kernel import Kernel
from numdiff.capture.plan.catalogue import EVERYTHING, GENERATED, built_in_names, is_built_in, plugins
from numdiff.errors import NumdiffError, unknown

_PACKAGE = str(Path(__file__).parents[2])


def load_kernels(targets: list[str]) -> dict[Kernel, str]:
    """Return each kernel, with the target that named it.

    Every target is loaded from the present working directory. If any change it, the last change stays.
    """
    kernels: dict[Kernel, str] = {}
    by_name: dict[str, Kernel] = {}
    home = left_in = os.getcwd()
    for target in targets:
        os.chdir(home)
        loaded = _load(target)
        left_in = left_in if os.getcwd() == home else os.getcwd()
        for kernel in loaded:
            if by_name.setdefault(kernel.name, kernel) is not kernel:
                first = kernels[by_name[kernel.name]]
                where = target if first == target else f"{first} and {target}"
                raise NumdiffError(f"two kernels are named {kernel.name!r}, in {where}: rename one")
            kernels.setdefault(kernel, target)
    os.chdir(left_in)
    return kernels


def code_digest(folders: list[str]) -> str | None:
    """Return a digest of the imported Python files under these folders that belong to no installed package."""
    roots = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)
    installed = tuple(
        os.path.join(os.path.realpath(each), "")
        for each in (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), _PACKAGE)
    )
    modules = (module for module in list(sys.modules.values()) if type(module) is ModuleType)
    files = {file for module in modules if isinstance(file := vars(module).get("__file__"), str)}
    real_folder = functools.cache(os.path.realpath)  # torch alone has a thousand files, in few folders.
    real = (
        os.path.realpath(file)
        if os.path.islink(file)
        else os.path.join(real_folder(os.path.dirname(file)), os.path.basename(file))
        for file in files
    )
    own = (file for file in real if file.startswith(roots) and not file.startswith(installed))
    digests = sorted(
        hashlib.sha256(Path(file).read_bytes()).digest()
        for file in own
        if file.endswith(".py") and os.path.isfile(file)
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32] if digests else None


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch. Knowing the device makes that quicker."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if device is None:
        torch.manual_seed(seed)
    else:
        seed_generators(seed, device)


def import_source(source: str) -> ModuleType:
    """Import one of the user's own files or modules, and stay in the present working directory."""
    home = os.getcwd()
    try:
        with _guard_import(source):
            return _run_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    finally:
        os.chdir(home)


def _load(target: str) -> list[Kernel]:
    if target == EVERYTHING:
        return [kernel for name in built_in_names() for kernel in _load(name)]
    source, chosen = _split(target)
    with _guard_import(source):
        found = _import(source)
    kernels = list(dict.fromkeys(_collect(vars(found) if isinstance(found, ModuleType) else [found])))
    if not kernels:
        raise NumdiffError(f"{source} has no numdiff.Kernel at its top level")
    if chosen is None:
        return kernels
    variables = vars(found).items() if isinstance(found, ModuleType) else ()
    groups = {name: held for name, value in variables if (held := list(_collect([value])))}
    groups |= {kernel.name: [kernel] for kernel in kernels}  # A kernel's name goes before a variable's.
    family = [kernel for kernel in kernels if kernel.name.startswith(f"{chosen}.")]  # As ``opinfo.linalg``.
    if chosen not in groups and family:
        return family
    if chosen not in groups:
        ending = f".{chosen.rpartition('.')[2]}"  # ``opinfo.gelu`` is meant as ``opinfo.nn.functional.gelu``.
        raise unknown("kernel", chosen, [name for name in groups if name.endswith(ending)] or groups)
    return groups[chosen]


def _split(target: str) -> tuple[str, str | None]:
    """Split a target into its source and the name that it picks, as in ``file.py:name`` and ``torch_ops.conv2d``."""
    if is_built_in(target) and "." in target:
        return target.partition(".")[0], target
    source, colon, name = target.rpartition(":")
    if colon and "/" not in name and not Path(target).exists():
        return source.removesuffix(":"), name
    return target, None


def _collect(holder: Any, depth: int = 0) -> Iterator[Kernel]:
    for value in list(holder.values() if isinstance(holder, Mapping) else holder):
        if isinstance(value, Kernel):
            yield value
        elif depth == 0 and type(value) in (list, tuple, dict):
            yield from _collect(value, 1)


@contextmanager
def _guard_import(source: str) -> Iterator[None]:
    seed_everything(0)  # A module that is made at import gets the same weights in every capture.
    # No bytecode is left behind: Python trusts it after an edit of equal size within the same second.
    writes, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    except NumdiffError:
        raise
    except (Exception, SystemExit) as error:
        frames = user_frames(error)
        where = f" ({frames[-1].partition(': ')[0]})" if frames else ""
        raise NumdiffError(f"cannot load {source}: {summary_of(error)}{where}") from None
    finally:
        sys.dont_write_bytecode = writes


def _import(source: str) -> Any:
    if is_built_in(source):
        return importlib.import_module(f"numdiff.kernels.{source}")
    if source.endswith(".py") or not all(part.isidentifier() for part in source.replace("-", "_").split(".")):
        return _run_file(Path(source))
    if source in plugins():
        return plugins()[source].load()
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        raise unknown(
            "kernel or module", source, [*built_in_names(), *GENERATED, *plugins(), EVERYTHING]
        ) from None


def _run_file(path: Path) -> ModuleType:
    if path.is_dir():
        raise NumdiffError(f"{path} is a folder: name the .py files in it")
    if not path.is_file():
        raise unknown("file", str(path), map(str, path.parent.glob("*.py")))
    path = path.resolve()
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get("__file__") == str(path):
            return module
    name = path.stem if path.stem.isidentifier() else "kernels"
    while name in sys.modules or _keep_installed(name, path):
        name += "_"
    sys.path.insert(0, str(path.parent))  # As for a script: it can import the files beside it.
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _keep_installed(name: str, file: Path) -> bool:
    """Return whether an installed package has this name. If so, imports go on finding it, and not the file."""
    search_path, own = sys.path, (file.parent, Path.cwd())
    sys.path = [entry for entry in search_path if Path(entry).resolve() not in own]
    try:
        spec = importlib.util.find_spec(name)
    finally:
        sys.path = search_path
    if spec is None or not spec.has_location or spec.origin == str(file):
        return False
    sys.meta_path.insert(0, _PackageFinder(spec))
    return True


class _PackageFinder:
    """Finds one package, whatever comes before it on the search path."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return self._spec if name == self._spec.name else None
