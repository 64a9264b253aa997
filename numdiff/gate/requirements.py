"""The checklist items that a policy's ``[release]`` table asks for: coverage, the device and the expected upgrade."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from numdiff.dtypes import find_dtype
from numdiff.gate.items import NOTHING_COMPARED, Objection, failed, not_required, ticked, unproven
from numdiff.judge.policy.rules import Coverage, ReleaseRequirements, Upgrade
from numdiff.judge.results import ChecklistItem, Comparison, Finding
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, MUTATED, OUTPUT, glob_matches, join_id, role
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.settings import comparable_settings, flatten_settings, split_values, value_text
from numdiff.text import counted, listed

_PASSES = {OUTPUT: "forward", MUTATED: "forward", GRAD: "backward", GRAD_BROADCAST: "backward"}
_NAMED = 10  # So many kernels are named in one fact.

Covered = dict[str, set[tuple[str | None, str | None, str]]]  # For each kernel: backend, dtype and pass.


def coverage_item(
    comparison: Comparison, measured: list[Finding], required: Sequence[Coverage]
) -> ChecklistItem:
    """Return the item that says whether all the required kernels, backends, dtypes and passes were measured."""
    if not required:
        return not_required("coverage", "the policy requires none")
    covered = _covered(comparison.new, measured)
    kernels = list(
        dict.fromkeys(case.kernel for side in comparison.sides.values() for case in side.manifest.cases)
    )
    if gaps := dict.fromkeys(gap for each in required for gap in _gaps(each, kernels, covered)):
        why = "Not everything that the policy requires was compared."
        advice = "Capture what is lacking in both old and new, or require less under [release] in the policy."
        return failed("coverage", Objection(why, advice, tuple(gaps)))
    return ticked("coverage", map(_described, required))


def _covered(new: Snapshot, measured: list[Finding]) -> Covered:
    """Return what was measured. A case's dtype is its ``dtype`` axis, so a bfloat16 case never covers float32."""
    covered: Covered = defaultdict(set)
    for finding in measured:
        case = new.case(finding.origin)
        swept = find_dtype(case.params.get("dtype", "")) if case else None
        dtype = swept.name if swept else finding.new and finding.new.dtype
        stage = _PASSES.get(role(finding.name or ""), "forward")
        covered[finding.kernel].update(
            itertools.product((finding.backend, None), (dtype or None, None), [stage])
        )
    return covered


def _gaps(required: Coverage, kernels: list[str], covered: Covered) -> Iterator[str]:
    passes = ("forward", "backward") if required.backward else ("forward",)
    for pattern in required.kernels or ("*",):
        matching = [kernel for kernel in kernels if glob_matches(pattern, kernel)]
        if not matching:
            yield f"no captured kernel matches {pattern}"
        for kernel in matching:
            for wanted in itertools.product(required.backends or [None], required.dtypes or [None], passes):
                if wanted not in covered[kernel]:
                    yield _gap_text(kernel, *wanted)


def _gap_text(kernel: str, backend: str | None, dtype: str | None, direction: str) -> str:
    where = f" in {dtype}" * bool(dtype) + f" on the backend {backend}" * bool(backend)
    return f"the {direction} pass of the kernel {kernel} was not compared{where}"


def _described(required: Coverage) -> str:
    lists = (required.kernels or ["every kernel"], required.backends, required.dtypes)
    kernels, backends, dtypes = map(", ".join, lists)
    passes = "forward and backward" if required.backward else "forward"
    return f"{kernels}{f' on {backends}' * bool(backends)}{f' in {dtypes}' * bool(dtypes)}, {passes}"


def device_item(new: Snapshot, measured: list[Finding], device: str | None) -> ChecklistItem:
    """Return the item that says whether new ran on the required device."""
    if device is None:
        return not_required("device", "the policy requires none")
    settings = new.settings
    usual = (
        f"{settings['device.type']} {settings.get('device.name', '')}" if "device.type" in settings else None
    )
    wrong: dict[str, dict[str, None]] = defaultdict(dict)  # For each place, what ran there.
    seen: dict[str, None] = {}
    for finding in measured:
        case, backend = new.case(finding.origin), finding.backend or ""
        where = (case.device if case else None) or usual
        if case is None or where is None:
            why, advice = (
                "New does not say which device it ran on.",
                "Make new with 'numdiff capture', which records it.",
            )
            return unproven("device", Objection(why, advice, (f"{new.location} records no device",)))
        kind, _, name = where.partition(" ")
        kind, run = kind.partition(":")[0], case.backends.get(backend)
        seen[name or kind] = None
        if not _is_device(device, kind, name):
            wrong[f"on {name or kind}, not on {device}"][finding.kernel] = None
        elif run is not None and run.interpreted and kind != "cpu":
            wrong["in Triton's interpreter, and not on a GPU"][join_id(finding.kernel, backend)] = None
    if wrong:
        why = "Some or all of new did not run on the device that the policy requires."
        advice = "Capture new on that device, or correct 'device' under [release] in the policy."
        facts = tuple(f"{listed(list(ran), _NAMED)} ran {place}" for place, ran in wrong.items())
        return failed("device", Objection(why, advice, facts))
    return ticked("device", seen) if seen else unproven("device", NOTHING_COMPARED)


def _is_device(wanted: str, kind: str, name: str) -> bool:
    wanted = unicodedata.normalize("NFKC", wanted).lower()
    if wanted == "gpu":
        return kind in ("cuda", "xpu", "mps")
    return wanted == kind or has_words(name, wanted)


