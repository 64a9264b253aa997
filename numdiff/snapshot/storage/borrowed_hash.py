"""XXH3 for an interpreter that lacks xxhash, as under ``numdiff run --python``. numdiff's own computes it."""

import functools
import os
import subprocess
import threading
from collections.abc import Iterable

from numdiff.errors import NumdiffError

LENDER_VARIABLE = "NUMDIFF_RUN_PYTHON"

# It reads blocks, each after its length, and answers a length of 0 with the digest.
_LENDER = """
import signal, sys, xxhash
signal.signal(signal.SIGINT, signal.SIG_IGN)
state, read = xxhash.xxh3_128(), sys.stdin.buffer.read
while length := read(8):
    if size := int.from_bytes(length, "little"):
        state.update(read(size))
    else:
        print(state.hexdigest(), flush=True)
        state.reset()
"""
_lock = threading.Lock()


def borrowed_xxh3(blocks: Iterable[bytes | memoryview]) -> str:
    """Return the 128-bit XXH3 digest of the blocks, in hexadecimal."""
    with _lock:
        lender = _lender(os.getpid())
        assert lender.stdin is not None and lender.stdout is not None
        try:
            for block in filter(len, blocks):
                lender.stdin.write(len(block).to_bytes(8, "little"))
                lender.stdin.write(block)
        finally:  # Even after an error, the next digest must begin anew.
            lender.stdin.write(bytes(8))
            lender.stdin.flush()
            answer = lender.stdout.readline().decode().strip()
    if not answer:
        raise NumdiffError(f"{os.environ[LENDER_VARIABLE]} could not compute a digest")
    return answer


@functools.cache
def _lender(process_id: int) -> subprocess.Popen[bytes]:
    """Start a lender for each process, since a forked child must not share its parent's. It ends with its pipe."""
    if LENDER_VARIABLE not in os.environ:
        raise NumdiffError(
            "xxhash is not installed: install it, or start the program with 'numdiff run --python'"
        )
    command = [os.environ[LENDER_VARIABLE], "-c", _LENDER]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
