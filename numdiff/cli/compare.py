"""``numdiff compare``."""

from typing import TYPE_CHECKING, Annotated

import typer

from numdiff.cli.capture_options import Ray
from numdiff.cli.output import progress_bar
from numdiff.cli.reports import Atol, Exact, Only, PolicyFile, Rtol, judging

if TYPE_CHECKING:
    from numdiff.judge.results import Comparison


@judging
def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A snapshot, a tensor file or a folder of them.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The same, after the change.")],
    reference: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Files with the true values, in place of OLD's reference."),
    ] = None,
    rtol: Rtol = None,
    atol: Atol = None,
    exact: Exact = False,
    only: Only = None,
    policy: PolicyFile = None,
    trust_digests: Annotated[
        bool, typer.Option("--trust-digests", help="Do not read tensors whose recorded digests agree.")
    ] = False,
    ray: Ray = None,
) -> "Comparison":
    """Judge NEW against OLD.

    Exits 0 on a pass, 1 when a finding fails, and 2 when the job could not be done.

    \b
    Example:
      numdiff compare snapshots/old snapshots/new --only 'softmax/*' --json report.json
    """
    from numdiff.api import snapshots

    with progress_bar("comparing") as progress:
        return snapshots.compare(
            old,
            new,
            reference=reference,
            rtol=rtol,
            atol=atol,
            exact=exact,
            only=only or (),
            policy=policy,
            trust_digests=trust_digests,
            ray=ray,
            progress=progress,
        )
