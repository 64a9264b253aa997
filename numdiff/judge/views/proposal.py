"""Proposing a ``--map`` where the two sides have different names, but their order and shapes agree."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import takewhile
from operator import eq
from typing import NamedTuple

from numdiff.errors import DamagedError
from numdiff.judge.policy.name_map import NameMap, can_be_typed, old_names
from numdiff.snapshot.ids import OUTPUT, PARAM, role
from numdiff.snapshot.manifest import NO_RUN, RECORDING, Case, Entry, Run
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import prefix_of

_MOST_NAMES = 5000  # Aligning more would take longer than judging them.
_MOST_PAIRS = (
    500 * 500
)  # Likewise where the shapes differ in places, and each name is tried against every other.
_MOST_MAPS = 100  # A longer proposal is no help.
_SAMPLE_BYTES = 256  # So many of a tensor's first bytes tell it from the others in a file.


class _Traits(NamedTuple):
    """What identifies a module or a tensor, apart from its name."""

    shapes: Hashable
    contents: Hashable  # It is None if there is nothing to go by.


def propose_maps(old: Snapshot, new: Snapshot) -> list[NameMap]:
    """Return maps that pair the names which only old has with those which only new has."""
    found = [_recorded_pairs(old, new)] if old.manifest.kind == RECORDING else _file_pairs(old, new)
    maps = list(dict.fromkeys(each for pairs in found for each in _shortest_maps(pairs)))
    return maps if len(maps) <= _MOST_MAPS else []


def _recorded_pairs(old: Snapshot, new: Snapshot) -> dict[str, str]:
    """Return old's name for each of new's modules and weights."""
    calls = _first_calls(old), _first_calls(new)
    modules = _pairs(calls, lambda side, name: _module_traits(calls[side][name]))
    found = dict(modules)
    for now, was in modules.items():
        prefixes = prefix_of(was), prefix_of(now)
        weights = _weight_pairs(calls[0][was], calls[1][now])
        found |= {prefixes[1] + name: prefixes[0] + theirs for name, theirs in weights.items()}
    return found


def _first_calls(snapshot: Snapshot) -> dict[str, Case]:
    """Return each module's first call, in the order of execution."""
    found: dict[str, Case] = {}
    for case in snapshot.manifest.cases:
        found.setdefault(case.kernel, case)
    return found


def _module_traits(case: Case) -> _Traits:
    weights, outputs = (
        _with_role(case.inputs, PARAM).values(),
        _with_role(case.run("") or NO_RUN, OUTPUT).values(),
    )
    shapes = tuple(tuple(each.shape) for each in weights), next((tuple(each.shape) for each in outputs), None)
    return _Traits(shapes, tuple(each.digest for each in weights) or None)


def _weight_pairs(old: Case, new: Case) -> dict[str, str]:
    sides = _with_role(old.inputs, PARAM), _with_role(new.inputs, PARAM)
    return _pairs(sides, lambda side, name: _Traits(tuple(sides[side][name].shape), sides[side][name].digest))


def _with_role(run: Run, wanted: str) -> dict[str, Entry]:
    return {name.partition(".")[2]: entry for name, entry in run.tensors.items() if role(name) == wanted}


def _file_pairs(old: Snapshot, new: Snapshot) -> Iterator[dict[str, str]]:
    """Yield old's name for each of new's plain files, and then for the tensors in each."""
    snapshots = old, new
    files = [
        {case.kernel: case.backends[""].tensors for case in each.manifest.cases if "" in case.backends}
        for each in snapshots
    ]

    def traits(side: int, entries: Collection[Entry]) -> _Traits:
        shapes = tuple(tuple(each.shape) for each in entries)
        return _Traits(shapes, next((_sample(snapshots[side], each) for each in entries), None))

    def tensor_pairs(*sides: Mapping[str, Entry]) -> dict[str, str]:
        return _pairs(sides, lambda side, name: traits(side, [sides[side][name]]))

    paired = _pairs(files, lambda side, name: traits(side, files[side][name].values()))
    yield paired
    yield from (tensor_pairs(files[0][was], files[1][now]) for now, was in paired.items())


