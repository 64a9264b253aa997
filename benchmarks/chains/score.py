"""Score numdiff by case on chains of operators and on blocks of models.

    numdiff capture benchmarks.chains.generated --no-tf32 -o generated
    numdiff capture benchmarks.chains.blocks --no-tf32 -o blocks
    python -m benchmarks.chains.score generated blocks [--processes 8] [--list]

For `compare`, a harmless case is any ordered pair of correct backends whose bits differ, and a faulty one is eager
against a faulty backend. For `verify`, a case is one backend. A case passes only if each of its tensors does, so a
correct one that is left unjudged is a false alarm. Labels are by construction. A wrong column, row or factor counts
unless the block cancels it, as a norm does a factor; that shows in the float32 case.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import permutations
from pathlib import Path

import torch
from safetensors import safe_open

import numdiff

from .faults import FACTORS, WRONG_VALUES
from .variants import FAULTY

HARMLESS, WRONG, COARSE = "harmless", "wrong values", "truncated or narrower"
_LEAST_EFFECT = 2.0**-16  # More than float32's own noise.


def _digests(run: dict) -> dict[str, str]:
    return {name: entry["digest"] for name, entry in run.get("tensors", {}).items()}


def _effect(root: Path, case: dict, fault: str) -> float:
    """Return the most that a fault moves the output or the input's gradient, as a share of its RMS."""

    def load(backend: str, name: str) -> torch.Tensor:
        entry = case["backends"][backend]["tensors"][name]
        with safe_open(root / entry["file"], "pt") as file:
            return file.get_tensor(entry["key"])

    pairs = ((load("eager", name), load(fault, name)) for name in ("output", "grad.x"))
    return max(float((new - old).abs().max() / old.square().mean().sqrt()) for old, new in pairs)


def _labels(root: Path, case: dict, single: dict) -> Iterator[tuple[str, str]]:
    """Yield each backend that ran and counts, with its label."""
    ran = {name: run for name, run in case["backends"].items() if not run.get("failure")}
    correct = [_digests(run) for name, run in ran.items() if name not in FAULTY]
    dtype = getattr(torch, case["params"]["dtype"])
    for name, run in ran.items() if "eager" in ran else ():
        kind = name.partition("_")[0]
        if name not in FAULTY:
            yield name, HARMLESS
        elif _digests(run) not in correct and kind not in WRONG_VALUES:
            yield name, COARSE
        elif _digests(run) not in correct:
            times = (FACTORS[dtype] - 1) / (FACTORS[torch.float32] - 1) if kind == "factor" else 1
            if (effect := _effect(root, single, name)) > _LEAST_EFFECT and effect * times > torch.finfo(
                dtype
            ).eps:
                yield name, WRONG


def _write(root: Path, folder: Path, manifest: dict, cases: list[dict]) -> Path:
    """Make a snapshot of these cases, which shares the capture's files."""
    for file in root.glob(f"{cases[0]['kernel']}/*/*"):
        (target := folder / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        os.link(file, target)
    (folder / "manifest.json").write_text(json.dumps(manifest | {"cases": cases, "planned": len(cases)}))
    return folder


def _without_noise(case: dict) -> dict:
    tensors = {name: entry | {"noise": None} for name, entry in case["reference"].get("tensors", {}).items()}
    return case | {"reference": case["reference"] | {"tensors": tensors}}


def _outcomes(result: numdiff.Comparison, labels: dict) -> Iterator[tuple[str, str, str | None]]:
    """Yield each case's label and id, and why it did not pass."""
    reasons = dict.fromkeys(labels)
    for finding in result.findings:
        key = finding.case, finding.backend
        if key in reasons and finding.passed is not True and finding.gap != "skipped":
            reasons[key] = f"{finding.name}: {finding.reason}"
    return ((labels[key], "/".join(key), reason) for key, reason in reasons.items())


def score_kernel(cases: list[dict], *, root: Path, manifest: dict) -> list[tuple[str, str, str, str | None]]:
    single = next(case for case in cases if case["params"]["dtype"] == "float32")
    alone, paired, found = {}, {}, []
    for case in cases:
        id, labels = f"{case['kernel']}/{case['key']}", dict(_labels(root, case, single))
        alone |= {(id, name): label for name, label in labels.items()}
        for old, new in permutations(labels, 2):
            counts = labels[old] == HARMLESS if labels[new] == HARMLESS else old == "eager"
            if counts and _digests(case["backends"][old]) != _digests(case["backends"][new]):
                paired[id, f"{old}>{new}"] = labels[new]

    def side(case: dict, which: int) -> dict:
        names = (name for id, name in paired if id == f"{case['kernel']}/{case['key']}")
        return case | {"backends": {name: case["backends"][name.split(">")[which]] for name in names}}

    for noise, chosen in (("measured", cases), ("assumed", list(map(_without_noise, cases)))):
        with tempfile.TemporaryDirectory(dir=root.parent) as folder:
            whole = _write(root, Path(folder, "whole"), manifest, chosen)
            old, new = (
                _write(root, Path(folder, str(which)), manifest, [side(case, which) for case in chosen])
                for which in (0, 1)
            )
            for command, result, labels in (
                ("compare", numdiff.compare(old, new, policy=[]), paired),
                ("verify", numdiff.verify(whole, policy=[]), alone),
            ):
                found += [(f"`{command}`, {noise} noise", *each) for each in _outcomes(result, labels)]
    return found


def report(root: Path, *, processes: int, listed: bool) -> None:
    manifest, kernels = json.loads((root / "manifest.json").read_text()), defaultdict(list)
    for case in manifest.pop("cases"):
        kernels[case["kernel"]] += [case] if case.get("reference") else []
    with multiprocessing.Pool(processes) as pool:
        scored = pool.map(
            partial(score_kernel, root=root, manifest=manifest), filter(None, kernels.values()), 1
        )
    total, wrong = Counter(), Counter()
    for row, label, id, reason in (each for kernel in scored for each in kernel):
        total[row, label] += 1
        if (reason is None) != (label == HARMLESS):
            wrong[row, label] += 1
            if listed and "measured" in row:
                print(f"{row}: {id}: {reason or 'missed'}")

    def rate(row: str, *labels: str) -> str:
        count, among = (sum(counts[row, label] for label in labels) for counts in (wrong, total))
        return f"{count / (among or 1):.1%} ({count:,} of {among:,})"

    print(f"\n{root}\n\n| | False alarms | Wrong values missed | All faults missed |\n|---|---|---|---|")
    for row in dict.fromkeys(row for row, _ in total):
        print(f"| {row} | {rate(row, HARMLESS)} | {rate(row, WRONG)} | {rate(row, WRONG, COARSE)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("snapshots", nargs="+", type=Path, metavar="SNAPSHOT")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--list", action="store_true", help="name each case that measured noise gets wrong")
    args = parser.parse_args()
    for root in args.snapshots:
        report(root.resolve(), processes=args.processes, listed=args.list)


if __name__ == "__main__":
    main()
