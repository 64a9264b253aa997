"""``numdiff shrink``."""

import itertools
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from numdiff.cli import capture_options as options
from numdiff.cli.capture import DEFAULT_TIMEOUT
from numdiff.cli.output import say
from numdiff.cli.reports import Atol, Exact, PolicyFile, Rtol
from numdiff.errors import NumdiffError
from numdiff.text import counted, printable, shell_line, shorten

if TYPE_CHECKING:
    from numdiff.shrinking.shrink import Shrunk

_MOST_INPUTS = 8  # Whose shapes are printed.


def shrink(
    snapshot: Annotated[str, typer.Argument(metavar="SNAPSHOT", help="The capture with the finding.")],
    id: Annotated[str, typer.Argument(metavar="ID", help="A finding's id, as a report gives it.")],
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TARGET]...", help="The file or module with the kernel, unless it is built in."
        ),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="For the smallest case. Default: a fresh folder in snapshots/.",
        ),
    ] = None,
    python: options.Python = None,
    old_python: Annotated[
        str | None, typer.Option(metavar="EXE", help="For a finding of compare: the old side's interpreter.")
    ] = None,
    old_target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TARGET", help="For a finding of compare: the old side's code, if it is not TARGET."
        ),
    ] = None,
    device: options.Device = None,
    jobs: options.Jobs = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    tf32: options.Tf32 = None,
    against: Annotated[str | None, typer.Option(metavar="BACKEND", help="As in verify.")] = None,
    max_rel_error: Annotated[float | None, typer.Option(metavar="X", help="As in verify.")] = None,
    rtol: Rtol = None,
    atol: Atol = None,
    exact: Exact = False,
    policy: PolicyFile = None,
    verbose: options.Verbose = False,
) -> None:
    """Find the smallest case that still fails as one finding does, and its nearest neighbour that passes.

    It lowers the integer axes, and leaves out a generated graph's steps. The finding is one of verify, or with
    --old-python or --old-target one of compare. Exits 0 once the case is stored, and 2 if the job could not be done.

    \b
    Examples:
      numdiff shrink snapshots/new 'softmax/rows=64,cols=1025/triton/output' my_kernels.py
      numdiff shrink snapshots/new ID --old-python ../old/bin/python --python ../new/bin/python
    """
    from numdiff.api.snapshots import policy_of
    from numdiff.capture.driver.executor import fork_server
    from numdiff.capture.driver.output_folder import HOME
    from numdiff.capture.protocol import WorkerOptions
    from numdiff.gate.checking import open_baseline
    from numdiff.judge.policy.rules import flags_rule
    from numdiff.shrinking import shrink as shrinking
    from numdiff.shrinking.trials import Trials, TrialSide
    from numdiff.snapshot.ids import case_key

    compares = old_python is not None or bool(old_target)
    if compares and (against is not None or max_rel_error is not None):
        raise NumdiffError("--against and --max-rel-error are for a finding of verify, which has no old side")
    if exact and not compares:
        raise NumdiffError("--exact is for a finding of compare: give --old-python or --old-target")
    if output is not None and ("://" in output or Path(output).expanduser().exists()):
        raise NumdiffError(f"-o needs a local folder that does not exist yet, not {output}")
    rule = flags_rule(rtol=rtol, atol=atol, exact=exact)
    rules = policy_of(policy, rule, (), strict=False, allow_inconclusive=False)
    stored = open_baseline(snapshot)
    case, wanted = shrinking.case_to_shrink(stored, id)
    devices = options.comma_separated([device or _device_type(case.device)])
    folder = cache(lambda: Path(output).expanduser() if output else HOME / _free_name("shrunk", HOME))
    workers = WorkerOptions(python, devices, options.checked_timeout(timeout), verbose=verbose, jobs=jobs)
    with ExitStack() as stack:
        scratch = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="numdiff-", ignore_cleanup_errors=True)
        )
        new, old = TrialSide(targets or [], stack.enter_context(fork_server(workers))), None
        if compares:
            server = stack.enter_context(fork_server(replace(workers, python=old_python or python)))
            old = TrialSide(old_target or new.targets, server)
        trials = Trials(stored, case, new, old, rules, against, max_rel_error, tf32)
        shrunk = shrinking.shrink(
            trials,
            wanted,
            Path(scratch),
            folder,
            lambda params: say(f"still fails: {printable(case_key(params))}\n", sys.stderr),
        )
    given = {
        "--against": against,
        "--max-rel-error": max_rel_error,
        "--rtol": rtol,
        "--atol": atol,
        "--policy": policy,
    }
    flags = [word for flag, value in given.items() if value is not None for word in (flag, str(value))]
    sides = [str(folder() / side) for side in (("old", "new") if compares else ("",))]
    explain = ["numdiff", "explain", *sides, shrunk.finding.id, *flags, *["--exact"] * exact]
    offer = "to see why the smallest cannot be judged"
    if shrunk.finding.passed is False:  # A script needs a limit that is known to hold.
        explain += ["--repro", f"{_free_name('repro', Path(), ('.py', '.safetensors', '_code'))}.py"]
        offer = "for a script that shows the smallest"
    lines = [*_lines(shrunk), f"tried {counted(shrunk.tried, 'case')}; {offer}:"]
    say("".join(f"{printable(line)}\n" for line in [*lines, f"  {shell_line(explain)}"]))


def _device_type(stored: str | None) -> str:
    """Return "cuda" for a case that ran on "cuda:1 NVIDIA H100"."""
    return (stored or "cpu").partition(" ")[0].partition(":")[0]


def _free_name(stem: str, folder: Path, endings: tuple[str, ...] = ("",)) -> str:
    """Return the first of "stem", "stem-2" and so on that the folder does not have with any of the endings."""
    names = (stem if count == 1 else f"{stem}-{count}" for count in itertools.count(1))
    return next(name for name in names if not any((folder / f"{name}{end}").exists() for end in endings))


def _lines(shrunk: "Shrunk") -> Iterator[str]:
    from numdiff.snapshot.ids import case_key, is_upstream

    finding, case = shrunk.finding, shrunk.case
    yield f"smallest failing case: {case.key}"
    yield f"  {finding.gap or finding.verdict}  {finding.id}"
    yield from (f"  {line}" for line in (finding.reason or "").splitlines()[:1])
    shapes = {name: each.full_shape or each.shape for name, each in case.inputs.tensors.items()}
    if shown := [f"{name} {shape}" for name, shape in shapes.items() if not is_upstream(name)]:
        yield f"  inputs: {', '.join(shorten(shown, _MOST_INPUTS))}"
    for text in case.inputs.values.values():
        if isinstance(text, str) and "\n" in text:  # As a graph's source.
            yield from (f"    {line}" for line in text.splitlines())
    if shrunk.neighbour is None:
        yield "nearest passing case: none was found by changing one axis"
    else:
        yield f"nearest passing case: {case_key(shrunk.neighbour)}"
