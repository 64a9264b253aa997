"""One failing finding's region and patterns."""

from dataclasses import dataclass

import numpy as np

from numdiff.diagnosis.origins import Origins
from numdiff.diagnosis.places import place_pattern
from numdiff.diagnosis.products import product_hint
from numdiff.diagnosis.sample import ELEMENTS, Pattern, Region, take
from numdiff.diagnosis.values import unwritten, value_pattern
from numdiff.errors import DamagedError
from numdiff.judge.finding import Finding


@dataclass(frozen=True)
class Look:
    """What a second look at a finding's values showed: where they are wrong, then how."""

    region: Region | None
    patterns: tuple[Pattern, ...] = ()
    hint: str | None = None  # With no pattern: a cause that the data fits, but does not tell from noise.


def known_region(finding: Finding) -> Region | None:
    """The judge's box; or the whole tensor, where it fails by a statistic and no element does alone."""
    if finding.assessment is None or finding.assessment.region is not None:
        return finding.assessment.region if finding.assessment else None
    if finding.pair is None or finding.passed is not False or finding.new is None:
        return None
    shape, stored = finding.new.shape or (), finding.pair.new.shape
    return tuple((0, stored[axis - 1] if size < 0 else size) for axis, size in enumerate(shape))


def has_plain_positions(finding: Finding) -> bool:
    """False where the stored values are not laid out as the user sees them: sparse, jagged or sorted."""
    rule = finding.pair.rule if finding.pair else None
    strided = all(side is None or side.layout == "strided" for side in (finding.old, finding.new))
    return strided and not (rule and rule.unordered)


def look_at(finding: Finding, origins: Origins | None = None, *, elements: int = ELEMENTS) -> Look:
    """``origins`` are new's. About ``elements`` values of each side are read."""
    pair, assessment, region = finding.pair, finding.assessment, known_region(finding)
    poisoned = origins.unwritten(finding) if origins else 0
    what = unwritten(poisoned) if poisoned else None
    unordered = pair and pair.rule and pair.rule.unordered
    if pair is None or assessment is None or not assessment.problems or unordered:
        return Look(region, (what,) if what else ())
    plain = has_plain_positions(finding)
    located = assessment.region if plain else None
    with np.errstate(all="ignore"):
        try:
            sample = take(pair, assessment, located, elements)
        except DamagedError:
            return Look(region)
        where = place_pattern(sample, located) if plain else None
        tf32 = origins is not None and origins.allows_tf32(finding)
        what = what or value_pattern(sample, placed=where is not None, tf32=tf32)
        hint = None if where or what else product_hint(sample)
        if plain and sample.whole and assessment.region is None:
            region = sample.box(sample.changed) or region
    if what and what.kind == "nan_rows":
        where, what = (where if where and where.kind == "tail" else None), (what if plain else None)
    return Look(region, tuple(each for each in (where, what) if each), hint)
