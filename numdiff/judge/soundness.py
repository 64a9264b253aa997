"""Findings about what a case's files hold besides the results that are judged."""

from collections.abc import Collection, Iterable, Iterator

from numdiff.errors import DamagedError
from numdiff.judge.finding import UNCOVERED, Finding
from numdiff.judge.remarks import is_edited
from numdiff.judge.runs import Place, View
from numdiff.snapshot.manifest import Case, runs_of
from numdiff.snapshot.reader import Snapshot


def unlisted_tensors(sides: Iterable[tuple[Snapshot, Case | None]], labels: Collection[str]) -> list[Finding]:
    """In the runs with these labels. No kernel made such a tensor, so it neither passes nor fails."""
    found: dict[tuple[str, str], list[str]] = {}
    cases = [(snapshot, case) for snapshot, case in sides if case]
    for snapshot, case in cases:
        for label, run in runs_of(case):
            for name, said in snapshot.unlisted(case, run) if label in labels else ():
                found.setdefault((label, name), []).append(said)
    return [
        Place.of(cases[0][1], label).finding(name, UNCOVERED, "no manifest lists it", warnings=tuple(said))
        for (label, name), said in found.items()
    ]


def damaged_inputs(snapshot: Snapshot, case: Case) -> Iterator[Finding]:
    """With no second side to hold them to, only their digests show that the results came from them."""
    view = View(snapshot, case.inputs, "inputs")
    for name, entry in case.inputs.tensors.items():
        try:
            view.tensor(name)
            if is_edited(view, name):
                where = snapshot.folder.describe(entry.file)
                raise DamagedError(f"{name!r} in {where} does not match its digest: it changed after capture")
        except DamagedError as error:
            yield Place.of(case, "inputs").finding(name, "corrupt", str(error))
