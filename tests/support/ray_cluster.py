"""A two-node Ray cluster on 127.0.0.1. A process of its own holds the nodes, and ends them when its input closes."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from command import environment

from numdiff.cluster.session import LOCAL_SETTINGS
from numdiff.compat.ray_private import without_api_server

MARK = "NUMDIFF_TEST_CLUSTER"

# Every Python process of the cluster loads this first. It stops a connection to another address, and tells of it.
_GUARD = """
import os, sys

def _guard(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost", None):
            with open(os.path.join(os.path.dirname(__file__), "refused"), "a") as file:
                print(event, address[0], sys.argv[:1], file=file)
            raise OSError("the tests allow only 127.0.0.1")

sys.addaudithook(_guard)
"""


def until(condition, what, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)
    return found


@dataclass
class Sandbox:
    """The environment for Ray's processes, and what they did."""

    folder: Path
    env: dict

    @property
    def refused(self):
        return (self.folder / "refused").read_text() if (self.folder / "refused").exists() else ""

    def processes(self):
        """Ray overwrites the environment that /proc shows of its workers, but not their working directory."""
        mark, found = f"{MARK}={self.env[MARK]}".encode(), []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                inside = (process / "cwd").readlink().is_relative_to(self.folder)
                if inside or mark in (process / "environ").read_bytes():
                    found.append(int(process.name))
        return found


@contextlib.contextmanager
def sandbox():
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # Short, for the paths of Ray's sockets.
        Path(folder, "sitecustomize.py").write_text(_GUARD)
        env = {
            MARK: uuid.uuid4().hex,
            "PYTHONPATH": os.pathsep.join([folder, environment()["PYTHONPATH"]]),
            "RAY_TMPDIR": folder,
            "TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
            "RAY_memory_monitor_refresh_ms": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        box = Sandbox(Path(folder).resolve(), env)
        yield box
        until(lambda: not box.processes(), "Ray's processes to end", 120)
        assert not box.refused
        assert not list(box.folder.glob("numdiff-*")), "scratch folders were left behind"


@dataclass
class Cluster:
    box: Sandbox
    holder: subprocess.Popen
    address: str = ""

    @property
    def env(self):
        return self.box.env | LOCAL_SETTINGS

    def ask(self, command):
        """``add NAME [VARIABLE=VALUE]`` or ``kill NAME``. A node's processes have its name in ``$NODE``."""
        print(command, file=self.holder.stdin, flush=True)
        self.address = self.holder.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:"), (self.box.folder / "holder.log").read_text()


@contextlib.contextmanager
def running_cluster():
    with sandbox() as box, open(box.folder / "holder.log", "w") as log:
        env = environment(**box.env, **LOCAL_SETTINGS)
        env["PYTHONPATH"] += os.pathsep + os.path.dirname(__file__)
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        with subprocess.Popen([sys.executable, __file__], env=env, cwd=box.folder, **options) as holder:
            cluster = Cluster(box, holder)
            cluster.ask("add head")
            cluster.ask("add second")
            yield cluster


def _hold():
    from unittest import mock

    from ray.cluster_utils import Cluster

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    cluster, nodes = Cluster(), {}
    options = {
        "num_cpus": 1,
        "resources": {"TPU": 0},
        "include_dashboard": False,
        "node_ip_address": "127.0.0.1",
    }
    try:
        for verb, name, *variables in map(str.split, sys.stdin):
            if verb == "add":
                settings = dict(each.split("=") for each in variables)
                with without_api_server(), mock.patch.dict(os.environ, settings, NODE=name):
                    nodes[name] = cluster.add_node(**options)
            else:
                cluster.remove_node(nodes.pop(name), allow_graceful=False)
            print(cluster.address, file=answers, flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    _hold()
