"""Watching a program's processes through ``/proc``, to name those whose calls are not collected.

The collector reaches a process through its environment, which a shell script or ``exec`` may change in any way. So
nothing here predicts what a command will do. It looks at which processes have loaded torch, and have no collector.
"""

import contextlib
import ctypes
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from numdiff.capture.driver.process import PACKAGE_VARIABLE
from numdiff.collecting.reach import is_marked
from numdiff.text import listed, truncate

PAUSE = (
    0.1  # Seconds between looks. Importing torch goes on for several times that after its library is loaded.
)

_UNREACHED = (
    "the calls of {}, which loaded torch without the collector: "
    f"a child process must inherit {PACKAGE_VARIABLE} and PYTHONPATH, as in PYTHONPATH=.:$PYTHONPATH, "
    "and run Python 3.10 or later without -I, -E or -S"
)
_UNREADABLE = "any calls of {}, which numdiff may not inspect: run it as the same user as the program"
_OUTLIVING = "any later calls of {}, which outlived the program: make the program wait for its children"
_UNWATCHED = (
    "any child process that did not inherit PYTHONPATH: this system does not let numdiff watch for those"
)
_LIBRARY = b"/libtorch_python."
_GRACE = 3.0  # Seconds for helpers, such as multiprocessing's, to notice that the program has ended.
_SET_CHILD_SUBREAPER = 36
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
# Python's switches, and then an option that takes a value, with that value if it is in the same word.
_PYTHON_OPTION = re.compile(r"-[bBdEiIOPqRsSuvx]*(?:([mWX])(.*))?", re.DOTALL)
_NAMED, _WIDTH = 3, 60


class _Image(NamedTuple):
    """A process as it runs one executable. After an ``exec`` it has the same id, and is another image."""

    pid: int
    executable: str  # Its name.
    command: bytes
    addresses: tuple[bytes, ...]  # Of its code, stack, arguments and environment.


class ChildWatcher:
    """Watches all the processes that this one starts from now on, and those that they start."""

    def __init__(self, spool: Path) -> None:
        self._spool = spool
        self._can_watch = _adopt_orphans(True)
        self._is_ours = dict.fromkeys(self._pids(), False)
        self._collected: set[_Image] = set()
        self._sightings: dict[_Image, Counter[str]] = {}  # Of each image that is not collected, and why.
        self._running: list[_Image] = []

    def close(self) -> None:
        """Stop adopting orphans."""
        _adopt_orphans(False)

    def look(self, program: int | None) -> None:
        """Look at each process once. The status of the one with the id ``program`` is left for the caller."""
        pids = self._pids()
        self._is_ours = {pid: ours for pid, ours in self._is_ours.items() if pid in pids}
        self._running = []
        for pid in pids:
            with contextlib.suppress(OSError):  # It has just ended.
                if self._descends(pid):
                    self._inspect(pid)
                    if pid != program:  # An orphan that has ended is this process's to clear away.
                        os.waitpid(pid, os.WNOHANG)

    def unseen(self) -> list[str]:
        """Return a sentence for each kind of process that was not collected. The program must have ended."""
        if not self._can_watch:
            return [_UNWATCHED]
        deadline = time.monotonic() + _GRACE
        self.look(None)
        while any(self._is_ours.values()) and time.monotonic() < deadline:
            time.sleep(PAUSE)
            self.look(None)
        # One sighting proves nothing, since the list of mappings is cut short if the process ends meanwhile.
        images = {
            why: [image for image, seen in self._sightings.items() if seen[why] > 1]
            for why in (_UNREACHED, _UNREADABLE)
        }
        images[_OUTLIVING] = self._running
        names = {why: list(dict.fromkeys(map(_name, images[why]))) for why in images}
        return [why.format(listed(each, _NAMED)) for why, each in names.items() if each]

    def _pids(self) -> set[int]:
        return {int(name) for name in os.listdir("/proc") if name.isdecimal()} if self._can_watch else set()

    def _descends(self, pid: int) -> bool:
        """Return whether a process is below this one. That never changes, since orphans are adopted."""
        if pid not in self._is_ours:
            parent = int(_status(pid)[1])
            self._is_ours[pid] = parent == os.getpid() or (parent > 0 and self._descends(parent))
        return self._is_ours[pid]

    def _inspect(self, pid: int) -> None:
        status = _status(pid)
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
        image = _Image(pid, _executable(pid), command, (*status[23:26], *status[45:49]))
        if not image.command:  # It has ended, or is in the middle of an ``exec``.
            return
        self._running.append(image)
        if image in self._collected:
            return
        try:
            maps = Path(f"/proc/{pid}/maps").read_bytes()
        except PermissionError:
            self._sightings.setdefault(image, Counter())[_UNREADABLE] += 1
            return
        if is_marked(maps, self._spool):
            self._collected.add(image)
            self._sightings.pop(image, None)  # A ``.pth`` file may import torch before the collector starts.
        elif _LIBRARY in maps:
            self._sightings.setdefault(image, Counter())[_UNREACHED] += 1


def _adopt_orphans(adopting: bool) -> bool:
    """Choose whether a descendant whose parent ends becomes this process's child, in place of init's.

    Return whether this system can do that, and lists its processes.
    """
    if sys.platform != "linux" or not os.path.exists(f"/proc/{os.getpid()}/maps"):
        return False
    return bool(ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (adopting, 0, 0, 0))) == 0)


def _status(pid: int) -> list[bytes]:
    """Return the fields of ``/proc/PID/stat`` from the third on. The second is a name, which may hold anything."""
    if fields := Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split():
        return fields
    raise ProcessLookupError(pid)


def _executable(pid: int) -> str:
    """Return the name of a process's executable. The first word of its command may have been set to anything."""
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:  # It is another user's, or has ended.
        return Path(f"/proc/{pid}/comm").read_bytes().decode(errors="replace").rstrip("\n")


def _name(image: _Image) -> str:
    """Return the names of a process's executable and script. Snapshots get shared, and other words may be secret."""
    first, *arguments = image.command.decode(errors="replace").rstrip("\0").split("\0")
    script: list[str] = []
    if image.executable.startswith("python") and os.path.basename(first).startswith("python"):
        script = _python_script(arguments)
    elif image.executable in _SHELLS:
        script = [os.path.basename(each) for each in arguments[:1] if not each.startswith(("-", "+"))]
    return f"'{truncate(' '.join([image.executable, *script]), _WIDTH)}'"


def _python_script(arguments: list[str]) -> list[str]:
    """Return the words that name Python's script or module. There are none after ``-c``, or an unknown option."""
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            return [os.path.basename(word)]
        if word == "-" or not (option := _PYTHON_OPTION.fullmatch(word)):
            break
        value = option[1] and (option[2] or next(words, ""))
        if option[1] == "m":
            return ["-m", value]
    return []
