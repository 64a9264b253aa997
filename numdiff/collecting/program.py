"""Running the user's program with its own streams, and with the collector in each of its Python processes."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from numdiff.capture.calls.targets import parse_target
from numdiff.capture.driver.process import PACKAGE_VARIABLE, interpreter
from numdiff.capture.worker import bootstrap
from numdiff.capture.worker.lifetime import end_with_parent
from numdiff.collecting import sitecustomize
from numdiff.collecting.children import PAUSE, ChildWatcher
from numdiff.collecting.signals import SignalRelay
from numdiff.collecting.spool import REQUEST, STARTUP, CollectRequest
from numdiff.collecting.tally import report_unseen
from numdiff.errors import NumdiffError
from numdiff.snapshot.serde import dumps
from numdiff.snapshot.storage.borrowed_hash import LENDER_VARIABLE

_USAGE = "give the program after --, as in: numdiff run -o old -- train.py --steps 2, or -- -m pytest tests/"


def script_of(command: list[str]) -> Path | None:
    """Return the script that a command runs, or None for ``-m MODULE``. Raise if it is neither."""
    if command[:1] == ["-m"] and command[1:]:
        return None
    if not command or command[0].startswith("-"):
        raise NumdiffError(_USAGE)
    if not os.path.exists(command[0]) or (shutil.which(command[0]) and _is_binary(command[0])):
        name = os.path.basename(command[0])
        advice = (
            "leave the interpreter out, or name it with --python" if name.startswith("python") else _USAGE
        )
        raise NumdiffError(f"there is no script {command[0]}: {advice}")
    return Path(command[0])


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.read(1024)


def with_main_named(functions: list[str], command: list[str]) -> list[str]:
    """Return the values of ``--function``, with the program's own name in place of ``__main__``."""
    script = script_of(command)
    main = command[1] if script is None else str(script)
    return [re.sub(r"(?<![^=])__main__(?=:)", lambda _: main, each) for each in functions]


def check_interpreter(python: str | None) -> None:
    """Raise unless the interpreter can run a worker. That is better found out before the program than after it."""
    if python is not None:
        command = [interpreter(python), bootstrap.__file__, bootstrap.CHECK_ONLY]
        try:
            checked = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        except OSError as error:
            raise NumdiffError(f"cannot run {command[0]}: {error.strerror}") from None
        if checked.returncode:
            raise NumdiffError(checked.stderr.strip().rpartition("\n")[2] or f"{python} is not a Python")


def run_program(
    command: list[str], python: str | None, request: CollectRequest, spool: Path, signals: SignalRelay
) -> int:
    """Run the program, and return its exit status as a shell gives it."""
    executable, startup = interpreter(python), spool / STARTUP
    startup.mkdir()
    shutil.copy(sitecustomize.__file__, startup)
    functions = [  # The program may change its working directory.
        f"{os.path.abspath(each.source) if each.source.endswith('.py') else each.source}:{each.name}"
        for each in map(parse_target, request.functions)
    ]
    (spool / REQUEST).write_text(dumps(replace(request, functions=functions)))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")])),
        PACKAGE_VARIABLE: str(Path(__file__).parents[1]),
        LENDER_VARIABLE: sys.executable,
    }
    if python is not None:  # Its children, such as torchrun's, are to find the same interpreter.
        environment["PATH"] = os.pathsep.join(
            [os.path.dirname(executable), environment.get("PATH", os.defpath)]
        )
    with contextlib.closing(ChildWatcher(spool)) as children:
        try:
            process = subprocess.Popen(
                [executable, *command], env=environment, close_fds=False, preexec_fn=end_with_parent
            )
        except OSError as error:
            raise NumdiffError(f"cannot run {executable}: {error.strerror}") from None
        status = _wait(process, children, signals)
        if request.functions or request.operators:
            report_unseen(spool, children.unseen())
    return status if status >= 0 else 128 - status


def _wait(process: subprocess.Popen[bytes], children: ChildWatcher, signals: SignalRelay) -> int:
    while process.poll() is None:
        children.look(process.pid)
        time.sleep(PAUSE)
        signals.pass_on(process)
    return process.returncode
