"""``--map`` pairs names that differ, and a report proposes the map."""

import json
import shlex
from collections import OrderedDict

import pytest
import torch
from command import numdiff as command
from snapshots import normal, write_plain
from torch import nn

import numdiff
from numdiff.formats.opening import open_pair
from numdiff.judge.views.proposal import propose_maps

OLD, NEW = ["up_proj", "input_layernorm", "lm_head"], ["w1", "attention_norm", "output"]
MAPS = dict(zip(OLD, NEW, strict=True))
LAYERS = {
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
CHECKPOINT = {
    "model.embed_tokens.weight": "tok_embeddings.weight",
    **{
        f"model.layers.{n}.{a}.weight": f"layers.{n}.{b}.weight" for n in range(12) for a, b in LAYERS.items()
    },
    "lm_head.weight": "output.weight",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maps")
    for name, names, factor, depth in [
        ("old", OLD, 1, None),
        ("new", NEW, 1, None),
        ("wrong", NEW, 1.01, None),
        ("old-whole", OLD, 1, 0),
        ("new-whole", NEW, 1, 0),
    ]:
        torch.manual_seed(0)
        layers = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)
        layers[1].register_forward_hook(lambda module, args, output, factor=factor: output * factor)
        model = nn.Sequential(OrderedDict(zip(names, layers, strict=True)))
        with numdiff.record(model, folder / name, depth=depth, noise=False):
            model(torch.randn(4, 8)).square().sum().backward()
    with numdiff.record(
        model := nn.Sequential(OrderedDict(zip(NEW, layers, strict=True))),
        folder / "replay",
        inputs_from=folder / "old",
    ):
        model(torch.randn(4, 8))
    for name, names in (("old", CHECKPOINT), ("new", CHECKPOINT.values())):
        write_plain(
            folder / f"{name}.safetensors", **{each: normal(4, 4, seed=at) for at, each in enumerate(names)}
        )
    return folder


def paired(tmp_path, old, new, maps):
    """Return the verdicts for two files, each given as the seeds of its tensors by name."""
    files = [
        write_plain(
            tmp_path / f"{side}.safetensors", **{name: normal(3, seed=seed) for name, seed in seeds.items()}
        )
        for side, seeds in (("old", old), ("new", new))
    ]
    return {each.id: each.verdict for each in numdiff.compare(*files, map=maps).findings}


@pytest.mark.parametrize(
    ("old", "new", "maps"),
    [
        (["a.0.gamma", "a.1.gamma"], ["a.0.weight", "a.1.weight"], "gamma=weight"),
        (["x", "y.z"], ["module.x", "module.y.z"], "*=module.*"),
        (["model.x", "head"], ["x", "head"], "model.*=*"),
        (["h.10.mlp.up.w"], ["layers.10.w3.w"], " h.*.mlp.up = layers.*.w3 "),
        (["h.0.mlp.up.w"], ["layers.0.ff.w3.w"], ["h=layers", "*.mlp=*.ff", "up=w3"]),
        (["a", "b"], ["b", "a"], {"a": "b", "b": "a"}),
        (["q_proj.w", "k_proj.w"], ["wq.w", "wk.w"], "*_proj=w*"),
        (["a.0.wq.w", "a.0.wk.w"], ["a.0.q_proj.w", "a.0.k_proj.w"], "w*=*_proj"),
        (["up", "w10"], ["w1", "w10"], "up=w1"),
        (["first.w", "third.0.w"], ["0.w", "2.0.w"], ["first=0", "third=2"]),
    ],
)
def test_a_map_pairs_whole_parts_of_names(tmp_path, old, new, maps):
    seeds = [{name: at for at, name in enumerate(names)} for names in (old, new)]
    assert paired(tmp_path, *seeds, maps) == dict.fromkeys(old, "identical")


def test_a_name_that_a_map_takes_away_is_added(tmp_path):
    found = paired(tmp_path, {"h.1": 1}, {"h.1": 0, "h.2": 1}, "h.1=h.2")
    assert found == {"h.1": "identical", "h.1 (new's)": "added"}


@pytest.mark.parametrize(
    ("maps", "message"),
    [
        ("a", "one old and one new name"),
        ("a=b=c", "one old and one new name"),
        (7, "one old and one new name"),
        ("a=", "a name on each side"),
        ("a.*=b", "as many \\*"),
        ({"a": 1}, "as text"),
        (["a=b", "a=c"], "both 'b' and 'c'"),
    ],
)
def test_a_map_that_makes_no_sense_is_refused(tmp_path, maps, message):
    with pytest.raises(numdiff.NumdiffError, match=message):
        paired(tmp_path, {"a": 0}, {"b": 0, "c": 1}, maps)


@pytest.mark.parametrize("suffix", ["", "-whole"])
def test_renamed_modules_and_their_weights_are_paired(folder, suffix):
    sides = folder / f"old{suffix}", folder / f"new{suffix}"
    result = numdiff.compare(*sides, map=MAPS, strict=True)
    assert result.passed and set(result.counts) == {"identical"} and not result.warnings
    assert sum("grad.param" in each.id for each in result.findings) == 6
    assert not numdiff.compare(*sides).passed
    assert {each.old: each.new for each in propose_maps(*open_pair(*sides))} == MAPS


def test_a_fault_is_named_as_old_names_it_and_explained_with_the_map(folder):
    flags = [f"--map={old}={new}" for old, new in MAPS.items()]
    run = command("compare", "old", "wrong", *flags, "--json", "-", cwd=folder, status=1)
    assert json.loads(run.stdout)["first_divergence"] == "input_layernorm/call=1/output"
    (line,) = (each for each in run.stderr.splitlines() if "numdiff explain" in each)
    assert "1.01" in command(*shlex.split(line.partition("numdiff ")[2]), cwd=folder, status=1).stdout


def test_a_map_pairs_the_steps_of_an_optimizer(tmp_path):
    for name, names in (("old", OLD), ("new", NEW)):
        torch.manual_seed(0)
        layers = nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)
        model = nn.Sequential(OrderedDict(zip(names, layers, strict=True)))
        optimizer = torch.optim.AdamW(model.parameters(), fused=name == "new")
        with numdiff.record(model, tmp_path / name, optimizer=optimizer, noise=name == "old"):
            for _ in range(2):
                model(torch.randn(4, 8)).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
    sides = tmp_path / "old", tmp_path / "new"
    result = numdiff.compare(*sides, map=MAPS)
    assert result.passed, numdiff.render(result)
    assert "up_proj.weight/optimizer_step=2/update" in {
        each.id for each in result.findings if each.is_evidence
    }
    assert {each.old: each.new for each in propose_maps(*open_pair(*sides))} == MAPS


