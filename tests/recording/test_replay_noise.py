"""A replay measures the noise of each module's own code, and new's code cannot excuse itself with it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numdiff


class Head(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product, self.weight = product, nn.Parameter(torch.randn(32, 48) / 7)
        self.bias, self.out = nn.Parameter(torch.randn(32)), nn.Tanh()

    def forward(self, x):
        return self.out(
            F.batch_norm(self.product(x, self.weight) + self.bias, None, None, training=True).relu()
        )


def record(path, product=F.linear, **options):
    torch.manual_seed(0)
    model, x = Head(product), torch.randn(64, 48)
    with numdiff.record(model, path, **options):
        model(x).square().sum().backward()
    return path


def reordered(x, w):
    return F.linear(x.flip(1), w.flip(1))


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return record(tmp_path_factory.mktemp("recording") / "old")


def kinds_of_noise(result):
    return {
        each.tolerance.noise for each in result.findings if each.verdict != "identical" and each.tolerance
    }


def test_a_module_that_changed_is_judged_by_its_measured_noise(old, tmp_path):
    result = numdiff.compare(old, record(tmp_path / "new", reordered, inputs_from=old))
    assert result.status == 0 and kinds_of_noise(result) == {"measured"}
    result = numdiff.compare(old, record(tmp_path / "bare", reordered, inputs_from=old, noise=False))
    assert kinds_of_noise(result) == {"assumed"}


@pytest.mark.parametrize(
    "product",
    [lambda x, w: F.linear(x, w).bfloat16().float(), lambda x, w: F.linear(x + 1e3, w) - 1e3 * w.sum(1)],
)
def test_new_code_that_is_noisier_does_not_pass_by_its_own_noise(old, tmp_path, product):
    assert numdiff.compare(old, record(tmp_path / "new", product, inputs_from=old)).status == 1


def test_between_two_replays_the_noise_is_that_of_olds_code(old, tmp_path):
    first = record(tmp_path / "first", inputs_from=old, noise=True)
    result = numdiff.compare(first, record(tmp_path / "second", reordered, inputs_from=old, noise=False))
    assert result.status == 0 and kinds_of_noise(result) == {"measured"}
