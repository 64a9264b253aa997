"""`--thorough` on kernels with one planted fault each, and on correct ones. Cases run in this process."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import numdiff
from numdiff.capture.case.running import WorkerContext, run_case
from numdiff.capture.environment import flags
from numdiff.capture.plan.cases import describe_kernel, plan_tasks
from numdiff.capture.worker.estimate import estimate_all
from numdiff.capture_options import CaptureOptions
from numdiff.diagnosis.groups import diagnose
from numdiff.judge.modes.compare import compare_snapshots
from numdiff.judge.modes.verify import verify_snapshot
from numdiff.judge.policy.rules import Policy
from numdiff.snapshot.manifest import FORMAT, Manifest
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.tensors import MemoryStore


class NoSteps:
    def begin(self, name, stage, *, large):
        pass

    def end(self):
        pass


def captured(
    inputs, variations, *, sweep=None, exclude=None, reference=None, noise=True, repeat=1, **backends
):
    kernel = numdiff.Kernel(
        "op", inputs=inputs, backends=backends, sweep=sweep, exclude=exclude, reference=reference
    )
    axes = {"variation": variations.split()} if variations else {}
    options = CaptureOptions(
        thorough=True, axes=axes, code=False, repeat=repeat, broadcast=False, noise=noise
    )
    context = WorkerContext(options, torch.device("cpu"), flags(), NoSteps(), own_process=False)
    cases, store = [], MemoryStore()
    with torch.random.fork_rng(devices=[]):
        for task in plan_tasks([kernel], options, on_cpu=True):
            case, its_store = run_case(task, context)
            cases.append(case)
            store.files.update(its_store.files)
    manifest = Manifest(FORMAT, complete=True, kernels={"op": describe_kernel(kernel, "")}, cases=cases)
    return Snapshot("memory", manifest, store, LocalFolder(""))


def verified(*args, **kwargs):
    return verify_snapshot(captured(*args, **kwargs), Policy())


def variation_of(result, finding):
    variation = result.new.case(finding.origin).inputs.variation
    return variation and variation.name


def failing(result):
    assert not result.unsettled
    return {variation_of(result, each) for each in result.failures}


def ran(snapshot):
    return {case.inputs.variation.name: case for case in snapshot.manifest.applicable_cases[1:]}


def input_of(snapshot, case, name):
    array = snapshot.store.array(case.inputs.tensors[name])
    return torch.tensor(array.values(0, array.size)).view(array.shape)


def normal(*names, shape=(6, 19), grad=False, dtype=torch.float32, **others):
    return lambda rng: {name: rng.normal(shape, dtype=dtype).requires_grad_(grad) for name in names} | others


def flat(x):
    """Read a tensor's memory as a kernel does that ignores its strides."""
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


def masked_attention(rng):
    mask = rng.uniform((6, 19)) < 0.8
    return {"x": rng.normal((6, 19)), "mask": mask}


def safe_softmax(x, mask):
    return x.masked_fill(~mask, torch.finfo(x.dtype).min).softmax(-1) * mask


def last_of_maxima(x):
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


def add_twice(a, b, out):
    return out.copy_(a).add_(b)


