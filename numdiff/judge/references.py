"""The reference that a run is judged with."""

from collections.abc import Iterable, Iterator

from numdiff.errors import DamagedError, NumdiffError
from numdiff.judge.finding import Finding
from numdiff.judge.runs import Place, View
from numdiff.snapshot.ids import case_identity
from numdiff.snapshot.manifest import Case, Run, float_of
from numdiff.snapshot.reader import Snapshot

Source = tuple[Snapshot, Case | None]


def reference_of(source: Source, backend: str, *, given: bool) -> View | None:
    """A case's own reference. In files that were ``given`` as the reference, the results serve as well."""
    snapshot, case = source
    run = _reference_run(case, backend, given=given) if case else None
    return View(snapshot, run, "the reference") if run else None


def _reference_run(case: Case, backend: str, *, given: bool) -> Run | None:
    return case.reference or (case.backends.get(backend) if given else None)


def damaged_references(case: Case, views: Iterable[View | None]) -> Iterator[Finding]:
    """A finding for each reference tensor that cannot be read. The results are judged without it."""
    damage: dict[str, str] = {}
    for view in {id(view.run): view for view in views if view}.values():
        for name in view.run.tensors:
            try:
                view.tensor(name)
            except DamagedError as error:
                damage.setdefault(name, str(error))
    return (Place.of(case, "reference").finding(name, "corrupt", why) for name, why in damage.items())


def _shapes(run: Run) -> dict[str, list[int]]:
    """Of its tensors, and of its Python floats."""
    shapes = {name: entry.full_shape or entry.shape for name, entry in run.tensors.items()}
    return shapes | {name: [] for name, value in run.values.items() if float_of(value) is not None}


def check_given(reference: Snapshot, old: Snapshot) -> list[str]:
    """A warning if a reference that was given fits only some of old's tensors; an error if it fits none."""
    cases = {case_identity(case.kernel, case.key): case for case in reference.manifest.cases}
    fitting = total = 0
    for case in old.manifest.cases:
        given = cases.get(case_identity(case.kernel, case.key))
        for backend, run in case.backends.items():
            true = given and _reference_run(given, backend, given=True)
            shapes, offered = _shapes(run), _shapes(true or Run())
            total += len(shapes)
            fitting += sum(offered.get(name) == shape for name, shape in shapes.items())
    if not fitting:
        named = (
            "the reference" if reference.location == "reference" else f"{reference.location}, the reference,"
        )
        raise NumdiffError(f"{named} has no tensor with the name and shape of one in {old.location}")
    lacking = f"{total - fitting:,} of {total:,} tensors"
    return [f"{reference.location} has no reference of the right shape for {lacking}"] * (fitting < total)
