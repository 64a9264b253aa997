"""Arrays that are computed a range at a time hold what NumPy and torch compute at once."""

import numpy as np
import pytest
import torch
from snapshots import normal

from numdiff.arrays import from_numpy
from numdiff.dtypes import DTYPES
from numdiff.judge.views.derived import computed, concatenated
from numdiff.judge.views.layouts import Layout, errors_by_owner
from numdiff.snapshot.manifest import MeshAxis


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_any_range_of_uneven_shards_is_that_of_the_whole(dim):
    whole = normal(3, 4, 5)
    array = concatenated([from_numpy(each) for each in np.split(whole, [2, 2], dim)], dim)
    data = whole.tobytes()
    assert array.shape == whole.shape
    for start in range(0, len(data) + 1, 3):
        for stop in (*range(start, len(data), 7), len(data)):
            assert array.source.read(start, stop).tobytes() == data[start:stop]


def test_shards_that_do_not_fit_are_not_joined():
    part = from_numpy(normal(2, 3))
    assert concatenated([part, from_numpy(normal(2, 4))], 0) is None
    assert concatenated([part, from_numpy(normal(2, 3, dtype=np.float16))], 0) is None
    assert concatenated([part, part], 2) is None


@pytest.mark.parametrize(
    "name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
)
def test_rounding_is_torchs(name):
    dtype = DTYPES[name]
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # With many ties.
    values = np.concatenate([halves, normal(5000), [np.nan]], dtype=np.float32)
    values = values[~(np.abs(values) > dtype.max)]
    array = computed(dtype, values.shape, lambda start, stop: values[start:stop])
    expected = torch.from_numpy(values).to(getattr(torch, name)).float().numpy()
    np.testing.assert_array_equal(array.values(), expected)
    assert array.source.read(3, 10).tobytes() == array.raw(0, 10).tobytes()[3:10]


def test_a_mesh_of_two_axes_is_joined_and_its_ranks_are_told_apart():
    whole, grid = normal(8, 6), np.array([[0, 1], [2, 3]])
    quarters = np.split(whole, 4)
    shard, strided = MeshAxis("shard"), MeshAxis("shard", strided=True)
    for axes, parts, factor in [
        ((shard, shard), quarters, 1),
        ((strided, shard), [quarters[at] for at in (0, 2, 1, 3)], 1),
        ((MeshAxis("sum"), MeshAxis("shard", dim=1)), np.split(whole, 2, 1) * 2, 2),
        ((MeshAxis("avg"), MeshAxis("replicate")), [whole, whole, 3 * whole, 3 * whole], 2),
    ]:
        joined = Layout(grid, axes).join(dict(enumerate(map(from_numpy, parts))))
        np.testing.assert_allclose(joined.values().reshape(whole.shape), factor * whole, rtol=1e-6)
    layout, parts = Layout(grid, (strided, shard)), dict(enumerate(map(from_numpy, quarters)))
    wrong = layout.join(parts | {2: from_numpy(quarters[2] + 1)})
    assert list(errors_by_owner(layout.join(parts), wrong, layout.owners(parts))) == [2]
