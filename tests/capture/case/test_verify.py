"""Verifying a case where it was computed gives what verifying its files gives."""

import numpy as np
import pytest
import torch
from captures import capture, write_kernels
from snapshots import case, in_memory

import numdiff
from numdiff.capture.case.verify import forget_findings, verified_cases, verify_folder, verify_on_device
from numdiff.capture.driver.supervisor import OutputOptions
from numdiff.capture.driver.supervisor import capture as run_capture
from numdiff.capture.protocol import WorkerOptions
from numdiff.capture.tensors import flat_bytes, to_array
from numdiff.capture_options import CaptureOptions
from numdiff.formats.opening import open_snapshot
from numdiff.judge.modes.verify import verify_snapshot
from numdiff.judge.policy.rules import Policy
from numdiff.snapshot.integrity import add_digests
from numdiff.snapshot.manifest import entries_of
from numdiff.snapshot.serde import to_json
from numdiff.snapshot.summary import summarise, summarise_on_device

KERNELS = """
def inputs(factor, rng):
    return {"x": rng.normal((512, 1000)).requires_grad_(), "factor": factor}

backends = {
    "eager": lambda x, factor: x.softmax(-1),
    "spelled": lambda x, factor: factor * x.exp() / x.exp().sum(-1, keepdim=True),
}
softmax = Kernel("softmax", inputs=inputs, backends=backends, sweep={"factor": [1.0, 1.01]})
"""


def verdicts(findings):
    return [(each.id, each.verdict, each.notes) for each in findings]


def test_only_a_case_without_failures_comes_back_and_the_report_is_the_same(tmp_path):
    captured = capture(write_kernels(tmp_path, KERNELS), tmp_path / "out", "--verify", status=1)
    assert "FAIL values  softmax/factor=1.01/spelled/output" in captured.said
    snapshot = open_snapshot(captured.path)
    with verify_folder(Policy()) as folder:
        for index, each in enumerate(snapshot.manifest.cases):
            verify_on_device(each, snapshot.manifest.kernels["softmax"], snapshot.store, folder, index)
        known = verified_cases(folder)
        forget_findings(folder, 0)
        assert verified_cases(folder) == {}
    assert list(known) == ["softmax/factor=1.0"]
    found = verify_snapshot(snapshot, Policy(), known=known).findings
    assert found[0] is known["softmax/factor=1.0"][0]
    assert verdicts(found) == verdicts(numdiff.verify(captured.path).findings)


def test_a_summary_from_the_device_is_not_taken_again(tmp_path, monkeypatch):
    x = np.linspace(-1, 1, 64, dtype="float32")
    snapshot = in_memory(case({"eager": {"output": x}}, reference={"output": x.astype("float64")}))
    summarised = []
    for module in ("capture.case.verify", "judge.measure", "snapshot.integrity"):
        monkeypatch.setattr(
            f"numdiff.{module}.summarise", lambda array: summarised.append(array) or summarise(array)
        )
    with verify_folder(Policy()) as folder:
        made = verify_on_device(
            snapshot.manifest.cases[0], snapshot.manifest.kernels["op"], snapshot.store, folder, 0
        )
    assert all(entry.summary and entry.digest for entry in entries_of(add_digests(made, snapshot.store)))
    assert len(summarised) == 3  # The input, the output and the reference.


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.bfloat16, 1e30), (torch.float16, 1), (torch.float64, 1e300), (torch.float64, 1e-300)],
)
def test_a_summary_by_torch_is_the_one_by_numpy(dtype, scale):
    values = numdiff.Rng(0).normal(1000, dtype=dtype, mean=scale, std=scale)
    values[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    array = to_array(values)
    found = summarise_on_device(flat_bytes(array), array.dtype.name)
    assert to_json(found) == pytest.approx(to_json(summarise(array)), rel=1e-12, abs=0)


@pytest.mark.gpu
def test_a_worker_verifies_on_the_gpu(tmp_path):
    request = CaptureOptions(targets=[str(write_kernels(tmp_path, KERNELS))])
    with verify_folder(Policy()) as folder:
        run_capture(
            request, WorkerOptions(devices=["cuda:0"], verifying=folder), OutputOptions(tmp_path / "out")
        )
        known = verified_cases(folder)
    assert list(known) == ["softmax/factor=1.0"]
    from_files = numdiff.verify(tmp_path / "out", only="softmax/factor=1.0/*").findings
    assert verdicts(known["softmax/factor=1.0"]) == verdicts(from_files)
