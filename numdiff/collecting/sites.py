"""Finding the lines of a program from which a call was made."""

import functools
import inspect
import linecache
import os
import sys
import sysconfig
import threading
from types import FrameType
from typing import Literal

import torch

from numdiff.compat import torch_private
from numdiff.text import truncate

Owner = Literal["observer", "framework", "library", "user"]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_COLLECTOR = (os.path.dirname(__file__) + os.sep, os.path.join(_PACKAGE, "compat", ""))
_FRAMEWORK = (os.path.dirname(torch.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep, "<")
_TORCH_OBSERVERS = tuple(_FRAMEWORK[0] + each for each in ("_tensor_str.py", "testing/_comparison.py"))
_SITES = ("site-packages", "dist-packages")
_HOME = os.path.join(os.getcwd(), "")
_LINE_WIDTH = 120


def calling_frames() -> list[FrameType] | None:
    """Return the innermost frame of the user's code, and then a library's if that is further in.

    Return None if the call only looks at the program's values, as printing, ``assert_close`` and ``numdiff.record``
    do, or if torch makes it while it imports a module of its own. For autograd's thread on a GPU, the user's frame is
    that of the main thread, which waits in ``backward``.
    """
    frames = _frames_from(inspect.currentframe())
    if frames is None or torch_private.current_backward_pass() == -1:
        return frames
    if frames and _owner(frames[0].f_code.co_filename) == "user":
        return frames
    waiting = _frames_from(sys._current_frames().get(threading.main_thread().ident or 0))
    return waiting and list(dict.fromkeys([waiting[0], *(frames or waiting)]))


def _frames_from(frame: FrameType | None) -> list[FrameType] | None:
    found: list[FrameType] = []
    while frame is not None:
        owner = _owner(frame.f_code.co_filename)
        if owner == "user":
            return [frame, *found]
        if (owner == "observer" and not found) or _is_importing_torch(frame):
            return None
        if owner == "library" and not found:
            found.append(frame)
        frame = frame.f_back
    return found


def _is_importing_torch(frame: FrameType) -> bool:
    is_top_level = frame.f_code.co_name == "<module>"
    return is_top_level and str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


@functools.cache
def _owner(file: str) -> Owner:
    """Return whose code a file is. The user's lies below the working directory or beside the script."""
    is_installed = any(site in file for site in _SITES)
    if file.startswith(_TORCH_OBSERVERS):
        return "observer"
    if file.startswith((*_COLLECTOR, _FRAMEWORK[0])) or (file.startswith(_FRAMEWORK) and not is_installed):
        return "framework"
    if file.startswith(_PACKAGE):
        return "observer"
    script = getattr(sys.modules.get("__main__"), "__file__", None) or _HOME
    homes = (_HOME, os.path.join(os.path.dirname(os.path.abspath(script)), ""))
    return "user" if os.path.abspath(file).startswith(homes) and not is_installed else "library"


def site_text(frame: FrameType, *, quoting: bool) -> str:
    """Return a text such as ``train.py:31: loss.backward()``. It has no absolute path, since snapshots get shared."""
    file = os.path.abspath(frame.f_code.co_filename)
    roots = (
        [_HOME]
        if _owner(frame.f_code.co_filename) == "user"
        else [os.path.join(each, "") for each in sys.path]
    )
    root = max((each for each in roots if file.startswith(each)), key=len, default=os.path.dirname(file))
    place = f"{os.path.relpath(file, root)}:{frame.f_lineno}"
    line = linecache.getline(file, frame.f_lineno or 0).strip() if quoting else ""
    return f"{place}: {truncate(line, _LINE_WIDTH)}" if line else place
