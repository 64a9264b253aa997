"""Signals that are sent to ``numdiff run`` while its program runs."""

import os
import signal
import subprocess
import sys

import pytest
from command import environment

# It prints the name of each signal that it gets, until SIGXCPU.
PROGRAM = """
import signal, sys

asked = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}
signal.pthread_sigmask(signal.SIG_BLOCK, asked)
print("ready", flush=True)
while (number := signal.sigwait(asked)) != signal.SIGXCPU:
    print(signal.Signals(number).name, flush=True)
sys.exit(7)
"""


@pytest.fixture
def running(tmp_path):
    def as_in_a_terminal():
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    (tmp_path / "program.py").write_text(PROGRAM)
    with subprocess.Popen(
        [sys.executable, "-m", "numdiff", "run", "--no-ops", "--", "program.py"],
        cwd=tmp_path,
        env=environment(TMPDIR=str(tmp_path)),
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=as_in_a_terminal,
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


def test_each_signal_reaches_the_program_once_whether_it_is_sent_to_run_or_to_the_group(running, tmp_path):
    for name in ("SIGUSR1", "SIGTERM", "SIGHUP", "SIGINT", "SIGUSR2"):
        for send in (os.kill, os.killpg) if name == "SIGUSR2" else (os.kill,):
            send(running.pid, getattr(signal, name))
            assert running.stdout.readline() == f"{name}\n"
    running.send_signal(signal.SIGXCPU)  # A second SIGUSR2 would come before it.
    assert running.stdout.read() == "" and running.wait() == 7
    assert not list(tmp_path.glob("numdiff-run-*"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child that its parent was killed")
def test_killing_run_kills_the_program(running):
    running.kill()
    assert running.stdout.read() == ""  # The program has closed it too.
