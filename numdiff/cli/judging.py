"""The commands that judge stored snapshots: ``compare``, ``verify`` and ``release``."""

from typing import TYPE_CHECKING, Annotated

import typer

from numdiff.cli.capture_options import Ray
from numdiff.cli.output import progress_bar
from numdiff.cli.reports import (
    AllowDtypeChange,
    AllowInconclusive,
    Atol,
    Exact,
    Maps,
    Only,
    PolicyFile,
    Rtol,
    Strict,
    judging,
)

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
    strict: Strict = False,
    allow_inconclusive: AllowInconclusive = False,
    maps: Maps = None,
    allow_dtype_change: AllowDtypeChange = False,
    trust_digests: Annotated[
        bool, typer.Option("--trust-digests", help="Do not read tensors whose recorded digests agree.")
    ] = False,
    ray: Ray = None,
) -> "Comparison":
    """Judge NEW against OLD.

    Exits 0 on a pass, 1 when a finding fails, and 2 when it is inconclusive or the job could not be done.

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
            strict=strict,
            allow_inconclusive=allow_inconclusive,
            map=maps or (),
            allow_dtype_change=allow_dtype_change,
            trust_digests=trust_digests,
            ray=ray,
            progress=progress,
        )


@judging
def verify(
    snapshot: Annotated[str, typer.Argument(metavar="DIR", help="A snapshot.")],
    against: Annotated[
        str | None,
        typer.Option(
            metavar="BACKEND",
            help="Hold the other backends to this one. By default eager, or else the first.",
        ),
    ] = None,
    max_rel_error: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="Hold every backend to this relative RMS error against the reference."
        ),
    ] = None,
    rtol: Rtol = None,
    atol: Atol = None,
    only: Only = None,
    policy: PolicyFile = None,
    strict: Strict = False,
    allow_inconclusive: AllowInconclusive = False,
) -> "Comparison":
    """Judge each backend of one snapshot against its float64 reference.

    Exits 0 on a pass, 1 when a finding fails, and 2 when it is inconclusive or nothing could be verified.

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
            strict=strict,
            allow_inconclusive=allow_inconclusive,
            progress=progress,
        )


@judging
def release(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The snapshot of the last release.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The snapshot of the candidate.")],
    rtol: Rtol = None,
    atol: Atol = None,
    exact: Exact = False,
    only: Only = None,
    policy: PolicyFile = None,
    strict: Strict = False,
    allow_inconclusive: AllowInconclusive = False,
    maps: Maps = None,
    allow_dtype_change: AllowDtypeChange = False,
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
            old,
            new,
            rtol=rtol,
            atol=atol,
            exact=exact,
            only=only or (),
            policy=policy,
            strict=strict,
            allow_inconclusive=allow_inconclusive,
            map=maps or (),
            allow_dtype_change=allow_dtype_change,
            progress=progress,
        )
