"""Each fault is planted, so its pattern is known by construction."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from sides import array, normal

from numdiff.arrays import Array
from numdiff.diagnosis.patterns import find_patterns
from numdiff.judge.results import Finding, Operands, make_finding
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.judge.tolerance.values import assess
from numdiff.rule import Rule
from numdiff.snapshot.ids import TensorId
from numdiff.snapshot.tensors import TensorSpec

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SHAPES = [(48, 130), (3, 16, 200), (256, 1025)]  # The last is sampled.


class Failure(NamedTuple):
    finding: Finding
    pair: ArrayPair

    @property
    def passed(self):
        return self.finding.passed


def failure(old, new, reference=None, rule=None):
    pair = ArrayPair(array(old), array(new), None if reference is None else array(reference), rule)
    (measured,) = assess([pair])
    side, operands = TensorSpec(pair.new.dtype.name, pair.new.shape), Operands(pair.new.shape)
    origin = TensorId("t", "")
    return Failure(
        make_finding(origin, measured.verdict, old=side, new=side, assessment=measured, operands=operands),
        pair,
    )


def look_at(failure):
    return find_patterns(*failure)


def seen(*sides, **options):
    finding = failure(*sides, **options)
    assert finding.passed is False
    look = look_at(finding)
    assert len(look.region) == sides[0].dim()
    return {each.kind: f"{each.observation}; {each.cause}" for each in look.patterns}


def junk(x):
    return normal(*x.shape, seed=7) * 3 + 9


def truncated(x, bits):
    return (x.float().view(torch.int32) & -(1 << 23 - bits)).view(torch.float32)


def rounded(x, bits):
    return truncated((x.float().view(torch.int32) + (1 << 22 - bits)).view(torch.float32), bits)


def planted(x, where, to=junk):
    x = x.clone()
    view = where(x)
    view.copy_(to(view) if callable(to) else torch.tensor(to))
    return x


def rows(x):
    return x.view(-1, x.shape[-1])


FAULTS = {
    "tail": (lambda x: planted(x, lambda x: x[..., x.shape[-1] // 64 * 64 :]), {"tail": "last partial tile"}),
    "zero tail": (
        lambda x: planted(x, lambda x: x[..., x.shape[-1] // 64 * 64 :], 0),
        {"tail": "tail mask", "zeros": "exactly 0"},
    ),
    "rows": (lambda x: planted(x, lambda x: rows(x)[5::21]), {"rows": "whole rows"}),
    "periodic": (lambda x: planted(x, lambda x: x[..., 3::4]), {"periodic": "column % 4 is 3"}),
    "periodic zeros": (
        lambda x: planted(x, lambda x: x[..., 1::8], 0),
        {"periodic": "period 8", "zeros": ""},
    ),
    "one": (lambda x: planted(x, lambda x: x.view(-1)[3001:3002]), {"one_element": "one element"}),
    "last": (lambda x: planted(x, lambda x: x.view(-1)[-1:]), {"one_element": "one element"}),
    "zeros": (lambda x: x * (normal(*x.shape, seed=3) > -1), {"zeros": "are exactly 0"}),
    "all zero": (lambda x: x * 0, {"zeros": "value became zero"}),
    "nan rows": (lambda x: planted(x, lambda x: rows(x)[5:7], torch.nan), {"nan_rows": "NaN: 2 of"}),
    "offset": (lambda x: planted(x, lambda x: x.view(-1)[4096:]), {"offset": "flat offset 4,096 onward"}),
    "columns": (lambda x: planted(x, lambda x: x[..., 50:]), {"offset": "offset 50 onward along"}),
    "scale": (lambda x: x * 1.25, {"scale": "factor of 1.25"}),
    "sign": (lambda x: -x, {"scale": "factor of -1"}),
}


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(fault, shape):
    plant, expected = FAULTS[fault]
    true = normal(*shape)
    for number, dtype in enumerate(FLOATS):
        wobble = 1 + normal(*shape, seed=1) * min(torch.finfo(dtype).eps, 1e-5)
        found = seen(true.to(dtype), plant(true * wobble).to(dtype), true if number % 2 else None)
        assert found.keys() == expected.keys(), (dtype, found)
        assert all(words in found[kind] for kind, words in expected.items()), (dtype, found)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8, torch.complex64, torch.float8_e4m3fn])
def test_places_are_found_in_other_dtypes(dtype):
    true = normal(32, 130) * 5
    wrong = planted(true, lambda x: x[:, 128:], lambda x: junk(x) + 40)
    assert "128:130 on axis 1" in seen(true.to(dtype), wrong.to(dtype))["tail"]


@pytest.mark.parametrize(
    ("shape", "where", "words"),
    [
        ((1025,), lambda x: x[1024:], "1024:1025 on axis 0"),
        ((100_100,), lambda x: x[99_328:], "99328:100100 on axis 0"),
        ((2, 3, 70, 16), lambda x: x[:, :, 64:], "64:70 on axis 2"),
        ((3, 100_001), lambda x: x[:, 99_968:], "99968:100001 on axis 1"),
    ],
)
def test_a_tail_may_be_on_any_axis(shape, where, words):
    x = normal(*shape).float()
    assert words in seen(x, planted(x, where))["tail"]


def test_an_offset_between_two_sampled_runs_is_placed_by_the_count():
    x = normal(4, 300, 500).float()
    assert (
        "about flat offset 262,144" in seen(x, planted(x, lambda x: x.view(-1)[1 << 18 :], 100.0))["offset"]
    )


def test_both_edges_of_a_matrix_are_a_tail():
    x = normal(70, 100).float()
    wrong = planted(planted(x, lambda x: x[64:]), lambda x: x[:, 96:])
    assert "64:70 on axis 0 and 96:100 on axis 1" in seen(x, wrong)["tail"]


def test_a_sample_does_not_hide_an_error_elsewhere():
    x = normal(2000, 130).float()
    wrong = planted(planted(x, lambda x: x[:, 128:]), lambda x: x[777, 5:6], 4.0)
    assert "tail" not in seen(x, wrong)


def test_stray_bits_are_unwritten_memory():
    x = normal(64, 64).float()
    bits = torch.randint(-(2**31), 2**31, (8, 64), generator=torch.Generator().manual_seed(0)).int()
    assert seen(x, planted(x, lambda x: x[8:16], lambda _: bits.view(torch.float32))).keys() == {
        "rows",
        "unwritten",
    }


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 7), (torch.float16, 10)])
def test_a_truncating_cast_is_named_and_a_small_factor_is_not_one(shape, dtype, bits):
    true = normal(*shape)
    old, new = true.to(dtype), truncated(true, bits).to(dtype)
    for found in (seen(old, new), seen(old, new, true), seen(true, new, rule=Rule(rtol=1e-5))):
        assert list(found) == ["truncation"] and "toward zero" in found["truncation"]
    assert "truncation" not in seen(old, (true * (1 - 0.36 * 2.0**-bits)).to(dtype), rule=Rule(exact=True))
    assert f"to {bits} mantissa bits" in seen(true.float(), truncated(true, bits))["truncation"]
    assert f"fell to {bits} mantissa bits" in seen(true.float(), rounded(true, bits))["precision"]


@pytest.mark.parametrize("sizes", [(16, 32, 16), (64, 1000, 65), (300, 128, 300)], ids=str)
@pytest.mark.parametrize("referenced", [True, False])
@pytest.mark.parametrize(("bits", "name"), [(10, "TF32"), (7, "bfloat16")])
def test_truncated_operands_are_a_pattern_and_rounded_ones_a_hint(sizes, referenced, bits, name):
    a, b = normal(*sizes[:2]).float(), normal(*sizes[1:], seed=1).float()
    true = a.double() @ b.double() if referenced else None
    look = look_at(failure(a @ b, rounded(a, bits) @ rounded(b, bits), true))
    assert look.patterns == () and name in look.hint
    found = seen(a @ b, truncated(a, bits) @ truncated(b, bits), true)
    assert list(found) == ["precision"]
    assert f"about {bits} mantissa bits" in found["precision"] and name in found["precision"]


def structured(shape, seed):
    """Rows and columns of very different sizes, so that a limit picks elements in a shape."""
    x = normal(*shape, seed=seed)
    if seed % 3 == 1:
        x[..., ::4] *= 1e-3
    elif seed % 3 == 2:
        x[len(x) // 8 * 8 - 8 * (len(x) % 8 == 0) :] *= 100
    return x


NOISES = {
    "gaussian": lambda x, seed: normal(*x.shape, seed=seed),
    "relative": lambda x, seed: normal(*x.shape, seed=seed) * x,
    "heavy": lambda x, seed: normal(*x.shape, seed=seed) ** 3,
    "cauchy": lambda x, seed: normal(*x.shape, seed=seed) / normal(*x.shape, seed=seed + 1),
}


@pytest.mark.parametrize("shape", [(9, 17), (1025,), (65, 130), (130, 1025)], ids=str)
@pytest.mark.parametrize("noise", NOISES)
def test_noise_gets_no_pattern(noise, shape):
    failed = 0
    for seed, level in enumerate([1e-6, 3e-5, 1e-4, 3e-4, 1e-2, 1e-1, 1e-3, 1e-3, 1e-3, 2.4e-3]):
        true = structured(shape, seed)
        noisy = true + level * NOISES[noise](true, seed + 50)
        for dtype, rule in [
            (torch.float32, None),
            (torch.float32, Rule(rtol=level)),
            (torch.bfloat16, Rule(rtol=1e-4)),
        ]:
            finding = failure(true.to(dtype), noisy.to(dtype), true if seed % 2 else None, rule)
            if finding.passed is False:
                failed += 1
                assert look_at(finding).patterns == (), (level, dtype, rule)
    assert failed >= 10


@pytest.mark.parametrize("shape", [(9, 40), (24, 64), (64, 64), (97, 35), (300, 20)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_noise_that_a_whole_row_or_column_shares_has_no_place(shape, axis):
    """As in the gradient of a sum. By chance, some rows have almost no error."""
    for seed in range(40):
        line = normal(shape[0], 1, seed=seed) * 8
        noise = normal(shape[0], 1, seed=seed + 100) * 8 * 10 ** -(2 + seed % 3)
        true, noisy = (
            (each.expand(shape).T if axis else each.expand(shape)).contiguous()
            for each in (line, line + noise)
        )
        finding = failure(true.float(), noisy.float(), true if seed % 2 else None)
        assert look_at(finding).patterns == (), seed


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_fault_in_constant_rows_keeps_its_place(dtype):
    true = normal(64, 1).expand(64, 70).contiguous()
    assert "tail" in seen(true.to(dtype), planted(true, lambda x: x[:, 64:], 0).to(dtype), true)
    assert "rows" in seen(true.to(dtype), planted(true, lambda x: x[5::9], 50).to(dtype), true)


def test_the_end_of_the_last_row_is_not_a_tail_of_every_row():
    x = normal(33, 1000).float()
    assert "flat offset 32,768" in seen(x, planted(x, lambda x: x.view(-1)[1 << 15 :]))["offset"]
    for shape in ((9, 1000), (90, 100)):
        y = x[:9].view(shape)
        assert "flat offsets 8704:9000" in seen(y, planted(y, lambda y: y.view(-1)[8704:]))["tail"]


def test_a_right_first_row_points_to_the_stride():
    x = normal(32, 100).float()
    assert "every row but the first" in seen(x, planted(x, lambda x: x[1:]))["rows"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rounding_alone_gets_no_pattern_under_a_tight_limit(dtype):
    x = normal(32, 67).to(dtype).double()
    third = torch.full((32, 67), 1 / 67, dtype=torch.float64)
    for true in (
        x.cumsum(1) + x / 3 * (torch.arange(67) > 0),
        x * (torch.arange(32)[:, None] / 7 + 1),
        third,
        x * 1e-6,
    ):
        finding = failure(true, true.to(dtype), rule=Rule(rtol=1e-9))
        assert finding.passed is False and look_at(finding).patterns == ()


def test_the_look_reads_a_bounded_part_of_a_large_tensor():
    x = normal(1 << 11, 1 << 10).float()
    finding, read = failure(x, -x), []

    class Counting:
        def read(self, start, stop):
            read.append(stop - start)
            return finding.pair.new.source.read(start, stop)

    counted = replace(finding.pair, new=Array(finding.pair.new.dtype, x.shape, Counting()))
    assert [each.kind for each in look_at(finding._replace(pair=counted)).patterns] == ["scale"]
    assert 0 < sum(read) <= 4 << 16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_factor_within_rounding_says_how_to_tell_it_from_a_wrong_one(dtype):
    x, eps = normal(60, 200), torch.finfo(dtype).eps
    said = seen(x.to(dtype), (x * (1 + 0.4 * eps)).to(dtype), x)["scale"]
    assert f"{0.4 * eps:.2%} too large" in said and "if float32 shows it too" in said
    assert "rounded" not in seen(x.to(dtype), (x * (1 + 3 * eps)).to(dtype), x)["scale"]


@pytest.mark.parametrize("fault", [9.0, torch.nan])
@pytest.mark.parametrize(("rule", "harmless"), [(None, 3e-7), (Rule(rtol=1e-2), 1e-3)])
def test_a_factor_within_the_limits_is_not_blamed_for_other_faults(rule, harmless, fault):
    x = normal(60, 200).float()
    new = x * (1 + harmless)
    new[7, 30] = new[41, 113] = fault
    assert "scale" not in seen(x, new, rule=rule)
    assert "factor of 1.05;" in seen(x, new / (1 + harmless) * 1.05, rule=rule)["scale"]


@pytest.mark.parametrize("count", [1, 40])
def test_pixels_that_are_off_by_one_look_like_rounding(count):
    old = (128 + 20 * normal(48, 130)).to(torch.uint8)
    new = old.clone()
    new.view(-1)[normal(old.numel(), seed=1).argsort()[:count]] += 1
    (pattern,) = look_at(failure(old, new)).patterns
    assert pattern.kind == "rounding" and "atol = 1" in pattern.cause
    assert failure(old, new, rule=Rule(atol=1)).passed
    for sides in ((old.long(), new.long()), (old, old + 2 * (new - old))):
        assert "rounding" not in [each.kind for each in look_at(failure(*sides)).patterns]
