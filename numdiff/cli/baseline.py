"""The commands that work on a baseline: ``check`` and ``accept``."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from numdiff.cli import capture_options as options
from numdiff.cli.capture import DEFAULT_TIMEOUT
from numdiff.cli.output import progress_bar, say
from numdiff.cli.reports import AllowInconclusive, Atol, Exact, Only, PolicyFile, Rtol, Strict, judging
from numdiff.errors import NumdiffError, UnfinishedError

if TYPE_CHECKING:
    from numdiff.judge.results import Comparison


@judging
def check(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KERNEL|FILE.py|MODULE]...",
            help="Where your kernels are. Default: kernels under [check] in the policy file.",
            show_default=False,
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A snapshot. Default: baseline under [check] in the policy file."),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="Keep the new capture here. Default: in .numdiff/."
        ),
    ] = None,
    function: options.Functions = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a snapshot at -o.")] = False,
    bisect: Annotated[
        bool, typer.Option("--bisect", help="Exit 125, not 2, where this commit cannot be tested.")
    ] = False,
    rtol: Rtol = None,
    atol: Atol = None,
    exact: Exact = False,
    only: Only = None,
    policy: PolicyFile = None,
    strict: Strict = False,
    allow_inconclusive: AllowInconclusive = False,
    tf32: options.Tf32 = None,
    device: options.Device = None,
    jobs: options.Jobs = None,
    python: options.Python = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    verbose: options.Verbose = False,
) -> "Comparison":
    """Run a baseline's cases on its inputs, here and now, and judge the results against it.

    Exits 0 on a pass, 1 when a finding fails, and 2 when it is inconclusive or the job could not be done.

    \b
    Examples:
      numdiff check my_kernels.py --baseline snapshots/v1
      git bisect run numdiff check my_kernels.py --baseline ../v1 --bisect
    """
    from numdiff.api import gating
    from numdiff.api.snapshots import policy_of
    from numdiff.capture.driver import supervisor
    from numdiff.capture.plan.calls import with_functions
    from numdiff.capture.protocol import WorkerOptions
    from numdiff.cli.capture_progress import shown_progress
    from numdiff.gate import checking
    from numdiff.judge.policy.rules import flags_rule
    from numdiff.snapshot.storage.urls import parse_location

    settings = policy_of(
        policy,
        flags_rule(rtol=rtol, atol=atol, exact=exact),
        only or (),
        strict=strict,
        allow_inconclusive=allow_inconclusive,
    )
    named = targets or ([] if function else list(settings.check.kernels))
    location = _present(settings.check.baseline if baseline is None else baseline, named)
    old = checking.open_baseline(location)
    request = checking.check_options(old, with_functions(named, function, old), only=settings.only, tf32=tf32)
    folder = parse_location(output) if output else checking.kept_folder(old.location)
    checking.require_apart(folder, location)
    devices = options.comma_separated([device] if device else None)
    worker_options = WorkerOptions(
        python, devices, options.checked_timeout(timeout), verbose=verbose, jobs=jobs
    )
    destination = supervisor.OutputOptions(folder, force=force or not output)
    with redirect_stdout(sys.stderr), shown_progress() as observer:  # A report may be on standard output.
        try:
            supervisor.capture(request, worker_options, destination, inputs_from=old, observer=observer)
        except UnfinishedError as error:
            raise NumdiffError(
                f"{error.problem} {'replace it with --force' if output else 'check again'}"
            ) from None
    assert observer.plan is not None
    warnings = checking.unchecked_warnings(old, observer.plan, settings.only)
    with progress_bar("comparing") as progress:
        return gating.judge_check(old, output or str(folder), settings, warnings=warnings, progress=progress)


def _present(location: str | None, targets: list[str]) -> str:
    from numdiff.gate.checking import is_absent
    from numdiff.snapshot.storage.urls import display_location
    from numdiff.text import shell_line

    if location is None:
        raise NumdiffError(
            "name the baseline with --baseline DIR, or as baseline under [check] in numdiff.toml"
        )
    if is_absent(location):
        location = display_location(location)
        command = shell_line(["numdiff", "capture", *targets, "-o", location])
        raise NumdiffError(
            f"there is no baseline at {location}. Make one from code that you trust: {command}"
        )
    return location


def accept(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The baseline, which is changed.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The capture that you reviewed.")],
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Accept only the ids that match; * crosses /. Can be repeated."),
    ] = None,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Why the change is right. It is kept in the baseline.")
    ] = None,
    remove: Annotated[
        bool, typer.Option("--remove", help="Drop what NEW lacks, even if its capture was not asked for it.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="List every change.")] = False,
) -> None:
    """Move reviewed changes from NEW into the baseline OLD, all or nothing.

    \b
    Example:
      numdiff accept snapshots/v1 .numdiff/v1 --only 'softmax/*/triton/*' --reason 'faster exp'
    """
    from numdiff.formats.opening import open_snapshot
    from numdiff.gate import accepting
    from numdiff.report import acceptance

    baseline, source = open_snapshot(old), open_snapshot(new)
    done = accepting.accept(baseline, source, only=only or (), reason=reason, remove=remove, dry_run=dry_run)
    history = done.manifest.accepts if done.accepted else []
    say(
        acceptance.render(
            baseline, source, history, done.kept, done.wrong, dry_run=dry_run, everything=everything
        )
    )
