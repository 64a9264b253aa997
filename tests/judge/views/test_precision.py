"""``--allow-dtype-change`` judges two precisions at the coarser one."""

import re

import numpy as np
import pytest
import torch
from snapshots import bfloat16, case, normal, write, write_plain
from torch import nn

import numdiff
from numdiff.formats.opening import open_pair
from numdiff.judge.policy.rules import Policy
from numdiff.judge.views.pairing import make_views
from numdiff.report import page
from numdiff.report.layer_plot import layer_plot
from numdiff.report.layers import layer_errors, layer_table

X = torch.from_numpy(normal(64, 64))
MASK = torch.finfo(X.dtype).min


class Model(nn.Module):
    def __init__(self, factor):
        super().__init__()
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(3))
        self.blocks = nn.Sequential(*blocks)
        self.blocks[1][2].forward = lambda x: nn.functional.gelu(x) * factor

    def forward(self, x):
        y = self.blocks(x)
        return y, y.float().square().mean()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("precisions")
    for name, dtype, factor in [
        ("wide", torch.float32, 1),
        ("narrow", torch.bfloat16, 1),
        ("wrong", torch.bfloat16, 1.1),
    ]:
        with numdiff.record(model := Model(factor).to(dtype), folder / name):
            model(X.to(dtype))[1].backward()
    return folder


@pytest.mark.parametrize("sides", [("wide", "narrow"), ("narrow", "wide")])
def test_a_model_passes_in_bfloat16_only_with_the_flag(folder, sides):
    sides = [folder / each for each in sides]
    assert numdiff.compare(*sides).failures
    result = numdiff.compare(*sides, allow_dtype_change=True, strict=True)
    assert result.passed, numdiff.render(result)
    assert {result.findings[0].old.dtype, result.findings[0].new.dtype} == {"float32", "bfloat16"}


def test_a_fault_in_the_coarser_model_fails_at_its_module(folder):
    result = numdiff.compare(folder / "wide", folder / "wrong", allow_dtype_change=True)
    assert result.first_divergence == "blocks.1.2/call=1/output"


class Normalise(nn.Module):
    def __init__(self, stable):
        super().__init__()
        self._stable = stable

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean).square() if self._stable else x.square() - mean.square()
        return (x - mean) * variance.mean(-1, keepdim=True).rsqrt()


def recorded(path, model, x, *, autocast=False, **options):
    with numdiff.record(model, path, **options), torch.autocast("cpu", enabled=autocast):
        model(x)
    return path


def test_unstable_code_in_the_coarser_model_does_not_widen_its_own_limit(tmp_path):
    old = recorded(tmp_path / "old", Normalise(True), X + 12)
    for stable in (True, False):
        new = recorded(tmp_path / str(stable), Normalise(stable), (X + 12).bfloat16())
        assert numdiff.compare(old, new, allow_dtype_change=True).passed == stable


def test_a_gradient_that_jumps_at_a_relu_is_inconclusive_and_does_not_fail(tmp_path):
    for name, dtype in (("old", torch.float32), ("new", torch.bfloat16)):
        torch.manual_seed(0)
        model = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(64, 64), nn.ReLU()))).to(dtype)
        with numdiff.record(model, tmp_path / name):
            model(X.to(dtype)).sum().backward()
    result = numdiff.compare(tmp_path / "old", tmp_path / "new", allow_dtype_change=True)
    assert result.unsettled and not result.failures


def test_noise_that_is_coarse_already_is_not_scaled_up_as_that_of_float32_is(tmp_path):
    def growth(old):
        stored = open_pair(old, new)
        sides = stored[0], make_views(*stored, Policy(allow_dtype_change=True)).old
        was, now = (side.manifest.cases[0].run("").tensors["output"].model_noise for side in sides)
        return now.total.mean / was.total.mean

    model = nn.Conv1d(64, 4, 3)
    plain = recorded(tmp_path / "plain", model, X)
    mixed = recorded(tmp_path / "mixed", model, X, autocast=True)
    new = recorded(tmp_path / "new", model.bfloat16(), X.bfloat16(), noise=False)
    assert (growth(plain), growth(mixed)) == (2048, 1)
    manifest = plain / "manifest.json"  # On a GPU, a convolution uses TF32 by default.
    manifest.write_text(re.sub(r'("device": ?)"cpu"', r'\1"cuda:0"', manifest.read_text()))
    assert growth(plain) == 16


