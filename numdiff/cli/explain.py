"""``numdiff explain``."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from numdiff.cli.output import progress_bar, say, wants_colour
from numdiff.cli.reports import AllowInconclusive, Atol, Exact, PolicyFile, Rtol, Strict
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
        comparison, wanted = _compared(old, new, id, reference=reference, exact=exact, **limits)
    elif os.path.exists(new) or "://" in new or exact or reference:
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

    wanted, only = resolve_id(id, list(open_pair(old, new)))
    with progress_bar("comparing") as progress:
        return snapshots.compare(old, new, only=only, progress=progress, **options), wanted


def _verified(snapshot: str, id: str, **options: Any) -> tuple["Comparison", str]:
    from numdiff.api import snapshots
    from numdiff.diagnosis.lookup import resolve_id
    from numdiff.formats.opening import open_snapshot

    wanted, only = resolve_id(id, [open_snapshot(snapshot)])
    with progress_bar("verifying") as progress:
        return snapshots.verify(snapshot, only=only, progress=progress, **options), wanted
