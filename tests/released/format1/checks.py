"""A user's tests, whose baselines are stored. pytest collects this file only when it is named."""

import numpy as np
import pytest

VALUES = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def test_plain(numdiff):
    numdiff.check("result", {"output": VALUES, "more": (VALUES.astype(np.int64), 0.5, "text")})


class TestNames:
    @pytest.mark.parametrize("label", ["A/b"])
    def test_hashed(self, numdiff, label):
        numdiff.check("Two Words", VALUES)
