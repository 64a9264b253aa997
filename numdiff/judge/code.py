"""Which code ran on each side of a comparison, and what changed in it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from numdiff.judge.code_changes import Changes, TextChange, changes_between, sentence_of
from numdiff.judge.code_diffs import text_diffs
from numdiff.judge.comparison import Comparison, Difference
from numdiff.judge.finding import Finding
from numdiff.snapshot.ids import case_identity, join_id
from numdiff.snapshot.manifest import LaunchedCode
from numdiff.snapshot.reader import Snapshot


@dataclass(frozen=True, eq=False)
class CodeChange:
    """How one backend's kernels differ between the two sides of one case."""

    kinds: tuple[str, ...]  # Of "source", "launch", "generated" and "library"; empty if none changed.
    sentence: str
    launch: list[Difference]  # Paths are "softmax_fwd.BLOCK".
    _texts: list[TextChange] = field(repr=False)
    _sides: tuple[Snapshot | None, Snapshot | None] = field(repr=False)  # None: it stores no texts.

    def diffs(self) -> list[tuple[str, list[str]]]:
        """A title and the lines of a unified diff for each changed text, or one line on why there is none."""
        return text_diffs(self._texts, *self._sides)


class _Runs:
    """The runs that have code recorded on both sides, each judged once."""

    def __init__(self, old: Snapshot, new: Snapshot) -> None:
        self._old, self._new = old, new
        self.codes = dict(_recorded(old, new))
        self._judged: dict[str, CodeChange] = {}

    def change(self, run_id: str) -> CodeChange:
        if run_id not in self._judged:
            old, new = self.codes[run_id]
            found: Changes = changes_between(old, new)
            sides = (self._old if old.stored else None, self._new if new.stored else None)
            self._judged[run_id] = CodeChange(
                found.kinds, sentence_of(found, old, new), found.launch, found.texts, sides
            )
        return self._judged[run_id]


_runs: WeakKeyDictionary[Comparison, _Runs] = WeakKeyDictionary()


def code_change(comparison: Comparison, finding: Finding) -> CodeChange | None:
    """For the finding's run. None unless its code was recorded on both sides."""
    runs = _runs_of(comparison)
    run_id = join_id(finding.case, finding.backend or "")
    return runs.change(run_id) if runs and run_id in runs.codes else None


def changed_runs(comparison: Comparison) -> dict[str, CodeChange]:
    """Every compared run whose code changed, whether it passes or not, by its id."""
    runs = _runs_of(comparison)
    if runs is None:
        return {}
    differing = [run_id for run_id, (old, new) in runs.codes.items() if old.kernels != new.kernels]
    if differing and comparison.only:
        selected = {join_id(finding.case, finding.backend or "") for finding in comparison.findings}
        differing = [run_id for run_id in differing if run_id in selected]
    return {run_id: change for run_id in differing if (change := runs.change(run_id)).kinds}


def _runs_of(comparison: Comparison) -> _Runs | None:
    if comparison.old is None:
        return None
    if comparison not in _runs:
        _runs[comparison] = _Runs(comparison.old, comparison.new)
    return _runs[comparison]


def _recorded(old: Snapshot, new: Snapshot) -> Iterator[tuple[str, tuple[LaunchedCode, LaunchedCode]]]:
    """By old's ids, which are the findings'."""
    news = {case_identity(case.kernel, case.key): case for case in new.manifest.cases}
    for case in old.manifest.cases:
        other = news.get(case_identity(case.kernel, case.key))
        for backend, run in case.backends.items() if other else ():
            theirs = other.backends.get(backend) if other else None
            if run.code and theirs and theirs.code:
                yield join_id(case.id, backend), (run.code, theirs.code)