def has_words(name: str, wanted: str) -> bool:
    """Return whether a device's name holds these whole words, so that an A100 is no A10."""
    name, wanted = (unicodedata.normalize("NFKC", each).lower().replace("-", " ") for each in (name, wanted))
    return glob_matches(f"* {wanted} *", f" {name} ")


# The environment must have changed as the policy expects, and in no other way.

_ALWAYS = ("git",)  # Any upgrade is a commit.
# Settings that say the same thing again.
_IMPLIED = {
    "torch.version": ("torch.commit",),
    "triton.version": ("triton.distribution", "triton.distribution_version", "triton.ptxas"),
    "triton.distribution_version": ("triton.version", "triton.distribution", "triton.ptxas"),
    "cuda.version": ("cuda.cublas",),
    "device.name": ("device.capability", "device.multiprocessors", "triton.ptxas"),
}


def upgrade_item(old: Snapshot, new: Snapshot, upgrades: Sequence[Upgrade]) -> ChecklistItem:
    """Return the item that says whether the expected upgrade happened."""
    if not upgrades:
        return not_required("upgrade", "the policy requires none")
    if unrecorded := _unrecorded(old, new):
        return unproven("upgrade", unrecorded)
    _, now = comparable_settings(old.manifest.environment, new.manifest.environment)
    faults: list[str] = []
    happened = []
    for each in upgrades:
        before, when = _before_upgrade(old, each, now.get(each.path))
        faults += filter(None, [_fault(each, before, now.get(each.path))])
        happened.append(_change(each.path, before, now.get(each.path)) + when)
    if faults:
        why = "The upgrade from old to new is not the one that the policy requires."
        advice = (
            "Capture new in the upgraded environment, or correct 'upgrade' under [release] in the policy."
        )
        return failed("upgrade", Objection(why, advice, tuple(faults)))
    return ticked("upgrade", happened)


def _unrecorded(old: Snapshot, new: Snapshot) -> Objection | None:
    """Return an objection if a side does not record its environment."""
    facts = tuple(f"{side.location} records no environment" for side in (old, new) if not side.settings)
    why = "The environments cannot be compared unless both sides record theirs."
    return (
        Objection(why, "Make both sides with 'numdiff capture', which records it.", facts) if facts else None
    )


def _before_upgrade(old: Snapshot, upgrade: Upgrade, now: Any) -> tuple[Any, str]:
    """Return old's value of a setting, and a remark if that is the value from before an accept.

    A baseline takes on the new environment when its results are accepted, which comes before the release. That
    counts only for an upgrade to a named version: any past accept would satisfy ``"*"``.
    """
    was = old.settings.get(upgrade.path)
    for accept in reversed(old.manifest.accepts) if was == now and upgrade.new != "*" else ():
        before = flatten_settings(accept.replaced_environment).get(upgrade.path, was)
        if before != was:
            return before, f", accepted into old on {accept.time[:10]}"
    return was, ""


def _fault(upgrade: Upgrade, was: Any, now: Any) -> str | None:
    if was is None and now is None:
        return f"{upgrade.path} is recorded on neither side"
    if was == now:
        return f"{upgrade.path} is {was} on both sides"
    for side, value, wanted in (("old", was, upgrade.old), ("new", now, upgrade.new)):
        if not (_names(wanted, value) if upgrade.path == "device.name" else _fits(wanted, value)):
            return f"{upgrade.path} is {value_text(value)} in {side}, where {wanted} is expected"
    return None


def _fits(wanted: str, value: Any) -> bool:
    """Return whether a version fits a pattern. ``3.7`` fits 3.7.1 and 3.7+git, but not 3.70."""
    wanted, text = wanted.lower(), value_text(value).lower()
    return any(glob_matches(wanted + rest, text) for rest in ("", ".*", "+*"))


def _names(wanted: str, value: Any) -> bool:
    """Return whether every device in a recorded name fits. A merged snapshot may record several."""
    return all(has_words(name, wanted) for name in split_values(value_text(value)))


def environment_item(
    comparison: Comparison, old: Snapshot, requirements: ReleaseRequirements
) -> ChecklistItem:
    """Return the item that says whether anything else in the environment changed."""
    if unrecorded := _unrecorded(old, comparison.new):
        return unproven("environment", unrecorded)
    expected = {path for each in requirements.upgrades for path in (each.path, *_IMPLIED.get(each.path, ()))}
    allowed: list[str] = []
    others: list[str] = []
    for each in comparison.environment:
        if each.path not in expected:
            free = any(_covers(pattern, each.path) for pattern in (*_ALWAYS, *requirements.may_change))
            (allowed if free else others).append(_change(each.path, each.old, each.new))
    if others:
        why = f"Old and new differ in {counted(len(others), 'setting')} that the policy does not allow to change."
        advice = (
            "Undo the change and capture new again, or list it in 'may_change' under [release] in the policy."
        )
        return failed("environment", Objection(why, advice, tuple(others)))
    same = len(old.settings.keys() - {each.path for each in comparison.environment})
    return ticked("environment", (f"{same:,} settings are equal", *(f"allowed: {each}" for each in allowed)))


def _covers(pattern: str, path: str) -> bool:
    return glob_matches(pattern.lower(), path.lower()) or path.lower().startswith(f"{pattern.lower()}.")


def _change(path: str, was: Any, now: Any) -> str:
    return f"{path}: {value_text(was)} -> {value_text(now)}"
