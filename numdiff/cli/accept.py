"""``numdiff accept``."""

from typing import Annotated

import typer

from numdiff.cli.output import say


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
    say(acceptance.render(baseline, source, history, done.kept, dry_run=dry_run, everything=everything))
