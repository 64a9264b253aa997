"""A recording's relative error, module by module in execution order."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from numdiff.dtypes import DTYPES
from numdiff.judge.results import Comparison, Finding
from numdiff.snapshot.ids import GRAD, OUTPUT, params_of, role
from numdiff.snapshot.manifest import RECORDING
from numdiff.text import figure

_PASSES = {OUTPUT: "forward", GRAD: "backward"}
_STATES = {True: "pass", None: "open", False: "fail"}  # From the best to the worst.
_MARKS = {"pass": "", "open": "not judged", "fail": "fails"}


class LayerError(NamedTuple):
    """The worst result of one call of a module, in one pass."""

    finding: Finding
    direction: str
    error: float  # The RMS of the difference, as a share of old's RMS.
    state: str


def layer_errors(comparison: Comparison) -> list[LayerError]:
    """Return the relative error of each call's outputs and then of its gradients, in execution order."""
    calls: dict[object, list[LayerError]] = {}
    for finding in comparison.findings if comparison.new.manifest.kind == RECORDING else ():
        direction, error = _PASSES.get(role(finding.name or "")), _relative_error(finding)
        if direction and error is not None:
            call = finding.kernel, params_of(finding.key).get("call"), direction
            calls.setdefault(call, []).append(LayerError(finding, direction, error, _STATES[finding.passed]))
    return list(map(worst_layer, calls.values()))


def _relative_error(finding: Finding) -> float | None:
    measured, dtype = finding.assessment, DTYPES.get((finding.old and finding.old.dtype) or "")
    if measured is None or dtype is None or not dtype.inexact:
        return None
    if measured.nonfinite or (measured.max_abs_error and measured.sqnr_db is None):
        return math.inf
    return 0.0 if measured.sqnr_db is None else 10 ** min(-measured.sqnr_db / 20, 300)


def worst_layer(layers: Sequence[LayerError]) -> LayerError:
    """Return the one with the worst verdict. Among those, a cause goes before its effects, and then the largest."""
    order = list(_STATES.values())
    return max(layers, key=lambda each: (order.index(each.state), not each.finding.follows, each.error))


def layer_table(comparison: Comparison, most: int | None = None) -> list[tuple[str, ...]]:
    """Return the titles and a row for each module, or [] unless two precisions of a model were compared.

    If there are more than ``most`` modules, each row is the worst of several that ran one after another.
    """
    modules: dict[str, list[LayerError]] = {}
    for layer in layer_errors(comparison) if comparison.dtypes_differ else ():
        modules.setdefault(layer.finding.kernel, []).append(layer)
    if not modules:
        return []
    every, merged = list(modules.values()), math.ceil(len(modules) / (most or len(modules)))
    title = "layer, in execution order" + f" (worst of each {merged}; --all)" * (merged > 1)
    rows: list[tuple[str, ...]] = [(title, "relative error of output", "of gradients", "")]
    for start in range(0, len(every), merged):
        worst = worst_layer([layer for module in every[start : start + merged] for layer in module])
        own = modules[worst.finding.kernel]
        errors = (
            max((each.error for each in own if each.direction == way), default=None)
            for way in _PASSES.values()
        )
        mark = "downstream" if worst.finding.follows else _MARKS[worst.state]
        rows.append((worst.finding.kernel, *map(figure, errors), mark))
    return rows
