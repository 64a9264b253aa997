"""Deciding which changes ``numdiff accept`` puts into a baseline, and building the manifest that it then has."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import partial
from typing import Any

from numdiff.capture.plan.replay import case_slot
from numdiff.capture_options import CaptureOptions, sweep_of, values_in
from numdiff.errors import NumdiffError
from numdiff.gate.additions import wrong_additions
from numdiff.gate.case_merge import MergedCase, merge_case
from numdiff.gate.history import measure_changes
from numdiff.judge.pairs import CasePair
from numdiff.judge.policy.rules import Policy
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, OUTPUT, role, selects
from numdiff.snapshot.integrity import first_fault
from numdiff.snapshot.manifest import AcceptedChange, AcceptRecord, Case, KernelInfo, Manifest
from numdiff.snapshot.reader import Snapshot, paired_cases, require_matches, stored_options
from numdiff.snapshot.settings import environment_differences
from numdiff.snapshot.sources import joined_sources
from numdiff.snapshot.writing.revision import revise_snapshot, tidy_baseline


@dataclass(frozen=True)
class Acceptance:
    """The result of one accept."""

    manifest: Manifest  # The baseline's, afterwards.
    accepted: AcceptRecord | None  # None: there was nothing to accept.
    kept: list[str]  # The ids that were chosen and that new lacks, but was not asked for.
    wrong: Sequence[str] = ()  # A sentence for each added result that ``verify`` fails.


def accept(
    old: Snapshot,
    new: Snapshot,
    *,
    only: Sequence[str] = (),
    reason: str | None = None,
    remove: bool = False,
    dry_run: bool = False,
) -> Acceptance:
    """Put new's chosen results into old. With ``remove``, what new lacks leaves old even if new was not asked for
    it.
    """
    _check_sides(old, new, reason)
    require_matches(only, [old, new])
    pairs = paired_cases(old, new)
    removable = partial(
        _was_asked,
        old.manifest,
        stored_options(new)[0],
        _same_choice(old, new),
        {case_slot(case): case for case in new.manifest.cases},
    )
    merges = [merge_case(was, now, only, (lambda *_: True) if remove else removable) for was, now in pairs]
    cases = [merged.case for merged in merges if merged.case]
    if not cases:
        raise NumdiffError(f"that would leave {old.location} with no case at all")
    _check_bytes(old, new, pairs, merges)
    changes = measure_changes(
        [(CasePair(*pair, (old, new)), merged) for pair, merged in zip(pairs, merges, strict=True)]
    )
    kernels = _kernels(old, new, cases, only)
    whole = all(merged.whole for merged in merges)
    changes += _other_changes(old, new, kernels, whole=whole)
    kept = [id for each, pair in zip(merges, pairs, strict=True) for id in _kept_ids(each, pair[0])]
    if not changes:
        if not dry_run:
            tidy_baseline(old)
        return Acceptance(old.manifest, None, kept)
    time = datetime.now(timezone.utc).isoformat(timespec="seconds")
    environment = (new if whole else old).manifest.environment
    record = AcceptRecord(
        time,
        reason,
        new.manifest.id,
        new.manifest.environment,
        _brief(new.manifest.request),
        changes,
        old.manifest.id,
        replaced_environment={} if environment == old.manifest.environment else old.manifest.environment,
    )
    manifest = replace(
        old.manifest,
        id=uuid.uuid4().hex,
        environment=environment,
        sources=joined_sources(old.manifest.sources, new.manifest.sources),
        planned=len(cases),
        kernels=kernels,
        cases=cases,
        accepts=[*old.manifest.accepts, record],
    )
    wrong = wrong_additions(new, [each.id for each in changes if each.verdict == "added"], Policy())
    return Acceptance(manifest if dry_run else revise_snapshot(old, new, manifest), record, kept, wrong)


def _check_sides(old: Snapshot, new: Snapshot, reason: str | None) -> None:
    if reason is not None and not reason.strip():
        raise NumdiffError("the reason is blank: say why the change is right")
    for side in (old, new):
        if side.manifest.kind != "capture":
            raise NumdiffError(
                f"{side.location} was not made by 'numdiff capture': accept works on captures only"
            )
        if side.incomplete:
            raise NumdiffError(side.incomplete)
    if stored_options(old)[0].collected != stored_options(new)[0].collected:
        raise NumdiffError(
            f"only one of {old.location} and {new.location} holds a program's calls: keep a baseline for each"
        )


def _same_choice(old: Snapshot, new: Snapshot) -> bool:
    """Return whether new's options chose all the cases and backends that the baseline's did."""

    def choice(options: CaptureOptions) -> Any:
        # Which passes were asked for is decided for each result, in ``_was_asked``.
        return (
            options.targets,
            sweep_of(options),
            values_in(options, "passes") | {"mode": None, "broadcast": None},
        )

    now, (first, *later) = choice(stored_options(new)[0]), stored_options(old)
    return all(choice(each) == now for each in (first, *(each for each in later if not each.choices)))


def _was_asked(
    baseline: Manifest,
    request: CaptureOptions,
    same_choice: bool,
    captured: dict[str, Case],
    case: Case,
    backend: str,
    name: str | None,
) -> bool:
    """Return whether new's capture was asked for a result. A narrower capture must not empty the baseline."""
    held, there = request.held.get(case_slot(case)), captured.get(case_slot(case))
    if request.held:
        asked = held is not None and not {
            backend,
            baseline.declared_backend(case.kernel, backend),
        }.isdisjoint(held.backends)
    else:
        asked = same_choice or (there is not None and backend in there.backends)
    mode, broadcast = (held.mode, held.broadcast) if held else (request.mode, request.broadcast)
    passes = {OUTPUT: mode != "bwd", GRAD: mode != "fwd", GRAD_BROADCAST: mode != "fwd" and broadcast}
    return asked and (name is None or passes.get(role(name), True))


