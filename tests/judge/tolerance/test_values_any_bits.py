"""Whatever the bits, dtypes and rule, an assessment is consistent in itself."""

import math
import random
from dataclasses import astuple

import numpy as np
import pytest

from numdiff.arrays import Array, MemorySource
from numdiff.dtypes import DTYPES
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess
from numdiff.rule import Rule

SHAPES = [(2,), (4,), (3, 2), (20, 18), (2, 3, 50)]
RULES = [
    *[None] * 6,
    Rule(outliers=2),
    Rule(unordered=True),
    Rule(exact=True),
    Rule(rtol=0.1, ulps=3),
    Rule(atol=1e300, outliers=1),
    Rule(min_sqnr=20, mean_rel_error=0.1),
]


def random_pair(seed):
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    shape, dtype = choose.choice(SHAPES), choose.choice(list(DTYPES.values()))
    alphabet = choose.choice([range(256), [0], [0, 0, 1], [63, 64, 191], [126, 127, 238, 254], [0, 127, 255]])
    common = rng.choice(alphabet, 16 * math.prod(shape)).astype(np.uint8)

    def side():
        own = dtype if choose.random() < 0.8 else choose.choice(list(DTYPES.values()))
        data = common[: math.prod(shape) * own.bits // 8].copy()
        hit = rng.random(data.size) < choose.choice([0, 0.01, 0.5])
        data[hit] ^= choose.choice([1, 128, 255])
        return Array(own, shape, MemorySource(data))

    reference, noise = side() if choose.random() < 0.5 else None, (side(),) * (choose.random() < 0.2)
    return ArrayPair(
        side(), side(), reference, choose.choice(RULES), noise, choose.choice([0, 0, 0, 1.0]), True
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("start", range(0, 1500, 500))
def test_an_assessment_is_consistent(start):
    pairs = [random_pair(seed) for seed in range(start, start + 500)]
    for seed, (pair, found) in enumerate(zip(pairs, assess(pairs), strict=True), start):
        assert bool(found.problems) == (found.verdict in ("values", "nonfinite")), seed
        assert bool(found.reason) == (bool(found.problems) or found.verdict == "uncovered"), seed
        assert found.nonfinite <= found.exceeding <= pair.old.size, seed
        figures = [found.limit_used, found.max_abs_error, found.max_rel_error, found.rms_error, found.sqnr_db]
        figures += [found.cosine_similarity, found.mean_rel_error, found.bias_ulps, *found.limits.values()]
        figures += astuple(found.new_accuracy) if found.new_accuracy else ()
        assert not any(figure is not None and math.isnan(figure) for figure in figures), seed
        if not found.problems and found.gap != "inconclusive" and found.limit_used is not None:
            assert found.limit_used <= 1, seed
