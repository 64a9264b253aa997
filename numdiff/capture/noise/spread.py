"""Turning one result's runs under random rounding into its stored noise: a spread for each element, and figures."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numdiff.capture.noise.operands import parts_of
from numdiff.capture.noise.random_rounding import CannotMeasure, rounding_unit
from numdiff.capture.tensors import dtype_of, to_array
from numdiff.measure.stats import SHORTEST_TILE
from numdiff.measure.tiles import SEGMENT, tiling
from numdiff.snapshot.manifest import SHARE_CAP, Noise
from numdiff.snapshot.tensors import MeasuredNoise

# The runs that give the spread round so many times as coarsely as the hardware, and so find the values near a kink.
COARSE = 4.0
# The least spread, in roundings of the value itself. In 8 bits, one rounding is an eighth of the value already.
_OF_THE_VALUE, _OF_A_NARROW_VALUE = 2, 1
# Where values have both signs, terms may have cancelled, so the spread is at least so many roundings of the median.
_OF_THE_MEDIAN = 3
# An element jumped if one run alone makes its spread so many times as wide.
_JUMP = 4
_MOST_UNSEEN_JUMPS = 2  # So many are allowed for where only coarse runs jumped.
_ERRATIC = 1 / 8  # A row is erratic if the usual runs take this share of it beyond its spread.
# The most of the plain result's own mean share, worst tile and bias that counts as rounding. More may be a fault.
_MOST_REAL_MEAN, _MOST_REAL_TILE, _MOST_REAL_BIAS = 0.2, 0.5, 0.06
# The share of the runs' values that may be NaN or infinite where the reference is not.
_MOST_NOT_FINITE = 0.25
_SAMPLE = 4096  # So many values give a median.


def as_held_in(reference: Tensor, run: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the reference with what is beyond a dtype's range replaced by what a run in that dtype holds.

    That is an infinity where the true value overflows, and the dtype's own ``finfo.min`` for such a mask.
    """
    largest = torch.finfo(dtype).max
    true, own = parts_of(reference).double(), parts_of(run).double()
    beyond = (true.abs() > largest) & (own * true.sign() >= largest / 2)
    held = torch.where(beyond, torch.where(own.isinf(), own, largest * true.sign()), true)
    return (torch.view_as_complex(held) if reference.is_complex() else held).to(reference.dtype)


def noise_of(
    reference: Tensor, coarse: Sequence[Tensor], usual: Sequence[Tensor], plain: Tensor, margin: float
) -> MeasuredNoise:
    """Return the noise of a result. ``plain`` is from a run with ordinary rounding.

    Only the differences between the random runs count, so an error that they all share is never excused as noise.
    The stored spread is ``margin`` times the measured one. Raises ``CannotMeasure`` if the runs are of no use.
    """
    wide = reference.to(torch.complex128 if reference.is_complex() else torch.float64).reshape(-1)
    runs = (*coarse, *usual, plain, wide.to(plain.dtype))
    errors = torch.stack([run.reshape(-1).to(wide.dtype) for run in runs]).sub_(wide)
    lost = ~errors.isfinite()
    if (lost & wide.isfinite()).sum() > _MOST_NOT_FINITE * errors.numel():
        raise CannotMeasure("the plain code gives NaN or infinities in its own dtype, and not in float64")
    errors, wide = errors.masked_fill_(lost, 0), wide.masked_fill(~wide.isfinite(), 0)
    coarse_errors, usual_errors, real_errors = errors.split([len(coarse), len(usual), 2])

    least = _least_spread(wide, plain.dtype.to_real())
    spread, without_one = (torch.maximum(each, least) for each in _ranges(coarse_errors))
    # The difference of two runs, over the root of 2, is as large as the error of one.
    fresh = (usual_errors - usual_errors.roll(1, 0)) / math.sqrt(2)
    columns = tiling(tuple(reference.shape)).columns
    erratic = _erratic_rows((fresh.abs() > spread).any(0).view(-1, columns))
    widest = spread.maximum(fresh.abs().amax(0)).view(-1, columns).amax(1, keepdim=True)
    jumped = ((spread > _JUMP * without_one).view(-1, columns) & ~erratic).view(-1)
    spread = torch.where(erratic, widest, spread.view(-1, columns)).view(-1)
    beyond = fresh.abs() > SHARE_CAP * spread
    shares, real_shares = ((each.abs() / spread).clamp_(max=SHARE_CAP) for each in (fresh, real_errors))
    biases = [_bias(fresh, wide, spread), _bias(coarse_errors - coarse_errors.mean(0), wide, spread) / COARSE]
    # Real rounding can be less even than random rounding: nearly equal values all round one way, and a kink may be
    # crossed where few runs crossed it. So the plain result and the correctly rounded one count too.
    real_tile, real_bias = _worst_tile(real_shares, columns), _bias(real_errors, wide, spread).abs()
    figures = {
        "mean": shares.mean().maximum(real_shares.mean(1).max().clamp(max=_MOST_REAL_MEAN)),
        "tile": _worst_tile(shares, columns).maximum(real_tile.clamp(max=_MOST_REAL_TILE)),
        "bias": torch.cat(biases).square().mean().sqrt(),
        "real_bias": real_bias[0].clamp(max=_MOST_REAL_BIAS).maximum(real_bias[1]),
        # An element that jumped in one run alone stands for others that jumped in none. Among many values, the
        # usual runs show how often that happens.
        "jumps": beyond.sum(1).max().maximum((jumped.sum() / COARSE).clamp(max=_MOST_UNSEEN_JUMPS)),
        "largest_jump": (fresh.abs() * beyond).max().maximum((spread * jumped).max()),
        "widest": spread.max(),
    }
    values = torch.stack(list(figures.values())).nan_to_num_().tolist()
    found: dict[str, Any] = {name: float(f"{each:.3g}") for name, each in zip(figures, values, strict=True)}
    largest = found.pop("widest")
    # bfloat16 has the range of every dtype but float64, whose spreads are scaled. Beside a mask of its ``finfo.min``,
    # the small ones would be lost.
    if plain.dtype.to_real() == torch.float64 and largest > torch.finfo(torch.bfloat16).max:
        raise CannotMeasure("some of its values are too large for their noise to be stored")
    unit = 2.0 ** math.frexp(largest / 2**64)[1] if plain.dtype.to_real() == torch.float64 else 1.0
    stored = (spread * (margin / unit)).clamp_(min=torch.finfo(torch.bfloat16).tiny).to(torch.bfloat16)
    return MeasuredNoise(to_array(stored.view(reference.shape)), Noise(dtype_of(plain).name, unit, **found))


