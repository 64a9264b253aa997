"""Judging a recorded optimizer step. Its update is judged at its own scale, which is far below that of its weight."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple

import numpy as np

from numdiff.dtypes import DTYPES, DType
from numdiff.judge.modes.models.findings import (
    as_close,
    as_failure,
    inputs_of,
    is_open,
    with_measured_limits,
    without_limits,
)
from numdiff.judge.modes.models.noise import dense_arrays, noise_of
from numdiff.judge.pairs import TensorPair
from numdiff.judge.results import Finding
from numdiff.judge.tolerance.assumed_noise import step
from numdiff.judge.tolerance.model_noise import Held, Values, blocks, hold, limits_of, score, typical_of
from numdiff.snapshot.ids import PARAM, role
from numdiff.snapshot.manifest import Deviation, ModelNoise
from numdiff.snapshot.recordings import GRADIENT, SETTING

# A fused optimizer rounds a weight once, and a plain one after each operation. So they may be so many epsilons apart.
_WEIGHT_ROUNDINGS = 2
# The update's own arithmetic may be off by so many steps of its dtype, as the default rule allows.
_STEPS = 4
_BY_CHANCE = 4  # Standard deviations of a sum of unrelated roundings.
_TURNED = 1 / 8  # Rounding alone turns no more than this share of an update around.


@dataclass
class _Sums:
    """Sums over the elements that an update moves away from zero, or over those that it moves towards it."""

    old: float = 0.0  # Of the magnitudes.
    new: float = 0.0
    squares: float = 0.0  # Of the changes in magnitude.
    turned: float = 0.0  # Of the magnitudes that new moves the other way.

    def add(self, old: Values, new: Values, may_turn: Values) -> None:
        was, now = np.abs(old), np.abs(new)
        self.old += float(was.sum())
        self.new += float(now.sum())
        self.squares += float(np.square(now - was, dtype=np.float64).sum())
        self.turned += float(np.minimum(was, now)[((old * np.sign(new).conj()).real < 0) & ~may_turn].sum())

    def growth(self, share: float) -> float:
        """Return the change in size, as a multiple of this share of the size and of what chance explains."""
        limit = share * max(self.old, self.new) + _BY_CHANCE * math.sqrt(self.squares)
        return (self.new - self.old) / limit if limit else 0.0


class JudgedUpdate(NamedTuple):
    """The finding about an update."""

    finding: Finding
    is_resized: bool = False  # Its size has changed by more than its inputs have, so nothing excuses it.


def judge_update(finding: Finding, pair: TensorPair, noise: ModelNoise | None, drift: float) -> JudgedUpdate:
    """Judge an update that the default rule does not pass.

    Each element may be off by the rounding of its weight, and beyond that by the noise of the step's inputs. In half
    precision the former can be more than the whole update, so the update's size and direction are tested too.

    Args:
        noise: Old's, if the step's inputs differ by rounding.
        drift: The relative error of those inputs, where the noise does not account for it.
    """
    arrays = dense_arrays(pair.name, pair.old, pair.new)
    weight = dense_arrays(PARAM, inputs_of(pair.old, pair))
    if not (is_open(finding) and arrays and weight and weight[0].shape == arrays[0].shape):
        return JudgedUpdate(finding)
    summary, halves = pair.old.summary(pair.name), (_Sums(), _Sums())
    rms = summary.rms if summary else 0.0
    unsure = _unsure_gradients(pair, weight[0].shape) if noise else repeat(None)
    dtype = weight[0].dtype.part
    rounding = _STEPS * step(dtype) + _rounding_of_settings(pair, dtype)
    beyond = _beyond_rounding(blocks(*arrays, *weight), unsure, dtype, rounding, rms, halves)
    scored = score(beyond, noise.typical if noise else rms or 1)
    deviation = noise.total if noise else Deviation()
    limits, held, size = limits_of(deviation, scored.elements), hold(scored, deviation), scored.size or 1
    if held.reason and not noise:
        held = held._replace(reason="it differs by more than the rounding of its weight explains")
    # A weight decay that half precision rounds away changes the two halves in opposite ways. A wrong rate does not.
    share = rounding + limits.bias / size + drift
    low, high = sorted(each.growth(share) for each in halves)
    old, new = sum(each.old for each in halves), sum(each.new for each in halves)
    is_resized = max(low, -high) > 1 or (not new and scored.deviation.mean > 0)
    if is_resized:
        held = held._replace(reason=_resized(old, new), used=max(low, -high, held.used))
    elif not held.reason and sum(each.turned for each in halves) > (_TURNED + limits.mean / size) * old:
        held = held._replace(reason="new's update moves the weight the other way", used=math.inf)
    return JudgedUpdate(_with_limits(finding, held, noise), is_resized)


def judge_state(finding: Finding, pair: TensorPair, noise: ModelNoise | None) -> Finding:
    """Pass a state that is off only by the rounding of the step's settings, and by ``noise`` if that is given."""
    arrays = dense_arrays(pair.name, pair.old, pair.new) if is_open(finding) else None
    if not arrays or not arrays[0].dtype.inexact:
        return finding
    scored = score(blocks(*arrays), noise.typical if noise else typical_of(arrays[0]))
    slack = _rounding_of_settings(pair, arrays[0].dtype.part)
    held = hold(scored, noise.total if noise else Deviation(), slack)
    if held.reason or held.too_noisy or not scored.size:
        return finding
    return _with_limits(finding, held, noise)


