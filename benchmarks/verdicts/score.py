"""Score numdiff and other comparators on corpora of correct and faulty results.

    python -m benchmarks.verdicts.score CORPUS [CORPUS ...] [--list]

A corpus is a safetensors file, or a folder of them, with the keys `<group>/reference`, `<group>/ok.*` and
`<group>/bad.*`. A harmless pair is any ordered pair of a group's `ok.*` whose bits differ. A faulty pair is its
first `ok.*` against each `bad.*`. Polygraphy is scored if it is installed.
"""

import argparse
import importlib.util
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import numdiff


class Trial(NamedTuple):
    name: str
    faulty: bool
    old: torch.Tensor
    new: torch.Tensor
    reference: torch.Tensor
    faint: bool = False  # A fault that is no further from the reference than some correct result is.


Comparator = Callable[[list[Trial]], list[bool]]  # Whether each trial passes.


def trials(corpus: Path) -> Iterator[Trial]:
    groups = defaultdict(dict)
    for path in sorted(corpus.rglob("*.safetensors")) if corpus.is_dir() else [corpus]:
        for key, tensor in load_file(path).items():
            group, _, variant = key.rpartition("/")
            groups[group][variant] = tensor
    for group, variants in groups.items():
        reference = variants["reference"]
        correct, faulty = (
            sorted(name for name in variants if name.startswith(label)) for label in ("ok.", "bad.")
        )
        for old, new in permutations(correct, 2):
            if not _bytes(variants[old]).equal(_bytes(variants[new])):
                yield Trial(f"{group}/{old}/{new}", False, variants[old], variants[new], reference)
        worst = torch.stack([_errors(variants[name], reference) for name in correct]).amax(0)
        for name in faulty:
            faint = bool((_errors(variants[name], reference) <= worst).all())
            yield Trial(f"{group}/{name}", True, variants[correct[0]], variants[name], reference, faint)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _errors(tensor: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    error = tensor.double() - reference.double()
    return torch.stack([error.norm(), error.abs().max()])


def by_numdiff(batch: list[Trial], *, referenced: bool) -> list[bool]:
    with tempfile.TemporaryDirectory() as folder:
        old, new, reference = paths = [
            Path(folder, f"{side}.safetensors") for side in ("old", "new", "reference")
        ]
        for path in paths:
            save_file({trial.name: getattr(trial, path.stem).clone() for trial in batch}, path)
        result = numdiff.compare(old, new, reference=reference if referenced else None, policy=[])
    passed = {finding.id: finding.passed for finding in result.findings}
    return [passed[trial.name] is True for trial in batch]


def by_assert_close(batch: list[Trial]) -> list[bool]:
    def passes(trial: Trial) -> bool:
        try:
            torch.testing.assert_close(trial.new, trial.old)
        except AssertionError:
            return False
        return True

    return [passes(trial) for trial in batch]


def by_dynamo(batch: list[Trial]) -> list[bool]:
    from torch._dynamo.utils import same

    return [
        bool(same(_widened(t.old), _widened(t.new), t.reference.double(), log_error=lambda *_: None))
        for t in batch
    ]


def by_polygraphy(batch: list[Trial]) -> list[bool]:
    from polygraphy.comparator import IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    def result(tensor: torch.Tensor) -> IterationResult:
        return IterationResult({"output": _widened(tensor, torch.bfloat16).numpy()})

    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        compare = SimpleCompareFunc()
        return [bool(compare(result(trial.new), result(trial.old))["output"]) for trial in batch]


def _widened(tensor: torch.Tensor, *also: torch.dtype) -> torch.Tensor:
    """The same values in float32, where a comparator cannot compute in the tensor's own dtype."""
    return tensor.float() if tensor.dtype.itemsize == 1 or tensor.dtype in also else tensor


def comparators() -> dict[str, Comparator]:
    found = {
        "numdiff with a reference": partial(by_numdiff, referenced=True),
        "numdiff without": partial(by_numdiff, referenced=False),
        "`torch.testing.assert_close`": by_assert_close,
        "`torch._dynamo.utils.same` with a reference": by_dynamo,
    }
    return found | ({"Polygraphy": by_polygraphy} if importlib.util.find_spec("polygraphy") else {})


def _rate(wrong: list[Trial], among: list[Trial]) -> str:
    return f"{len(wrong) / len(among):.1%} ({len(wrong):,})" if among else "-"


def report(corpus: Path, *, listed: bool) -> None:
    batch = list(trials(corpus))
    harmless, faulty = ([trial for trial in batch if trial.faulty == label] for label in (False, True))
    plain = [trial for trial in faulty if not trial.faint]
    print(
        f"\n{corpus}: {len(harmless):,} harmless pairs, {len(faulty):,} faults, {len(plain):,} of them not faint\n"
    )
    print("| Comparator | False alarms | Faults missed | Missed, faint ones aside |\n|---|---|---|---|")
    for name, comparator in comparators().items():
        wrong = [
            trial for trial, passed in zip(batch, comparator(batch), strict=True) if passed == trial.faulty
        ]
        alarms, missed = ([trial for trial in wrong if trial.faulty == label] for label in (False, True))
        plainly = [trial for trial in missed if not trial.faint]
        print(f"| {name} | {_rate(alarms, harmless)} | {_rate(missed, faulty)} | {_rate(plainly, plain)} |")
        for trial in wrong if listed and name.startswith("numdiff") else ():
            print(f"    {trial.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpora", nargs="+", type=Path, metavar="CORPUS")
    parser.add_argument("--list", action="store_true", help="name each pair that numdiff gets wrong")
    args = parser.parse_args()
    for corpus in args.corpora:
        if not corpus.exists():
            parser.error(f"{corpus} does not exist")
        report(corpus, listed=args.list)


if __name__ == "__main__":
    main()
