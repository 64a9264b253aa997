"""One case under ``verify``: what its reference can be trusted with, and the pairs of its results."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from numdiff.judge.measure import is_measurable
from numdiff.judge.pairs import RunPair, TensorPair
from numdiff.judge.policy.rules import Rulebook
from numdiff.judge.results import Finding
from numdiff.snapshot.ids import EAGER, MUTATED, role
from numdiff.snapshot.manifest import NO_RUN, Case, Run, leaf_names
from numdiff.snapshot.reader import RunRef, Snapshot

GROSS = 8  # No conditioning of a problem excuses an error of so many times its limit.


@dataclass(frozen=True)
class VerifyCase:
    """One case, and how it is to be verified."""

    snapshot: Snapshot
    case: Case
    anchor: str
    rules: Rulebook
    only: Sequence[str]
    max_rel_error: float | None

    @property
    def source(self) -> str | None:
        """The backend whose float64 run is the reference, or "reference" if the kernel declares its own."""
        info = self.snapshot.manifest.kernels.get(self.case.kernel)
        return info.reference if info else None

    @cached_property
    def reference(self) -> RunRef:
        return RunRef(self.snapshot, self.case.reference or NO_RUN, "the reference")

    @cached_property
    def runs(self) -> dict[str, RunRef]:
        return {
            backend: RunRef(self.snapshot, run, backend)
            for backend, run in self.case.backends.items()
            if not run.inapplicable
        }

    def pair_with(self, old: RunRef, backend: str, name: str) -> TensorPair:
        """Pair a backend's result with the same result of another run, under the default rule."""
        runs = RunPair(
            self.case.run_id(backend),
            old,
            self.runs[backend],
            self.reference,
            self.rules,
            always_measure=True,
        )
        return runs.pair(name)

    def pair_alone(self, backend: str, name: str) -> TensorPair:
        """Pair a backend's result with the reference. Rules go by the backend's dtype, not the reference's."""
        own = self.pair_with(self.runs[backend], backend, name)
        exact = is_measurable(self.reference, own.new, name)
        return TensorPair(
            own.id,
            self.reference,
            own.new,
            None,
            own.tolerance,
            old_is_exact=exact,
            max_rel_error=self.max_rel_error,
        )

    def has_user_limits(self, backend: str, name: str) -> bool:
        return self.max_rel_error is not None or self.pair_alone(backend, name).tolerance.has_limits

    def is_plain(self, backend: str | None) -> bool:
        """Return whether a backend is PyTorch's own operators, whose float64 code is apart from the other dtypes'."""
        run = self.case.backends.get(EAGER)
        return backend == EAGER and not (run and run.triton)

    def can_blame(self, backend: str) -> bool:
        """Return whether the reference is sound, and owes nothing to this backend."""
        return self.source != backend and (self.source in (None, "reference") or self.is_plain(self.source))

    def is_screened(self, finding: Finding) -> bool:
        """Return whether capture has shown that the plain code's own dtypes do not explain this failure."""
        variation = self.case.inputs.variation
        if variation is None or not self.is_plain(finding.backend):
            return False
        return variation.kind == "overlap" or (
            variation.kind in ("values", "size") and finding.verdict == "nonfinite"
        )

    def no_reference_text(self) -> str:
        why = self.reference.run.stop_reason("it")
        return f"there is no reference: {why}" if why else "there is no reference"


@dataclass(frozen=True)
class AlignedVerify:
    """The pairs of one case."""

    case: VerifyCase
    # For each backend, the results that it should have.
    names: dict[str, list[str]] = field(default_factory=dict)
    anchor: dict[str, TensorPair] = field(default_factory=dict)  # By name.
    repeats: dict[str, TensorPair] = field(default_factory=dict)  # By name, where the anchor's runs differ.
    others: dict[tuple[str, str], TensorPair] = field(default_factory=dict)  # By backend and name.

    @property
    def pairs(self) -> list[TensorPair]:
        return [*self.anchor.values(), *self.repeats.values(), *self.others.values()]


def align_case(case: VerifyCase) -> AlignedVerify:
    """Pair the anchor with the reference and with its own repeats, and each other backend with the anchor."""
    aligned = AlignedVerify(case)
    if case.case.inputs.stop_reason("") or not case.runs:
        return aligned
    anchor = case.runs[case.anchor]
    for backend, own in case.runs.items():
        is_anchor = backend == case.anchor
        aligned.names[backend] = _expected_names(
            own.run, (case.reference if is_anchor else anchor).run, mutations=not is_anchor
        )
        for name in aligned.names[backend]:
            if is_anchor:
                aligned.anchor[name] = case.pair_alone(backend, name)
                if (first := _first_run(anchor, name)) is not None:
                    aligned.repeats[name] = case.pair_with(first, backend, name)
            elif case.case.run_id(backend).is_selected(case.only, [name]) and (
                name in anchor or is_mutation(anchor, own, name)
            ):
                aligned.others[backend, name] = case.pair_with(anchor, backend, name)
    return aligned


def is_far_off(finding: Finding) -> bool:
    """Return whether a result is far past its limits, which already allow for noise."""
    found = finding.assessment
    return (
        finding.passed is False
        and found is not None
        and bool(found.nonfinite or (found.limit_used or 0) > GROSS)
    )


def _expected_names(own: Run, model: Run, *, mutations: bool) -> list[str]:
    """Return a run's own results, and those of ``model`` that it should have made too."""
    lacking = (name for name in leaf_names(model) if name not in own and not own.stopped_before(name))
    return leaf_names(own) + [name for name in lacking if mutations or role(name) != MUTATED]


def _first_run(anchor: RunRef, name: str) -> RunRef | None:
    """Return the run without the later values of one result, or None if that result did not vary."""
    run, entry = anchor.run, anchor.run.tensors.get(name)
    if name not in run.varying and not (entry and entry.repeats):
        return None
    tensors = run.tensors | {name: replace(entry, repeats=[])} if entry else {}
    return RunRef(anchor.snapshot, replace(run, tensors=tensors, varying=[]), "its first run")


def is_mutation(anchor: RunRef, own: RunRef, name: str) -> bool:
    """Return whether a result is a changed input, which both runs got far enough to change."""
    return role(name) == MUTATED and not (anchor.run.stopped_before(name) or own.run.stopped_before(name))
