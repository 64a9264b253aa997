"""Scoring the rule for measured noise on a generated corpus, by writing its trials as two snapshots."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import numdiff

Noises = dict[str, tuple[torch.Tensor, dict]]  # For each group, its spread and its figures.


def noises_of(corpus: Path) -> Noises:
    found = {}
    for path in sorted(corpus.rglob("*.safetensors")) if corpus.is_dir() else [corpus]:
        with safe_open(path, "pt") as file:
            for group, figures in json.loads((file.metadata() or {}).get("noise", "{}")).items():
                found[group] = file.get_tensor(f"{group}/spread"), figures
    return found


def _stored(root: Path, file: str, tensors: dict[str, torch.Tensor]) -> dict[str, dict]:
    """Write the tensors, and return their manifest entries."""
    save_file({key: each.clone() for key, each in tensors.items()}, root / file)
    return {
        key: {"file": file, "key": key, "dtype": str(each.dtype).removeprefix("torch."), "shape": each.shape}
        for key, each in tensors.items()
    }


def by_measured_noise(batch: list, *, noises: Noises) -> list[bool]:
    """Return whether each trial passes. Each group is a case, and each of its trials a backend."""
    groups = defaultdict(dict)
    for number, trial in enumerate(batch):
        groups[trial.name.partition("/")[0]][str(number)] = trial
    with tempfile.TemporaryDirectory() as folder:
        for side in ("old", "new"):
            root, cases = Path(folder, side), []
            root.mkdir()
            for number, (group, trials) in enumerate(groups.items()):
                results = _stored(
                    root, f"{number}.safetensors", {k: getattr(t, side) for k, t in trials.items()}
                )
                backends = {name: {"tensors": {"output": entry}} for name, entry in results.items()}
                cases.append({"kernel": "corpus", "key": f"group={number}", "backends": backends})
                if side == "old":
                    reference = next(iter(trials.values())).reference
                    entry = _reference(root, f"{number}-reference.safetensors", reference, noises.get(group))
                    cases[-1]["reference"] = {"tensors": {"output": entry}}
            (root / "manifest.json").write_text(json.dumps({"format": 1, "complete": True, "cases": cases}))
        result = numdiff.compare(Path(folder, "old"), Path(folder, "new"), policy=[])
    passed = {finding.backend: finding.passed for finding in result.findings}
    return [passed[str(number)] is True for number in range(len(batch))]


def _reference(root: Path, file: str, values: torch.Tensor, noise: tuple[torch.Tensor, dict] | None) -> dict:
    if noise is None:
        return _stored(root, file, {"output": values})["output"]
    entries = _stored(root, file, {"output": values, "noise": noise[0]})
    return entries["output"] | {"parts": {"noise": entries["noise"]}, "noise": noise[1]}
