"""Reading the names of functions and operators that the user gives. This works without torch."""

import os
from dataclasses import dataclass

from numdiff.errors import NumdiffError
from numdiff.snapshot.ids import glob_matches, is_glob

_FORM = "MODULE:NAME, such as mylib.ops:softmax or 'mylib.ops:*'"


@dataclass(frozen=True)
class CodeTarget:
    """Code that the command line names: ``MODULE``, ``MODULE:NAME``, or ``MODULE:NAME=MODULE:TWIN``."""

    source: str  # A module, a glob over one package's modules, or a file.
    name: str | None = None  # A glob over its functions. Without one, it is only imported, for its operators.
    twin: "CodeTarget | None" = None  # A name of ``*`` stands for the function's own.

    @property
    def module(self) -> str:
        """The module's name in ids. A file goes by its stem."""
        return os.path.basename(self.source)[:-3] if self.source.endswith(".py") else self.source

    def picks_module(self, module: str) -> bool:
        """Return whether a module is named. No glob picks a package's ``__main__``, which is a program."""
        return module == self.module or (glob_matches(self.module, module) and "__main__" not in module)

    def picks(self, function: str) -> bool:
        """Return whether the function ``MODULE:NAME`` is named. A wildcard does not match a leading underscore."""
        module, _, name = function.partition(":")
        if self.name is None or (name.startswith("_") and not self.name.startswith("_")):
            return False
        return self.picks_module(module) and glob_matches(self.name, name)


def is_function(kernel: str) -> bool:
    """Return whether a collected kernel is a function, ``mylib.ops:softmax``, and not an operator, ``aten.mm``."""
    return ":" in kernel


def parse_target(text: str) -> CodeTarget:
    """Parse a target, with or without a function's name."""
    own, equals, other = (part.strip() for part in text.partition("="))
    source, colon, name = own.rpartition(":") if ":" in own else (own, "", "")
    target = CodeTarget(source, name if colon else None, parse_target(other) if equals else None)
    words = [*([] if source.endswith(".py") else source.split(".")), *(name.split(".") if colon else [])]
    if not all(word.replace("*", "_").replace("?", "_").isidentifier() for word in words):
        raise NumdiffError(f"{text!r} is not {_FORM}")
    if is_glob(source if source.endswith(".py") else source.partition(".")[0]):
        raise NumdiffError(f"{text!r} must name its package or file in full, as in 'mylib.*:*'")
    twin = target.twin
    if twin and (
        not colon or not twin.name or twin.twin or is_glob(twin.source + twin.name.replace("*", "", 1))
    ):
        raise NumdiffError(f"{text!r} does not name a twin: write mylib.ops:softmax=mylib.plain:softmax")
    return target


def checked_functions(texts: list[str] | None) -> list[str]:
    """Return the values of ``--function``, each of which must name functions."""
    for text in texts or ():
        if parse_target(text).name is None:
            raise NumdiffError(f"--function takes {_FORM}, not {text!r}")
    return [text.strip() for text in texts or ()]


def picks_operator(glob: str, kernel: str) -> bool:
    """Return whether a value of ``--ops`` picks a kernel such as ``aten.add.Tensor``.

    The namespace and the overload may be left off, and the namespace may end in ``::``.
    """
    glob = glob.removeprefix("torch.ops.").replace("::", ".").removesuffix(".default")
    parts = kernel.split(".")
    return any(glob_matches(glob, ".".join(parts[start:stop])) for start in (0, 1) for stop in (2, 3))
