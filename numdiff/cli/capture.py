"""``numdiff capture`` and ``numdiff list``."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from numdiff.cli import capture_options as options
from numdiff.errors import NumdiffError

DEFAULT_TIMEOUT = 600.0


def capture(
    targets: options.Targets = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="DIR",
            help="The snapshot, or its URL. Default: a fresh folder in snapshots/.",
        ),
    ] = None,
    backend: options.Backends = None,
    dtype: options.Dtypes = None,
    sets: options.Sets = None,
    size: options.SizeOption = None,
    num_inputs: options.NumInputs = None,
    layouts: options.Layouts = False,
    configs: options.Configs = False,
    mode: options.ModeOption = options.Mode.both,
    inputs_from: options.InputsFrom = None,
    repeat: Annotated[
        int, typer.Option(metavar="N", min=1, help="Runs of each case, the cold one included.")
    ] = 2,
    broadcast: options.Broadcast = True,
    reference: options.Reference = True,
    poison: Annotated[bool, typer.Option(help="Fill torch.empty with NaN while a kernel runs.")] = True,
    code: Annotated[
        bool, typer.Option(help="Store the kernels' source and generated code; --no-code keeps only digests.")
    ] = True,
    trace: Annotated[
        bool,
        typer.Option("--trace", help="Also write a Chrome trace of each case, with each kernel's source."),
    ] = False,
    tf32: options.Tf32 = None,
    device: options.Device = None,
    python: options.Python = None,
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
    from numdiff.capture.plan import replay
    from numdiff.capture.plan.sharding import parse_shard
    from numdiff.capture.protocol import WorkerOptions
    from numdiff.cli.capture_output import closing_lines, failed_runs, next_steps, show
    from numdiff.cli.capture_progress import shown_progress
    from numdiff.cli.capture_verify import verifier
    from numdiff.snapshot.storage.urls import Url, parse_location

    part = None if shard is None else parse_shard(shard)
    if verify and part and part.count > 1:
        raise NumdiffError("--verify needs a whole snapshot: run 'numdiff verify' after 'numdiff merge'")
    if resume and output is None:
        raise NumdiffError("--resume needs the snapshot to finish: give it with -o")
    request = replace(
        options.chosen_cases(targets, backend, dtype, sets, size, num_inputs, layouts, mode),
        configs=configs,
        repeat=repeat,
        broadcast=broadcast,
        reference=reference,
        poison=poison,
        code=code,
        trace=trace,
        tf32=tf32,
    )
    old = None if inputs_from is None else replay.open_inputs(inputs_from)
    if old is not None:
        request = replay.inheriting(request, old, size_given=size is not None)
    devices = options.comma_separated([device] if device else None)
    worker_options = WorkerOptions(python, devices, options.checked_timeout(timeout), compile_cache, verbose)
    destination = supervisor.OutputOptions(
        parse_location(output) if output else None, force, resume, space_check
    )
    make_executor: supervisor.ExecutorFactory = local_executor
    if ray is not None:
        from numdiff.cluster.capture import ray_executor

        uses_urls = any(isinstance(parse_location(each), Url) for each in (output, inputs_from) if each)
        make_executor = partial(ray_executor, ray, uses_urls=uses_urls)
    with verifier() if verify else nullcontext() as verifying:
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
        show(closing_lines(str(path), manifest))
        verdict = verifying.report(output or str(path)) if verifying else 0
    status = 1 if failed_runs(manifest) else verdict
    if part and part.count > 1:
        show([f"next, with all {part.count:,} shards: numdiff merge PART... -o DIR"])
    elif not verify or output is None:
        show(next_steps(path, request, old.location if old else None))
    raise typer.Exit(status)


def list_cases(
    targets: options.Targets = None,
    backend: options.Backends = None,
    dtype: options.Dtypes = None,
    sets: options.Sets = None,
    size: options.SizeOption = None,
    num_inputs: options.NumInputs = None,
    layouts: options.Layouts = False,
    configs: options.Configs = False,
    mode: options.ModeOption = options.Mode.both,
    inputs_from: options.InputsFrom = None,
    broadcast: options.Broadcast = True,
    reference: options.Reference = True,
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
    from numdiff.capture.plan import replay
    from numdiff.capture.plan.catalogue import built_in_names, plugins
    from numdiff.capture.plan.sharding import parse_shard
    from numdiff.capture.protocol import WorkerOptions
    from numdiff.cli.capture_output import listing_lines, show

    request = options.chosen_cases(targets, backend, dtype, sets, size, num_inputs, layouts, mode)
    request = replace(request, configs=configs, broadcast=broadcast, reference=reference)
    if inputs_from is not None:
        request = replay.inheriting(request, replay.open_inputs(inputs_from), size_given=size is not None)
    worker_options = WorkerOptions(python, options.comma_separated([device] if device else None))
    plan, estimates = plan_capture(
        request, worker_options, shard=None if shard is None else parse_shard(shard)
    )
    others = (
        []
        if request.targets
        else [name for name in (*built_in_names(), *plugins()) if name not in plan.kernels]
    )
    uncounted = [
        "note: --configs adds backends that are found only when the kernels run, and are not counted"
    ]
    show(listing_lines(plan, estimates, others) + uncounted * configs)
