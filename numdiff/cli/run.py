"""``numdiff run``. The standard output is the program's, so all of numdiff's own text goes to standard error."""

import os
import re
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from numdiff.capture_options import CaptureOptions, replay_flags
from numdiff.cli import capture_options as options
from numdiff.cli.capture import DEFAULT_TIMEOUT
from numdiff.cli.output import say
from numdiff.errors import NumdiffError
from numdiff.text import counted, printable, shell_line

if TYPE_CHECKING:
    from numdiff.capture.driver.supervisor import OutputOptions
    from numdiff.capture.protocol import WorkerOptions
    from numdiff.collecting.selection import Collection
    from numdiff.snapshot.reader import Snapshot
    from numdiff.snapshot.storage.urls import Url

_DEVICES = ("cpu", "cuda", "xpu", "mps")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_YOUR_DATA = (
    "note: it holds the program's own activations and weights, so share it only as you would share those"
)
_CAPTURING = [
    "note: the program has ended. Each case now runs many times, for its reference and noise, which can take minutes",
    "  (--ops, a lower --max-size or a lower --max-cases shortens this)",
]


def run(
    program: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- SCRIPT.py|-m MODULE [ARG]...", help="The program.", show_default=False),
    ] = None,
    output: options.Output = None,
    function: options.Functions = None,
    ops: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Collect only these operators, such as 'aten.*mm'. Repeatable."),
    ] = None,
    no_ops: Annotated[bool, typer.Option("--no-ops", help="Collect no operators.")] = False,
    max_size: Annotated[str, typer.Option(metavar="SIZE", help="The budget for the snapshot.")] = "1GB",
    max_cases: Annotated[int, typer.Option(metavar="N", min=1, help="The most cases to keep.")] = 1000,
    sample: Annotated[
        bool, typer.Option(help="Keep only a sample of calls whose shapes keep changing.")
    ] = True,
    noise: Annotated[bool, typer.Option(help="Measure the rounding noise beside the reference.")] = True,
    code: Annotated[bool, typer.Option(help="Store the kernels' source and the calling lines.")] = True,
    python: Annotated[
        str | None,
        typer.Option(metavar="EXE", help="Run the program in this interpreter; it need not have numdiff."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            metavar="DEVICE",
            help="Capture the calls on this device. Default: the program's GPU, else the CPU.",
        ),
    ] = None,
    jobs: options.Jobs = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a snapshot, once the new one is whole.")
    ] = False,
    verbose: options.Verbose = False,
) -> None:
    """Run a program unchanged, and capture the calls that it makes as cases.

    Exits with the program's status, or with 2 if that is 0 and no snapshot could be made.

    \b
    Examples:
      numdiff run -o old -- train.py --steps 2
      numdiff run -o old --function 'mylib.ops:*' --no-ops -- -m pytest tests/
    """
    from numdiff.capture.calls.targets import checked_functions
    from numdiff.capture.driver.supervisor import OutputOptions
    from numdiff.capture.protocol import WorkerOptions
    from numdiff.collecting.program import (
        check_interpreter,
        run_program,
        script_of,
        surviving_interrupts,
        with_main_named,
    )
    from numdiff.collecting.selection import select_calls
    from numdiff.collecting.spool import CollectRequest
    from numdiff.collecting.stored_calls import store_calls
    from numdiff.snapshot.storage.urls import parse_location
    from numdiff.snapshot.writing.writer import check_destination

    command = program or []
    script = script_of(command)
    functions = checked_functions(with_main_named(function or [], command))
    if no_ops and ops:
        raise NumdiffError("--ops and --no-ops contradict each other")
    globs = [] if no_ops else options.comma_separated(ops) or ["*"]
    if output and not (functions or globs):
        raise NumdiffError("--no-ops without --function collects nothing: name a function, or leave out -o")
    request = CollectRequest(functions, globs, _bytes_of(max_size), max_cases, code, sample)
    devices = options.comma_separated([device] if device else None)
    kind = devices[0].partition(":")[0].lower() if devices else None
    if kind is not None and kind not in _DEVICES:
        raise NumdiffError(f"--device takes one of {', '.join(_DEVICES)}, not {device!r}")
    workers = WorkerOptions(python, devices, options.checked_timeout(timeout), verbose=verbose, jobs=jobs)
    destination = OutputOptions(parse_location(output) if output else None, force)
    if destination.path is not None:  # Before a program that may run for hours.
        check_destination(destination.path, force=force, resume=False)
    check_interpreter(python)
    spooling = tempfile.TemporaryDirectory(prefix="numdiff-run-", ignore_cleanup_errors=True)
    status = 0
    try:
        with redirect_stdout(sys.stderr):
            # Until the calls are stored, since a second Ctrl-C that was meant for the program would discard them.
            with surviving_interrupts(), spooling as spool:
                status = run_program(command, python, request, Path(spool))
                if not (functions or globs):
                    raise typer.Exit(status)
                collection = select_calls(Path(spool), request, kind)
                asked = _request(collection, status, CaptureOptions(noise=noise, code=code))
                calls = store_calls(collection.snapshot, asked, destination.path)
            workers = replace(
                workers, devices=devices or [collection.device], import_path=collection.import_path
            )
            _capture(calls, asked, workers, destination, script)
    except NumdiffError as error:
        if not status:
            raise
        say(f"error: {printable(str(error))}\n", sys.stderr)
    raise typer.Exit(status)