def _sample(snapshot: Snapshot, entry: Entry) -> bytes | None:
    with suppress(DamagedError):
        array = snapshot.store.array(entry)
        return array.source.read(0, min(array.nbytes, _SAMPLE_BYTES)).tobytes() if array.size else None
    return None


def _pairs(sides: Sequence[Collection[str]], traits: Callable[[int, str], _Traits]) -> dict[str, str]:
    """Return old's name for each of new's that has one. ``traits`` is given a side's number and one of its names."""
    old, new = sides
    own = [[name for name in one if name not in other] for one, other in ((old, new), (new, old))]
    shared = {name: name for name in new if name in old}
    if not all(0 < len(names) <= _MOST_NAMES for names in own):
        return shared
    return shared | _align(*({name: traits(side, name) for name in names} for side, names in enumerate(own)))


def _align(old: dict[str, _Traits], new: dict[str, _Traits]) -> dict[str, str]:
    """Return old's name for each of new's. Equal weights go first, since a safetensors file is sorted by name."""
    counts = Counter(old.values()), Counter(new.values())
    unique = {
        each: name for name, each in old.items() if each.contents and counts[0][each] == counts[1][each] == 1
    }
    pairs = {name: unique[each] for name, each in new.items() if each in unique}
    was, now = (
        [name for name, each in old.items() if each not in unique],
        [name for name in new if name not in pairs],
    )
    shapes = [old[name].shapes for name in was], [new[name].shapes for name in now]
    for first, second, size in _matching_blocks(*shapes):
        pairs.update(zip(now[second : second + size], was[first : first + size], strict=True))
    # A few that agree by chance are no renaming.
    return pairs if 2 * len(pairs) > min(len(old), len(new)) else {}


def _matching_blocks(old: list[Hashable], new: list[Hashable]) -> Sequence[tuple[int, int, int]]:
    """Return each run of equal shapes, as its start in old, its start in new and its length."""
    if old == new:
        return [(0, 0, len(old))]
    if len(old) * len(new) > _MOST_PAIRS:
        return []
    return SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()


def _shortest_maps(pairs: dict[str, str]) -> list[NameMap]:
    """Return few and short maps that give each of new's names the one in old that it is paired with."""
    known = set(pairs.values())

    def result(name: str, maps: list[NameMap]) -> str | None:
        return next((found for found, _ in old_names(name, maps) if found in known), None)

    maps: list[NameMap] = []
    for name in sorted(pairs, key=lambda name: name.count(".")):
        if (result(name, maps) or name) == pairs[name] or len(maps) > _MOST_MAPS:
            continue
        for candidate in (NameMap(*each) for each in _candidates(pairs[name], name) if can_be_typed(*each)):
            tried = [*maps, candidate]
            touched = (each for each in pairs if any(old_names(each, [candidate])))
            if result(name, tried) == pairs[name] and all(
                result(each, tried) in (pairs[each], result(each, maps)) for each in touched
            ):
                maps = tried
                break
    return maps


def _candidates(old: str, new: str) -> Iterator[tuple[str, ...]]:
    """Yield both sides of each map for one pair of names, the most general first."""
    was, now = old.split("."), new.split(".")
    shared = sum(takewhile(bool, map(eq, reversed(was), reversed(now))))
    if shared and shared in (len(was), len(now)):  # One name has a prefix that the other lacks.
        yield tuple(".".join([*parts[:-shared], "*"]) for parts in (was, now))
    shared = min(shared, len(was) - 1, len(now) - 1)
    was, now = was[: len(was) - shared], now[: len(now) - shared]
    if not was[-1].isdigit() and not now[-1].isdigit():
        yield was[-1], now[-1]
    if list(filter(str.isdigit, was)) == list(filter(str.isdigit, now)):
        yield tuple(".".join("*" if part.isdigit() else part for part in parts) for parts in (was, now))
    yield ".".join(was), ".".join(now)
    yield old, new
