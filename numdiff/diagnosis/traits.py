"""What some failing findings share and the passing ones of their kernel lack."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import unquote

from numdiff.diagnosis.origins import key_of
from numdiff.judge.finding import Finding
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, OUTPUT, role

_TILES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
_USUAL_TILE = 128  # Of several that fit the cases equally well, unless a launch constant is among them.
_MOST_AXES = 2  # With more, any handful of cases can be told from the rest.
_ROLES = {GRAD: "gradients", GRAD_BROADCAST: "gradients", OUTPUT: "outputs"}


class Facts(NamedTuple):
    backend: str | None
    role: str | None
    name: str | None
    axes: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class _Trait:
    text: str
    holds: Callable[[Facts], bool]
    weight: int = 0  # Settles a tie.
    ragged: str | None = None  # The axis, if the trait is that no tile divides it.


class Traits(NamedTuple):
    said: list[str]
    ragged: str | None  # An axis whose partial tiles, and nothing simpler, set the failures apart.


def facts_of(finding: Finding) -> Facts:
    """Plain files have no axes, so their dtype and width stand in."""
    pairs = (part.partition("=") for part in key_of(finding).split(",") if "=" in part)
    axes = {unquote(name): unquote(value) for name, _, value in pairs}
    side = finding.old or finding.new
    if not axes and side and side.dtype and side.shape:
        axes = {"dtype": side.dtype, "the last axis": str(side.shape[-1])}
    name = finding.name if finding.backend else None
    return Facts(finding.backend, _ROLES.get(role(name or "")), name, tuple(axes.items()))


def shared_traits(
    failing: Collection[Facts], passing: Collection[Facts], constants: Iterable[object]
) -> Traits:
    """Each is true of all that fail, and rules out passing ones that those before it leave."""
    tiles = {each for each in constants if type(each) is int and each in _TILES}
    left, chosen = list(passing), []
    stages = [_same(failing, "backend"), _same(failing, "role")]
    stages += [list(_of_axes(failing, tiles))] * _MOST_AXES + [_same(failing, "name")]
    for traits in stages:
        outcomes = [([facts for facts in left if trait.holds(facts)], trait) for trait in traits]
        if outcomes:
            kept, best = min(outcomes, key=lambda each: (len(each[0]), -each[1].weight))
            chosen += [best] * (len(kept) < len(left))
            left = kept
    results = {(facts.backend, facts.name) for facts in failing}
    clean = not any((facts.backend, facts.name) in results for facts in left)
    peers = [facts for facts in passing if (facts.backend, facts.name) in results]
    ragged = [each.ragged for each in chosen if each.ragged and _alternates(each.ragged, failing, peers)]
    return Traits([each.text for each in chosen], ragged[0] if ragged and clean else None)


def _alternates(axis: str, failing: Collection[Facts], passing: Collection[Facts]) -> bool:
    """Whether no mere bound on the size tells the two apart."""
    bad, good = (
        {int(value) for facts in side for name, value in facts.axes if name == axis and _is_count(value)}
        for side in (failing, passing)
    )
    good -= bad
    return bool(good) and min(bad) < max(good) and min(good) < max(bad)


def _same(failing: Collection[Facts], field: str) -> list[_Trait]:
    value, *others = {getattr(facts, field) for facts in failing}
    return (
        [] if others or not value else [_Trait(f"only {value}", lambda facts: getattr(facts, field) == value)]
    )


def _of_axes(failing: Collection[Facts], tiles: set[int]) -> Iterator[_Trait]:
    cases = [dict(axes) for axes in dict.fromkeys(facts.axes for facts in failing)]
    for axis in (axis for axis in cases[0] if all(axis in case for case in cases)):
        values = sorted({case[axis] for case in cases})
        if all(map(_is_count, values)):
            yield from _of_sizes(axis, sorted(map(int, values)), tiles)
        elif len(values) <= 2:
            yield _on(axis, f"is {' or '.join(values)}", values.__contains__, 1)


def _of_sizes(axis: str, sizes: list[int], tiles: set[int]) -> Iterator[_Trait]:
    def on(text: str, holds: Callable[[int], bool], weight: int) -> _Trait:
        return _on(axis, text, lambda value: not _is_count(value) or holds(int(value)), weight)

    def ragged(tile: int) -> _Trait:
        weight = tile + 10_000 if tile in tiles else tile if tile <= _USUAL_TILE else 2
        return replace(on(f"is not a multiple of {tile}", lambda size: size % tile != 0, weight), ragged=axis)

    if len(sizes) == 1:
        yield on(f"is {sizes[0]}", lambda size: size == sizes[0], 3)
    else:
        yield on(f"is {sizes[0]} or more", lambda size: size >= sizes[0], 3)
        yield on(f"is {sizes[-1]} or less", lambda size: size <= sizes[-1], 3)
    # That a power of two is no multiple of a larger one says only that it is small.
    if any(size & (size - 1) for size in sizes):
        yield from (ragged(tile) for tile in _TILES if all(size % tile for size in sizes))


def _on(axis: str, text: str, holds: Callable[[str], bool], weight: int) -> _Trait:
    return _Trait(
        f"only where {axis} {text}",
        lambda facts: all(holds(value) for name, value in facts.axes if name == axis),
        weight,
    )


def _is_count(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 20
