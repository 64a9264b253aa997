"""Recognising patterns in where the errors are, such as a tail, some rows or periodic columns."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from numdiff.arrays import Floats
from numdiff.diagnosis.sample import Mask, Pattern, Sample, coarser, matrix, quantile
from numdiff.snapshot.tensors import Region
from numdiff.text import shorten

_TILES = tuple(2**power for power in range(3, 14))
_LONGEST_TAIL, _TALLEST_TAIL = 2048, 256  # Along the last axis, and along any other.
_PERIODS = (2, 3, 4, 5, 6, 8, 16, 32, 64, 128, 256, 512)
_LISTED = 4
_OVERFLOWS = (2**15, 2**16, 2**24, 2**31, 2**32)  # Where an index of some type stops counting.
TAIL_CAUSE = "the code for a partial tile, such as its tail mask"


def place_pattern(sample: Sample, region: Region | None) -> Pattern | None:
    """Return the pattern in where the errors lie. ``region`` covers the whole tensor, unlike the sample."""
    if sample.old.size < FEWEST or np.count_nonzero(sample.bad) in (0, sample.old.size):
        return None
    boxes = [box for box in dict.fromkeys([region, sample.box(sample.bad) if sample.whole else None]) if box]
    return (
        next((found for box in boxes for found in _tails(sample, box)), None)
        or _one_element(sample)
        or _two_tails(sample)
        or _onward_along(sample, boxes[-1] if boxes else None)
        or _onward(sample, boxes[-1] if boxes else None)
        or _whole_rows(sample)
        or _periodic(sample)
    )


def _tile_sizes(shape: Sequence[int], axis: int, start: int) -> list[int]:
    """Return the tile sizes whose last, partial tile begins at ``start``."""
    size = shape[axis]
    longest = _LONGEST_TAIL if math.prod(shape[axis + 1 :]) == 1 else _TALLEST_TAIL
    return [tile for tile in _TILES if 0 < start == size - size % tile and 0 < size - start < longest]


def _left_by(tiles: list[int]) -> str:
    return f"which tiles of {tiles[0]}{f' to {tiles[-1]}' * (len(tiles) > 1)} leave over"


def _tail(where: str) -> Pattern:
    return Pattern("tail", f"only the last partial tile is wrong: {where}", TAIL_CAUSE)


def _tails(sample: Sample, box: Region) -> Iterator[Pattern]:
    shape, single = sample.shape, all(stop == start + 1 for start, stop in box)
    height, width = matrix(shape)
    # A mask is the same in every row: the end of the last row alone is the end of the flat tensor.
    if height > 1 and np.ravel_multi_index([start for start, _ in box], shape) > (height - 0.75) * width:
        return
    for axis in reversed(range(len(shape))):
        (first, stop), size = box[axis], shape[axis]
        slack = (size - first) // 4  # The values at its ends may be right by chance.
        starts = {size - size % tile for tile in _TILES if 0 <= first - (size - size % tile) <= slack}
        start = max(starts, default=0)
        tiles = _tile_sizes(shape, axis, start)
        if not tiles or size - stop > slack or (single and size != sample.pair.old.size):
            continue
        inside = np.ones(sample.old.shape, bool)
        for other, (low, high) in enumerate(box):
            inside &= (sample.along(other) >= low) & (sample.along(other) < high)
        if stands_out(sample, inside, fewest=1):
            yield _tail(f"{start}:{size} on axis {axis}, {_left_by(tiles)}")


def _two_tails(sample: Sample) -> Pattern | None:
    """Recognise the right and the bottom edge of a matrix together, whose bounding box is the whole matrix."""
    shape = sample.shape
    if len(shape) < 2 or min(shape[-2:]) <= _TILES[0]:
        return None
    inside, said = np.zeros(sample.old.shape, bool), []
    for axis, other in ((len(shape) - 2, 1), (len(shape) - 1, 0)):
        places = sample.along(axis).reshape(-1)
        start = int(places[sample.bad.mean(axis=other) > 0.75].min(initial=shape[axis]))
        if not _tile_sizes(shape, axis, start):
            return None
        inside |= sample.along(axis) >= start
        said.append(f"{start}:{shape[axis]} on axis {axis}")
    if (sample.bad & ~inside).any() or not stands_out(sample, inside):
        return None
    return _tail(" and ".join(said) + _seen(sample))


def _one_element(sample: Sample) -> Pattern | None:
    if np.count_nonzero(sample.bad) != 1 or (not sample.whole and sample.assessment.exceeding != 1):
        return None
    if not (sample.gross.any() or sample.assessment.limits.get("exact")):  # Noise can flip one last bit.
        return None
    if sample.error[sample.bad][0] <= LONE_CONTRAST * sample.error[~sample.bad].max():
        return None
    index = ", ".join(str(start) for start, _ in sample.box(sample.bad) or ())
    return Pattern("one_element", f"one element is wrong, at [{index}]")


def _onward_along(sample: Sample, box: Region | None) -> Pattern | None:
    """Recognise errors from one position onward, in each of several rows or batches."""
    for axis, (low, high) in enumerate(box or ()):
        repeated = box is not None and any(stop > start + 1 for start, stop in box[:axis])
        if (
            repeated
            and 0 < low < high - 1 == sample.shape[axis] - 1
            and _filled(sample, sample.along(axis) >= low)
        ):
            return _from_offset(sample, f"wrong from offset {low:,} onward along axis {axis}", low)
    return None


def _onward(sample: Sample, box: Region | None) -> Pattern | None:
    height, width = matrix(sample.shape)
    places = sample.rows[:, None] * width + sample.columns
    first = int(places[sample.bad].min())
    exact = bool((places == first - 1).any())
    if not exact:  # It lies between two sampled runs, so the count of failing elements places it.
        first = min(first, height * width - sample.assessment.exceeding)
    index = np.unravel_index(first, sample.shape)
    outer = next(axis for axis, size in enumerate(sample.shape) if size > 1)
    if box is None or abs(index[outer] - box[outer][0]) > (0 if exact else sample.shape[outer] // 16):
        return None
    if (height * width - first == width and height > 1) or not _filled(sample, places >= first):
        return None
    if exact and first == width:
        return Pattern("rows", "every row but the first is wrong")
    tiles = _tile_sizes([height * width], 0, first)
    if exact and tiles and first not in _OVERFLOWS and first % width:
        return _tail(f"flat offsets {first}:{height * width}, {_left_by(tiles)}")
    said = f"wrong from {'' if exact else 'about '}flat offset {first:,} onward, at [{', '.join(map(str, index))}]"
    return _from_offset(sample, said, first)


def _from_offset(sample: Sample, observation: str, first: int) -> Pattern:
    """Return the pattern of errors from an offset onward. A copy onto itself, among much else, gives one too."""
    in_bytes = first * sample.pair.new.dtype.bits // 8
    if first in _OVERFLOWS or in_bytes in _OVERFLOWS[-2:]:
        return Pattern("offset", observation, "an index that overflows there")
    left_as_zeros = not sample.new[sample.bad].any()
    return Pattern("offset", observation, "a grid or loop that stops early" * left_as_zeros)


def _filled(sample: Sample, place: Mask) -> bool:
    """Return whether nearly all of a region is wrong, and stands out from the rest."""
    live = place & ((sample.size > 0) | sample.bad)
    wrong = np.count_nonzero(sample.bad & place)
    return bool(wrong > 0.85 * np.count_nonzero(live)) and stands_out(sample, place)


def _whole_rows(sample: Sample) -> Pattern | None:
    hit = np.asarray(sample.bad.any(axis=1))
    if len(sample.columns) < 4 or hit.all() or not _filled(sample, hit[:, None]):
        return None
    return Pattern("rows", f"whole rows are wrong and the others right: {rows_text(sample, hit)}")


def rows_text(sample: Sample, hit: Mask) -> str:
    """Return how many rows were hit, with the first few indices."""
    rows = sample.rows[hit]
    leading = sample.shape[: max(axis for axis, size in enumerate(sample.shape) if size > 1)]
    names = [np.unravel_index(row, leading) for row in rows[:_LISTED]]
    texts = [str(each[0]) if len(each) == 1 else f"[{', '.join(map(str, each))}]" for each in names]
    listed = ", ".join(shorten(texts, _LISTED, "...", total=len(rows)))
    among = f"{len(sample.rows):,}{'' if sample.whole else ' sampled'}"
    return f"{len(rows):,} of {among} ({'row' if len(rows) == 1 else 'rows'} {listed})"


def _periodic(sample: Sample) -> Pattern | None:
    counts = sample.bad.sum(axis=0)
    hit, columns = counts > 0, sample.columns
    if hit.all() or counts.sum() < 0.5 * len(sample.rows) * hit.sum():
        return None
    repeats = 3 if len(sample.rows) >= 4 else 8  # In a few rows, chance makes a short repetition.
    for period in (each for each in _PERIODS if repeats * each <= columns[-1] + 1):
        phases = np.flatnonzero(np.bincount(columns[hit] % period))
        covered = np.isin(columns % period, phases)
        if len(phases) == period or hit.sum() < max(0.9 * covered.sum(), 3 * len(phases)):
            continue
        if stands_out(sample, covered[None, :], fewest=4):
            listed = ", ".join(shorten(list(map(str, phases)), _LISTED, "..."))
            said = f"periodic columns are wrong, with period {period}: column % {period} is {listed}"
            return Pattern("periodic", said + _seen(sample))
    return None


def _seen(sample: Sample) -> str:
    return "" if sample.whole else " (in a sample)"


# Whether the errors in one place differ in kind from those elsewhere.
#
# A limit picks elements by the size of their error, which can give any shape. So a place is named only if its
# errors stand out, both absolutely and relatively, and a gap parts them from the others.

FEWEST = 8  # Elements, on either side of a boundary.
LONE_CONTRAST = 50  # For one value: the largest of heavy-tailed noise is often 8 times the next.
_CONTRAST = 8
_ROUNDING = 2  # Epsilons.
_ODDS = 100_000  # Against a gap that chance left.


def stands_out(sample: Sample, place: Mask, *, fewest: int = FEWEST) -> bool:
    """Return whether the errors in a region differ in kind from the rest. Zeros that stayed zero do not count."""
    live = (sample.size > 0) | (sample.error > 0)
    inside, outside = live & place, live & ~place
    count = np.count_nonzero(inside)
    if count < fewest or np.count_nonzero(outside) < FEWEST // 2:
        return False
    contrast = _CONTRAST if count >= FEWEST else LONE_CONTRAST
    scaled = sample.error / sample.scale
    if quantile(scaled[inside], 0.5) <= contrast / 2 * quantile(scaled[outside], 0.99):
        return False
    dtype = coarser(sample.pair)
    # Rounding spares whatever happens to be exact: the first of a running sum, a row of one term.
    if dtype.inexact and quantile(scaled[inside], 0.5) <= _ROUNDING * dtype.eps:
        return False
    if not _has_an_edge(sample, inside, outside):
        return False
    # Larger values elsewhere may have the same error, and have lost it in their rounding.
    hidden = quantile(sample.size[outside], 0.5) * dtype.eps / 2 if dtype.inexact else 0
    return quantile(sample.error[inside], 0.5) > hidden and all(
        quantile(each[inside], 0.5) > contrast * quantile(each[outside], 0.5)
        for each in (sample.error, np.nan_to_num(sample.error / sample.size, posinf=np.inf))
    )


def _has_an_edge(sample: Sample, inside: Mask, outside: Mask) -> bool:
    """Return whether the errors change abruptly. A row or a column may share one error, so each counts once."""
    moved = np.where(sample.changed, sample.error / sample.scale, 0)
    for axis in (0, 1):
        within, without = inside.sum(axis=axis), outside.sum(axis=axis)
        wrong = np.where(inside, moved, 0).sum(axis=axis) / np.maximum(within, 1)
        right = np.where(outside, moved, 0).sum(axis=axis) / np.maximum(without, 1)
        if not _has_a_gap(wrong[(within > 0) & (without == 0)], right[(without > 0) & (within == 0)]):
            return False
    return True


def _has_a_gap(wrong: Floats, right: Floats) -> bool:
    """Return whether the errors have a gap. Of evenly spread ones, the n smallest are c times lower with chance
    c^-n.
    """
    if not wrong.size or not right.size:
        return True
    if wrong.size >= 2 * FEWEST and wrong.min() > quantile(wrong, 0.5) / 2:
        return True  # They do not reach down.
    gap = max(2.0, _ODDS ** (1 / right.size))
    return bool(np.count_nonzero(wrong < gap * quantile(right, 0.99)) <= right.size // 8)
