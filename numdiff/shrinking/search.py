"""Searching a case's parameters for the smallest that still fail. This knows nothing of kernels or snapshots.

A fault need not grow with a size: it may need an odd one, or a multiple of 8. So this does not bisect. It tries
small sizes and those beside a power of two, and then steps down by powers of two, which keeps a size's remainders.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Params = dict[str, str]
# "other" is a case that is skipped or excluded, or fails in another way.
TrialResult = Literal["fails", "passes", "other"]

_SIZES = re.compile(r"(0|[1-9]\d*)(x(0|[1-9]\d*))*", re.ASCII)  # An integer, or a shape such as 4x16384.


class _Size(NamedTuple):
    """One integer among the parameters."""

    axis: str
    place: int  # In a shape.

    def of(self, params: Params) -> int:
        return int(params[self.axis].split("x")[self.place])

    def is_in(self, params: Params) -> bool:
        text = params.get(self.axis, "")
        return bool(_SIZES.fullmatch(text)) and text.count("x") >= self.place


def size_axes(params: Params, fixed: Collection[str]) -> list[str]:
    """Return the axes that hold an integer or a shape, without the fixed ones."""
    return [axis for axis, text in params.items() if axis not in fixed and _SIZES.fullmatch(text)]


@dataclass
class Search:
    """Moves ``best``, which must fail, to smaller cases that fail."""

    best: Params
    run: Callable[[list[Params]], list[TrialResult]]
    axes: list[str]  # Those that hold sizes.
    steps: str | None = None  # The axis whose letters each stand for a step that can be left out.
    width: int = 16  # How many cases are worth running at once. A power of two.
    improved: Callable[[Params], None] = lambda params: None
    results: dict[tuple[str, ...], TrialResult] = field(default_factory=dict)

    def shrink(self) -> Params:
        """Return a case that fails, and no longer does with any one step left out or any one size lowered by 1."""
        self.results[tuple(self.best.values())] = "fails"
        while True:
            before = self.best
            self._drop_steps()
            for sizes in self._groups():
                self._lower(sizes)
            if self.best == before:
                return self.best

    def neighbour(self, swept: Sequence[Params]) -> Params | None:
        """Return the passing case that is nearest to ``best``, among those that differ from it in one parameter.

        If no smaller one passes, it tries the sizes of the ``swept`` cases, and the powers of two up to those.
        """
        others: set[tuple[int, _Size, int]] = set()
        for size in self._sizes():
            now = size.of(self.best)
            known = {size.of(case) for case in swept if size.is_in(case)}
            powers = (2**power for power in range(max([now, *known]).bit_length() + 1))
            others |= {(abs(each - now), size, each) for each in (now + 1, *known, *powers)}
        cases = [self._with([size], each) for _, size, each in sorted(others)]
        for start in range(0, len(cases), self.width):
            if not any(self._passing()):
                self._results(cases[start : start + self.width])
        return min(self._passing(), key=lambda each: each[0], default=(0, None))[1]

    def _passing(self) -> Iterator[tuple[int, Params]]:
        """Yield each passing case that differs from ``best`` in one parameter, with its distance."""
        for texts, result in self.results.items():
            params = dict(zip(self.best, texts, strict=True))
            changed = [axis for axis in params if params[axis] != self.best[axis]]
            if result != "passes" or len(changed) != 1:
                continue
            if (axis := changed[0]) == self.steps:
                yield len(set(params[axis]) ^ set(self.best[axis])), params
            else:
                yield sum(abs(size.of(params) - size.of(self.best)) for size in self._sizes()), params

    def _results(self, cases: list[Params]) -> list[TrialResult]:
        keys = [tuple(case.values()) for case in cases]
        if new := {key: case for key, case in zip(keys, cases, strict=True) if key not in self.results}:
            self.results.update(zip(new, self.run(list(new.values())), strict=True))
        return [self.results[key] for key in keys]

    def _take_first(self, cases: list[Params]) -> None:
        """Make the first of the cases that fails the best one, if any does."""
        for start in range(0, len(cases), self.width):
            batch = cases[start : start + self.width]
            for case, result in zip(batch, self._results(batch), strict=True):
                if result == "fails":
                    self.best = case
                    self.improved(case)
                    return

    def _drop_steps(self) -> None:
        while (axis := self.steps) is not None and len(steps := self.best[axis]) > 1:
            results = self._results([self.best | {axis: steps.replace(step, "")} for step in steps])
            spare = [step for step, result in zip(steps, results, strict=True) if result == "fails"]
            if not spare:
                return
            # Steps that can each be spared can often be spared together.
            counts = range(min(len(spare), len(steps) - 1), 0, -1)
            kept = ("".join(step for step in steps if step not in spare[-count:]) for count in counts)
            self._take_first([self.best | {axis: each} for each in kept])

    def _sizes(self) -> list[_Size]:
        return [_Size(axis, place) for axis in self.axes for place in range(self.best[axis].count("x") + 1)]

    def _groups(self) -> Iterator[list[_Size]]:
        """Yield the sizes that are equal together, as a square matrix needs, and then each alone, largest first."""
        sizes = sorted(self._sizes(), key=lambda size: -size.of(self.best))
        for value in dict.fromkeys(size.of(self.best) for size in sizes):
            if len(equal := [size for size in sizes if size.of(self.best) == value]) > 1:
                yield equal
        yield from ([size] for size in sizes)

    def _with(self, sizes: list[_Size], value: int) -> Params:
        params = dict(self.best)
        for axis, place in sizes:
            parts = params[axis].split("x")
            params[axis] = "x".join([*parts[:place], str(value), *parts[place + 1 :]])
        return params

    def _lower(self, sizes: list[_Size]) -> None:
        def now() -> int:
            return sizes[0].of(self.best)

        landmarks = {2**power + offset for power in range(now().bit_length()) for offset in (-1, 0, 1)}
        self._take_first([self._with(sizes, each) for each in sorted(landmarks) if 0 < each < now()])
        strides = (self.width**power for power in reversed(range(now().bit_length())))
        for stride in strides:
            values = (now() - count * stride for count in range(self.width, 0, -1))
            self._take_first([self._with(sizes, each) for each in values if each > 0])
