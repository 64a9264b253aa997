"""Score numdiff and other comparators on corpora of correct and faulty results.

    python -m benchmarks.verdicts.score CORPUS [CORPUS ...] [--list]

A corpus is a safetensors file, or a folder of them, with the keys `<group>/reference`, `<group>/ok.*` and
`<group>/bad.*`. A group is one result, `<inputs>.<result>`, such as an output or a gradient.

The scores are by case. A case is one implementation against another on the same inputs, and it passes only if each
of its results does. A harmless case is any ordered pair of `ok.*` whose bits differ somewhere. A faulty case is the
first `ok.*` against a `bad.*`. Polygraphy is scored if it is installed.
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

from .measured import by_measured_noise, noises_of


class Case(NamedTuple):
    name: str
    faulty: bool


class Trial(NamedTuple):
    """One result of a case."""

    name: str
    case: Case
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
        reference, inputs = variants["reference"], group.rpartition(".")[0] or group
        correct, faulty = (
            sorted(name for name in variants if name.startswith(label)) for label in ("ok.", "bad.")
        )
        for old, new in permutations(correct, 2):
            if not _bytes(variants[old]).equal(_bytes(variants[new])):
                case = Case(f"{inputs}/{old}/{new}", faulty=False)
                yield Trial(f"{group}/{old}/{new}", case, variants[old], variants[new], reference)
        worst = torch.stack([_errors(variants[name], reference) for name in correct]).amax(0)
        for name in faulty:
            faint = bool((_errors(variants[name], reference) <= worst).all())
            case = Case(f"{inputs}/{name}", faulty=True)
            yield Trial(f"{group}/{name}", case, variants[correct[0]], variants[name], reference, faint)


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


def comparators(corpus: Path) -> dict[str, Comparator]:
    noises = noises_of(corpus)
    found = {"numdiff with measured noise": partial(by_measured_noise, noises=noises)} if noises else {}
    found |= {
        "numdiff with a reference": partial(by_numdiff, referenced=True),
        "numdiff without": partial(by_numdiff, referenced=False),
        "`torch.testing.assert_close`": by_assert_close,
        "`torch._dynamo.utils.same` with a reference": by_dynamo,
    }
    return found | ({"Polygraphy": by_polygraphy} if importlib.util.find_spec("polygraphy") else {})


def _rate(wrong: set[Case], among: set[Case]) -> str:
    return f"{len(wrong & among) / len(among):.1%} ({len(wrong & among):,})" if among else "-"


def report(corpus: Path, *, listed: bool) -> None:
    batch = list(trials(corpus))
    cases = {trial.case for trial in batch}
    faulty = {case for case in cases if case.faulty}
    harmless, plain = cases - faulty, faulty & {trial.case for trial in batch if not trial.faint}
    print(
        f"\n{corpus}: {len(harmless):,} harmless cases, {len(faulty):,} faulty, {len(plain):,} of them not faint\n"
    )
    print("| Comparator | False alarms | Faults missed | Missed, faint ones aside |\n|---|---|---|---|")
    for name, comparator in comparators(corpus).items():
        failed = {trial.case for trial, passed in zip(batch, comparator(batch), strict=True) if not passed}
        wrong = failed ^ faulty
        print(f"| {name} | {_rate(wrong, harmless)} | {_rate(wrong, faulty)} | {_rate(wrong, plain)} |")
        for case in sorted(wrong) if listed and name.startswith("numdiff") else ():
            print(f"    {case.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpora", nargs="+", type=Path, metavar="CORPUS")
    parser.add_argument("--list", action="store_true", help="name each case that numdiff gets wrong")
    args = parser.parse_args()
    for corpus in args.corpora:
        if not corpus.exists():
            parser.error(f"{corpus} does not exist")
        report(corpus, listed=args.list)


if __name__ == "__main__":
    main()
