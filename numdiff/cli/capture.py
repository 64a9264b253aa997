"""``numdiff capture`` and ``numdiff list``."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numdiff.capture_options import CaptureOptions
from numdiff.cli import capture_options as options
from numdiff.cli.reports import AllowInconclusive, Strict
from numdiff.errors import NumdiffError

if TYPE_CHECKING:
    from numdiff.snapshot.reader import Snapshot

DEFAULT_TIMEOUT = 600.0


@options.takes_capture_options
def capture(
    given: dict[str, Any],
    output: options.Output = None,
    inputs_from: options.InputsFrom = None,
    function: options.Functions = None,
    device: options.Device = None,
    jobs: options.Jobs = None,
    python: options.Python = None,
    import_path: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR", help="Look for modules here first, also under --python. Repeatable."),
    ] = None,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    compile_cache: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Keep compiled kernels here. Default: compile everything anew."),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Finish an incomplete snapshot.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a snapshot, once the new one is whole.")
    ] = False,
    space_check: Annotated[bool, typer.Option(help="Refuse a capture that is not expected to fit.")] = True,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also judge each backend against the reference.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="With --verify, list every tensor.")] = False,
    strict: Strict = False,
    allow_inconclusive: AllowInconclusive = False,
    shard: options.ShardOption = None,
    ray: options.Ray = None,
    verbose: options.Verbose = False,
) -> None:
    """Run kernels, forward and backward, and store inputs, outputs and gradients.

    Exits 1 when a case crashed; all the others are stored.

    \b
    Examples:
      numdiff capture -o snapshots/old
      numdiff capture my_kernels.py --dtype bf16 --inputs-from snapshots/old -o snapshots/new
    """
    from numdiff.capture.driver import supervisor
    from numdiff.capture.driver.executor import local_executor
    from numdiff.capture.plan.sharding import parse_shard
    from numdiff.capture.protocol import WorkerOptions
    from numdiff.cli.capture_output import closing_lines, failed_runs, next_steps, print_lines
    from numdiff.cli.capture_progress import shown_progress
    from numdiff.snapshot.storage.urls import Url, parse_location

    part = None if shard is None else parse_shard(shard)
    if verify and part and part.count > 1:
        raise NumdiffError("--verify needs a whole snapshot: run 'numdiff verify' after 'numdiff merge'")
    if not verify and (everything or strict or allow_inconclusive):
        raise NumdiffError(
            "--all, --strict and --allow-inconclusive are for the report of --verify: add that flag"
        )
    if resume and output is None:
        raise NumdiffError("--resume needs the snapshot to finish: give it with -o")
    request, old = _request(given, inputs_from, function)
    devices = options.comma_separated([device] if device else None)
    worker_options = WorkerOptions(
        python,
        devices,
        options.checked_timeout(timeout),
        compile_cache,
        verbose,
        jobs=jobs,
        import_path=list(map(os.path.abspath, import_path or [])),
    )
    destination = supervisor.OutputOptions(
        parse_location(output) if output else None, force, resume, space_check
    )
    make_executor: supervisor.ExecutorFactory = local_executor
    if ray is not None:
        from numdiff.cluster.capture import ray_executor

        uses_urls = any(isinstance(parse_location(each), Url) for each in (output, inputs_from) if each)
        make_executor = partial(ray_executor, ray, uses_urls=uses_urls)
    with ExitStack() as stack:
        verifying = None
        if verify:
            from numdiff.cli.capture_verify import verifier

            verifying = stack.enter_context(verifier(strict=strict, allow_inconclusive=allow_inconclusive))
        if verifying and ray is None:  # Other machines cannot see its folder.
            worker_options = replace(worker_options, verifying=verifying.folder)
        with shown_progress() as observer:
            path, manifest = supervisor.capture(
                request,
                worker_options,
                destination,
                inputs_from=old,
                observer=observer,
                shard=part,
                make_executor=make_executor,
            )
        print_lines(closing_lines(str(path), manifest))
        verdict = verifying.report(output or str(path), everything=everything) if verifying else 0
    status = 1 if failed_runs(manifest) else verdict
    if part and part.count > 1:
        print_lines([f"next, with all {part.count:,} shards: numdiff merge PART... -o DIR"])
    elif not verify or output is None:
        print_lines(
            next_steps(path, request, old.location if old and request.inputs_from else None, observer.plan)
        )
    raise typer.Exit(status)


def _request(
    given: dict[str, Any], inputs_from: str | None, functions: list[str] | None
) -> tuple[CaptureOptions, "Snapshot | None"]:
    """Return the capture's options, and the snapshot that it replays."""
    from numdiff.capture.plan import replay
    from numdiff.capture.plan.calls import with_functions

    old = None if inputs_from is None else replay.open_inputs(inputs_from)
    if functions:
        given = given | {"targets": with_functions(given.get("targets", []), functions, old)}
    return CaptureOptions(**given) if old is None else replay.replay_options(given, old), old


@options.takes_capture_options
def list_cases(
    given: dict[str, Any],
    inputs_from: options.InputsFrom = None,
    function: options.Functions = None,
    device: options.Device = None,
    python: options.Python = None,
    shard: options.ShardOption = None,
) -> None:
    """Show the cases that 'capture' would run with the same options, and their size. No kernel runs.

    \b
    Example:
      numdiff list jagged_sum --set B=1024 --set sparsity=0.3
    """
    from numdiff.capture.driver.supervisor import plan_capture
    from numdiff.capture.plan.catalogue import GENERATED, built_in_names, plugins
    from numdiff.capture.plan.sharding import parse_shard
    from numdiff.capture.protocol import WorkerOptions
    from numdiff.cli.capture_output import listing_lines, print_lines

    request, old = _request(given, inputs_from, function)
    worker_options = WorkerOptions(python, options.comma_separated([device] if device else None))
    plan, estimates = plan_capture(
        request, worker_options, inputs_from=old, shard=None if shard is None else parse_shard(shard)
    )
    others = (
        []
        if request.targets or request.collected
        else [name for name in (*built_in_names(), *GENERATED, *plugins()) if name not in plan.kernels]
    )
    uncounted = [
        "note: --configs adds backends that are found only when the kernels run, and are not counted"
    ]
    print_lines(listing_lines(plan, estimates, others) + (uncounted if request.configs else []))
