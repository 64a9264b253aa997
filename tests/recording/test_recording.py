"""What a recording holds, and that making it changes nothing."""

import copy
import gc
import pickle
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from command import numdiff as command
from models import WrongBackward, build, recorded, step, tokens
from safetensors.torch import load_file
from torch import nn

import numdiff
from numdiff.formats.opening import open_snapshot


def stored(path):
    """Every tensor by its id, read with the safetensors library."""
    return {
        f"{case.id}/{name}": load_file(path / entry.file)[entry.key]
        for case in open_snapshot(path).manifest.cases
        for run in (case.inputs, case.backends[""])
        for name, entry in run.tensors.items()
    }


def modules(path):
    return {case.kernel for case in open_snapshot(path).manifest.cases}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model = build()
    return model, recorded(model, tmp_path_factory.mktemp("plain") / "old")


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_results_gradients_and_the_generator_are_those_without_recording(tmp_path, plain, reentrant, replay):
    def outcome(model):
        result = step(model)
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        return [result.loss, result.logits, *gradients, torch.get_rng_state()]

    expected, model = outcome(build(reentrant=reentrant)), build(reentrant=reentrant)
    with numdiff.record(model, tmp_path / "new", inputs_from=plain[1] if replay else None):
        found = outcome(model)
    assert all(torch.equal(one, other) for one, other in zip(expected, found, strict=True))
    result = numdiff.compare(plain[1], tmp_path / "new")
    assert result.passed and set(result.counts) <= {"identical", "close"}, numdiff.render(result)


def test_the_fused_transformer_path_is_still_taken(tmp_path):
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 9, 16)
    with torch.no_grad():
        expected = layer(x)
        with numdiff.record(layer, tmp_path):
            assert torch.equal(layer(x), expected)
    assert modules(tmp_path) == {"(model)"}


def test_in_place_operations_spoil_neither_values_nor_gradients(plain):
    found = stored(plain[1])
    before, after = found["blocks.0.up/call=1/output"], found["blocks.0.act/call=1/output"]
    assert before.min() < 0 and torch.equal(after, before.relu())
    assert torch.equal(found["blocks.0.act/call=1/input.0"], before)
    masked = found["blocks.0.act/call=1/upstream.output"] * (before > 0)
    assert torch.equal(found["blocks.0.act/call=1/grad.input.0"], masked)
    assert torch.equal(found["blocks.0.up/call=1/upstream.output"], masked)


def test_a_gradient_is_the_share_that_went_through_the_module(plain):
    found = stored(plain[1])
    x = found["blocks.1.norm/call=1/input.0"].requires_grad_()
    (expected,) = torch.autograd.grad(
        plain[0].blocks[1].norm(x), x, found["blocks.1.norm/call=1/upstream.output"]
    )
    assert torch.equal(found["blocks.1.norm/call=1/grad.input.0"], expected)
    assert "(model)/call=1/upstream.output.loss" in found
    assert "(model)/call=1/upstream.output.logits" not in found


def test_the_calls_of_a_weight_add_up_to_its_gradient(plain):
    model, found = plain[0], stored(plain[1])
    for weight, calls in [
        (model.twice.weight, ["twice/call=1", "twice/call=2"]),
        (model.embed.weight, ["embed/call=1", "head/call=1"]),
        (model.blocks[0].up.weight, ["blocks.0.up/call=1"]),
    ]:
        assert torch.equal(sum(found[f"{call}/grad.param.weight"] for call in calls), weight.grad)


def test_keywords_nested_results_and_dumps_are_stored(plain):
    found = stored(plain[1])
    assert {"blocks.0/call=1/input.mask", "blocks.0/call=1/output.hidden"} <= found.keys()
    assert torch.equal(found["hidden/dump=2/dump"], found["blocks.1.drop/call=1/output"])


def test_two_backward_passes_add_up(tmp_path):
    layer = nn.Linear(4, 4)
    with numdiff.record(layer, tmp_path):
        y = layer(torch.randn(3, 4))
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
    assert torch.equal(stored(tmp_path)["(model)/call=1/grad.param.weight"], layer.weight.grad)