def _bytes_of(text: str) -> int:
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([kmgt]?)(i?)b?\s*", text, re.IGNORECASE)
    size = float(found[1]) * _UNITS[found[2].lower()] if found else 0
    if found and found[3]:
        size *= 1.024 ** list(_UNITS).index(found[2].lower())
    if size < 1:
        raise NumdiffError(f"--max-size takes a size such as 500MB or 4GB, not {text!r}")
    return round(size)


def _request(collection: "Collection", status: int, asked: CaptureOptions) -> CaptureOptions:
    """Say what was collected, and return the options that capture it. Raise if there is nothing."""
    from numdiff.cli.capture_output import print_lines

    collected = collection.snapshot.manifest
    left_out = [*[f"any calls after the program's exit with status {status}"] * bool(status)]
    left_out += collection.left_out
    calls = sum(info.calls or 0 for info in collected.kernels.values())
    print_lines(
        [
            f"numdiff: collected {counted(len(collected.cases), 'case')} from {counted(calls, 'call')}",
            "left out: views, copies, new tensors, collectives, and calls that raised an exception",
            *(f"left out: {each}" for each in left_out),
            *(f"WARNING left out: {each}" for each in collection.unseen),
            *(f"WARNING {each}" for each in collection.unmatched),
        ]
    )
    if not collected.cases:
        raise NumdiffError("no snapshot was written, as no call was collected")
    return replace(asked, targets=collection.targets, collected=True, left_out=collection.unseen + left_out)


def _capture(
    calls: "Snapshot",
    request: CaptureOptions,
    workers: "WorkerOptions",
    destination: "OutputOptions",
    script: Path | None,
) -> None:
    """Capture the stored calls, and then delete them. If that is cut short, say how to finish it."""
    from numdiff.capture.driver import supervisor
    from numdiff.cli.capture_output import closing_lines, next_steps, print_lines
    from numdiff.cli.capture_progress import shown_progress

    def finishing(output: "Path | Url | None") -> list[str]:
        command = _finishing_command(calls, request, workers, replace(destination, path=output))
        return [
            f"to finish the capture without the program, and then delete {calls.location}:",
            f"  {command}",
        ]

    reminder, observer = Path(calls.location, "finish.txt"), None  # A killed process prints nothing.
    try:
        reminder.write_text("".join(f"{printable(line)}\n" for line in finishing(destination.path)), "utf-8")
        print_lines([*_CAPTURING, f"  (if it is interrupted, {reminder} says how to finish it)"])
        with shown_progress() as observer:
            path, manifest = supervisor.capture(
                request, workers, destination, inputs_from=calls, observer=observer
            )
    except BaseException:
        print_lines(finishing((observer and observer.path) or destination.path))
        raise
    shutil.rmtree(calls.location, ignore_errors=True)
    lines = [*closing_lines(str(path), manifest), _YOUR_DATA, *next_steps(path, request, None)]
    if request.targets and script and not script.parent.samefile(os.curdir):
        option = shell_line(["--import-path", str(script.parent)])
        lines.append(f"  (capture with {option} for the modules beside the script)")
    print_lines(lines)


def _finishing_command(
    calls: "Snapshot", request: CaptureOptions, workers: "WorkerOptions", destination: "OutputOptions"
) -> str:
    """Return the command that does what is left of the capture. It keeps the cases that are stored."""
    from numdiff.capture.plan.calls import target_words

    words = ["numdiff", "capture", *target_words(request), *replay_flags(request)]
    words += ["--inputs-from", calls.location, "--device", ",".join(workers.devices)]
    words += [word for folder in workers.import_path for word in ("--import-path", folder)]
    words += ["--python", workers.python] if workers.python else []
    words += ["--jobs", str(workers.jobs)] if workers.jobs else []
    words += ["--timeout", f"{workers.timeout:g}"] if workers.timeout != DEFAULT_TIMEOUT else []
    words += ["-o", str(destination.path), "--resume"] if destination.path else []
    return shell_line([*words, *["--force"] * destination.force])
