"""``numdiff merge``."""

from typing import Annotated

import typer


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
    from numdiff.cli.capture_output import closing_lines, show
    from numdiff.errors import NumdiffError
    from numdiff.formats.opening import open_snapshot
    from numdiff.snapshot import shards
    from numdiff.snapshot.storage.urls import parse_location
    from numdiff.text import counted

    if not output:
        raise NumdiffError("-o needs a folder or a URL")
    place = parse_location(output)
    manifest, notes = shards.merge_shards(list(map(open_snapshot, parts)), place, force=force, resume=resume)
    show([f"merged {counted(len(parts), 'shard')}", *(f"note: {note}" for note in notes)])
    show(closing_lines(str(place), manifest))
