"""Drawing a graph from a seed, and leaving some of its steps out.

A step is drawn at random, and kept if the graph still runs in eager and has only one right result.
"""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import numdiff
from numdiff.kernels.graphs.source import GROUPS, Form, namespace

STEPS = "abcdefg"
# Rows and columns at which steps are tried. With two, no shapes agree by coincidence.
_TRIAL_SIZES = ((11, 23), (14, 36))
_MOST_GROWTH = 8  # A step's result is at most so many times as large as the first input.
_MOST_DRAWS = 1000


class Step(NamedTuple):
    name: str
    form: Form
    operands: tuple[str, ...]

    def line(self) -> str:
        text = self.form.text.format(*self.operands)
        return text if self.form.writes else f"{self.name} = {text}"


class IllDefined(Exception):
    """A graph does not run, or correct backends could disagree on its results."""


def generate(seed: int, kept: str, rows: int, cols: int, dtype: torch.dtype) -> tuple[str, dict[str, Tensor]]:
    """Return a graph's source and its inputs. Odd seeds have a backward pass, and even ones may change inputs."""
    trains = seed % 2 == 1
    steps = _draw_steps(seed, dtype, trains=trains)
    try:
        whole = _run(steps, _inputs(seed, rows, cols, dtype, trains=trains))
        steps, loose = _keep(steps, kept, whole)
        tensors = _inputs(seed, rows, cols, dtype, trains=trains) | {
            name: _normal(f"{seed}/{name}", whole[name].shape, whole[name].dtype, trains=trains)
            for name in loose
        }
        used = {name for step in steps for name in step.operands}
        tensors = {name: each for name, each in tensors.items() if name in used}
        values = _run(
            steps, {name: each.detach().clone().requires_grad_(trains) for name, each in tensors.items()}
        )
        if any(each.dtype == torch.float16 and not each.isfinite().all() for each in values.values()):
            raise IllDefined("a step overflows float16, which a compiler that keeps float32 does not")
    except IllDefined as error:
        raise numdiff.Skip(f"with these steps and sizes, {error}") from None
    lines = [step.line() + f"  # step {step.name}" * step.form.writes for step in steps]
    results = ", ".join(f'"{name}": {name}' for name in _results(steps, values))
    body = "".join(f"    {line}\n" for line in (*lines, f"return {{{results}}}"))
    return f"def graph({', '.join(tensors)}):\n{body}", tensors


def _inputs(seed: int, rows: int, cols: int, dtype: torch.dtype, *, trains: bool) -> dict[str, Tensor]:
    shapes = {"w": (cols,), "z": (cols, rows), "y": (rows, cols), "x": (rows, cols)}
    return {name: _normal(f"{seed}/{name}", shape, dtype, trains=trains) for name, shape in shapes.items()}


def _normal(seed: str, shape: Sequence[int], dtype: torch.dtype, *, trains: bool) -> Tensor:
    """Each input has a seed of its own, so that it keeps its values when steps are left out."""
    return numdiff.Rng(seed).normal(tuple(shape), dtype=dtype).requires_grad_(trains)


def _draw_steps(seed: int, dtype: torch.dtype, *, trains: bool) -> list[Step]:
    chance = random.Random(seed)
    trials = [_inputs(seed, *size, dtype, trains=False) for size in _TRIAL_SIZES]
    steps: list[Step] = []
    names = list(trials[0])
    for _ in range(_MOST_DRAWS):
        form = chance.choice(chance.choice(list(GROUPS.values())))
        # Mostly a step goes on from the latest value, so that the compiler has a chain to fuse.
        first = names[-1] if chance.random() < 0.85 else chance.choice(names)
        second = [chance.choice([name for name in names if name != first])] if "{1}" in form.text else []
        step = Step(STEPS[len(steps)], form, (first, *second))
        with contextlib.suppress(IllDefined):
            for inputs in trials:
                fresh = {name: each.clone().requires_grad_(trains) for name, each in inputs.items()}
                values = _run([*steps, step], fresh)
                if max(each.numel() for each in values.values()) > _MOST_GROWTH * inputs["x"].numel():
                    raise IllDefined
            steps.append(step)
            names = [name for name, each in values.items() if each.is_floating_point() and each.dim()]
        if len(steps) == len(STEPS):
            return steps
    raise numdiff.Skip(f"none of {_MOST_DRAWS:,} steps that were drawn runs")


def _keep(steps: list[Step], kept: str, whole: Mapping[str, Tensor]) -> tuple[list[Step], list[str]]:
    """Return the kept steps, and the names of the values that become inputs.

    A step that is left out passes its first operand on, if that has the same shape. Otherwise its result is an input.
    """
    passed: dict[str, str] = {}
    remaining, loose = [], []
    for step in steps:
        operands = tuple(passed.get(name, name) for name in step.operands)
        if step.name in kept:
            remaining.append(step._replace(operands=operands))
        elif not step.form.writes and whole[step.name].shape == whole[operands[0]].shape:
            passed[step.name] = operands[0]
        elif not step.form.writes and whole[step.name].is_floating_point():
            loose.append(step.name)
    return remaining, loose


def _run(steps: list[Step], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Run the steps forward and backward, and return every value by name. Raise ``IllDefined`` if they are."""
    values, names = dict(inputs), namespace()
    blurred = {_memory(each) for each in inputs.values() if each.itemsize < 4}
    frozen: set[int] = set()
    for step in steps:
        target, *others = memories = [_memory(values[name]) for name in step.operands]
        if step.form.writes and (target in frozen or target in others):
            raise IllDefined("a step writes to memory that may overlap")
        if step.form.jumps and blurred.intersection(memories):
            raise IllDefined("a rounding could decide which way a step goes")
        with _rejecting():
            exec(step.line(), names, values)
        result = values[step.operands[0] if step.form.writes else step.name]
        if not result.numel():
            raise IllDefined("a value is empty")
        if step.form.blurs or result.itemsize < 4 or blurred.intersection(memories):
            blurred.add(_memory(result))
        if step.form.freezes:
            frozen |= {target, _memory(result)}
    if roots := [each.sum() for each in values.values() if each.requires_grad]:
        with _rejecting():
            torch.autograd.backward(roots)
    return values


@contextlib.contextmanager
def _rejecting() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, ValueError) as error:
        raise IllDefined(f"eager rejects it: {error}") from None


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _results(steps: list[Step], values: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the values that no step reads, and of the first value in each memory that a step writes."""
    read = {name for step in steps for name in step.operands[step.form.writes :]}
    first = {_memory(each): name for name, each in reversed(list(values.items()))}
    written = [first[_memory(values[step.operands[0]])] for step in steps if step.form.writes]
    made = [step.name for step in steps if not step.form.writes]
    return [name for name in made if name not in read or name in written] or sorted(set(written))
