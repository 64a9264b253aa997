"""Inspecting one failure's values, to say where they are wrong and in what pattern."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from numdiff.diagnosis.sample import ELEMENTS, Pattern, take
from numdiff.diagnosis.spatial import place_pattern
from numdiff.diagnosis.values import integer_rounding, product_hint, unwritten, value_pattern
from numdiff.errors import DamagedError
from numdiff.judge.measure import arrays_behind
from numdiff.judge.results import Comparison, Finding
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.verdicts import VERDICTS
from numdiff.snapshot.manifest import Run
from numdiff.snapshot.settings import flatten_settings
from numdiff.snapshot.tensors import Region

_TF32_SETTINGS = {
    "flags.cuda.matmul.allow_tf32": (True,),
    "flags.cuda.matmul.fp32_precision": ("tf32",),
    "flags.float32_matmul_precision": ("high", "medium"),
    "variables.TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": ("1",),
    "variables.TRITON_F32_DEFAULT": ("tf32",),
}


@dataclass(frozen=True)
class Inspection:
    """What a second look at a failure's values showed: where they are wrong, and how."""

    region: Region | None
    patterns: tuple[Pattern, ...] = ()
    hint: str | None = None  # With no pattern: a cause that the data fits, but does not tell from noise.


def known_region(finding: Finding) -> Region | None:
    """Return the box around the failing elements, or the whole tensor if no single element is to blame."""
    measured = finding.assessment
    if measured is None or measured.region is not None:
        return measured.region if measured else None
    if (
        VERDICTS[measured.verdict].passed
        or finding.passed is not False
        or not (finding.operands and finding.new)
    ):
        return None
    shape, stored = finding.new.shape or (), finding.operands.shape
    return tuple((0, stored[axis - 1] if size < 0 else size) for axis, size in enumerate(shape))


def has_plain_positions(finding: Finding) -> bool:
    """Return False where the stored values are not laid out as the user sees them: sparse, jagged or sorted."""
    strided = all(side is None or side.layout == "strided" for side in (finding.old, finding.new))
    return strided and not (finding.operands and finding.operands.unordered)


def launch_constants(run: Run) -> list[Any]:
    """Return the values in the launch configurations of a run's kernels."""
    kernels = run.code.kernels if run.code else ()
    return [value for kernel in kernels for value in flatten_settings(kernel.config).values()]


def inspect_failure(comparison: Comparison, finding: Finding, *, elements: int = ELEMENTS) -> Inspection:
    """Read about ``elements`` values of each side of a failure again, and look for a pattern in them."""
    new = comparison.new.run(finding.origin)
    settings = comparison.new.settings | flatten_settings(new.run.flags, "flags.")
    allowed = any(settings.get(path) in values for path, values in _TF32_SETTINGS.items())
    return find_patterns(
        finding,
        arrays_behind(comparison, finding) if finding.values_fail else None,
        elements=elements,
        poisoned=new.unwritten(finding.name or ""),
        tf32=allowed or "tf32" in launch_constants(new.run),
    )


def find_patterns(
    finding: Finding,
    pair: ArrayPair | None,
    *,
    elements: int = ELEMENTS,
    poisoned: int = 0,
    tf32: bool = False,
) -> Inspection:
    """Look for a pattern in a failure's arrays.

    ``poisoned`` counts new's unwritten elements, and ``tf32`` says whether new's settings allow TF32.
    """
    assessment, region = finding.assessment, known_region(finding)
    what = unwritten(poisoned) if poisoned else None
    if pair is None or assessment is None or (pair.rule and pair.rule.unordered):
        return Inspection(region, (what,) if what else ())
    plain = has_plain_positions(finding)
    located = assessment.region if plain else None
    with np.errstate(all="ignore"):
        try:
            sample = take(pair, assessment, located, elements)
        except DamagedError:
            return Inspection(region)
        where = place_pattern(sample, located) if plain else None
        if not what and (where is None or where.kind == "one_element") and (what := integer_rounding(sample)):
            where = None
        what = what or value_pattern(sample, placed=where is not None, tf32=tf32)
        hint = None if where or what else product_hint(sample)
        if plain and sample.whole and assessment.region is None:
            region = sample.box(sample.changed) or region
    if what and what.kind == "nan_rows":
        where, what = (where if where and where.kind == "tail" else None), (what if plain else None)
    if finding.in_shards:  # Their edges would pass for those of a tile or a loop.
        where = None
    return Inspection(region, tuple(each for each in (where, what) if each), hint)
