"""Passing the signals that are sent to ``numdiff run`` on to its program, each of them once.

A terminal, ``timeout`` and most schedulers signal all of a job's processes, and then the program has it already.
A process cannot tell that from a signal to itself alone. So it asks a *witness*, a child that nobody signals by its id.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGURG", "SIGXCPU")
_ENDING = ("SIGHUP", "SIGTERM")

# It starts with the signals blocked. Given one's number, it says whether that has come, and takes it.
_WITNESS = """
import os, signal
while asked := os.read(0, 1):
    if came := asked[0] in signal.sigpending():
        signal.sigwait(asked)
    os.write(1, bytes([came]))
"""


class SignalRelay:
    """Notes the signals that this process gets, which then do not end it."""

    def __init__(self, witness: subprocess.Popen[bytes]) -> None:
        self._witness = witness
        self._waiting: set[int] = set()
        self._due: set[int] = (
            set()
        )  # These have waited for a turn, in which the sender got round to the witness.
        self._received: set[int] = set()
        self.reached_program: list[str] = []  # By name.

    @property
    def is_told_to_end(self) -> bool:
        """Whether this process should end as soon as it can do so without a loss."""
        return any(signal.Signals(each).name in _ENDING for each in self._received)

    def note(self, number: int, frame: object) -> None:
        """Handle a signal."""
        self._received.add(number)
        self._waiting.add(number)

    def pass_on(self, program: subprocess.Popen[bytes]) -> None:
        """Send the program the signals that it has not had. Call this at short intervals."""
        for number in sorted(self._due):
            self._waiting.discard(number)
            with contextlib.suppress(ProcessLookupError):
                if not self._witnessed(number) or os.getpgid(program.pid) != os.getpgrp():
                    program.send_signal(number)
        self._due = self._waiting.copy()
        self.reached_program = [signal.Signals(each).name for each in sorted(self._received.copy())]

    def _witnessed(self, number: int) -> bool:
        assert self._witness.stdin is not None and self._witness.stdout is not None
        try:
            self._witness.stdin.write(bytes([number]))
        except BrokenPipeError:
            return False
        return self._witness.stdout.read(1) == b"\1"


@contextlib.contextmanager
def relaying_signals() -> Iterator[SignalRelay]:
    """Yield a relay. A signal that is ignored, as under ``nohup``, stays so, and the program inherits that."""
    numbers = [getattr(signal, name) for name in _PASSED_ON]
    handlers = {each: signal.getsignal(each) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    with contextlib.ExitStack() as stack:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        try:
            command, pipe = [sys.executable, "-I", "-S", "-c", _WITNESS], subprocess.PIPE
            witness = stack.enter_context(subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe))
            relay = SignalRelay(witness)
            for number, handler in handlers.items():
                signal.signal(number, relay.note)
                stack.callback(signal.signal, number, handler)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield relay
