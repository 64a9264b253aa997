import numpy as np
import pytest
import torch

import numdiff


@pytest.mark.parametrize("reference", [None, 0.3, np.float64(0.3), torch.tensor(0.3, dtype=torch.float64)])
@pytest.mark.parametrize("kind", [np.float16, np.float32])
def test_a_numpy_scalar_is_judged_in_its_own_dtype(kind, reference):
    old = kind(0.3)
    numdiff.assert_close(np.nextafter(old, kind(0)), old, reference)
    numdiff.assert_close(torch.from_numpy(np.asarray(old)), old, reference)
    with pytest.raises(AssertionError, match=f"{kind.__name__}; limit from assumed noise"):
        numdiff.assert_close(kind(0.32), old, reference)


def test_another_dtype_of_scalar_fails():
    with pytest.raises(AssertionError, match="float32 -> float16"):
        numdiff.assert_close(np.float16(0.5), np.float32(0.5))


def test_python_floats_take_a_reference():
    numdiff.assert_close(np.float64(0.1 + 0.2), 0.3, reference=0.3)
    with pytest.raises(AssertionError, match=r"reference 3\.00e-01"):
        numdiff.assert_close(0.4, 0.3, reference=0.3)
