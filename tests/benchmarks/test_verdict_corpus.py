"""The verdict benchmark, from generating one operator to the comparators' verdicts."""

import importlib
from pathlib import Path

import torch


def test_a_generated_operator_is_labelled_by_construction_and_scored(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    generate, score = (
        importlib.import_module(f"benchmarks.verdicts.{name}") for name in ("generate", "score")
    )
    generate.write("dilated_convolution", folder=tmp_path, device="cpu", compiled=False)
    trials = [trial for trial in score.trials(tmp_path / "tuning") if "-float32-" in trial.name]
    harmless = [not trial.case.faulty for trial in trials]
    assert any(harmless) and any(trial.name.endswith("bad.tf32") for trial in trials)
    assert score.by_numdiff(trials, referenced=True) == score.by_numdiff(trials, referenced=False) == harmless
