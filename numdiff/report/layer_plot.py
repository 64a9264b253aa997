"""The plot of a recording's relative error, module by module in execution order, for the HTML page."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from numdiff.dtypes import DTYPES
from numdiff.judge.results import Comparison
from numdiff.report.layers import LayerError, layer_errors, worst_layer
from numdiff.text import truncate

# The drawing's own units. The names of modules stand below the axes, at a slant.
WIDTH, HEIGHT = 1100, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 110, 1090, 24, 250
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
    box: tuple[int, int, int, int] = _LEFT, _TOP, _RIGHT, _BOTTOM
    size: tuple[int, int] = WIDTH, HEIGHT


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
    return LayerPlot(
        points,
        [
            (each.x, _short(each.layer.finding.kernel))
            for each in points[:: math.ceil(len(points) / _MOST_NAMES)]
        ],
        [*((height(10.0**each), f"1e{each}") for each in decades), (height(0), "equal")],
        list(_passes(points, step)),
        (height(coarsest.eps), f"epsilon of {coarsest.name}"),
        len(every),
    )


def _short(name: str) -> str:
    """Cut a long name at its start, since its end tells it from its neighbours."""
    return truncate(name[::-1], _NAME_LENGTH)[::-1]


def _passes(points: Sequence[Point], step: float) -> Iterator[tuple[float, float, str]]:
    for direction, group in groupby(points, key=lambda each: each.layer.direction):
        run = list(group)
        yield round(run[0].x - step / 2, 1), round(len(run) * step, 1), direction
