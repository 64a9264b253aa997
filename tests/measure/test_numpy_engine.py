"""The totals, against a slow restatement of their definition, whatever the batch or the size of a piece."""

import math
import statistics

import numpy as np
import pytest
import torch
from sides import array, normal

from numdiff.arrays import from_numpy
from numdiff.dtypes import DTYPES
from numdiff.measure import tiles
from numdiff.measure.dispatch import measure
from numdiff.measure.stats import StatsRequest
from numdiff.measure.tiles import scales, tiling

SHAPES = [(), (5,), (1000,), (9000,), (3, 700), (17, 257), (40, 33), (5, 7, 3, 6), (35, 600)]


def job(old, new, reference=None):
    return StatsRequest(array(old), array(new), reference, DTYPES["float32"], 2.0**-16, 2.0**-126, local=3.5)


def root_mean_square(values):
    return math.sqrt(sum(value * value for value in values) / len(values))


def starts(length, size):
    return [min(start, length - size) for start in range(0, length, size)]


def slow_scales(matrix, tiles):
    found, lefts, across = {}, starts(tiles.columns, tiles.segment), tiles.width // tiles.segment
    for top in starts(tiles.rows, tiles.height):
        for first in starts(len(lefts), across):
            segments = [
                [(row, column + offset) for offset in range(tiles.segment)]
                for row in range(top, top + tiles.height)
                for column in lefts[first : first + across]
            ]
            own = [root_mean_square([matrix[place] for place in segment]) for segment in segments]
            filled = [value for value in own if value]
            typical = min(root_mean_square(filled), 2 * statistics.median_low(filled))
            for segment, scale in zip(segments, own, strict=True):
                for place in segment:
                    found.setdefault(place, max(scale, typical))
    return np.array([found[place] for place in np.ndindex(matrix.shape)]).reshape(matrix.shape)


def flattened(totals):
    return [
        *totals[:-3],
        *(bound for axis in totals.box or () for bound in axis),
        *totals.new,
        *(totals.old or ()),
    ]


@pytest.mark.parametrize("shape", SHAPES)
def test_scales_follow_their_definition(shape):
    tiles = tiling(shape)
    matrix = (normal(tiles.rows, tiles.columns) * normal(tiles.rows, 1, seed=1).exp()).abs().numpy()
    matrix[1::3] = 0
    np.testing.assert_allclose(scales(matrix[None], tiles)[0], slow_scales(matrix, tiles), rtol=1e-12)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_deviation_follows_its_definition(shape):
    x = normal(*shape).float()
    new = (x * (1 + 1e-5 * normal(*shape, seed=1)) + 2e-5).float()
    (totals,) = measure([job(x, new)])
    tiles = tiling(shape)
    x, new = (side.double().numpy().reshape(tiles.rows, -1) for side in (x, new))
    scale = np.maximum(abs(x), slow_scales(abs(x), tiles))
    z, weight = (new - x) / scale * 2**16, x / scale
    drift = np.clip((new - x) / x, -1 / 8, 1 / 8)[abs(weight) >= 2**-16]
    assert totals.beyond == (abs(z) > 3.5).sum()
    assert totals.worst_at == abs(z).argmax()
    assert totals.old_exponents == np.floor(np.log2(abs(x))).sum()
    assert (totals.weight, totals.negative) == (pytest.approx((weight**2).sum()), (x < 0).sum())
    assert totals.new[3:7] == pytest.approx(
        (abs(z).sum(), abs(z * weight).sum(), (z * weight).sum(), drift.sum())
    )
    segments = [row[start : start + 256] for row in abs(z) for start in range(0, len(row), 256)]
    assert totals.new.max_tile == pytest.approx(
        max((each.mean() for each in segments if len(each) >= 8), default=0)
    )


def test_a_normal_value_that_falls_to_zero_or_below_is_zeroed():
    (totals,) = measure([job(*map(torch.tensor, ([1, 1e-30, 1e-40, 0, 2], [0, -1e-30, 0, -1, 1e-40])))])
    assert (totals.new.zeroed, totals.negative) == (2, 0)


