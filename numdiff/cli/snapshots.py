"""The commands that list and join snapshots: ``show`` and ``merge``."""

import sys
from typing import Annotated

import typer

from numdiff.cli.output import say, wants_colour


def show(
    snapshot: Annotated[
        str, typer.Argument(metavar="DIR", help="A snapshot, a tensor file or a folder of them.")
    ],
    glob: Annotated[
        str | None, typer.Argument(metavar="[GLOB]", help="Show only the ids that match.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Verify each tensor's digest.")] = False,
) -> None:
    """Show what is stored, with each tensor's summary.

    Exits 1 when a file is damaged or, with --check, was edited.

    \b
    Example:
      numdiff show snapshots/new 'softmax/*/triton/*' --check
    """
    from numdiff.formats.opening import open_snapshot
    from numdiff.report import contents
    from numdiff.snapshot.inventory import take_inventory

    inventory = take_inventory(open_snapshot(snapshot), glob, check=check)
    say(contents.render(inventory, colour=wants_colour(sys.stdout)))
    raise typer.Exit(inventory.status)


def merge(
    parts: Annotated[list[str], typer.Argument(metavar="PART...", help="Every shard of one capture.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The whole snapshot.")],
    resume: Annotated[bool, typer.Option("--resume", help="Finish a merge that was interrupted.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a snapshot, once the new one is whole.")
    ] = False,
) -> None:
    """Join the shards that 'capture --shard I/N' wrote into one snapshot.

    Exits 2 when a shard is missing, given twice, damaged, or from other software or options.

    \b
    Example:
      numdiff merge parts/* -o snapshots/new
    """
    from numdiff.cli.capture_output import closing_lines, print_lines
    from numdiff.errors import NumdiffError
    from numdiff.formats.opening import open_snapshot
    from numdiff.snapshot import shards
    from numdiff.snapshot.storage.urls import parse_location
    from numdiff.text import counted

    if not output:
        raise NumdiffError("-o needs a folder or a URL")
    place = parse_location(output)
    manifest, notes = shards.merge_shards(list(map(open_snapshot, parts)), place, force=force, resume=resume)
    print_lines([f"merged {counted(len(parts), 'shard')}", *(f"note: {note}" for note in notes)])
    print_lines(closing_lines(str(place), manifest))
