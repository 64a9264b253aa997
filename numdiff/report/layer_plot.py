"""The plot of a recording's relative error, module by module in execution order, for the HTML page."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from numdiff.dtypes import DTYPES
from numdiff.judge.results import Comparison
from numdiff.report.layers import LayerError, layer_errors, worst_layer
from numdiff.text import figure, truncate

# The drawing's own units. The names of modules stand below the axes, at a slant.
_WIDTH = 1100
_LEFT, _RIGHT, _TOP, _BOTTOM = 110, 1090, 60, 286
_LABEL_ROW = 16  # The height of each label's row above the axes.
_LETTER = 4.5  # The height that one letter of a slanted name takes.
_EQUAL_ROW = 22  # The height of the row for results without any error, which a log scale has no place for.
_MOST_POINTS, _MOST_NAMES, _MOST_DECADES, _NAME_LENGTH = 1000, 40, 8, 34


class Point(NamedTuple):
    x: float
    y: float
    layer: LayerError


class LayerPlot(NamedTuple):
    """All that the template draws. A mark is a position with its text."""

    points: list[Point]
    names: list[tuple[float, str]]
    levels: list[tuple[float, str]]
    passes: list[tuple[float, float, str]]  # Each with its left edge and its width.
    epsilon: tuple[float, str]  # The machine epsilon of the coarsest dtype.
    calls: int  # If there are more of these than points, each point is the worst of several.
    labels: list[tuple[Point, int, str]]  # The points to look at, each with the height of its text.
    size: tuple[int, int]
    box: tuple[int, int, int, int] = _LEFT, _TOP, _RIGHT, _BOTTOM


def layer_plot(comparison: Comparison) -> LayerPlot | None:
    """Return the plot, or None unless a recording's results differ and there are several to plot."""
    every = layer_errors(comparison)
    if len(every) < 2 or not any(each.error for each in every):
        return None
    merged = math.ceil(len(every) / _MOST_POINTS)
    layers = [worst_layer(every[start : start + merged]) for start in range(0, len(every), merged)]
    sides = (side for each in layers for side in (each.finding.old, each.finding.new) if side)
    dtypes = (DTYPES[side.dtype] for side in sides if side.dtype in DTYPES)
    coarsest = max((each for each in dtypes if each.inexact), key=lambda each: each.eps)
    shown = [coarsest.eps, *(each.error for each in layers if 0 < each.error < math.inf)]
    low, high = math.floor(math.log10(min(shown))), math.floor(math.log10(max(shown))) + 1

    def height(error: float) -> float:
        if not error:
            return _BOTTOM - _EQUAL_ROW / 3
        share = min((math.log10(error) - low) / (high - low), 1)
        return round(_BOTTOM - _EQUAL_ROW - share * (_BOTTOM - _EQUAL_ROW - _TOP), 1)

    step = (_RIGHT - _LEFT) / len(layers)
    points = [
        Point(round(_LEFT + (at + 0.5) * step, 1), height(each.error), each) for at, each in enumerate(layers)
    ]
    decades = range(high, low - 1, -math.ceil((high - low) / _MOST_DECADES))
    named = points[:: math.ceil(len(points) / _MOST_NAMES)]
    names = [(each.x, _short(each.layer.finding.kernel)) for each in named]
    return LayerPlot(
        points,
        names,
        [*((height(10.0**each), f"1e{each}") for each in decades), (height(0), "equal")],
        list(_passes(points, step)),
        (height(coarsest.eps), f"epsilon of {coarsest.name}"),
        len(every),
        _labels(points, comparison),
        (_WIDTH, _BOTTOM + 24 + round(_LETTER * max(len(name) for _, name in names))),
    )


def _labels(points: Sequence[Point], comparison: Comparison) -> list[tuple[Point, int, str]]:
    """Return labels for the call that diverges first, if it is plotted, and for the one with the largest error."""
    diverging = {each.case for each in comparison.failures if each.id == comparison.first_divergence}
    first = next((each for each in points if each.layer.state == "fail"), None)
    largest = max(points, key=lambda each: each.layer.error)
    chosen = [(first, "first divergence")] if first and first.layer.finding.case in diverging else []
    chosen += [(largest, "largest error")] * all(point is not largest for point, _ in chosen)
    return [
        (
            point,
            _LABEL_ROW * row,
            f"{what}: {figure(point.layer.error)} in {_short(point.layer.finding.case)}",
        )
        for row, (point, what) in enumerate(chosen, 1)
    ]


def _short(name: str) -> str:
    """Cut a long name at its start, since its end tells it from its neighbours."""
    return truncate(name[::-1], _NAME_LENGTH)[::-1]


def _passes(points: Sequence[Point], step: float) -> Iterator[tuple[float, float, str]]:
    for direction, group in groupby(points, key=lambda each: each.layer.direction):
        run = list(group)
        yield round(run[0].x - step / 2, 1), round(len(run) * step, 1), direction
