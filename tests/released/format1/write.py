"""Write the snapshots in this folder. It is to be run with commit 42a3e0e, the first release, and no other.

    git worktree add ../first-release 42a3e0e
    PYTHONPATH=$PWD/../first-release python tests/released/format1/write.py

The snapshots stand for those that users keep, so never write them again to make a test pass. A later format gets
a folder of its own. They are made in a temporary folder, by relative paths, so that they hold no path or commit.
Afterwards, ``pin.py`` in the folder above records what the release makes of them.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = ("kernels.py", "model.py", "checks.py")
STORED = ("old", "new", "shards", "options", "baseline", "interrupted", "recordings", "baselines")
NUMDIFF = (sys.executable, "-m", "numdiff")


def run(*command, status=0, **variables):
    done = subprocess.run(command, env=os.environ | variables, check=False)
    assert done.returncode == status, command


def capture(target, output, *options, edition, status=0, **variables):
    command = (*NUMDIFF, "capture", target, "-o", output, "--device", "cpu", *options)
    run(*command, status=status, EDITION=edition, **variables)


def write_captures():
    capture("kernels.py", "old", edition="old", status=1)
    capture("kernels.py", "new", edition="new", status=1, MKL_NUM_THREADS="1")
    for number in (1, 2):
        command = (*NUMDIFF, "capture", "kernels.py", "-o", f"shards/{number}", "--shard", f"{number}/2")
        subprocess.run([*command, "--device", "cpu"], env=os.environ | {"EDITION": "old"}, check=False)


def write_options():
    """A request with nothing at its default, which ``check`` and ``--inputs-from`` read back."""
    cases = "--backend eager --set cols=5,7 --dtype bf16 --size full --num-inputs 1 --layouts --configs"
    work = "--mode fwd --repeat 3 --no-broadcast --no-reference --no-poison --no-code --no-tf32 --trace"
    capture("kernels.py:double", "options", *cases.split(), *work.split(), "--shard", "1/1", edition="old")


def write_baseline():
    options = ("--backend", "eager", "--backend", "custom")
    capture("kernels.py:double", "baseline", *options, edition="old")
    for edition, only in (("first", ()), ("second", ("--only", "double/cols=16,*/custom/*"))):
        capture("kernels.py:double", edition, *options, "--inputs-from", "baseline", edition=edition)
        run(*NUMDIFF, "accept", "baseline", edition, "--reason", f"the {edition} change", *only)


def write_interrupted():
    command = (*NUMDIFF, "capture", "kernels.py:double", "-o", "interrupted", "--device", "cpu")
    with subprocess.Popen(command, env=os.environ | {"EDITION": "stuck"}) as process:
        while process.poll() is None and not Path("stuck").exists():
            time.sleep(0.1)
        time.sleep(2)  # The first case reaches the journal.
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130


def write_recordings():
    import model

    import numdiff

    def record(name, work, factor=1, **options):
        recorded = model.Model(factor)
        with numdiff.record(recorded, f"recordings/{name}", **options):
            work(recorded)

    for work in (model.step, model.penalty, model.partial):
        record(work.__name__, work)
        record(f"{work.__name__}-replay", work, inputs_from=f"recordings/{work.__name__}")
    record("step-wrong", model.step, factor=2)


def main():
    os.environ.update(OMP_NUM_THREADS="1", PYTHONDONTWRITEBYTECODE="1")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in SOURCES:
            shutil.copy(HERE / name, name)
        write_captures()
        write_options()
        write_baseline()
        write_interrupted()
        write_recordings()
        run(sys.executable, "-m", "pytest", "-q", "checks.py", "--numdiff-update")
        for name in STORED:
            shutil.rmtree(HERE / name, ignore_errors=True)
            shutil.copytree(name, HERE / name)


if __name__ == "__main__":
    main()