def _ranges(errors: Tensor) -> tuple[Tensor, Tensor]:
    """Return each element's range over the runs, and the least range that is left without one of them."""
    values = iter(parts_of(errors))
    highest = lowest = next(values)
    second_highest, second_lowest = (torch.full_like(highest, each) for each in (-math.inf, math.inf))
    for run in values:
        second_highest = torch.maximum(second_highest, torch.minimum(highest, run))
        second_lowest = torch.minimum(second_lowest, torch.maximum(lowest, run))
        highest, lowest = torch.maximum(highest, run), torch.minimum(lowest, run)
    whole, rest = highest - lowest, torch.minimum(highest - second_lowest, second_highest - lowest)
    return (whole.norm(dim=-1), rest.norm(dim=-1)) if errors.is_complex() else (whole, rest)


def _erratic_rows(beyond: Tensor) -> Tensor:
    """Return which rows are ruled by rounding, as a softmax's is where all is masked, unless that is most of them.

    Such a row gets its widest spread throughout, so that its jumps excuse nothing in the others.
    """
    erratic = beyond.float().mean(1, keepdim=True) >= _ERRATIC
    return erratic & (erratic.float().mean() <= 1 / 2)


def _least_spread(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the spread that each element gets even if the plain code computes it exactly."""
    info, unit = torch.finfo(dtype), rounding_unit(dtype)
    binade = values.abs().clamp_(min=info.tiny).log2_().floor_().exp2_()
    if info.bits <= 8:
        return binade * (_OF_A_NARROW_VALUE * unit)
    sample = parts_of(values[:: len(values) // _SAMPLE | 1]).cpu()
    medians = [float(each.median()) for each in (sample[sample > 0], -sample[sample < 0]) if len(each)]
    # The smaller median is not that of a mask. With one sign, only a constant such as 1 can have cancelled.
    if len(medians) == 2:
        floor = _OF_THE_MEDIAN * unit * min(medians)
    else:
        floor = min(unit, rounding_unit(torch.float32)) * min([1.0, *medians]) * bool(medians)
    # Hardware may flush subnormals. Those of float16 are everyday probabilities, and count.
    return (binade * (_OF_THE_VALUE * unit)).clamp_(min=max(floor, info.tiny * (dtype != torch.float16)))


def _bias(errors: Tensor, values: Tensor, spread: Tensor) -> Tensor:
    """Return each run's mean share, signed away from zero."""
    shares = errors / torch.maximum(errors.abs() / SHARE_CAP, spread)
    return (shares * values.sgn().conj()).real.mean(1)


def _worst_tile(shares: Tensor, columns: int) -> Tensor:
    shares = shares.view(-1, columns)
    means = [each.mean(-1).max() for each in shares.split(SEGMENT, -1) if each.shape[-1] >= SHORTEST_TILE]
    return torch.stack(means).max() if means else shares.new_zeros(())
