import json

import pytest
import torch
from safetensors.torch import save_file
from tensor_files import Opened

WEIGHTS = {name: torch.tensor([float(index)]) for index, name in enumerate("abc")}
EXPECTED = {f"model/{name}": tensor.tolist() for name, tensor in WEIGHTS.items()}


def checkpoint(folder, *groups, extension="safetensors", index=True):
    places = {}
    for number, names in enumerate(groups, 1):
        shard = f"model-{number:05}-of-{len(groups):05}.{extension}"
        (torch.save if extension == "bin" else save_file)(
            {name: WEIGHTS[name] for name in names}, folder / shard
        )
        places |= dict.fromkeys(names, shard)
    if index:
        (folder / f"model.{extension}.index.json").write_text(json.dumps({"weight_map": places}))
    return places


@pytest.mark.parametrize("groups", [("abc",), ("c", "ab"), ("b", "a", "c")])
@pytest.mark.parametrize("options", [{}, {"extension": "bin"}, {"index": False}])
def test_sharding_changes_no_id(tmp_path, groups, options):
    checkpoint(tmp_path, *groups, **options)
    opened = Opened(tmp_path)
    assert {name: opened.numbers(name) for name in opened.entries} == EXPECTED


def test_an_index_opens_like_a_lone_file(tmp_path):
    checkpoint(tmp_path, "ab", "c")
    assert list(Opened(tmp_path / "model.safetensors.index.json").entries) == ["a", "b", "c"]


def test_a_lost_shard_spoils_only_its_own_tensors(tmp_path):
    (tmp_path / checkpoint(tmp_path, "ab", "c")["a"]).unlink()
    opened = Opened(tmp_path)
    assert "model-00001-of-00002.safetensors" in opened.damage("model/b")
    assert opened.numbers("model/c") == [2]
    (tmp_path / "model.safetensors.index.json").unlink()
    assert "only 1 of its 2 shards" in Opened(tmp_path).damage("model")


def test_an_index_that_disagrees_with_its_shards(tmp_path):
    places = checkpoint(tmp_path, "ab", "bc")
    index = {"weight_map": {"a": places["a"], "b": places["b"], "z": places["a"]}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    opened = Opened(tmp_path)
    assert "lacks the tensor 'z'" in opened.damage("model/z")
    assert "is in two shards" in opened.damage("model/b")
    assert opened.numbers("model/c") == [2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"weight_map": {"a": "../x.safetensors"}}', "outside its folder"), ('{"we', "truncated")],
)
def test_a_bad_index_hides_no_shard(tmp_path, text, cause):
    checkpoint(tmp_path, "ab", "c")
    (tmp_path / "model.safetensors.index.json").write_text(text)
    opened = Opened(tmp_path)
    assert cause in opened.damage("model")
    assert {name: opened.numbers(name) for name in EXPECTED} == EXPECTED
