"""What new's manifest shows of the results that old has nothing to hold to, which no comparison judges."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from numdiff.judge.policy import Policy, rulebook
from numdiff.judge.runs import Place
from numdiff.snapshot.ids import MUTATED, case_identity, role
from numdiff.snapshot.manifest import Entry
from numdiff.snapshot.reader import Snapshot


@dataclass(frozen=True)
class Unmatched:
    id: str
    entry: Entry
    reference: Entry | None
    is_input: bool  # It is what the run left in an input.

    @property
    def nonfinite(self) -> int:
        """Beyond the reference's. Without one an infinity may be a mask, so only NaN counts."""
        own, true = self.entry.summary, self.reference and self.reference.summary
        if own is None:
            return 0
        return max(own.nan - true.nan, 0) + max(own.inf - true.inf, 0) if true else own.nan


def unmatched(old: Snapshot, new: Snapshot, policy: Policy) -> Iterator[Unmatched]:
    """New's tensors that old lacks, or never made as it crashed or was skipped. Not those ignored or filtered out."""
    olds = {case_identity(case.kernel, case.key): case for case in old.manifest.cases}
    rules = cache(partial(rulebook, policy, old, command="compare"))
    for case in new.manifest.cases:
        was = olds.get(case_identity(case.kernel, case.key))
        for backend, run in case.backends.items():
            before, place = was.backends.get(backend) if was else None, Place.of(was or case, backend)
            for name, entry in run.tensors.items():
                if (before and name in before.tensors) or not place.is_selected(policy.only, [name]):
                    continue
                rule = rules(case.kernel).tolerance(place.id(name), entry.dtype).rule
                if not (rule and rule.ignore):
                    true = case.reference.tensors.get(name) if case.reference else None
                    yield Unmatched(place.id(name), entry, true, role(name) == MUTATED)