def _kept_ids(merged: MergedCase, case: Case | None) -> Iterator[str]:
    with_leaves = {backend for backend, name in merged.kept if name is not None}
    for backend, name in merged.kept:
        if case is not None and (name is not None or backend not in with_leaves):
            yield str(case.run_id(backend).leaf(name))


def _check_bytes(
    old: Snapshot, new: Snapshot, pairs: list[tuple[Case | None, Case | None]], merges: list[MergedCase]
) -> None:
    """Raise if either side is damaged. Changes are found by their digests, which must therefore be true."""
    fault = first_fault(new, new.manifest.cases)
    if fault:
        raise NumdiffError(f"nothing can be accepted from {new.location}, which is damaged: {fault}")
    fault = first_fault(
        old, [was for (was, _), merged in zip(pairs, merges, strict=True) if was and merged.case]
    )
    if fault:
        raise NumdiffError(f"the baseline {old.location} is damaged: {fault}. Restore it first")


def _kernels(old: Snapshot, new: Snapshot, cases: list[Case], only: Sequence[str]) -> dict[str, KernelInfo]:
    """Return the kernels' records after the accept. A kernel's own rules change only if it is chosen as a whole."""
    kernels = {}
    for kernel in dict.fromkeys(case.kernel for case in cases):
        was, now = old.manifest.kernels.get(kernel), new.manifest.kernels.get(kernel)
        info = (now or was) if selects(only, [kernel, f"{kernel}/"]) else (was or now)
        if info is not None:
            others = [name for each in (was, now) if each for name in each.backends]
            held = {name for case in cases if case.kernel == kernel for name in case.backends}
            backends = dict.fromkeys([*info.backends, *(name for name in others if name in held)])
            kernels[kernel] = replace(info, backends=list(backends))
    return kernels


def _other_changes(
    old: Snapshot, new: Snapshot, kernels: dict[str, KernelInfo], *, whole: bool
) -> Iterator[AcceptedChange]:
    for kernel, info in kernels.items():
        if info.rules != old.manifest.kernels.get(kernel, info).rules:
            yield AcceptedChange(kernel, "rules")
    for each in environment_differences(old.manifest.environment, new.manifest.environment) if whole else ():
        if not each.path.startswith("git."):
            yield AcceptedChange(each.path, "environment")


def _brief(request: dict[str, Any]) -> dict[str, Any]:
    """Return the options without a check's list of cases, which is long and which the baseline holds anyway."""
    return {name: value for name, value in request.items() if name != "held"}
