import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from numdiff import NumdiffError
from numdiff.capture.plan.sharding import Shard, parse_shard, take_shard
from numdiff.capture.protocol import CaseJob
from numdiff.snapshot.ids import case_key


def sweep(kernels=("a",), **axes):
    points = [dict(zip(axes, map(str, values), strict=True)) for values in itertools.product(*axes.values())]
    cases = enumerate(itertools.product(kernels, points))
    return [
        CaseJob(index, kernel, case_key(params), params, ["eager"], "") for index, (kernel, params) in cases
    ]


def shards(jobs, count):
    return [take_shard(jobs, Shard(number, count))[0] for number in range(1, count + 1)]


@given(
    st.lists(st.integers(0, 5000), min_size=1, max_size=7, unique=True), st.integers(1, 3), st.integers(1, 25)
)
def test_every_case_is_in_one_shard_and_the_counts_are_even(rows, kernels, count):
    jobs = sweep("abc"[:kernels], rows=rows, dtype=["float32", "bfloat16"])
    parts = shards(jobs, count)
    assert sorted(job.index for part in parts for job in part) == list(range(len(jobs)))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert all(part == sorted(part, key=lambda job: job.index) for part in parts)


def test_a_cases_shard_follows_neither_the_order_of_the_plan_nor_the_devices_backends():
    jobs = sweep("ab", rows=[1, 64, 4096], cols=[7, 1025], dtype=["float32", "bfloat16"])
    shuffled = enumerate(random.Random(0).sample(jobs, len(jobs)))
    others = [replace(job, index=index, backends=["eager", "triton"]) for index, job in shuffled]
    for ours, theirs in zip(shards(jobs, 5), shards(others, 5), strict=True):
        assert {(job.kernel, job.key) for job in ours} == {(job.kernel, job.key) for job in theirs}


@pytest.mark.parametrize("count", [2, 3, 4, 6])
@pytest.mark.parametrize("dtypes", [2, 3])
def test_no_shard_gets_one_dtype_or_all_the_large_cases(count, dtypes):
    names = ["float32", "bfloat16", "float16"][:dtypes]
    parts = shards(sweep("ab", rows=[64, 512, 4096], cols=[127, 1024, 1025, 4096], dtype=names), count)
    for part in parts:
        shares = Counter(job.params["dtype"] for job in part)
        assert min(shares[name] for name in names) >= len(part) / dtypes / 2
    costs = [sum(int(job.params["rows"]) * int(job.params["cols"]) for job in part) for part in parts]
    assert max(costs) <= 4 / 3 * sum(costs) / count  # Graham's bound for taking the largest first.


@pytest.mark.parametrize("text", ["0/4", "5/4", "1/0", "3", "a/b", "-1/2", "1/2/3", "", "1/999999999"])
def test_a_shard_that_does_not_exist_is_refused(text):
    with pytest.raises(NumdiffError, match="--shard"):
        parse_shard(text)
