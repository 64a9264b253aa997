"""Expanding a kernel's sweep into cases, under ``--set``, ``--size``, ``--num-inputs`` and its own exclusions."""

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numdiff.capture.failures import summary_of
from numdiff.capture.kernel import Kernel
from numdiff.capture.plan.axes import axis_text, parse_values, reading_note
from numdiff.capture_options import CaptureOptions
from numdiff.errors import NumdiffError

MAX_CASES = 100_000

Grid = dict[str, Sequence[Any]]


@dataclass(frozen=True)
class SweepPoint:
    """The parameters of one case, as values and as text."""

    values: dict[str, Any]
    texts: dict[str, str]


def grids_of(kernel: Kernel, size: str) -> list[Grid]:
    """Return the sweep as products of axes. A dict is one product, and each dict of a list is a product of one
    case.
    """
    sweep = kernel.full if size == "full" and kernel.full is not None else kernel.sweep
    if sweep is None or isinstance(sweep, Mapping):
        return [{axis: _values(kernel, axis, values) for axis, values in (sweep or {}).items()}]
    return [{axis: [value] for axis, value in case.items()} for case in sweep]


def _values(kernel: Kernel, axis: str, values: Any) -> Sequence[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        return [values]
    if isinstance(values, set | frozenset):  # Their order changes from process to process.
        values = sorted(values, key=axis_text)
    elif hasattr(values, "tolist"):
        values = values.tolist()
    elif not isinstance(values, Sequence):
        values = list(itertools.islice(values, MAX_CASES + 1))
    if not values:
        raise NumdiffError(f"kernel {kernel.name!r}: the axis {axis!r} has no values")
    return values


def points_of(kernel: Kernel, grids: list[Grid], request: CaptureOptions) -> list[SweepPoint]:
    """Return the cases of a kernel that the options choose."""
    fixed = _fixed_axes(grids, request.inherited_axes | request.axes)
    grids = [{axis: fixed.get(axis, values) for axis, values in grid.items()} for grid in grids]
    total = sum(math.prod(map(len, grid.values())) for grid in grids)
    if min(total, request.num_inputs or total) > MAX_CASES:
        raise too_many(f"{kernel.name} has", total)
    combinations = itertools.islice((case for grid in grids for case in _product(grid)), 10 * MAX_CASES)
    kept = (case for case in combinations if not is_excluded(kernel, case))
    return list(itertools.islice(_distinct(kept), request.num_inputs))


def too_many(subject: str, count: int) -> NumdiffError:
    """Return the error for a sweep that is past the limit."""
    advice = "narrow the sweep with --set or --num-inputs"
    return NumdiffError(f"{subject} {count:,} cases, past the limit of {MAX_CASES:,}: {advice}")


def _fixed_axes(grids: list[Grid], typed: Mapping[str, list[str]]) -> Grid:
    fixed: Grid = {}
    for axis, texts in typed.items():
        if declared := _declared_values(grids, axis):
            fixed[axis] = [value for text in texts for value in parse_values(axis, text, declared)]
    return fixed


def _declared_values(grids: list[Grid], axis: str) -> list[Any]:
    return [value for grid in grids for value in grid.get(axis, ())[:1000]]


def reading_notes(kernels: Iterable[Kernel], request: CaptureOptions) -> list[str]:
    """Return a note for each ``--set`` text that could have been meant otherwise."""
    notes = (
        reading_note(axis, text, declared)
        for kernel in kernels
        for axis, texts in request.axes.items()
        if (declared := _declared_values(grids_of(kernel, request.size), axis))
        for text in texts
    )
    return list(dict.fromkeys(filter(None, notes)))


def _product(grid: Grid) -> Iterator[dict[str, Any]]:
    """Yield each combination of the axes. ``itertools.product`` would first copy each axis."""
    for number in range(math.prod(map(len, grid.values()))):
        case = {}
        for axis in reversed(grid):
            number, position = divmod(number, len(grid[axis]))
            case[axis] = grid[axis][position]
        yield dict(reversed(case.items()))


def variation_axis(axes: Iterable[str]) -> str:
    """Return the parameter that names a variation of ``--thorough``. A kernel's own axis of that name keeps it."""
    taken, axis = set(axes), "variation"
    while axis in taken:
        axis = f"input_{axis}"
    return axis


def is_excluded(kernel: Kernel, case: dict[str, Any], variation: str | None = None) -> bool:
    """Return whether the kernel leaves out a case, or one of its variations."""
    if kernel.exclude is None:
        return False
    try:
        named = accepted_arguments(kernel.exclude, {variation_axis(case): variation}, rest=False)
        return bool(kernel.exclude(**accepted_arguments(kernel.exclude, case, rest=True), **named))
    except Exception as error:
        raise NumdiffError(f"kernel {kernel.name!r}: exclude raised {summary_of(error)}") from None


def accepted_arguments(
    function: Callable[..., Any], offered: Mapping[str, Any], *, rest: bool
) -> dict[str, Any]:
    """Return those of ``offered`` that the function names. With ``rest``, return all if it takes ``**kwargs``."""
    parameters = inspect.signature(function).parameters
    takes_all = rest and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in offered.items() if takes_all or name in parameters}


def _distinct(cases: Iterable[dict[str, Any]]) -> Iterator[SweepPoint]:
    """Yield each case once. Values that differ but read alike, such as two lambdas, are numbered: ``<lambda>#2``."""
    texts: dict[tuple[str, Any], str] = {}
    alike: Counter[tuple[str, str]] = Counter()
    seen = set()

    def text_of(axis: str, value: Any) -> str:
        identity = (axis, _identity(value))
        if identity not in texts:
            text = axis_text(value)
            alike[axis, text] += 1
            texts[identity] = text if alike[axis, text] == 1 else f"{text}#{alike[axis, text]}"
        return texts[identity]

    for case in cases:
        point = SweepPoint(case, {axis: text_of(axis, value) for axis, value in case.items()})
        if (identity := frozenset(point.texts.items())) not in seen:
            seen.add(identity)
            yield point


def _identity(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_identity, value))
    return (type(value), repr(value)) if isinstance(value, int | float | str) else id(value)