FAULTS = {
    "large": (normal("x"), lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, True)),
    "small": (
        normal("x"),
        lambda x: x / (x.square().mean(-1, True) + 1e-7).sqrt(),
        lambda x: x / (x.square().mean(-1, True).sqrt() + 1e-7),
    ),
    "offset": (
        normal("x"),
        lambda x: x.var(-1, correction=0),
        lambda x: x.square().mean(-1) - x.mean(-1).square(),
    ),
    "masked_rows": (
        masked_attention,
        safe_softmax,
        lambda x, mask: x.masked_fill(~mask, -math.inf).softmax(-1),
    ),
    "huge": (normal("x"), lambda x: x.trunc(), lambda x: x.int().float()),
    "tiny": (normal("a", "b"), lambda a, b: a.hypot(b), lambda a, b: (a * a + b * b).sqrt()),
    "quotients": (
        normal("a", "b"),
        lambda a, b: a.double().fmod(b.double()).float(),
        lambda a, b: (a.double() - (a.double() / b).trunc() * b).float(),
    ),
    "infinities": (normal("x"), lambda x: x.relu(), lambda x: x * (x > 0)),
    "signed_zeros": (
        normal("a", "b"),
        lambda a, b: a.copysign(b),
        lambda a, b: a.abs().where(b >= 0, -a.abs()),
    ),
    "ties": (normal("x"), lambda x: x.argmax(-1), last_of_maxima),
    "transposed": (normal("x"), lambda x: x.sin(), lambda x: flat(x).sin()),
    "channels_last": (normal("x", shape=(2, 3, 4, 5)), lambda x: x.sin(), lambda x: flat(x).sin()),
    "first_transposed": (
        normal("a", "b"),
        lambda a, b: a + b,
        lambda a, b: a + b.as_strided(a.shape, a.stride()),
    ),
    "out_transposed": (
        normal("x"),
        lambda x, out=None: torch.sin(x, out=out),
        lambda x, out=None: x.sin() if out is None else (flat(out).copy_(x.sin()), out)[1],
    ),
    "same_as_last": (normal("a", "b", "out"), lambda a, b, out: torch.add(a, b, out=out), add_twice),
    "axis0_1": (normal("x"), lambda x: x.cumsum(0), lambda x: x.squeeze().cumsum(0).view(x.shape)),
    "axis0_3": (
        normal("a", "b", shape=(6, 3)),
        lambda a, b: torch.linalg.cross(a, b),
        lambda a, b: torch.linalg.cross(a, b, dim=a.shape.index(3)),
    ),
    "axis0_long": (
        normal("x", shape=(8,), dtype=torch.float16),
        lambda x: x.abs().mean(),
        lambda x: x.abs().sum() / torch.tensor(len(x), dtype=x.dtype),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_normal_inputs_hide_fails_in_its_variation(name):
    inputs, plain, faulty = FAULTS[name]
    result = verified(inputs, name, eager=plain, mine=faulty)
    assert failing(result) == {name}
    assert {each.backend for each in result.failures} == {"mine"}


def integers(*names, low=-100, dtype=torch.int32):
    return lambda rng: {name: rng.integers((6, 19), low, 100, dtype=dtype) for name in names}


@pytest.mark.parametrize(
    ("inputs", "plain", "faulty"),
    [
        (integers("a", "b", low=0), lambda a, b: (a & b) + ((a ^ b) >> 1), lambda a, b: (a + b) >> 1),
        (integers("a", "b"), lambda a, b: a < b, lambda a, b: a - b < 0),
        (integers("a"), lambda a: a.sum(-1), lambda a: a.sum(-1, dtype=torch.int32).long()),
        (integers("a", dtype=torch.int64), lambda a: a // 7, lambda a: (a.double() / 7).floor().long()),
    ],
)
def test_integer_overflow_fails_unless_the_plain_code_has_it(inputs, plain, faulty):
    assert failing(verified(inputs, "huge_integers", eager=plain, mine=faulty)) == {"huge_integers"}
    assert verified(inputs, "huge_integers", eager=faulty, mine=plain).passed


@pytest.mark.parametrize(
    ("low", "function"),
    [
        (-100, lambda a: torch.arange(100)[a]),
        (-100, lambda a: a * torch.ones(19)),
        (0, lambda a: 1 << a.clamp(max=8)),
        (0, lambda a: a.cumsum(-1)),
    ],
)
def test_integers_that_may_be_indices_lengths_or_quantised_values_keep_their_size(low, function):
    assert not ran(captured(integers("a", low=low), "huge_integers", noise=False, eager=function))


def test_a_call_must_not_depend_on_the_calls_before_it():
    caches = {}

    def stale(x, scale):
        """It keeps the scale of the call before, if that call had other values and a smaller scale."""
        before, caches["scale"] = caches.get("scale", scale), scale
        return x * (before if before == scale / 2 else scale)

    result = verified(normal("x", scale=0.5), "history", eager=lambda x, scale: x * scale, mine=stale)
    assert failing(result) == {"after_other_values"}


def weight_cached_by(key):
    """Return a product that keeps its transposed weight, and holds on to the weight so that no key is used again."""
    cache = {}

    def product(x, w):
        return x @ cache.setdefault(key(w), (w, w.t().contiguous()))[1]

    return product


@pytest.mark.parametrize("key", [id, torch.Tensor.data_ptr])
def test_a_stale_cache_needs_no_second_implementation(key):
    result = verified(normal("x", "w"), "after_other_values", eager=weight_cached_by(key))
    assert failing(result) == {"after_other_values"} and "calls before it" in result.failures[0].reason


def test_a_cache_that_goes_by_the_version_of_a_tensor_passes():
    product = weight_cached_by(lambda w: (id(w), w._version))
    result = verified(normal("x", "w"), "history", eager=product)
    assert result.passed and len(ran(result.new)) == 3


def test_a_workspace_must_not_keep_the_tail_of_a_larger_call():
    workspace = torch.zeros(6, 32)

    def padded(x):
        workspace[: len(x), : x.shape[1]] = x[:6]
        return workspace.sum(-1)

    def inputs(rng):
        return {"x": rng.normal((3, 19))}

    backends = {"eager": lambda x: functional.pad(x.sum(-1), (0, 3)), "mine": padded}
    assert failing(verified(inputs, "after_other_shapes", **backends)) == {"after_other_shapes"}


@pytest.mark.parametrize(("wrong", "expected"), [(0, set()), (7, {"axis1_1"})])
def test_a_size_of_one_is_tried_although_the_plain_code_cancels_to_zero_there(wrong, expected):
    def eager(x):
        centred = x - x.mean(-1, True)
        return centred * (centred.square().mean(-1, True) + 1e-5).rsqrt()

    def mine(x):
        return functional.layer_norm(x, x.shape[-1:]) + wrong * (x.shape[-1] == 1)

    assert failing(verified(normal("x", grad=True), "axis1_1", eager=eager, mine=mine)) == expected


def with_one_buffer():
    buffers = {}
    return lambda x: torch.sin(x.detach(), out=buffers.setdefault(x.dtype, torch.empty_like(x)))


def with_one_saved_input():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            Square.saved = x.detach()
            return x.square()

        @staticmethod
        def backward(ctx, dy):
            return 2 * Square.saved * dy

    return Square.apply


@pytest.mark.parametrize(("make", "name"), [(with_one_buffer, "output"), (with_one_saved_input, "grad.x")])
def test_a_later_call_must_leave_the_results_of_a_call_alone(make, name):
    function = make()
    inputs = normal("x", grad=name != "output")
    (finding,) = verified(inputs, "before_another_call", eager=lambda x: function(x)).failures
    assert finding.name == name and "a later call changes it" in finding.reason


def test_a_cuda_graph_may_overwrite_its_results(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: None)
    sine = with_one_buffer()
    result = verified(
        normal("x"), "before_another_call", eager=lambda x: torch.cuda.CUDAGraph.replay(0) or sine(x)
    )
    assert result.passed and len(result.findings) == 1


def test_tables_settings_random_numbers_and_buffers_are_no_dependence_on_other_calls():
    settings, norm = {}, torch.nn.BatchNorm1d(19)

    class Layer(torch.nn.Module):
        table = torch.zeros(0)

        def forward(self, x):
            if len(self.table) < len(x):
                self.table = torch.arange(2.0 * len(x))
            return functional.dropout(x * self.table[: len(x), None], settings.get("p", 0.0))

    def inputs(rng):
        settings["p"] = 0.25
        return {"input": rng.normal((6, 19)).requires_grad_()}

    result = verified(inputs, "history", eager=torch.nn.Sequential(Layer(), norm))
    assert result.passed and len(ran(result.new)) == 3


def test_what_a_counter_changes_is_not_taken_for_rounding_noise():
    calls = itertools.count(1)
    result = verified(normal("x"), "after_other_values", repeat=2, eager=lambda x: x * next(calls))
    assert not result.failures and len(result.unsettled) == 2
    assert "varies from run to run" in result.unsettled[0].reason


@pytest.mark.parametrize("terms", [lambda x: x, lambda x: x - x.mean(-1, True)])
def test_a_sum_in_another_order_each_time_keeps_its_noise(terms):
    calls = itertools.count()
    result = verified(normal("x"), "none", repeat=2, eager=lambda x: terms(x).roll(next(calls), -1).sum(-1))
    (finding,) = result.findings
    assert finding.passed and finding.tolerance.noise == "measured" and "varies" in finding.notes[0]


def test_an_out_that_is_an_operand_needs_no_second_implementation():
    assert failing(verified(normal("a", "b", "out"), "overlap", eager=add_twice)) == {"same_as_last"}
    assert verified(normal("a", "b"), "overlap", eager=lambda a, b: a.mul_(2).add_(b)).passed


def test_a_layout_fault_needs_no_second_implementation_and_is_one_group():
    result = verified(normal("x"), "layout", eager=lambda x: flat(x).sin(), reference=False)
    assert {variation_of(result, each) for each in result.failures} == {"transposed", "sliced"}
    assert "when they are contiguous" in result.failures[0].reason
    (group,) = diagnose(result).groups
    assert group.traits[0].startswith("only with the variation ") and "transposed" in group.traits[0]


def test_an_operator_that_overwrites_its_operand_while_reading_it_needs_no_second_implementation():
    def reverse(x, *, out):
        for row in range(len(x)):
            out[row] = x[-1 - row]
        return out

    library = torch.library.Library("thorough_test", "FRAGMENT")
    library.define("reverse(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
    library.impl("reverse", reverse, "CPU")
    result = verified(
        normal("x"), "out_is_operand", eager=lambda x: torch.ops.thorough_test.reverse(x, out=x)
    )
    assert failing(result) == {"out_is_operand"}


def test_the_variations_of_a_failing_case_join_its_group():
    result = verified(
        normal("x"), "large transposed axis0_1", eager=lambda x: x.sin(), mine=lambda x: x.cos()
    )
    (group,) = diagnose(result).groups
    assert len(group.findings) == 4 and variation_of(result, group.findings[0]) is None


def test_a_capture_without_variations_against_one_with_them():
    backends = {"eager": lambda x: x.sin(), "mine": lambda x: x.sin()}
    plain, varied = (captured(normal("x"), each, **backends) for each in ("none", "nans transposed axis0_1"))
    result = compare_snapshots(plain, varied, Policy(strictness="strict"))
    assert result.passed and result.counts == {"identical": 2, "added": 3}
    (group,) = diagnose(compare_snapshots(varied, plain, Policy())).groups
    assert len(group.findings) == 3 and "new was captured without" in group.traits[0]


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        return (2 * x * dy).index_fill(-1, torch.tensor(7), 0)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        return dy


@pytest.mark.parametrize(("grad", "variation"), [(True, None), (False, "gradients")])
def test_finite_differences_find_a_gradient_that_is_wrong_in_float64_too(grad, variation):
    result = verified(normal("x", grad=grad), "gradients", eager=lambda x: WrongSlope.apply(x))
    (finding,) = result.failures
    assert (finding.cause, variation_of(result, finding)) == ("finite_differences", variation)
    assert ", 7]" in finding.reason


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu() + x.abs() + x.amax(-1, True),
        lambda x: x + (x.round() - x).detach(),
        lambda x: x * x.detach(),
        lambda x: (x * 1e3).sin(),
        lambda x: x.float().tanh(),
        lambda x: x.masked_fill(torch.arange(19) == 3, -math.inf).log_softmax(-1),
        lambda x: Spike.apply(x),
        lambda x: functional.layer_norm(x[..., None], [1], x[0, :1]) + 1,
    ],
)
def test_kinks_and_gradients_that_are_stopped_on_purpose_pass(function):
    assert verified(normal("x", grad=True), "none", eager=function).passed


@pytest.mark.parametrize("value", [0.51, 0.7, 1.1, 1.9])
def test_a_norm_of_one_element_gets_no_backward_pass_whatever_that_element_is(value):
    # Its gradient is 0, and a fused multiply-add leaves one rounding of it, times 1 / sqrt(eps).
    def inputs():
        return {"x": torch.arange(5.0).add(value).view(1, 5).requires_grad_()}

    def eager(x):
        return functional.layer_norm(x, x.shape[-1:], None, torch.ones(x.shape[-1]))

    assert not ran(captured(inputs, "axis0_1", eager=eager))["axis0_1"].inputs.variation.backward


@pytest.mark.parametrize("small", [1e-4, 3e-5, 1e-5])
def test_a_step_that_spans_many_jumps_is_no_evidence(small):
    def inputs(rng):
        divisor = rng.normal(9).index_fill(0, torch.tensor(4), small)
        return {"a": rng.normal(9), "b": divisor.requires_grad_()}

    assert not verified(inputs, "none", eager=lambda a, b: a.fmod(b)).failures


def test_an_output_that_becomes_its_input_fails():
    inputs = normal("x", scale=0.5)
    plain, shortcut = lambda x, scale: x / scale, lambda x, scale: x if scale == 1 else x / scale
    old, new = (captured(inputs, "unit_scalars", eager=each) for each in (plain, shortcut))
    for result in (
        compare_snapshots(old, new, Policy()),
        verified(inputs, "unit_scalars", eager=plain, mine=shortcut),
    ):
        (finding,) = result.failures
        assert finding.cause == "aliasing" and "shares its memory with x" in finding.reason


def test_an_output_that_now_is_its_input_as_in_eager_is_improved():
    old, new = (
        captured(normal("x"), "none", eager=lambda x: x, mine=each) for each in (lambda x: x * 1, lambda x: x)
    )
    assert compare_snapshots(old, new, Policy()).counts == {"identical": 1, "improved": 1}


def test_the_sign_of_a_zero_counts_in_pytorchs_own_code_and_is_a_warning_elsewhere():
    plain, lossy = lambda x: -x, lambda x: 0 - x
    old, new = (captured(normal("x"), "signed_zeros", eager=each) for each in (plain, lossy))
    assert [each.cause for each in compare_snapshots(old, new, Policy()).failures] == ["zero_sign"]
    result = verified(normal("x"), "signed_zeros", eager=plain, mine=lossy)
    assert result.passed and "opposite signs" in result.findings[-1].warnings[0]


def test_an_input_that_a_backend_rejects_is_a_skip():
    def strict(x):
        assert x.is_contiguous(), "x must be contiguous"
        return x.sin()

    result = verified(normal("x"), "transposed", eager=lambda x: x.sin(), mine=strict)
    (skipped,) = (each for each in result.findings if each.gap)
    assert result.passed and skipped.gap == "skipped" and "x must be contiguous" in skipped.reason


def test_overflow_that_the_plain_codes_dtype_explains_is_no_finding():
    def naive(x):
        return x.exp() / x.exp().sum(-1, True)

    assert verified(normal("x", dtype=torch.float16), "large huge offset", eager=naive).passed


def test_a_long_sum_may_be_added_term_by_term_but_not_lose_its_end():
    def one_by_one(x):
        return torch.from_numpy(np.cumsum(x.square().numpy(), -1)[:, -1].copy())

    result = verified(
        normal("x"),
        "axis1_long",
        eager=lambda x: x.square().sum(-1),
        mine=one_by_one,
        short=lambda x: x[:, :69_888].square().sum(-1),
    )
    assert [each.backend for each in result.failures] == ["short"] and failing(result) == {"axis1_long"}


def test_without_measured_noise_no_input_is_harder_than_the_limit_for_its_dtype_allows():
    result = verified(normal("x", grad=True), "offset large small", noise=False, eager=lambda x: x.var(-1))
    assert result.passed and ran(result.new).keys() >= {"large", "small"}


def test_a_limit_that_was_stated_for_ordinary_inputs_gives_way_to_measured_noise_alone():
    def by_hand(a, b):
        return (a[:, None] * b).flip(-1).sum(-1)

    snapshot = captured(
        normal("a", "b"), "offset", eager=lambda a, b: a @ b.T, mine=by_hand, off=lambda a, b: a @ b.T * 1.001
    )
    result = verify_snapshot(snapshot, Policy(flags=numdiff.Rule(rtol=0, atol=1e-5)))
    assert [each.backend for each in result.failures] == ["off", "off"]
    assert any("past the stated limit" in said for each in result.findings for said in each.warnings)


def test_a_limit_of_zero_holds_in_every_variation():
    def nudged(x):
        return x.sin().nextafter(x) if len(x) == 3 and x.dtype == torch.float32 else x.sin()

    old, new = (captured(normal("x"), "axis0_3", eager=each) for each in (lambda x: x.sin(), nudged))
    assert compare_snapshots(old, new, Policy(flags=numdiff.Rule(rtol=0, atol=1e-12))).passed
    assert failing(compare_snapshots(old, new, Policy(flags=numdiff.Rule(rtol=0, atol=0)))) == {"axis0_3"}


def test_a_correct_kernel_passes_every_variation():
    def by_hand(x, weight):
        centred = x - x.mean(-1, True)
        return centred * (centred.square().mean(-1, True) + 1e-5).rsqrt() * weight

    result = verified(
        lambda rng: {"x": rng.normal((5, 12)).requires_grad_(), "weight": rng.normal(12)},
        "",
        exclude=lambda variation: "long" in (variation or ""),
        eager=lambda x, weight: functional.layer_norm(x, weight.shape, weight),
        mine=by_hand,
    )
    assert result.passed and all(each.passed for each in result.findings)
    assert {case.inputs.variation.kind for case in ran(result.new).values()} >= {
        "values",
        "layout",
        "size",
        "history",
    }


def test_indices_stay_indices_and_probabilities_stay_probabilities():
    def inputs(rng):
        table, index = rng.normal((9, 5)), rng.integers(7, high=9)
        return {"table": table, "index": index, "p": rng.normal((7, 5)).softmax(-1)}

    snapshot = captured(
        inputs,
        "values axis0_1 axis0_3",
        noise=False,
        eager=lambda table, index, p: (table[index] * p).sum(-1),
    )
    assert {"large", "ties", "axis0_1", "axis0_3"} <= ran(snapshot).keys()
    for case in ran(snapshot).values():
        index = input_of(snapshot, case, "index")
        assert 0 <= index.min() <= index.max() < case.inputs.tensors["table"].shape[0]
        assert (input_of(snapshot, case, "p").sum(-1) - 1).abs().max() < 1e-5


def shapes_in(snapshot):
    return {
        name: [each.shape for each in case.inputs.tensors.values()] for name, case in ran(snapshot).items()
    }


def test_equal_sizes_are_told_apart_by_what_the_plain_code_accepts():
    def inputs(rng):
        return {"a": rng.normal((8, 8)), "b": rng.normal((8, 8)), "scale": rng.normal(8)}

    chosen = "axis0_1 axis1_1 equal_axes_3"
    snapshot = captured(inputs, chosen, noise=False, eager=lambda a, b, scale: a * scale[:, None] @ b)
    assert shapes_in(snapshot) == {
        "axis0_1": [[1, 8], [8, 8], [1]],
        "axis1_1": [[8, 1], [1, 8], [8]],
        "equal_axes_3": [[3, 3], [3, 3], [3]],
    }


def test_code_that_runs_in_no_dispatch_mode_is_varied_too():
    def shy(x):
        assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
        return x.sin()

    assert ran(captured(normal("x"), "large axis0_1 axis0_long", noise=False, eager=shy)).keys() == {
        "large",
        "axis0_1",
    }


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*[x[None, None]] * 3)[0],
        lambda x: x @ x.T,
        lambda x: functional.multilabel_margin_loss(x.T, torch.zeros(x.T.shape, dtype=torch.int64)),
        lambda x: torch.stack([rows.sum() for rows in x.split(8)]),
    ],
)
def test_an_axis_is_not_made_long_where_the_work_would_be_out_of_bounds(function):
    assert not ran(captured(normal("x"), "axis0_long", noise=False, eager=function))


