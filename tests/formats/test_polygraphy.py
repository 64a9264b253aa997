import base64
import io
import json

import numpy as np
import pytest
import torch
from tensor_files import Opened

from numdiff.formats.tools import polygraphy

STAMP = "-N0-01/31/26-12:00:05"


def encoded(array):
    file, is_torch = io.BytesIO(), isinstance(array, torch.Tensor)
    torch.save(array, file) if is_torch else np.save(file, array)
    key, kind = ("tensor", "Tensor") if is_torch else ("array", "ndarray")
    return {key: base64.b64encode(file.getvalue()).decode(), "polygraphy_class": kind}


def results(**runners):
    def iteration(runner, outputs):
        lazy = {
            name: {"values": encoded(each), "polygraphy_class": "LazyArray"} for name, each in outputs.items()
        }
        return {"outputs": lazy, "runtime": 0.1, "runner_name": runner, "polygraphy_class": "IterationResult"}

    listed = [
        [name + STAMP, [iteration(name + STAMP, each) for each in runs]] for name, runs in runners.items()
    ]
    return json.dumps({"lst": listed, "polygraphy_class": "RunResults"}, indent=4)


def numbers(path):
    opened = Opened(path)
    return {name: opened.numbers(name) for name in opened.entries}


@pytest.mark.parametrize("window", [65, 100, 333, 1 << 20])
def test_one_runners_outputs_are_named_by_iteration(tmp_path, monkeypatch, window):
    monkeypatch.setattr(polygraphy, "_WINDOW", window)
    first = {"array": np.arange(7, dtype=np.int8), "y": torch.ones(2).bfloat16()}
    (tmp_path / "out.json").write_text(results(trt=[first, {"array": np.arange(2.0)}]))
    assert numbers(tmp_path / "out.json") == {"0/array": [*range(7)], "0/y": [1, 1], "1/array": [0, 1]}
    assert Opened(tmp_path / "out.json").array("0/array").values(2, 6).tolist() == [2, 3, 4, 5]


def test_several_runners_keep_their_names_without_the_time(tmp_path):
    (tmp_path / "out.json").write_text(results(trt=[{"y": np.ones(1)}], onnxrt=[{"y": np.zeros(1)}]))
    assert numbers(tmp_path) == {"out/trt-N0/0/y": [1], "out/onnxrt-N0/0/y": [0]}


def test_a_file_for_each_iteration_reads_like_one_file(tmp_path):
    for index in range(3):
        (tmp_path / f"{index:010}.json").write_text(results(trt=[{"y": np.array([index])}]))
    assert numbers(tmp_path) == {"0/y": [0], "1/y": [1], "2/y": [2]}
    (tmp_path / "0000000001.json").write_text("")
    assert "truncated" in Opened(tmp_path).damage("1")


def test_saved_inputs(tmp_path):
    (tmp_path / "in.json").write_text(
        json.dumps([{"values": encoded(np.ones(1)), "outputs": encoded(np.ones(1))}])
    )
    assert numbers(tmp_path / "in.json") == {"0/values": [1], "0/outputs": [1]}


def test_damage(tmp_path):
    path, text = tmp_path / "out.json", results(trt=[{"x": np.zeros(999), "y": np.ones(1)}])
    path.write_text(text[:2000])
    assert "truncated" in Opened(path).damage()
    path.write_text(text[:2000] + "!!!!" + text[2004:])
    assert "not in base64" in Opened(path).damage("0/x")
    assert Opened(path).numbers("0/y") == [1]
