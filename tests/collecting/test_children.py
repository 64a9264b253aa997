"""Naming the processes of a program whose calls are not collected."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from programs import run_collecting

from numdiff.collecting import children
from numdiff.collecting.selection import select_calls
from numdiff.collecting.spool import CollectRequest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are watched through /proc")

# It stands for a script that imports torch, at a hundredth of the cost, and stays until it has been looked at.
CHILD = """
import mmap, os, sys, time

with open("libtorch_python.so", "rb") as library:
    loaded = mmap.mmap(library.fileno(), 0, prot=mmap.PROT_READ)


def wait_to_be_seen():
    looks = os.path.getsize("looks")
    while os.path.getsize("looks") < looks + 3:
        time.sleep(0.01)


wait_to_be_seen()
if sys.argv[1] == "forks":
    os.wait() if os.fork() else wait_to_be_seen()
if sys.argv[1] == "replaced" and "PYTHONPATH" in os.environ:
    os.execve(sys.executable, sys.orig_argv, {})
"""
PROGRAM = """
import os, subprocess, sys

commands = sys.argv[1:]
# As Inductor starts its compile workers.
subprocess.run([sys.executable, "c.py", "worker"], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
for command in commands:
    subprocess.run(command.replace("python", sys.executable), shell=True, check=True, stdout=subprocess.PIPE)
"""


@pytest.fixture
def unseen(tmp_path, monkeypatch):
    """Runs shell commands below a program, and returns what is said to be unseen."""
    for name, text in {"c.py": CHILD, "program.py": PROGRAM, "libtorch_python.so": "x", "looks": ""}.items():
        (tmp_path / name).write_text(text)
    look = children.ChildWatcher.look

    def look_and_tell(watcher, program):
        look(watcher, program)
        with open(tmp_path / "looks", "a") as looks:
            looks.write(".")

    monkeypatch.setattr(children.ChildWatcher, "look", look_and_tell)
    monkeypatch.setattr("numdiff.collecting.program.PAUSE", 0.02)
    monkeypatch.chdir(tmp_path)

    def unseen(*commands):
        (spool := tmp_path / "spool").mkdir()
        request = CollectRequest([], ["*"], 10**6, 9)
        assert run_collecting(["program.py", *commands], request, spool) == 0
        found = select_calls(spool, request, None).unseen
        return [re.sub(r"'python[\d.]*", "'python", each) for each in found]

    return unseen


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("PYTHONPATH=. python c.py set --token secret", "python c.py"),
        ("python -I c.py isolated", "python c.py"),
        ("python c.py replaced", "python c.py"),
        ("(env -i setsid python $PWD/c.py orphan &)", "python c.py"),
    ],
)
def test_a_process_that_loads_torch_without_the_collector_is_named_with_the_remedy(unseen, command, name):
    (said,) = unseen(command)
    assert said.startswith(f"the calls of '{name}', which loaded torch without the collector: ")
    assert "PYTHONPATH=.:$PYTHONPATH" in said


@pytest.mark.parametrize(
    ("executable", "command", "name"),
    [
        ("dash", "/bin/sh|-c|API_KEY=secret sleep 6", "dash"),
        ("bash", "bash|/home/secret/train.sh|secret", "bash train.sh"),
        ("curl", "curl|https://user:secret@host/secret", "curl"),
        ("python3", "python|-c|key = 'secret'", "python3"),
        ("python3", "python|-uckey='secret'|secret", "python3"),
        ("python3", "python|-|secret", "python3"),
        ("python3", "python|-X|secret|-uWsecret|-I|/home/secret/train.py|secret", "python3 train.py"),
        ("python3", "python|-u|-m|lib.train|secret", "python3 -m lib.train"),
        ("python3", "python|-umlib.train|secret", "python3 -m lib.train"),
        ("python3", "worker secret|secret", "python3"),  # As after ``setproctitle``.
    ],
)
def test_a_process_is_named_by_its_executable_and_script_alone(executable, command, name):
    image = children._Image(1, executable, command.replace("|", "\0").encode() + b"\0", ())
    assert children._name(image) == f"'{name}'"


def test_processes_that_are_collected_or_load_no_torch_are_not_named(unseen):
    assert unseen("PYTHONPATH=.:$PYTHONPATH python c.py forks", "env -i sleep 0.2") == []


def test_a_process_that_outlives_the_program_is_named_and_left_alone(unseen, tmp_path, monkeypatch):
    monkeypatch.setattr(children, "_GRACE", 0.2)
    found = unseen("sleep 60 >/dev/null & echo $! >pid")
    os.kill(pid := int((tmp_path / "pid").read_text()), signal.SIGTERM)
    assert os.WTERMSIG(os.waitpid(pid, 0)[1]) == signal.SIGTERM
    assert [each.partition(": ")[0] for each in found] == [
        "any later calls of 'sleep', which outlived the program"
    ]


def test_a_process_of_another_user_is_named_as_unknown(unseen, monkeypatch):
    read = Path.read_bytes

    def read_unless_private(path):
        if path.name == "maps" and b"\0private" in read(path.with_name("cmdline")):
            raise PermissionError(path)
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", read_unless_private)
    (said,) = unseen("python c.py private")
    assert said.startswith("any calls of 'python c.py', which numdiff may not inspect")


def test_a_system_on_which_processes_cannot_be_watched_says_so(unseen, monkeypatch):
    monkeypatch.setattr(children, "_adopt_orphans", lambda adopting: False)
    (said,) = unseen()
    assert said.startswith("any child process that did not inherit PYTHONPATH: this system does not let")