def test_a_reentrant_checkpoint_below_the_depth_keeps_its_gradients(tmp_path):
    model = build(reentrant=True)
    found = stored(recorded(model, tmp_path, depth=0))
    assert torch.equal(found["(model)/call=1/grad.param.blocks.0.up.weight"], model.blocks[0].up.weight.grad)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"depth": 1}, {"embed", "blocks.0", "blocks.1", "twice", "same", "head"}),
        ({"include": "*.norm"}, {"blocks.0.norm", "blocks.1.norm"}),
        ({"exclude": ["blocks", "same"]}, {"embed", "twice", "head"}),
    ],
)
def test_filters(tmp_path, options, expected):
    assert modules(recorded(build(), tmp_path, **options)) == {"(model)", "hidden", *expected}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"include": "blokcs"}, "matches no module"),
        ({"depth": -1}, "whole number"),
        ({"inputs_from": "no"}, "exist"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, said):
    with pytest.raises(numdiff.NumdiffError, match=said):
        recorded(build(), tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_show_checks_it_and_lists_what_never_ran(plain):
    shown = command("show", plain[1], "--check", status=0).stdout
    assert "blocks.0.up/call=1/grad.param.weight" in shown
    assert "unused: never called" in shown


def test_a_snapshot_is_replaced_only_by_force(tmp_path):
    path = recorded(build(), tmp_path / "new", depth=1)
    with pytest.raises(numdiff.NumdiffError, match="force=True"):
        recorded(build(), path, depth=0)
    assert "embed" in modules(path)
    assert "embed" not in modules(recorded(build(), path, depth=0, force=True))
    assert not (path / "embed").exists()


def test_a_block_that_raises_is_incomplete_and_leaves_no_hooks(tmp_path, plain):
    model = build()
    before = [set(vars(each)) for each in model.modules()]
    with pytest.raises(ZeroDivisionError), numdiff.record(model, tmp_path / "new"):
        step(model)
        late = model(tokens()).loss
        raise ZeroDivisionError
    files = set(tmp_path.rglob("*"))
    late.backward()
    step(model, seed=3)
    assert set(tmp_path.rglob("*")) == files
    assert [set(vars(each)) for each in model.modules()] == before
    assert numdiff.compare(plain[1], tmp_path / "new").status == 2


def test_an_empty_block_is_an_error(tmp_path):
    with pytest.raises(numdiff.NumdiffError, match="nothing was recorded"):
        recorded(build(), tmp_path, lambda model: None)


def test_no_activation_is_kept_and_copies_are_not_recorded(tmp_path):
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), []
    handle = model[1].register_forward_hook(lambda *call: seen.append(weakref.ref(call[2].untyped_storage())))
    with numdiff.record(model, tmp_path):
        model(torch.randn(3, 4)).sum()
        handle.remove()
        gc.collect()
        assert seen[0]() is None
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin(torch.randn(3, 4))
    assert len(open_snapshot(tmp_path).manifest.cases) == 4


def test_dump_does_nothing_outside_a_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert numdiff.dump("x", torch.ones(2)) is None
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_cuda_model_is_recorded_and_replayed(tmp_path):
    expected, model = step(build().cuda()).logits, build().cuda()
    with numdiff.record(model, tmp_path / "old"):
        assert torch.equal(step(model).logits, expected)
    assert torch.equal(stored(tmp_path / "old")["head/call=1/output"], expected.cpu())
    same = recorded(build().cuda(), tmp_path / "same", inputs_from=tmp_path / "old")
    assert numdiff.compare(tmp_path / "old", same).passed
    model.blocks[1].norm.register_forward_hook(lambda module, args, output: output * 1.01)
    faulty = recorded(model, tmp_path / "faulty", inputs_from=tmp_path / "old")
    assert numdiff.compare(tmp_path / "old", faulty).first_divergence == "blocks.1.norm/call=1/output"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_backward_pass_is_seen_on_the_thread_that_runs_it(tmp_path, device, reentrant):
    model = build(reentrant=reentrant).to(device)
    found = stored(old := recorded(model, tmp_path / "old"))
    assert torch.equal(found["blocks.0.up/call=1/grad.param.weight"], model.blocks[0].up.weight.grad.cpu())
    model.blocks[1].norm.register_forward_hook(lambda module, args, output: WrongBackward.apply(output))
    for name, source in (("recorded", None), ("replayed", old)):
        result = numdiff.compare(old, recorded(model, tmp_path / name, inputs_from=source))
        assert result.first_divergence == "blocks.1.norm/call=1/grad.input.0"
        assert {each.kernel for each in result.failures if not each.follows} == {"blocks.1.norm"}


def test_a_program_that_never_imported_triton_shows_no_change_of_its_version(tmp_path, monkeypatch):
    for name, module in {"old": None, "new": SimpleNamespace(__version__="3.7", __file__=__file__)}.items():
        monkeypatch.setitem(sys.modules, "triton", module)
        monkeypatch.setattr("numdiff.compat.triton_private.is_interpreting", lambda: False)
        recorded(nn.Identity(), tmp_path / name, lambda model: model(torch.ones(3)))
    result = numdiff.compare(tmp_path / "old", tmp_path / "new")
    assert result.new.manifest.environment["triton"]["version"] == "3.7" and result.environment == []
