"""Reaching each of a process's threads, since only a thread itself can have its operators watched.

The thread that imports torch does that, and so does each that starts later. Only a trace function could reach one that
was running by then. That would displace a debugger and slow the whole program down, so it is named as left out.
"""

import _thread
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from numdiff.text import listed

_UNREACHED = (
    "any operators of {}, which was running on another thread when torch was imported: "
    "import torch before the program starts threads"
)
_STARTERS = ("start_new_thread", "start_new", "start_joinable_thread")
_PLUMBING = (__name__, "threading", "concurrent.futures.thread")
# These libraries' threads only pass messages on or keep time. execnet's is in each worker of pytest-xdist.
_NEVER_COMPUTING = {
    ("execnet.gateway_base", "_thread_receiver"),
    ("multiprocessing.queues", "_feed"),
    ("tqdm._monitor", "run"),
}
_NAMED = 3


class ThreadReach:
    """Runs an action on each thread. Make it before the program runs, which may bind the functions of ``_thread``."""

    def __init__(self) -> None:
        self._action: Callable[[], None] = lambda: None
        starters = [getattr(_thread, name) for name in _STARTERS if hasattr(_thread, name)]
        for module in (_thread, threading):
            for name, value in list(vars(module).items()):
                if any(value is each for each in starters):
                    setattr(module, name, self._starting_with_action(value))

    def run_on_each(self, action: Callable[[], None]) -> str | None:
        """Run the action on this thread, and on each that starts later. Return a sentence on any others."""
        self._action = action
        action()
        main, unreached = threading.main_thread().ident, []
        for thread, top in sys._current_frames().items():
            places = [_place(frame) for frame, _ in traceback.walk_stack(top)]
            if thread != threading.get_ident() and not _NEVER_COMPUTING.intersection(places):
                outermost = next((each for each in reversed(places) if each[0] not in _PLUMBING), places[0])
                unreached.append("the main program" if thread == main else ".".join(outermost))
        return _UNREACHED.format(listed(sorted(set(unreached)), _NAMED)) if unreached else None

    def _starting_with_action(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def start_thread(function: Any, *args: Any, **kwargs: Any) -> Any:
            def run(*args: Any, **kwargs: Any) -> Any:
                self._action()
                return function(*args, **kwargs)

            return start(run if callable(function) else function, *args, **kwargs)

        return functools.wraps(start)(start_thread)


def _place(frame: FrameType) -> tuple[str, str]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name
