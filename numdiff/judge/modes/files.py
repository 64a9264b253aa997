"""Findings about what a case's files hold, besides the results that are judged."""

from collections.abc import Collection, Iterable, Iterator

from numdiff.errors import DamagedError
from numdiff.judge.results import Finding, make_finding, make_uncovered, with_warnings
from numdiff.judge.views.derived import as_stored
from numdiff.snapshot.integrity import is_edited
from numdiff.snapshot.manifest import Case, runs_of
from numdiff.snapshot.reader import RunRef, SafetensorsStore, Snapshot


def unlisted_tensors(sides: Iterable[tuple[Snapshot, Case | None]], labels: Collection[str]) -> list[Finding]:
    """Return a finding for each tensor that was added by hand to the files of the runs with these labels.

    No kernel made such a tensor, and nothing says what it should be, so it is inconclusive.
    """
    found: dict[tuple[str, str], list[str]] = {}
    cases = [(as_stored(snapshot), case) for snapshot, case in sides if case]
    for snapshot, case in cases:
        for label, run in runs_of(case):
            for name, said in snapshot.unlisted(case, run) if label in labels else ():
                found.setdefault((label, name), []).append(said)
    advice = "take it out of the file, or capture that snapshot again"
    return [
        with_warnings(
            make_uncovered(
                cases[0][1].run_id(label).leaf(name), "inconclusive", "no manifest lists it", advice
            ),
            said,
        )
        for (label, name), said in found.items()
    ]


def damaged_references(case: Case, references: Iterable[RunRef | None]) -> list[Finding]:
    """Return a finding for each reference tensor that cannot be read, or was edited after capture.

    The results are judged without one that cannot be read. An edited one could excuse any fault.
    """
    found: dict[str, Finding] = {}
    for reference in {id(each.run): each for each in references if each}.values():
        # Not so under --trust-digests.
        reads_all = isinstance(as_stored(reference.snapshot).store, SafetensorsStore)
        for name in reference.run.tensors:
            origin = case.run_id("reference").leaf(name)
            try:
                reference.tensor(name)
                reference.noise(name)
            except DamagedError as error:
                found[name] = make_finding(origin, "corrupt", str(error))
            if name not in found and reads_all and is_edited(reference, name):
                reason = f"the reference in {reference.snapshot.location} was edited after capture"
                advice = "restore the file, or capture again; give true values of your own with --reference"
                found[name] = make_uncovered(origin, "inconclusive", reason, advice)
    return list(found.values())


def damaged_inputs(snapshot: Snapshot, case: Case) -> Iterator[Finding]:
    """Yield a finding for each input that is unreadable or edited. With one snapshot, only the digests show that."""
    inputs = RunRef(snapshot, case.inputs, "inputs")
    for name, entry in case.inputs.tensors.items():
        try:
            inputs.tensor(name)
            if is_edited(inputs, name):
                where = snapshot.folder.describe(entry.file)
                raise DamagedError(f"{name!r} in {where} does not match its digest: it changed after capture")
        except DamagedError as error:
            yield make_finding(case.run_id("inputs").leaf(name), "corrupt", str(error))
