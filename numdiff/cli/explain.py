"""``numdiff explain``."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numdiff.cli.output import progress_bar, say, wants_colour
from numdiff.cli.reports import (
    AllowDtypeChange,
    AllowInconclusive,
    Atol,
    Exact,
    Maps,
    PolicyFile,
    Rtol,
    Strict,
)
from numdiff.errors import NumdiffError

if TYPE_CHECKING:
    from numdiff.judge.results import Comparison


def explain(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A snapshot, a tensor file or a folder of them.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The same, after the change.")],
    id: Annotated[
        str | None, typer.Argument(metavar="ID", help="A finding's id, as a report gives it.")
    ] = None,
    repro: Annotated[
        str | None, typer.Option(metavar="FILE.py", help="Write a standalone script that shows the fault.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Let --repro replace files that exist.")] = False,
    reference: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Files with the true values, in place of OLD's reference."),
    ] = None,
    against: Annotated[str | None, typer.Option(metavar="BACKEND", help="As in verify.")] = None,
    max_rel_error: Annotated[float | None, typer.Option(metavar="X", help="As in verify.")] = None,
    rtol: Rtol = None,
    atol: Atol = None,
    exact: Exact = False,
    policy: PolicyFile = None,
    strict: Strict = False,
    allow_inconclusive: AllowInconclusive = False,
    maps: Maps = None,
    allow_dtype_change: AllowDtypeChange = False,
) -> None:
    """One finding in depth: its worst elements, an error map, and the code that changed.

    'numdiff explain DIR ID' explains a finding of 'numdiff verify DIR'. Exits 0 if the finding passes,
    1 if it fails, and 2 if it is uncovered or the job could not be done.

    \b
    Example:
      numdiff explain snapshots/old snapshots/new 'softmax/cols=1025/triton/grad.x' --repro bug.py
    """
    from numdiff.diagnosis.lookup import pick_finding
    from numdiff.report import explanation
    from numdiff.text import printable

    limits: dict[str, Any] = {
        "rtol": rtol,
        "atol": atol,
        "policy": policy,
        "strict": strict,
        "allow_inconclusive": allow_inconclusive,
    }
    if id is not None and (against is not None or max_rel_error is not None):
        raise NumdiffError(
            "--against and --max-rel-error are for a finding of verify: 'numdiff explain DIR ID'"
        )
    if id is not None:
        limits |= {"map": maps or (), "allow_dtype_change": allow_dtype_change}
        comparison, wanted = _compared(old, new, id, reference=reference, exact=exact, **limits)
    elif os.path.exists(new) or "://" in new or exact or reference or maps or allow_dtype_change:
        raise NumdiffError("give the id of a finding after OLD and NEW: 'numdiff compare OLD NEW' lists them")
    else:
        comparison, wanted = _verified(old, new, against=against, max_rel_error=max_rel_error, **limits)
    finding = pick_finding(comparison, wanted)
    glyphs = "utf" in (sys.stdout.encoding or "").lower()
    say(explanation.render(comparison, finding, colour=wants_colour(sys.stdout), glyphs=glyphs))
    if repro is not None:
        from numdiff.report.repro.script import write_repro

        say(
            "\n"
            + "".join(
                f"wrote {printable(str(path))}\n"
                for path in write_repro(comparison, finding, repro, force=force)
            )
        )
    passed = True if finding.gap and comparison.strictness == "lenient" else finding.passed
    if passed and comparison.incomplete:
        raise NumdiffError(comparison.incomplete[0])
    raise typer.Exit({True: 0, False: 1, None: 2}[passed])


def _compared(old: str, new: str, id: str, **options: Any) -> tuple["Comparison", str]:
    from numdiff.api import snapshots
    from numdiff.diagnosis.lookup import resolve_id
    from numdiff.formats.opening import open_pair
    from numdiff.snapshot.manifest import RECORDING

    stored = list(open_pair(old, new))
    # A recording is judged whole, and joining its ranks makes ids that neither side stores.
    wanted, only = (None, ()) if stored[0].manifest.kind == RECORDING else resolve_id(id, stored)
    with progress_bar("comparing") as progress:
        comparison = snapshots.compare(old, new, only=only, progress=progress, **options)
    judged = (each.id for each in comparison.findings if id in (each.id, str(each.origin)))
    known = [*comparison.sides.values(), *stored]
    return comparison, wanted or next(judged, None) or resolve_id(id, known)[0]


def _verified(snapshot: str, id: str, **options: Any) -> tuple["Comparison", str]:
    from numdiff.api import snapshots
    from numdiff.diagnosis.lookup import resolve_id
    from numdiff.formats.opening import open_snapshot

    wanted, only = resolve_id(id, [open_snapshot(snapshot)])
    with progress_bar("verifying") as progress:
        return snapshots.verify(snapshot, only=only, progress=progress, **options), wanted
