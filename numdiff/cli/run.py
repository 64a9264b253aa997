"""``numdiff run``. The standard output is the program's, so all of numdiff's own text goes to standard error."""

import re
import shlex
import shutil
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from numdiff.capture_options import CaptureOptions, replay_flags
from numdiff.cli import capture_options as options
from numdiff.cli.capture import DEFAULT_TIMEOUT
from numdiff.cli.output import say
from numdiff.errors import NumdiffError, UnfinishedError
from numdiff.text import counted, printable, shell_line

if TYPE_CHECKING:
    from numdiff.capture.driver.supervisor import OutputOptions
    from numdiff.capture.protocol import WorkerOptions
    from numdiff.collecting.selection import Collection
    from numdiff.snapshot.reader import Snapshot
    from numdiff.snapshot.storage.urls import Url

_DEVICES = ("cpu", "cuda", "xpu", "mps")
_REMINDER = "finish.txt"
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
    from numdiff.cli.capture_output import print_lines
    from numdiff.collecting.program import check_interpreter, run_program, with_main_named
    from numdiff.collecting.selection import select_calls
    from numdiff.collecting.signals import relaying_signals
    from numdiff.collecting.spool import CollectRequest
    from numdiff.collecting.stored_calls import store_calls
    from numdiff.snapshot.storage.urls import parse_location

    command = program or []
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
        _check_output(destination.path, force=force)
    check_interpreter(python)
    status = 0
    try:
        with redirect_stdout(sys.stderr):
            # Until the calls are stored, since a second signal that was meant for the program would discard them.
            with (
                relaying_signals() as signals,
                tempfile.TemporaryDirectory(prefix="numdiff-run-", ignore_cleanup_errors=True) as spool,
            ):
                status = run_program(command, python, request, Path(spool), signals)
                if not (functions or globs):
                    raise typer.Exit(status)
                collection = select_calls(Path(spool), request, kind)
                asked = _request(
                    collection, status, signals.reached_program, CaptureOptions(noise=noise, code=code)
                )
                calls = store_calls(collection.snapshot, asked, destination.path)
                workers = replace(
                    workers, devices=devices or [collection.device], import_path=collection.import_path
                )
                unfinished = _Unfinished(calls, asked, workers, destination)
                unfinished.remind(destination.path)
            print_lines(_collected_lines(collection, asked))
            if signals.is_told_to_end:
                print_lines(
                    [
                        "note: numdiff was told to end, so the calls are stored but not captured",
                        *unfinished.lines,
                    ]
                )
            else:
                unfinished.capture()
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


def _check_output(place: "Path | Url", *, force: bool) -> None:
    """Raise unless the snapshot may be written there."""
    from numdiff.snapshot.writing.writer import check_destination

    try:
        check_destination(place, force=force, resume=False)
    except UnfinishedError as error:
        advice = "replace it with --force, or choose another place"
        if reminder := _reminder_for(place):
            advice = f"finish it with the command in {reminder}, {advice}"
        raise NumdiffError(f"{error.problem} {advice}") from None


def _reminder_for(place: "Path | Url") -> Path | None:
    """Return the latest file, beside the snapshot or in the working directory, whose command finishes it."""
    folders = [Path(), place.parent] if isinstance(place, Path) else [Path()]
    found = [each for folder in folders for each in folder.glob(f"*-calls-*/{_REMINDER}")]
    for reminder in sorted(found, key=lambda each: each.lstat().st_mtime, reverse=True):
        with suppress(OSError, ValueError):
            words = shlex.split(reminder.read_text("utf-8").partition("\n")[2])
            output = words[words.index("--resume") - 1]
            if output == str(place) or (isinstance(place, Path) and place.samefile(output)):
                return reminder
    return None


