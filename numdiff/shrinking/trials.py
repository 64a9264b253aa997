"""Running variants of one stored case as ordinary captures, and telling whether each fails as the first did."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from numdiff.capture.driver import supervisor
from numdiff.capture.driver.executor import executor_on
from numdiff.capture.driver.process import ForkServer
from numdiff.capture.plan.catalogue import is_built_in
from numdiff.capture.plan.replay import case_slot
from numdiff.capture_options import CaptureOptions
from numdiff.formats.opening import open_snapshot
from numdiff.gate.checking import check_options
from numdiff.judge.modes.compare import compare_snapshots
from numdiff.judge.modes.verify import verify_snapshot
from numdiff.judge.policy.rules import Policy
from numdiff.judge.results import Comparison, Finding
from numdiff.shrinking.search import Params, TrialResult
from numdiff.snapshot.ids import case_identity, case_key, role
from numdiff.snapshot.manifest import Case
from numdiff.snapshot.reader import Snapshot


@dataclass(frozen=True)
class TrialSide:
    """The code that one side runs, and where."""

    targets: Sequence[str]
    server: ForkServer  # It is kept from trial to trial, with its compilers' caches.


@dataclass(frozen=True)
class Trials:
    """Says how variants of a case are captured and judged. With an old side they are compared, and else verified."""

    snapshot: Snapshot
    case: Case
    new: TrialSide
    old: TrialSide | None
    policy: Policy
    against: str | None = None
    max_rel_error: float | None = None
    tf32: bool | None = None
    backends: Sequence[str] = ()  # By default, all that the case has.

    def judge(self, cases: list[Params], folder: Path) -> Comparison:
        """Capture the cases into the folder, or into ``old`` and ``new`` in it, and judge them."""
        if self.old is None:
            return self.verify(self._capture(self.new, cases, folder))
        old = self._capture(self.old, cases, folder / "old")
        has_inputs = any(isinstance(case.inputs.tree, dict) for case in old.manifest.cases)
        new = self._capture(self.new, cases, folder / "new", old if has_inputs else None)
        return compare_snapshots(old, new, self.policy)

    def verify(self, snapshot: Snapshot, only: tuple[str, ...] = ()) -> Comparison:
        against = (
            self.against if any(self.against in case.backends for case in snapshot.manifest.cases) else None
        )
        policy = replace(self.policy, only=only)
        return verify_snapshot(snapshot, policy, against=against, max_rel_error=self.max_rel_error)

    def results(self, cases: list[Params], symptom: "Symptom", folder: Path) -> list[TrialResult]:
        """Return how each case does, and keep none of their files."""
        comparison = self.judge(cases, folder)
        results = [symptom.result_in(comparison, case_key(params)) for params in cases]
        shutil.rmtree(folder)
        return results

    def _capture(
        self, side: TrialSide, cases: list[Params], path: Path, old: Snapshot | None = None
    ) -> Snapshot:
        request = replace(self._request(side.targets, cases), inputs_from=old.manifest.id if old else None)
        destination = supervisor.OutputOptions(path, check_space=False)
        supervisor.capture(
            request,
            side.server.options,
            destination,
            inputs_from=old,
            make_executor=lambda *_: executor_on(side.server, request, keep=True),
        )
        return open_snapshot(path)

    def _request(self, targets: Sequence[str], cases: list[Params]) -> CaptureOptions:
        """Return the options that run exactly these cases, as ``check`` runs those of a baseline."""
        case = self.case
        runs = [str(case.run_id(backend)) for backend in self.backends or case.backends]
        request = check_options(self.snapshot, targets, only=runs, tf32=self.tf32)
        if not targets and is_built_in(
            case.kernel
        ):  # One operator is quicker to plan than its whole catalogue.
            request = replace(request, targets=[case.kernel])
        changes = [
            {axis: [text] for axis, text in each.items() if text != case.params[axis]} for each in cases
        ]
        return replace(
            request,
            inherited_axes=request.inherited_axes | (changes[0] if len(changes) == 1 else {}),
            held={
                case_identity(case.kernel, case_key(each)): request.held[case_slot(case)] for each in cases
            },
            choices=[
                replace(choice, axes=choice.axes | change) for change in changes for choice in request.choices
            ],
        )


@dataclass(frozen=True)
class Symptom:
    """What it means to fail in the same way as one finding."""

    finding: Finding
    failures: dict[str, tuple[str, ...]]  # How the runs of its case stopped.

    @classmethod
    def of(cls, comparison: Comparison, finding: Finding) -> "Symptom":
        return cls(finding, _failures(comparison, finding))

    def result_in(self, comparison: Comparison, key: str) -> TrialResult:
        if self.shown_in(comparison, key):
            return "fails"
        findings = self._counterparts(comparison, key)
        is_clean = not any(each.passed is False or each.gap == "inconclusive" for each in findings)
        return "passes" if is_clean and any(each.passed for each in findings) else "other"

    def shown_in(self, comparison: Comparison, key: str) -> Finding | None:
        """Return the finding of this case that fails in the same way, if there is one."""
        return next(
            (each for each in self._counterparts(comparison, key) if self._is_like(comparison, each)), None
        )

    def _counterparts(self, comparison: Comparison, key: str) -> list[Finding]:
        """Return the findings on the same tensor, or else on those in its role: a smaller graph has other results."""
        name, slot = self.finding.name, case_identity("", key)
        own = [
            each
            for each in comparison.findings
            if case_identity("", each.key) == slot and each.backend == self.finding.backend
        ]
        if name is None:
            return own
        named = [each for each in own if each.name == name]
        return named or [each for each in own if role(each.name or "") == role(name)]

    def _is_like(self, comparison: Comparison, other: Finding) -> bool:
        finding = self.finding
        if _varies(finding) != _varies(other):  # A race, or a read beyond an input, need not vary each time.
            steady = other if _varies(finding) else finding
            same = steady.values_fail and not steady.passed
        elif finding.passed is None:
            same = other.gap == finding.gap and other.values_fail == finding.values_fail
        else:
            same = finding.verdict in other.problems
        if not same or (other.name is None) != (finding.name is None):
            return False
        return finding.name is not None or _failures(comparison, other) == self.failures


def _varies(finding: Finding) -> bool:
    return finding.outcome == "baseline nondeterministic" or "nondeterministic" in finding.problems


def _failures(comparison: Comparison, finding: Finding) -> dict[str, tuple[str, ...]]:
    """Return the kind, stage and exception type of the failure on each side, in the finding's run or its inputs."""
    found: dict[str, tuple[str, ...]] = {}
    for side, snapshot in comparison.sides.items():
        case = snapshot.case(finding.origin)
        for backend in ("inputs", finding.backend or "inputs") if case else ():
            if case and (run := case.run(backend)) and (failure := run.failure):
                exception = failure.message.partition(":")[0] if failure.kind == "exception" else ""
                found[f"{side}/{backend}"] = (failure.kind, failure.stage, exception)
    return found
