import numpy as np
import pytest
import torch

import numdiff

X = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))


def by_hand(x):
    shifted = (x.float() - x.float().amax(-1, keepdim=True)).exp()
    return (shifted / shifted.sum(-1, keepdim=True)).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("with_reference", [False, True])
def test_another_correct_softmax_passes_and_a_lost_column_fails(dtype, with_reference):
    x = X.to(dtype).requires_grad_(False)
    old, new, true = x.softmax(-1), by_hand(x), x.double().softmax(-1) if with_reference else None
    numdiff.assert_close(new, old, true)
    new[:, -1] = 0
    with pytest.raises(AssertionError, match=r"all in \[.*, 63\]"):
        numdiff.assert_close(new, old, true)


def test_nested_values_name_the_leaf_that_fails():
    old = {"out": (X, X.numpy()), "loss": 0.25, "mode": "sum", "none": None}
    numdiff.assert_close(old | {"out": [X.t().contiguous().t(), X]}, old)
    with pytest.raises(AssertionError, match=r"FAIL values  value\.out\.1  "):
        numdiff.assert_close(old | {"out": (X, -X)}, old)


@pytest.mark.parametrize(
    ("new", "old", "said"),
    [
        (None, None, "NOTHING COMPARED"),
        ([], [], "NOTHING COMPARED"),
        (X[:0], X[:0], "NOTHING COMPARED"),
        (X * np.nan, X * np.nan, "all NaN on both sides"),
        ((X, X * np.nan), (X, X * np.nan), "all NaN on both sides"),
        ((X, object()), (X, object()), "cannot be stored"),
        ((X, X), (X,), "in new, but not in old"),
        ((X,), (X, X), "in old, but not in new"),
        (X.double(), X, "float32 -> float64"),
    ],
)
def test_it_never_passes_on_no_evidence(new, old, said):
    with pytest.raises(AssertionError, match=said):
        numdiff.assert_close(new, old)


def test_a_users_limits_apply():
    numdiff.assert_close(X * 1.01, X, rtol=0.011)
    numdiff.assert_close(X * 1.01, X, rule=numdiff.Rule(min_sqnr=39))
    with pytest.raises(AssertionError, match="min_sqnr 41"):
        numdiff.assert_close(X * 1.01, X, rule=numdiff.Rule(min_sqnr=41))


def test_torchs_own_sparse_and_jagged_tensors():
    numdiff.assert_close(X.relu().to_sparse(), X.relu())
    old, new = (
        torch.nested.nested_tensor([X[:2], rest], layout=torch.jagged) for rest in (X[2:], X[2:].clone())
    )
    numdiff.assert_close(new, old)
    new.values()[5, 7] = 99
    with pytest.raises(AssertionError, match="batch row 1, position 3"):
        numdiff.assert_close(new, old)
