"""``numdiff verify``."""

from typing import TYPE_CHECKING, Annotated

import typer

from numdiff.cli.output import progress_bar
from numdiff.cli.reports import Atol, Only, PolicyFile, Rtol, judging

if TYPE_CHECKING:
    from numdiff.judge.results import Comparison


@judging
def verify(
    snapshot: Annotated[str, typer.Argument(metavar="DIR", help="A snapshot.")],
    against: Annotated[
        str | None,
        typer.Option(metavar="BACKEND", help="The yardstick. By default eager, or else the first backend."),
    ] = None,
    max_rel_error: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="Hold every backend to this relative RMS error, not to the yardstick."
        ),
    ] = None,
    rtol: Rtol = None,
    atol: Atol = None,
    only: Only = None,
    policy: PolicyFile = None,
) -> "Comparison":
    """Judge each backend of one snapshot against its float64 reference.

    Exits 0 on a pass, 1 when a finding fails, and 2 when nothing could be verified.

    \b
    Example:
      numdiff verify snapshots/new --against eager
    """
    from numdiff.api import snapshots

    with progress_bar("verifying") as progress:
        return snapshots.verify(
            snapshot,
            against=against,
            max_rel_error=max_rel_error,
            rtol=rtol,
            atol=atol,
            only=only or (),
            policy=policy,
            progress=progress,
        )