def _rounding_of_settings(pair: TensorPair, dtype: DType) -> float:
    """Return the relative error that ``1 - beta`` may have, for any of old's settings between 0 and 1.

    CUDA's fused Adam rounds beta to float32 and then subtracts, which moves 1 - 0.999 by 1.3e-5 of itself.
    """
    inputs, eps = inputs_of(pair.old, pair), min(dtype.eps, DTYPES["float32"].eps)
    numbers = (inputs.number(name) for name in inputs.run.values if role(name) == SETTING)
    return max(
        (eps / 2 / (1 - each) for each in numbers if isinstance(each, float) and 0 < each < 1), default=0.0
    )


def _resized(old: float, new: float) -> str:
    if old and new:
        return f"new's update is {new / old:.3g} times as large as old's"
    return "new does not update the weight" if old else "new updates the weight, and old does not"


def _unsure_gradients(update: TensorPair, shape: tuple[int, ...]) -> Iterator[Values | None]:
    """Yield, for each block, where the gradients differ and old's is within its noise of zero.

    Adam makes a full step in the gradient's direction however small it is, so the update may go either way there.
    """
    sides = [inputs_of(each, update) for each in (update.old, update.new)]
    noise, arrays = noise_of(sides[0], GRADIENT), dense_arrays(GRADIENT, *sides)
    if noise is None or arrays is None or arrays[0].shape != shape:
        return repeat(None)
    level = limits_of(noise.total, arrays[0].size).local * noise.typical
    return ((np.abs(old) <= level) & (old != new) for old, new in blocks(*arrays))


def _beyond_rounding(
    values: Iterable[tuple[Values, ...]],
    unsure: Iterable[Values | None],
    dtype: DType,
    rounding: float,
    rms: float,
    halves: tuple[_Sums, _Sums],
) -> Iterator[tuple[Values, Values]]:
    """Yield old's values, and new's with as much of each error taken off as rounding explains. Add up the sums too.

    ``values`` has blocks of old's update, new's update and the weight, whose dtype is ``dtype``. The update's own
    arithmetic may be off by ``rounding`` of it.
    """
    for (was, now, before), marked in zip(values, unsure, strict=False):
        may_turn = np.zeros(len(was), bool) if marked is None else marked
        finite = np.isfinite(was) & np.isfinite(before)
        was, now, before = (np.where(finite, each, 0) for each in (was, now, before))
        is_outward = ((was + now) * np.sign(before).conj()).real >= 0
        for sums, half in zip(halves, (is_outward, ~is_outward), strict=True):
            sums.add(was[half], now[half], may_turn[half])
        largest = np.maximum(np.maximum(np.abs(before), np.abs(before + was)), 2.0**dtype.min_exponent)
        share = rounding + 2 * may_turn  # A step that is turned around is off by twice its length.
        allowed = _WEIGHT_ROUNDINGS * dtype.eps * largest + share * np.maximum(np.abs(was), rms)
        error = now - was
        yield was, was + error * (1 - allowed / np.maximum(np.abs(error), allowed))


def _with_limits(finding: Finding, held: Held, noise: ModelNoise | None) -> Finding:
    if noise:
        return with_measured_limits(finding, held)
    assert finding.assessment is not None
    finding = replace(finding, assessment=without_limits(finding.assessment))
    return as_failure(finding, held.reason) if held.reason else as_close(finding)