@pytest.mark.parametrize("shape", [(20000,), (3, 9000), (50, 1100), (6, 40, 3, 30)])
def test_totals_do_not_depend_on_the_size_of_a_piece(shape, monkeypatch):
    reference = normal(*shape)
    new = (reference + 2e-5 * normal(*shape, seed=1)).float()
    new.view(-1)[[7, 12345]] = math.nan
    jobs = [job(reference.float(), new, array(reference))]
    (whole,) = measure(jobs)
    monkeypatch.setattr(tiles, "PIECE", 1)
    assert len(list(tiles.pieces(tiling(shape)))) > 3
    assert flattened(measure(jobs)[0]) == pytest.approx(flattened(whole), rel=1e-9)


def test_a_batch_gives_what_each_job_gives_alone():
    jobs = [job(normal(9, 20, seed=i).float(), (normal(9, 20, seed=i) + 1e-5 * i).float()) for i in range(9)]
    for together, alone in zip(measure(jobs), jobs, strict=True):
        assert flattened(together) == pytest.approx(flattened(measure([alone])[0]), rel=1e-12)


@pytest.mark.parametrize("shape", [(50000,), (7, 1, 5, 3), (1, 40, 1), (4, 9, 5000)])
def test_the_box_is_the_smallest_around_the_elements_beyond(shape):
    old = np.ones(shape, np.float32)
    new = old.copy()
    new.flat[np.random.default_rng(0).choice(old.size, 2, replace=False)] = 2
    (totals,) = measure(
        [StatsRequest(from_numpy(old), from_numpy(new), None, DTYPES["float32"], 1.0, 1.0, ulps=0)]
    )
    assert totals.box == tuple((axis.min(), axis.max() + 1) for axis in np.nonzero(new != old))


def noisy_job(old, new, reference, noise):
    arrays = *map(from_numpy, (old, new, reference)), DTYPES["float32"], 2.0**-16, 2.0**-126
    return StatsRequest(*arrays, local=3.5, noise=array(noise.bfloat16()), cap=2.0)


@pytest.mark.parametrize("shape", [*SHAPES[1:], (2, 40003), (3, 260)])
@pytest.mark.parametrize("turn", [1, (3 + 4j) / 5])
def test_statistics_with_noise_follow_their_definition(shape, turn):
    x = normal(*shape).numpy()
    noise = normal(*shape, seed=2).exp().bfloat16()
    noise.view(-1)[1], x.flat[2] = math.inf, 0
    scale = noise.double().numpy()
    new = x + 2**-15 * normal(*shape, seed=1).numpy()
    new.flat[1] += 9  # Where the noise is infinite, the largest error is not among the capped.
    new.flat[-4:] += 1  # In a last segment of four elements, these count for every statistic but one.
    (totals,) = measure([noisy_job(x * turn, new * turn, x * turn, noise)])
    z = (new - x) / scale * 2**16
    capped = z.clip(-2, 2)
    rows = abs(capped).reshape(tiling(shape).rows, -1)
    segments = [row[start : start + 256] for row in rows for start in range(0, len(row), 256)]
    expected = {
        "max_z": abs(z).max(),
        "abs_z": abs(capped).sum(),
        "max_capped": abs(new - x)[abs(z) > 2].max(),
        "weighted": (capped * np.sign(x)).sum(),
        "capped": (abs(z) > 2).sum(),
        "max_tile": max((each.mean() for each in segments if len(each) >= 8), default=0),
    }
    assert {name: getattr(totals.new, name) for name in expected} == pytest.approx(expected)
    assert (totals.old.abs_z, totals.old.max_capped) == (0, 0)
    assert (totals.beyond, totals.worst_at) == ((abs(z) > 3.5).sum(), abs(z).argmax())
    assert totals.worst_allowed == scale.flat[totals.worst_at] * 3.5 * 2**-16
    assert totals.box == tuple((axis.min(), axis.max() + 1) for axis in np.nonzero(abs(z) > 3.5))


def test_infinite_noise_excuses_any_finite_error_but_no_nan():
    old, new = np.array([-1e308, 1.0]), np.array([1e308, math.nan])
    (totals,) = measure([noisy_job(old, new, old, normal(2).abs() * math.inf)])
    assert (totals.new.max_z, totals.new.abs_z, totals.beyond, totals.worst_at) == (0, 0, 1, 1)
