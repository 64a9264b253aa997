"""``numdiff release``."""

from typing import TYPE_CHECKING, Annotated

import typer

from numdiff.cli.output import progress_bar
from numdiff.cli.reports import Atol, Exact, Only, PolicyFile, Rtol, judging

if TYPE_CHECKING:
    from numdiff.judge.results import Comparison


@judging
def release(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The snapshot of the last release.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The snapshot of the candidate.")],
    rtol: Rtol = None,
    atol: Atol = None,
    exact: Exact = False,
    only: Only = None,
    policy: PolicyFile = None,
) -> "Comparison":
    """Compare, and tick the release checklist from the evidence.

    Exits 0 when every required item is ticked, 1 when one fails, and 2 when one has no evidence.

    \b
    Example:
      numdiff release snapshots/v1 snapshots/v2 --html release.html
    """
    from numdiff.api import gating

    with progress_bar("comparing") as progress:
        return gating.release(
            old, new, rtol=rtol, atol=atol, exact=exact, only=only or (), policy=policy, progress=progress
        )
