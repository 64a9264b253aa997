"""``numdiff show``."""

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
