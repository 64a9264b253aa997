"""The ``OLD=NEW`` pairs of ``--map``, and the old names that a new name may stand for."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any, NamedTuple

from numdiff.errors import NumdiffError

MAX_MAPS = 10_000
_MOST_EDITS = 10  # Of one name. Every subset of them may be tried.
_SEPARATORS = "./"


@dataclass(frozen=True)
class NameMap:
    """Says that what old calls ``old``, new calls ``new``. Each ``*`` stands for the same text on both sides."""

    old: str
    new: str

    def __post_init__(self) -> None:
        if not self.old or not self.new:
            raise NumdiffError(
                f"the map {str(self)!r} needs a name on each side; '*=module.*' drops a prefix"
            )
        if self.old.count("*") != self.new.count("*"):
            raise NumdiffError(f"the map {str(self)!r} needs as many * on one side as on the other")

    def __str__(self) -> str:
        return f"{self.old}={self.new}"


def read_maps(given: Any) -> tuple[NameMap, ...]:
    """Read "OLD=NEW", a list of such texts, or a dict from old names to new ones."""
    if isinstance(given, Mapping):
        maps = list(_from_table(given))
    else:
        texts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        maps = list(map(_from_text, texts))
    if len(maps) > MAX_MAPS:
        raise NumdiffError(f"there are {len(maps):,} maps, past the limit of {MAX_MAPS:,}")
    return tuple(maps)


def _from_text(text: Any) -> NameMap:
    """Split at the middle ``=``, since names such as ``epoch=3.ckpt`` have one too."""
    if not isinstance(text, str) or text.count("=") % 2 == 0:
        raise NumdiffError(f"a map is one old and one new name, as in 'up_proj=w1', not {text!r}")
    pieces = text.split("=")
    middle = len(pieces) // 2
    return NameMap("=".join(pieces[:middle]).strip(), "=".join(pieces[middle:]).strip())


def can_be_typed(old: str, new: str) -> bool:
    """Return whether "OLD=NEW" is read back as these two names."""
    try:
        return _from_text(f"{old}={new}") == NameMap(old, new)
    except NumdiffError:
        return False


def _from_table(table: Mapping[Any, Any], prefix: str = "") -> Iterator[NameMap]:
    """TOML reads an unquoted ``mlp.up_proj`` as a nested table."""
    for old, new in table.items():
        if isinstance(new, Mapping):
            yield from _from_table(new, f"{prefix}{old}.")
        elif isinstance(old, str) and isinstance(new, str):
            yield NameMap(prefix + old.strip(), new.strip())
        else:
            raise NumdiffError(f"a map gives new's name as text for each of old's, not {new!r} for {old!r}")


class _Edit(NamedTuple):
    """One match of a map in a name."""

    source: NameMap
    spans: list[tuple[int, int, str]]  # The start and end of each piece that changes, and old's text for it.


class MapIndex:
    """Finds the maps that may match a name, so that a list with a map for each tensor is not searched for each."""

    def __init__(self, maps: Sequence[NameMap]) -> None:
        self._maps = maps
        self._globs = [at for at, each in enumerate(maps) if "*" in each.new]
        self._plain: dict[str, list[int]] = defaultdict(list)
        for at, each in enumerate(maps):
            self._plain[each.new].append(at)

    def for_name(self, name: str) -> list[NameMap]:
        """Return the maps with a ``*``, and those that are a run of the name's parts, in their given order."""
        edges = [-1, *(at for at, letter in enumerate(name) if letter in _SEPARATORS), len(name)]
        runs = (name[before + 1 : stop] for before, stop in combinations(edges, 2))
        places = {at for run in runs for at in self._plain.get(run, ())}
        return [self._maps[at] for at in sorted(places.union(self._globs))]


def old_names(name: str, maps: Sequence[NameMap]) -> Iterator[tuple[str, list[NameMap]]]:
    """Yield what old may call a name of new's, with the maps that say so. The likeliest comes first.

    Every map is matched against new's own name, so maps combine and can swap names. A longer one is preferred,
    and then a later one.
    """
    edits = [edit for each in reversed(maps) for edit in _edits(name, each)]
    edits = sorted(edits, key=lambda edit: -len(edit.source.new.replace("*", "")))[:_MOST_EDITS]
    for choice in product((True, False), repeat=len(edits)):
        chosen = [edit for edit, taken in zip(edits, choice, strict=True) if taken]
        if chosen and (edited := _applied(name, chosen)) is not None:
            yield edited, [edit.source for edit in chosen]


def _applied(name: str, edits: list[_Edit]) -> str | None:
    """Return the edited name, or None if two edits overlap."""
    pieces: list[str] = []
    position = 0
    for start, stop, text in sorted(span for edit in edits for span in edit.spans):
        if start < position:
            return None
        pieces += name[position:start], text
        position = stop
    return "".join(pieces) + name[position:]


def _edits(name: str, pair: NameMap) -> Iterator[_Edit]:
    """Yield each match of whole parts of a dotted name.

    A ``*`` takes as little as it can. One that begins or ends new's side takes the rest of the name, unless old's side
    has letters beside it, as in ``*_proj=w*``: those belong to one part of the name.
    """
    pieces, olds = pair.new.split("*"), pair.old.split("*")
    if not all(piece in name for piece in pieces):
        return
    may_begin_inside = pieces[0] or not _is_boundary(olds[0][-1:])
    starts = [0, *(at + 1 for at, letter in enumerate(name) if letter in _SEPARATORS and may_begin_inside)]
    takes_rest = not pieces[-1] and _is_boundary(olds[-1][:1])
    for start in starts:
        if name.startswith(pieces[0], start) and (places := _places(name, pieces, start, takes_rest)):
            changes = zip(places, pieces, olds, strict=True)
            spans = [(at, at + len(new), old) for at, new, old in changes if new != old]
            yield from [_Edit(pair, spans)] * bool(spans)


def _is_boundary(letter: str) -> bool:
    return letter in ("", *_SEPARATORS)


def _places(name: str, pieces: list[str], start: int, takes_rest: bool) -> list[int] | None:
    """Return where each piece of new's side is in the name, or None if one is not there."""

    def ends_a_part(stop: int) -> bool:
        return _is_boundary(name[stop : stop + 1])

    places = [start]
    for number, piece in enumerate(pieces[1:], 1):
        is_last = number == len(pieces) - 1
        at = len(name) if is_last and takes_rest else name.find(piece, places[-1] + len(pieces[number - 1]))
        while is_last and at >= 0 and not ends_a_part(at + len(piece)):
            at = name.find(piece, at + 1)
        if at < 0:
            return None
        places.append(at)
    return places if ends_a_part(places[-1] + len(pieces[-1])) else None
