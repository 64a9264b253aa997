import tracemalloc

import numpy as np
import pytest

from numdiff.dtypes import DTYPES
from numdiff.formats import views
from numdiff.formats.containers.spans import Span, memory_span


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "complex128"])
def test_any_range_of_any_view_matches_numpy(dtype, monkeypatch):
    monkeypatch.setattr(views, "_WINDOW_BYTES", 64)
    rng = np.random.default_rng(0)
    base = rng.integers(0, 200, 400).astype(dtype)
    for _ in range(150):
        rank, offset, big = rng.integers(0, 5), int(rng.integers(0, 9)), bool(rng.integers(2))
        shape, strides = (tuple(rng.integers(*span, rank).tolist()) for span in ((1, 6), (0, 20)))
        steps = [stride * base.itemsize for stride in strides]
        expected = np.lib.stride_tricks.as_strided(base[offset:], shape, steps).tobytes()
        stored = memory_span((base.byteswap() if big else base).tobytes(), "file")
        array = views.view(stored, DTYPES[dtype], shape, strides, offset=offset, big_endian=big)
        start, stop = sorted(rng.integers(0, len(expected) + 1, 2).tolist())
        assert array.source.read(0, array.nbytes).tobytes() == expected
        assert array.source.read(start, stop).tobytes() == expected[start:stop]


def test_a_block_of_a_vast_transposed_tensor_is_gathered_in_bounded_memory():
    class Zeros:
        largest = 0

        def read(self, start, stop):
            self.largest = max(self.largest, stop - start)
            return shared[: stop - start]

    shared, zeros = np.zeros(views._WINDOW_BYTES, np.uint8), Zeros()
    array = views.view(Span(zeros, 0, 1 << 32, "file"), DTYPES["float32"], (1 << 15, 1 << 15), (1, 1 << 15))
    tracemalloc.start()
    block = array.raw(5, 100_005)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert block.size == 400_000
    assert peak < 2 * block.size and zeros.largest <= shared.size