def test_elementwise_code_just_beyond_scaled_noise_does_not_fail(tmp_path):
    for name, x in (("old", X), ("new", X.bfloat16())):
        model = nn.Sequential(*(nn.Identity() for _ in range(12)))
        scale = (1 + X[0].sigmoid() / 4).to(x.dtype)
        for layer in model:
            layer.forward = lambda x, scale=scale: x * scale + 0.3 * x.tanh()
        recorded(tmp_path / name, model, x, noise=name == "old")
    result = numdiff.compare(tmp_path / "old", tmp_path / "new", allow_dtype_change=True)
    assert result.unsettled and not result.failures


def test_autocast_is_judged_by_olds_noise_alone(tmp_path):
    old = recorded(tmp_path / "old", Model(1), X)
    new = recorded(tmp_path / "new", Model(1), X, autocast=True, noise=False)
    assert numdiff.compare(old, new, allow_dtype_change=True, strict=True).passed


def test_a_replay_does_not_fail_for_the_rounding_of_its_inputs(tmp_path):
    old = recorded(tmp_path / "old", nn.LayerNorm(64), X + 12)
    for eps in (1e-5, 1.0):
        model = nn.LayerNorm(64).bfloat16()
        model.forward = lambda x, eps=eps: nn.functional.layer_norm(x, (64,), eps=eps)
        new = recorded(tmp_path / str(eps), model, X.bfloat16(), inputs_from=old)
        assert numdiff.compare(old, new, allow_dtype_change=True).status == (1 if eps == 1 else 2)


def test_a_replay_judges_an_optimizers_steps_on_rounded_data(tmp_path):
    def trained(name, dtype, rise=1, **options):
        torch.manual_seed(0)
        model = nn.Linear(64, 16).to(dtype)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        with numdiff.record(model, tmp_path / name, optimizer=optimizer, **options):
            model(X.to(dtype)).float().square().mean().backward()
            model.weight.grad *= rise
            optimizer.step()
        return tmp_path / name

    old = trained("old", torch.float32)
    right, wrong = (
        numdiff.compare(
            old, trained(str(rise), torch.bfloat16, rise, inputs_from=old), allow_dtype_change=True
        )
        for rise in (1, 2)
    )
    assert right.passed, numdiff.render(right)
    assert wrong.first_divergence == "weight/optimizer_step=1/inputs/gradient"


def test_a_replay_is_suggested_only_where_it_can_work(folder, tmp_path):
    def notes(new, **options):
        return " ".join(
            numdiff.compare(folder / "wide", new, allow_dtype_change=True, **options).failures[0].notes
        )

    model = Model(1.1).bfloat16()
    model.blocks[2].add_module("last", model.blocks[2].pop(2))
    with numdiff.record(model, tmp_path, noise=False):
        model(X.bfloat16())[1].backward()
    assert "a replay would make sure" in notes(folder / "wrong")
    said = notes(tmp_path, map="blocks.2.2=blocks.2.last")
    assert "its inputs differ by rounding" in said and "replay" not in said


def test_the_page_plots_the_relative_error_in_execution_order(folder):
    result = numdiff.compare(folder / "wide", folder / "narrow", allow_dtype_change=True)
    layers = layer_errors(result)
    forward = [each.finding.kernel for each in layers if each.direction == "forward"]
    assert forward[:4] == ["blocks.0.0", "blocks.0.1", "blocks.0.2", "blocks.0"] and forward[-1] == "(model)"
    assert [each.direction for each in layers] == sorted((each.direction for each in layers), reverse=True)
    wide, narrow = (
        Model(1).to(dtype).blocks[0](X.to(dtype)).bfloat16().double() for dtype in (X.dtype, torch.bfloat16)
    )
    assert layers[3].error == pytest.approx(((narrow - wide).norm() / wide.norm()).item(), rel=1e-3)
    points = sorted(layer_plot(result).points, key=lambda each: each.layer.error)
    assert points[0].y > points[-1].y
    assert len(re.findall("<circle", page.render(result))) == len(layers)
    assert layer_plot(numdiff.compare(folder / "wide", folder / "wide")) is None


