"""Whether a release measured all that its policy requires, and on the right device."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

from numdiff.dtypes import find_dtype
from numdiff.judge.comparison import Comparison
from numdiff.judge.demands import Coverage
from numdiff.judge.finding import Finding
from numdiff.judge.signoff import Item
from numdiff.judge.waiving import CaseFinder
from numdiff.rule import glob_matches
from numdiff.snapshot.keys import GRAD, GRAD_BROADCAST, MUTATED, OUTPUT, join_id, role
from numdiff.snapshot.reading import Snapshot
from numdiff.snapshot.settings import flattened

_PASSES = {OUTPUT: "forward", MUTATED: "forward", GRAD: "backward", GRAD_BROADCAST: "backward"}

Covered = dict[str, set[tuple[str | None, str | None, str]]]  # For each kernel: backend, dtype and pass.


def coverage_item(comparison: Comparison, measured: list[Finding], required: Sequence[Coverage]) -> Item:
    title = "The required kernels, backends, dtypes and passes are covered"
    if not required:
        return Item("coverage", title, "not required", ("the policy requires none",))
    covered = _covered(comparison.new, measured)
    kernels = list(
        dict.fromkeys(case.kernel for side in comparison.sides.values() for case in side.manifest.cases)
    )
    if gaps := dict.fromkeys(gap for each in required for gap in _gaps(each, kernels, covered)):
        return Item("coverage", title, "failed", tuple(gaps))
    return Item("coverage", title, "ticked", tuple(map(_described, required)))


def _covered(new: Snapshot, measured: list[Finding]) -> Covered:
    """A case's dtype is its ``dtype`` axis, so that a float32 statistic of a bfloat16 case covers no float32."""
    covered: Covered = defaultdict(set)
    cases = CaseFinder(new)
    for finding in measured:
        case = cases(finding)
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
            yield f"{pattern}: no such kernel was captured"
        for kernel in matching:
            for wanted in itertools.product(required.backends or [None], required.dtypes or [None], passes):
                if wanted not in covered[kernel]:
                    yield f"{kernel}: nothing was compared for {', '.join(filter(None, wanted))}"


def _described(required: Coverage) -> str:
    lists = (required.kernels or ["every kernel"], required.backends, required.dtypes)
    return "; ".join(
        [*map(", ".join, filter(None, lists)), "forward and backward" if required.backward else "forward"]
    )


def device_item(new: Snapshot, measured: list[Finding], device: str | None) -> Item:
    title = "New ran on the required device"
    if device is None:
        return Item("device", title, "not required", ("the policy requires none",))
    settings, cases = flattened(new.manifest.environment), CaseFinder(new)
    usual = (
        f"{settings['device.type']} {settings.get('device.name', '')}" if "device.type" in settings else None
    )
    wrong: dict[str, None] = {}
    seen: dict[str, None] = {}
    for finding in measured:
        case, backend = cases(finding), finding.backend or ""
        where = (case.device if case else None) or usual
        if case is None or where is None:
            return Item("device", title, "unproven", (f"{new.location} does not say where it ran",))
        kind, _, name = where.partition(" ")
        kind, run = kind.partition(":")[0], case.backends.get(backend)
        seen[name or kind] = None
        if not _is_device(device, kind, name):
            wrong[f"{finding.kernel} ran on {name or kind}, not on {device}"] = None
        elif run is not None and run.interpreted and kind != "cpu":
            wrong[f"{join_id(finding.kernel, backend)} ran in Triton's interpreter, which is no GPU run"] = (
                None
            )
    if not seen:
        return Item("device", title, "unproven", ("no numbers were compared",))
    return Item("device", title, "failed" if wrong else "ticked", tuple(wrong or seen))


def _is_device(wanted: str, kind: str, name: str) -> bool:
    wanted = unicodedata.normalize("NFKC", wanted).lower()
    if wanted == "gpu":
        return kind in ("cuda", "xpu", "mps")
    return wanted == kind or has_words(name, wanted)


def has_words(name: str, wanted: str) -> bool:
    """Whole words of a device's name, so that an A100 is no A10."""
    name, wanted = (unicodedata.normalize("NFKC", each).lower().replace("-", " ") for each in (name, wanted))
    return glob_matches(f"* {wanted} *", f" {name} ")
