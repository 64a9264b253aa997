"""Other tools' files, all the way to a verdict."""

import json

import pytest
import torch
from safetensors.torch import save_file
from tensor_files import dump

import numdiff

X = torch.linspace(1, 2, 64)


def failures(tmp_path, old, new):
    for side, files in (("old", old), ("new", new)):
        (tmp_path / side).mkdir()
        for name, value in files.items():
            (dump if name.endswith(".pkl") else torch.save)(value, tmp_path / side / name)
    findings = numdiff.compare(tmp_path / "old", tmp_path / "new").findings
    return {finding.id: finding.verdict for finding in findings if finding.passed is False}


def test_a_pkl_export_against_a_pt_one_fails_on_its_one_fault(tmp_path):
    def export(extension, scale):
        files = {"input": (X, X), "sdpa-fwd-output": X, "sdpa-bwd-grad": [X, X * scale]}
        return {f"x_(1, 2)-{name}.{extension}": value for name, value in files.items()}

    assert failures(tmp_path, export("pkl", 1), export("pt", 1.05)) == {"x_(1, 2)/sdpa/grad.1": "values"}


@pytest.mark.parametrize(("result", "verdicts"), [(X, []), (X + 1, ["values"]), (X.half(), ["dtype"])])
def test_only_a_launchs_result_can_fail(tmp_path, result, verdicts):
    def launch(before, after):
        return {
            "before_launch_cpp_fused_add_0_buf0_cpu.pt": before,
            "after_launch_cpp_fused_add_0_buf0_cpu.pt": after,
        }

    found = failures(tmp_path, launch(X * 9, X), launch(result * torch.nan, result))
    assert list(found.items()) == [("cpp_fused_add_0/buf0/after_launch", verdict) for verdict in verdicts]


def test_a_tensor_that_became_an_unread_object_fails(tmp_path):
    assert failures(tmp_path, {"a.pt": {"x": X, "y": X}}, {"a.pt": {"x": X, "y": range(1)}}) == {
        "a/y": "missing"
    }


def test_a_sharded_checkpoint_against_a_lone_file(tmp_path):
    (tmp_path / "sharded").mkdir()
    for name in "ab":
        save_file({name: X}, tmp_path / "sharded" / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    (tmp_path / "sharded/model.safetensors.index.json").write_text(json.dumps(index))
    torch.save({"a": X, "b": -X}, tmp_path / "whole.pt")
    findings = numdiff.compare(tmp_path / "sharded", tmp_path / "whole.pt").findings
    assert {finding.id: finding.verdict for finding in findings} == {"a": "identical", "b": "values"}


def test_dumps_of_inputs_alone_are_no_pass(tmp_path):
    files = {"before_launch_triton_poi_fused_add_0_arg0_1.pt": X}
    assert failures(tmp_path, files, files) == {}
    assert numdiff.compare(tmp_path / "old", tmp_path / "new").status == 2