def _request(
    collection: "Collection", status: int, signals: list[str], asked: CaptureOptions
) -> CaptureOptions:
    """Return the options that capture what was collected. If that is nothing, say why, and raise."""
    from numdiff.cli.capture_output import print_lines

    cut = [f"any calls after the program's exit with status {status}"] * bool(status)
    if signals and not status:
        cut = [f"any calls that the program gave up when it was sent {' and '.join(signals)}"]
    left_out = [*collection.unseen, *cut, *collection.left_out]
    request = replace(asked, targets=collection.targets, collected=True, left_out=left_out)
    if not collection.snapshot.manifest.cases:
        print_lines(_collected_lines(collection, request))
        raise NumdiffError("no snapshot was written, as no call was collected")
    return request


def _collected_lines(collection: "Collection", request: CaptureOptions) -> list[str]:
    collected = collection.snapshot.manifest
    calls = sum(info.calls or 0 for info in collected.kernels.values())
    return [
        f"numdiff: collected {counted(len(collected.cases), 'case')} from {counted(calls, 'call')}",
        "left out: views, copies, new tensors, collectives, and calls that raised an exception",
        "left out: any operators on threads that compiled code started",
        *(f"left out: {each}" for each in request.left_out if each not in collection.unseen),
        *(f"WARNING left out: {each}" for each in collection.unseen),
        *(f"WARNING {each}" for each in collection.unmatched),
    ]


class _Unfinished:
    """The stored calls of a program that has ended, which are yet to be captured."""

    def __init__(
        self,
        calls: "Snapshot",
        request: CaptureOptions,
        workers: "WorkerOptions",
        destination: "OutputOptions",
    ) -> None:
        self._calls, self._request, self._workers, self._destination = calls, request, workers, destination
        self._reminder = Path(calls.location, _REMINDER)
        self.lines: list[str] = []  # They say how to finish the capture.

    def remind(self, output: "Path | Url | None") -> None:
        """Write down how to finish the capture into this snapshot, since a killed process prints nothing."""
        self.lines = [
            f"to finish the capture without the program, and then delete {self._calls.location}:",
            f"  {self._finishing_command(output)}",
        ]
        with suppress(OSError):  # On a full disk, the lines are still printed.
            self._reminder.write_text("".join(f"{printable(line)}\n" for line in self.lines), "utf-8")

    def capture(self) -> None:
        """Capture the calls, and then delete them. If that is cut short, say how to finish it."""
        from numdiff.capture.driver import supervisor
        from numdiff.cli.capture_output import closing_lines, next_steps, print_lines
        from numdiff.cli.capture_progress import shown_progress

        try:
            print_lines([*_CAPTURING, f"  (if it is interrupted, {self._reminder} says how to finish it)"])
            with shown_progress(self.remind) as observer:
                path, manifest = supervisor.capture(
                    self._request,
                    self._workers,
                    self._destination,
                    inputs_from=self._calls,
                    observer=observer,
                )
        except BaseException as error:
            print_lines(self.lines)
            if isinstance(error, UnfinishedError):
                raise NumdiffError(f"{error.problem} finish it with the command above") from None
            raise
        shutil.rmtree(self._calls.location, ignore_errors=True)
        replaying = next_steps(path, self._request, None, observer.plan)
        print_lines([*closing_lines(str(path), manifest), _YOUR_DATA, *replaying])

    def _finishing_command(self, output: "Path | Url | None") -> str:
        """Return the command that does what is left of the capture. It keeps the cases that are stored."""
        from numdiff.capture.plan.calls import target_words

        request, workers = self._request, self._workers
        words = ["numdiff", "capture", *target_words(request), *replay_flags(request)]
        words += ["--inputs-from", self._calls.location, "--device", ",".join(workers.devices)]
        words += [word for folder in workers.import_path for word in ("--import-path", folder)]
        words += ["--python", workers.python] if workers.python else []
        words += ["--jobs", str(workers.jobs)] if workers.jobs else []
        words += ["--timeout", f"{workers.timeout:g}"] if workers.timeout != DEFAULT_TIMEOUT else []
        words += ["-o", str(output), "--resume"] if output else []
        return shell_line([*words, *["--force"] * self._destination.force])
