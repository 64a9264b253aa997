"""Measures numdiff beside other tools, and prints the figures of docs/speed.md as a table."""

import argparse
import compileall
import importlib
import tempfile
from pathlib import Path

import numdiff
from benchmarks.speed.table import HEADER, hardware

PARTS = ("cpu", "commands", "memory", "gpu", "capture")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part; can be repeated")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide every size by N")
    parser.add_argument("--scratch", metavar="DIR", help="where to put up to 20 GiB of files for a while")
    options = parser.parse_args()
    compileall.compile_dir(Path(numdiff.__file__).parent, quiet=1)  # As an installer does.
    print(f"{hardware()}\n\n{HEADER}", flush=True)
    for part in options.only or PARTS:
        with tempfile.TemporaryDirectory(prefix="numdiff-speed-", dir=options.scratch) as folder:
            for row in importlib.import_module(f"benchmarks.speed.{part}").rows(Path(folder), options.shrink):
                print(row, flush=True)


main()