def test_a_replay_under_other_names_is_refused_since_its_modules_had_their_own_inputs(folder):
    with pytest.raises(numdiff.NumdiffError, match="without inputs_from"):
        numdiff.compare(folder / "old", folder / "replay", map=MAPS)


def test_a_map_that_pairs_nothing_is_a_warning(folder):
    result = numdiff.compare(folder / "old", folder / "new", map={new: old for old, new in MAPS.items()})
    assert not result.passed and len(result.warnings) == 3


def test_the_proposed_map_pairs_a_checkpoint_whose_file_is_sorted_by_name(folder):
    sides = folder / "old.safetensors", folder / "new.safetensors"
    (note,) = numdiff.compare(*sides).notes
    maps = shlex.split(note[note.index("--map") :])[1::2]
    assert len(maps) <= 6
    assert numdiff.compare(*sides, map=maps).counts == {"identical": len(CHECKPOINT)}


@pytest.mark.parametrize(
    ("old", "new", "given"),
    [
        (["my layer.w", "-b.w"], ["it's $x.w", "-d.w"], []),
        (["epoch=1.w", "b.w"], ["epoch=2.w", "d.w"], []),
        (["k=1.a.w", "k=1.b.w"], ["k=1.c.w", "k=1.d.w"], []),
        (["a*.w", "b.w"], ["c*.w", "d.w"], []),
        (["a.w", "b.w"], ["b.w", "a.w"], ["a=b"]),
    ],
)
def test_a_proposal_can_be_pasted_whatever_the_names(tmp_path, old, new, given):
    seeds = [{name: at for at, name in enumerate(names)} for names in (old, new)]
    assert "missing" in paired(tmp_path, *seeds, given).values()
    note = numdiff.compare(tmp_path / "old.safetensors", tmp_path / "new.safetensors", map=given).notes[-1]
    maps = shlex.split(note[note.index("--map") :])[1::2]
    assert paired(tmp_path, *seeds, given + maps) == dict.fromkeys(old, "identical")


def test_nothing_is_proposed_where_shapes_differ(tmp_path):
    old, new = (
        write_plain(tmp_path / "a.safetensors", a=normal(3)),
        write_plain(tmp_path / "b.safetensors", b=normal(4)),
    )
    assert not numdiff.compare(old, new).notes


@pytest.mark.parametrize(
    "text",
    [
        '[map]\nup_proj = "w1"\n"input_layernorm" = "attention_norm"',
        'map = ["up_proj=w1", "input_layernorm = attention_norm"]',
        '[tool.numdiff.map]\nup_proj = "w1"\ninput_layernorm = "attention_norm"',
    ],
)
def test_the_policy_file_has_maps_and_an_argument_adds_to_them(folder, tmp_path, text):
    (policy := tmp_path / "policy.toml").write_text(text)
    sides = folder / "old", folder / "new"
    assert not numdiff.compare(*sides, policy=policy).passed
    assert numdiff.compare(*sides, policy=policy, map="lm_head=output").passed
    assert not numdiff.release(*sides, policy=policy, map="lm_head=output").failures


@pytest.mark.parametrize(
    "text", ['[[rule]]\nrtol = 1\nmap = "a=b"', '[map]\na = "b"\nallow_dtype_change = true']
)
def test_a_key_below_a_table_is_sent_to_the_top(folder, tmp_path, text):
    (policy := tmp_path / "policy.toml").write_text(text)
    with pytest.raises(numdiff.NumdiffError, match="at the top"):
        numdiff.compare(folder / "old", folder / "new", policy=policy)


def test_assert_close_takes_a_map():
    numdiff.assert_close({"w1": normal(3)}, {"up": normal(3)}, map="up=w1")
    with pytest.raises(AssertionError, match=r"value\.up"):
        numdiff.assert_close({"w1": normal(3, seed=1)}, {"up": normal(3)}, map="up=w1")
