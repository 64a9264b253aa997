"""Reaching each of a process's threads, since only a thread itself can have its operators watched.

A thread that starts after the import of torch does that first. Of those that ran before, the main thread does it when
it next runs, and a ``ThreadPoolExecutor``'s before their next task. Only a trace function could reach any other. That
would displace a debugger and slow the whole program down, so such a thread is named as left out.
"""

import _thread
import dis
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
_POOL = "concurrent.futures.thread"
_PLUMBING = (__name__, "threading", _POOL)
# These libraries' threads only pass messages on or keep time. execnet's is in each worker of pytest-xdist.
_NEVER_COMPUTING = {
    ("execnet.gateway_base", "_thread_receiver"),
    ("multiprocessing.queues", "_feed"),
    ("tqdm._monitor", "run"),
}
# When these instructions have waited, as for a lock, Python goes on without making its pending calls.
_DEFERRING = ("BEFORE_WITH", "SETUP_WITH", "FOR_ITER")
_NAMED = 3


class ThreadReach:
    """Runs an action on each thread. Make it before the program runs, which may bind the functions of ``_thread``."""

    def __init__(self) -> None:
        self._action: Callable[[], None] = lambda: None
        self._pending: Any = None
        starters = [getattr(_thread, name) for name in _STARTERS if hasattr(_thread, name)]
        for module in (_thread, threading):
            for name, value in list(vars(module).items()):
                if any(value is each for each in starters):
                    setattr(module, name, self._starting_with_action(value))

    def run_on_each(self, action: Callable[[], None]) -> str | None:
        """Run the action on this thread, and on every other before it goes on. Return a sentence on those out of reach.

        The action may run several times on a thread.
        """
        self._action = action
        action()
        main = threading.main_thread().ident
        main_is_told = threading.get_ident() != main and self._tell_main_thread()
        if _POOL in sys.modules:
            self._tell_pools()
        unreached = []
        for thread, top in sys._current_frames().items():
            places = [_place(frame) for frame, _ in traceback.walk_stack(top)]
            is_reached = (
                thread == threading.get_ident()
                or (thread == main and main_is_told and not _defers_pending_calls(top))
                or places[0] == (_POOL, "_worker")  # It is between two tasks.
            )
            if not is_reached and not _NEVER_COMPUTING.intersection(places):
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

    def _tell_main_thread(self) -> bool:
        """Have Python run the action on the main thread, as it would a signal's handler. Return whether it will."""
        import ctypes

        self._pending = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(lambda _: self._action() or 0)
        return bool(ctypes.pythonapi.Py_AddPendingCall(self._pending, None) == 0)

    def _tell_pools(self) -> None:
        from concurrent.futures import Future

        set_running = Future.set_running_or_notify_cancel

        @functools.wraps(set_running)
        def begin_task(future: Any) -> bool:
            self._action()
            return set_running(future)

        Future.set_running_or_notify_cancel = begin_task  # type: ignore


def _place(frame: FrameType) -> tuple[str, str]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _defers_pending_calls(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in _DEFERRING
