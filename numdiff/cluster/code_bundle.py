"""Collecting the user's files for a Ray job: those named, what they import from nearby, and the files they name.

Nothing is imported to find them. What is installed, and what is imported under a computed name, stays behind.
"""

import ast
import os
from collections.abc import Iterator
from pathlib import Path

from numdiff.capture.plan.catalogue import is_built_in
from numdiff.errors import NumdiffError
from numdiff.snapshot.manifest import MANIFEST

MAX_BYTES = 512 << 20

_OWN_PACKAGE = Path(__file__).parents[1].resolve()


def bundle_code(targets: list[str]) -> dict[str, bytes]:
    """Return the contents of the files to send, by absolute path."""
    files: dict[str, bytes] = {}
    sources = [_source(target) for target in targets if not is_built_in(target)]
    named = [Path(os.path.abspath(source)) for source in sources if os.path.isfile(source)]
    roots = [*dict.fromkeys(file.resolve().parent for file in named), Path.cwd()]
    waiting = [*named, *(file for source in sources for file in _module_files(source, roots))]
    room = MAX_BYTES
    while waiting:
        file = waiting.pop()
        if str(file) in files:
            continue
        room -= file.stat().st_size
        if room < 0:
            raise NumdiffError(
                f"with {file}, the kernels' files exceed the {MAX_BYTES >> 20} MiB that --ray sends to each "
                "node: install them there, and name the module"
            )
        files[str(file)] = file.read_bytes()
        if file.suffix == ".py" or file in named:
            waiting += _needed_by(file.resolve() if file in named else file, files[str(file)], roots)
    # A link arrives as a copy, so what lies beside its target must arrive beside the copy.
    homes = {file.resolve().parent: file.parent for file in named}
    return files | {
        str(home / Path(path).relative_to(real)): data
        for real, home in homes.items()
        for path, data in files.items()
        if Path(path).is_relative_to(real)
    }


def _source(target: str) -> str:
    """Return a target without the kernel name that ``file.py:name`` adds."""
    return target if os.path.exists(target) or ":" not in target else target.rpartition(":")[0].rstrip(":")


def _needed_by(file: Path, source: bytes, roots: list[Path]) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):  # The worker will say what is wrong with it.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (found for alias in node.names for found in _module_files(alias.name, roots))
        elif isinstance(node, ast.ImportFrom):
            near = list(file.parents[node.level - 1 : node.level]) if node.level else roots
            for alias in node.names:
                yield from _module_files(".".join(filter(None, (node.module, alias.name))), near)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _named_files(node.value, [file.parent, Path.cwd()])


def _module_files(name: str, roots: list[Path]) -> Iterator[Path]:
    """Yield the files of a module and of the packages above it. A package is sent whole, with its data and
    extensions.
    """
    parts = name.split(".")
    for root in roots if all(part.isidentifier() for part in parts) else ():
        for depth in range(1, len(parts) + 1):
            path = root.joinpath(*parts[:depth])
            yield from (
                each for each in (path.with_suffix(".py"), *_extensions(path)) if os.path.isfile(each)
            )
            if os.path.isfile(path / "__init__.py"):
                yield from () if path.resolve() == _OWN_PACKAGE else _package_files(path)
                break


def _extensions(path: Path) -> list[Path]:
    from importlib.machinery import EXTENSION_SUFFIXES

    return [path.with_name(path.name + suffix) for suffix in EXTENSION_SUFFIXES]


def _package_files(package: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(package):
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__pycache__")) and not os.path.exists(Path(parent, name, MANIFEST))
        ]
        files = (Path(parent, name) for name in names if not name.startswith("."))
        yield from filter(os.path.isfile, files)


def _named_files(text: str, folders: list[Path]) -> Iterator[Path]:
    """Yield the file that a text names by a relative path, as ``"weights.pt"`` does in ``folder / "weights.pt"``."""
    if "." in text.strip(".") and not os.path.isabs(text):
        yield from (Path(os.path.abspath(each / text)) for each in folders if os.path.isfile(each / text))
