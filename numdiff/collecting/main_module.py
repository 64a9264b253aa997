"""The program's own script or module, whose functions and operators a worker can reach only by importing it."""

import ast
import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

NOT_IMPORTABLE = "code in a script that has no __main__ guard, which a replay cannot import"


def main_name() -> str | None:
    """Return the name under which the program's script or module could be imported. It is known before that runs."""
    if sys.argv[0] == "-m":  # Python has yet to find the module, and has taken its name out of ``sys.argv``.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    stem, extension = os.path.splitext(os.path.basename(sys.argv[0]))
    return spec.name if spec else stem if extension == ".py" and stem.isidentifier() else None


def importable_name(module: str) -> str | None:
    """Return the name under which a worker can import a loaded module without running the program again."""
    if module not in ("__main__", "__mp_main__"):
        return module if module in sys.modules else None
    file = getattr(sys.modules["__main__"], "__file__", None)
    return main_name() if file and _guard_line(file) else None


@functools.cache
def _guard_line(file: str) -> int | None:
    """Return the line of a script's ``if __name__ == "__main__":``."""
    try:
        with open(file, "rb") as source:
            body = ast.parse(source.read()).body
    except (OSError, SyntaxError, ValueError):
        return None
    guards = ("__name__ == '__main__'", "'__main__' == __name__")
    return next(
        (each.lineno for each in body if isinstance(each, ast.If) and ast.unparse(each.test) in guards), None
    )


def at_main_guard(action: Callable[[], None]) -> None:
    """Call ``action`` once the script has made its definitions. Until then this thread is traced, as by a debugger."""

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_globals is not vars(sys.modules["__main__"]) or frame.f_code.co_name != "<module>":
            return None
        return on_line(frame, event, argument)

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_lineno < (_guard_line(frame.f_code.co_filename) or 0):
            return on_line
        sys.settrace(None)
        action()
        return None

    sys.settrace(on_call)
