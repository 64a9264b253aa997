"""Judging many cases in this process. ``--ray`` puts another ``Judge`` in its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from numdiff.judge.cases import CasePair, CaseResult, compare_case
from numdiff.judge.jobs import Progress, finish, together


@dataclass(frozen=True)
class Judged:
    results: list[CaseResult]  # In the order of the cases.
    trusted: int = 0  # The tensors that were taken as identical by their digests.
    notes: tuple[str, ...] = ()

    @property
    def trust_note(self) -> str:
        tensors = f"{self.trusted:,} tensor{' was' if self.trusted == 1 else 's were'}"
        return f"--trust-digests: {tensors} taken as identical by the recorded digests, and not read"


class Judge(Protocol):
    def __call__(
        self, cases: Sequence[CasePair], *, trust_digests: bool, progress: Progress | None
    ) -> Judged: ...


def judge_here(cases: Sequence[CasePair], *, trust_digests: bool, progress: Progress | None) -> Judged:
    if not trust_digests:
        return Judged(finish(together(map(compare_case, cases)), progress))
    from numdiff.judge.digests import compare_trusting

    found = finish(together(map(compare_trusting, cases)), progress)
    return Judged([result for result, _ in found], sum(count for _, count in found))