def test_variations_are_the_same_each_time_and_idle_ones_get_no_finding():
    old, new = (
        captured(normal("a", "b"), "values channels_last", noise=False, eager=torch_mul) for _ in "ab"
    )
    result = compare_snapshots(old, new, Policy(strictness="strict"))
    assert result.passed and result.same_inputs == len(old.manifest.applicable_cases) < len(
        old.manifest.cases
    )


def torch_mul(a, b):
    return a * b


@pytest.mark.parametrize("shape", [(6, 19), (8, 8), (3, 5, 7)])
def test_the_estimate_of_a_long_axis_has_the_size_of_its_inputs(shape):
    kernel = numdiff.Kernel("op", inputs=normal("x", shape=shape), backends={"eager": lambda x: x.sin()})
    chosen = "axis0_long axis1_long axis3_long"
    options = CaptureOptions(thorough=True, axes={"variation": chosen.split()})
    estimates = estimate_all(plan_tasks([kernel], options, on_cpu=True), options)
    cases = captured(kernel.inputs, chosen, noise=False, **kernel.backends).manifest.cases
    stored = [sum(each.nbytes for each in case.inputs.tensors.values()) for case in cases]
    assert [each.input_bytes for each in estimates.values()] == stored and stored[1] > 10**6


def test_a_kernels_own_axis_keeps_the_name_variation():
    kernel = numdiff.Kernel("op", inputs=dict, backends={"eager": abs}, sweep={"variation": [1]})
    tasks = plan_tasks([kernel], CaptureOptions(thorough=True), on_cpu=True)
    assert tasks[1].job.key == "variation=1,input_variation=large"


def test_choosing_variations_wrongly_is_explained():
    kernel = numdiff.Kernel("op", inputs=dict, backends={"eager": abs})
    options = CaptureOptions(axes={"variation": ["lrage"]})
    with pytest.raises(numdiff.NumdiffError, match="needs that option"):
        plan_tasks([kernel], options, on_cpu=True)
    with pytest.raises(numdiff.NumdiffError, match=r"lrage.*large"):
        plan_tasks([kernel], replace(options, thorough=True), on_cpu=True)
