"""The generated graphs, run in eager."""

import pytest
import torch

import numdiff
from numdiff.kernels.graphs import graphs
from numdiff.kernels.graphs.source import GROUPS

EAGER = graphs.backends["eager"]


def inputs(seed, steps="abcdefg", rows=8, cols=67):
    return graphs.inputs(seed=seed, steps=steps, rows=rows, cols=cols, dtype=torch.float32)


def results(made, change=torch.clone):
    tensors = {name: change(each.detach()) for name, each in made.items() if name != "source"}
    return EAGER(made["source"], **tensors) | tensors


def test_graphs_differ_cover_every_group_and_do_not_depend_on_the_layout():
    made = [inputs(seed) for seed in range(24)]
    sources = [each["source"] for each in made]
    assert len(set(sources)) == 24
    for group, forms in GROUPS.items():
        endings = [form.text.rpartition("}")[2] for form in forms]
        assert any(len(ending) > 3 and ending in "".join(sources) for ending in endings), group
    for each in made:
        strided = results(each, lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2])
        torch.testing.assert_close(strided, results(each), rtol=0.02, atol=1e-3)


def test_a_seed_gives_one_graph_at_every_size():
    assert inputs(3)["source"] == inputs(3, rows=5, cols=1000)["source"]
    assert inputs(3)["x"].requires_grad and not inputs(4)["x"].requires_grad


def test_a_graph_that_overflows_float16_is_skipped():
    assert ".half()" in inputs(462, cols=5)["source"]
    with pytest.raises(numdiff.Skip, match="overflows float16"):
        inputs(462)


def test_steps_can_be_left_out_and_inputs_keep_their_values():
    whole, part = inputs(3), inputs(3, "ae")
    assert len(whole["source"].splitlines()) == 9
    assert len(part["source"].splitlines()) == 4
    assert torch.equal(whole["x"], part["x"])


@pytest.mark.parametrize(
    "line",
    [
        'a = open("marker", "w")',
        'a = x.sin(); open("marker", "w")',
        "a = x.sin()\n    torch.save(a, 'marker')",
    ],
)
def test_stored_source_that_was_not_generated_is_never_run(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    template = 'def graph(x):\n    {}\n    return {{"a": a}}\n'
    assert EAGER(template.format("a = x.sin()"), x=torch.zeros(1)) == {"a": 0}
    with pytest.raises(numdiff.NumdiffError, match="is not run"):
        EAGER(template.format(line), x=torch.zeros(1))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        *(({"steps": each}, "some of the letters") for each in ("", "xyz", 3)),
        *((each, "whole numbers") for each in ({"seed": "x"}, {"rows": -1}, {"cols": 1.5})),
    ],
)
def test_a_bad_axis_is_named(axes, message):
    with pytest.raises(ValueError, match=message):
        inputs(**{"seed": 0} | axes)
