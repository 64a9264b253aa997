"""Running a program with the collector, as ``numdiff run`` does before it captures."""

from numdiff.collecting.program import run_program
from numdiff.collecting.signals import relaying_signals


def run_collecting(command, request, spool):
    with relaying_signals() as signals:
        return run_program(command, None, request, spool, signals)