def test_the_table_of_layers_keeps_the_failure_when_it_is_shortened(folder):
    result = numdiff.compare(folder / "wide", folder / "wrong", allow_dtype_change=True)
    _, *rows = layer_table(result)
    assert [row[0] for row in rows[:4]] == ["blocks.0.0", "blocks.0.1", "blocks.0.2", "blocks.0"]
    (wrong,) = (row for row in rows if row[0] == "blocks.1.2")
    assert float(wrong[1]) == pytest.approx(0.1, rel=0.1) and wrong[3] == "fails"
    assert wrong[1] in numdiff.render(
        result, everything=True
    ) and "in execution order (worst" in numdiff.render(result)
    title, *few = layer_table(result, 3)
    assert "worst of each 5" in title[0] and len(few) == 3 and few[1] == wrong
    assert [row[3] for row in few] == ["downstream", "fails", "downstream"]
    assert not layer_table(numdiff.compare(folder / "narrow", folder / "wrong", allow_dtype_change=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_tensors_are_judged_at_the_coarser_dtype(dtype):
    mask = torch.tensor([0, torch.finfo(X.dtype).min]), torch.tensor([0, torch.finfo(dtype).min]).to(dtype)
    numdiff.assert_close([X.to(dtype), mask[1]], [X, mask[0]], allow_dtype_change=True, exact=True)
    with pytest.raises(AssertionError, match="values"):
        numdiff.assert_close((X * 1.5).to(dtype), X, allow_dtype_change=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (X * 1e5, (X * 1e5).half()),
        (X * 1e5, (X * 1e5).clamp(-65504, 65504).half()),
        (torch.tensor([MASK, 1e5]), torch.tensor([-65504, 1e5]).half()),
        (torch.tensor([2e38]), torch.tensor([65504]).half()),
        (X.long(), X.int()),
        (X.round(), X.round().int()),
    ],
    ids=["overflow", "saturation", "beside a mask", "short of a mask", "integers", "float to integer"],
)
def test_other_changes_still_fail(old, new):
    with pytest.raises(AssertionError):
        numdiff.assert_close(new, old, allow_dtype_change=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (torch.tensor([1, torch.finfo(torch.bfloat16).min]).bfloat16(), torch.tensor([1, -65504]).half()),
        (torch.tensor([MASK, 2e38]), torch.tensor([torch.finfo(torch.bfloat16).min, 2e38]).bfloat16()),
        (torch.tensor([448]).to(torch.float8_e5m2), torch.tensor([448]).to(torch.float8_e4m3fn)),
    ],
    ids=["two half precisions", "a large number", "a narrow dtype's largest"],
)
def test_masks_are_told_from_large_numbers(old, new):
    numdiff.assert_close(new, old, allow_dtype_change=True, exact=True)
    numdiff.assert_close(old, new, allow_dtype_change=True, exact=True)


@pytest.mark.parametrize(("size", "warnings"), [(2.0**-25, 1), (2.0**-24, 0), (0.0, 0)])
def test_a_tensor_that_underflows_has_a_warning(tmp_path, size, warnings):
    x = np.full(8, size, np.float32)
    old, new = (
        write_plain(tmp_path / f"{each.dtype}.safetensors", x=each) for each in (x, x.astype(np.float16))
    )
    (finding,) = numdiff.compare(old, new, allow_dtype_change=True).findings
    assert finding.passed and sum("underflows" in each for each in finding.warnings) == warnings


def test_a_kernels_inputs_must_be_equal_once_rounded(tmp_path):
    x = normal(32, 32)
    rounded = bfloat16(x).values().reshape(x.shape)
    old = write(tmp_path / "old", case({"eager": {"output": np.exp(x)}}, inputs={"x": x}))
    (policy := tmp_path / "policy.toml").write_text("allow_dtype_change = true")
    for name, given, counts in [("same", x, {"close": 1}), ("other", x * 1.01, {"inputs": 1})]:
        new = write(
            tmp_path / name, case({"eager": {"output": np.exp(rounded)}}, inputs={"x": bfloat16(given)})
        )
        assert numdiff.compare(old, new, policy=policy).counts == counts
