"""A private name that a library no longer has gives one clear message, and is never blamed on a kernel."""

import pytest
import torch
from captures import write_kernels
from command import numdiff as command

import numdiff
from numdiff.compat import ray_private, triton_private

KERNELS = """
del torch._C._dispatch_key_parse
double = Kernel("double", inputs=lambda: {"x": torch.ones(4)}, backends={"eager": lambda x: torch.empty_like(x)})
"""


def test_a_capture_stops_and_names_what_torch_lacks(tmp_path):
    said = command(
        "capture", write_kernels(tmp_path, KERNELS), "-o", tmp_path / "out", "--device", "cpu", status=2
    )
    assert f"torch {torch.__version__} does not have torch._C._dispatch_key_parse" in said.stderr
    assert "ERROR" not in said.stdout


def test_a_recording_names_what_torch_lacks_and_leaves_the_model_as_it_was(tmp_path, monkeypatch):
    model = torch.nn.Linear(2, 2)
    attributes = set(vars(model))
    monkeypatch.delattr(torch._C._autograd, "_get_sequence_nr")
    with (
        pytest.raises(numdiff.NumdiffError, match="_get_sequence_nr, a private name"),
        numdiff.record(model, tmp_path / "out"),
    ):
        model(torch.ones(2))
    assert set(vars(model)) == attributes


def test_triton_is_named(monkeypatch):
    autotuner = pytest.importorskip("triton.runtime.autotuner")
    assert triton_private.autotuner_class() is autotuner.Autotuner
    monkeypatch.delattr(autotuner.Autotuner, "prune_configs")
    with pytest.raises(numdiff.NumdiffError, match=r"Triton \S+ does not have .*prune_configs"):
        triton_private.autotuner_class()


def test_ray_is_named_before_any_cluster_starts(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with (
        pytest.raises(numdiff.NumdiffError, match=r"Ray \S+ does not have"),
        ray_private.without_api_server(),
    ):
        pytest.fail("the block ran")
