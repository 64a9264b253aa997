"""Comparing the code that each side launched: its source, its launch configuration and its generated code."""

import difflib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import zip_longest

from numdiff.errors import DamagedError
from numdiff.judge.results import Comparison, Finding
from numdiff.snapshot.ids import TensorId
from numdiff.snapshot.manifest import NO_RUN, KernelLaunch, LaunchedCode
from numdiff.snapshot.reader import Snapshot, paired_cases
from numdiff.snapshot.settings import Difference, diff_settings
from numdiff.snapshot.storage.code_texts import read_text
from numdiff.text import counted, listed

_TITLES = {
    "source": "source",
    "launch": "launch configuration",
    "generated": "generated code",
    "library": "library kernels",
}
_GAPS = {"triton": ("source", "launch", "generated"), "inductor": ("generated",), "library": ("library",)}
_LISTED = 3
_SETTINGS = 6
_NAME_LENGTH = 80
_MAX_DIFFS = 20
_MAX_LINES = 400  # Of one diff.
_MAX_LINE_LENGTH = 1000
_WINDOW = (
    1000  # Lines of each side that difflib sees, from the first change on: its time is quadratic or worse.
)
_CONTEXT = 3


@dataclass(frozen=True, eq=False)
class CodeChange:
    """Says how one backend's kernels differ between the two sides of one case."""

    kinds: tuple[str, ...]  # Of "source", "launch", "generated" and "library"; empty if none changed.
    sentence: str
    launch: list[Difference]  # Paths are "softmax_fwd.BLOCK".
    recorded: bool  # Some launch, or some failure to record one, is known. If not, there is nothing to tell.
    _texts: list["_TextChange"] = field(repr=False)
    _sides: tuple[Snapshot | None, Snapshot | None] = field(repr=False)  # None: it stores no texts.

    def diffs(self) -> list[tuple[str, list[str]]]:
        """Return a title and a unified diff for each changed text, or a line that says why there is no diff."""
        return _text_diffs(self._texts, *self._sides)


def code_change(comparison: Comparison, finding: Finding) -> CodeChange | None:
    """Return how the code of the finding's run changed, or None unless it was recorded on both sides."""
    return comparison.derived(_change_finder)(finding.origin.leaf(None))


def changed_runs(comparison: Comparison) -> dict[TensorId, CodeChange]:
    """Return every compared run whose code changed, whether it passes or not."""
    if comparison.old is None:
        return {}
    differing = [
        was.run_id(backend)
        for was, now in paired_cases(comparison.old, comparison.new)
        if was and now
        for backend, run in was.backends.items()
        if run.code
        and (other := now.backends.get(backend, NO_RUN).code)
        and run.code.kernels != other.kernels
    ]
    if differing and comparison.only:
        selected = {finding.origin.leaf(None) for finding in comparison.findings}
        differing = [id for id in differing if id in selected]
    find = comparison.derived(_change_finder)
    return {id: change for id in differing if (change := find(id)) and change.kinds}


def _change_finder(comparison: Comparison) -> Callable[[TensorId], CodeChange | None]:
    """Return a function that compares the code of a run, and does so once for each."""
    old, new = comparison.old, comparison.new

    @cache
    def find(id: TensorId) -> CodeChange | None:
        was, now = old and old.run(id).run.code, new.run(id).run.code
        if not was or not now:
            return None
        found, sides = _changes_between(was, now), (old if was.stored else None, new if now.stored else None)
        recorded = any(code.kernels or code.gaps for code in (was, now))
        return CodeChange(found.kinds, _sentence(found, was, now), found.launch, recorded, found.texts, sides)

    return find


# Finding what differs between two records of launches, from their digests and settings alone.


@dataclass(frozen=True, slots=True)
class _TextChange:
    """A text that differs. Each side is a stored text's name, a list of library kernels, or None if it has nothing."""

    kind: str
    title: str
    old: str | list[str] | None
    new: str | list[str] | None


@dataclass
class _Changes:
    phrases: dict[str, list[str]] = field(default_factory=dict)  # By kind.
    launch: list[Difference] = field(default_factory=list)
    texts: list[_TextChange] = field(default_factory=list)

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(kind for kind in _TITLES if kind in self.phrases)

    def say(self, kind: str, phrase: str) -> None:
        self.phrases.setdefault(kind, []).append(phrase)


def _changes_between(old: LaunchedCode, new: LaunchedCode) -> _Changes:
    """Compare two records of launches. A kernel is new or gone only if the other side could have recorded it."""
    changes = _Changes()
    olds, news = _by_name(old, new), _by_name(new, old)
    _match_renamed(changes, olds, news)
    for key in {**olds, **news}:
        was, now = olds.get(key, []), news.get(key, [])
        other = new if was else old
        if key[0] == "library":
            continue
        if was and now:
            _compare_kernel(changes, was, now)
        elif key[0] not in other.gaps and any(each.stage in other.stages for each in was or now):
            _note_one_sided(changes, (was or now)[0], gone=bool(was))
    if old.libraries and new.libraries:
        _compare_libraries(changes, old, new)
    return changes


def _by_name(code: LaunchedCode, other: LaunchedCode) -> dict[tuple[str, str], list[KernelLaunch]]:
    """Group the launches by kind and name, without those of the stages that the other side never began."""
    reached = {*other.stages, *(each.stage for each in other.kernels)}
    groups: dict[tuple[str, str], list[KernelLaunch]] = {}
    for each in code.kernels:
        if each.stage in reached:
            groups.setdefault((each.kind, each.name), []).append(each)
    return groups


def _match_renamed(
    changes: _Changes,
    olds: dict[tuple[str, str], list[KernelLaunch]],
    news: dict[tuple[str, str], list[KernelLaunch]],
) -> None:
    """If one Triton kernel took another's place, remove both from the dicts and compare them."""
    gone, added = (
        [key for key in one if key[0] == "triton" and key not in other]
        for one, other in ((olds, news), (news, olds))
    )
    if len(gone) == len(added) == 1 and olds[gone[0]][0].stage == news[added[0]][0].stage:
        was, now = olds.pop(gone[0]), news.pop(added[0])
        name = f"{now[0].name} (in place of {was[0].name})"
        changes.say("source", name)
        changes.texts.append(_TextChange("source", f"source of {name}", was[0].source, now[0].source))
        _compare_configs(changes, now[0].name, was, now)


def _note_one_sided(changes: _Changes, kernel: KernelLaunch, *, gone: bool) -> None:
    kind, text = ("source", kernel.source) if kernel.kind == "triton" else ("generated", kernel.generated)
    changes.say(kind, f"{kernel.name} ({'no longer launched' if gone else 'newly launched'})")
    sides = (text, None) if gone else (None, text)
    changes.texts.append(_TextChange(kind, f"{_TITLES[kind]} of {kernel.name}", *sides))


def _compare_kernel(changes: _Changes, was: list[KernelLaunch], now: list[KernelLaunch]) -> None:
    name, triton = was[0].name, was[0].kind == "triton"
    edited = _compare_texts(
        changes, "source", name, [each.source for each in was], [each.source for each in now]
    )
    moved = _compare_configs(changes, name, was, now)
    # PTX follows from the source and the configuration: it is news only when they are the same.
    if not (triton and (edited or moved)):
        generated = [each.generated for each in was], [each.generated for each in now]
        _compare_texts(changes, "generated", name, *generated)


def _compare_texts(
    changes: _Changes, kind: str, name: str, was: list[str | None], now: list[str | None]
) -> bool:
    if not any(was) or not any(now):
        return False
    pairs = list(zip_longest(_without(filter(None, was), now), _without(filter(None, now), was)))
    if pairs:
        changes.say(kind, name)
        changes.texts += [_TextChange(kind, f"{_TITLES[kind]} of {name}", *pair) for pair in pairs]
    return bool(pairs)


def _without(these: Iterable[str], others: Iterable[str | None]) -> list[str]:
    known = set(others)
    return [each for each in dict.fromkeys(these) if each not in known]


def _compare_configs(changes: _Changes, name: str, was: list[KernelLaunch], now: list[KernelLaunch]) -> bool:
    olds, news = _settings(was, now), _settings(now, was)
    # A configuration that was added or dropped is shown against the other side's first.
    distinct = {repr(each): each for pair in _paired(olds, news) for each in _differences(*pair)}
    if found := list(distinct.values()):
        tuned = {setting for each in (*was, *now) for setting in each.tuned}
        by = " (autotuned)" if any(each.path in tuned for each in found) else ""
        summary = (
            _summarise_graph(found) if was[0].kind == "inductor" else listed(list(map(str, found)), _SETTINGS)
        )
        changes.say("launch", f"{name}{by}: {summary}")
        changes.launch += [Difference(f"{name}.{each.path}", each.old, each.new) for each in found]
    return bool(found)


def _paired(olds: list[str], news: list[str]) -> list[tuple[str, str]]:
    """Pair the configurations that only one side has, in the order of their launches."""
    pairs = zip_longest(_without(olds, news), _without(news, olds))
    return [(one or olds[0], other or news[0]) for one, other in pairs]


def _summarise_graph(found: list[Difference]) -> str:
    """Summarise changed settings without Inductor's kernel names, which list every fused operator."""
    kernels = {each.path.rpartition(".")[0] for each in found}
    known = [each for each in found if each.old is not None and each.new is not None] or found
    moves = list(dict.fromkeys(str(replace(each, path=each.path.rpartition(".")[2])) for each in known))
    return f"{listed(moves, _LISTED)} in {counted(len(kernels), 'kernel')}"


def _settings(these: list[KernelLaunch], others: list[KernelLaunch]) -> list[str]:
    """Return the configurations as JSON. If only one side was compiled, and so knows its defaults, use shared
    settings.
    """
    if any(each.generated for each in these) == any(each.generated for each in others):
        return [json.dumps(each.config, sort_keys=True) for each in these]
    shared = {setting for each in others for setting in each.config}
    kept = ({key: value for key, value in each.config.items() if key in shared} for each in these)
    return [json.dumps(config, sort_keys=True) for config in kept]


@lru_cache(4096)
def _differences(old: str, new: str) -> list[Difference]:
    """Compare two launch configurations that are given as JSON. The grid comes last, as it follows from the rest."""
    return sorted(
        diff_settings(json.loads(old), json.loads(new)), key=lambda each: (each.path == "grid", each.path)
    )


def _compare_libraries(changes: _Changes, old: LaunchedCode, new: LaunchedCode) -> None:
    stages = set(old.stages) & set(new.stages)
    was, now = (
        sorted({each.name for each in code.kernels if each.kind == "library" and each.stage in stages})
        for code in (old, new)
    )
    if was != now:
        gone, added = ([_short_name(name) for name in _without(*sides)] for sides in ((was, now), (now, was)))
        changes.say("library", f"{listed(gone, 2) or 'none'} -> {listed(added, 2) or 'none'}")
        changes.texts.append(_TextChange("library", _TITLES["library"], was, now))


def _short_name(name: str) -> str:
    """Shorten a C++ kernel's name, which can run to a thousand characters. The diff has it whole."""
    name = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name)
    return name if len(name) <= _NAME_LENGTH else f"{name[: _NAME_LENGTH - 3]}..."


def _sentence(changes: _Changes, old: LaunchedCode, new: LaunchedCode) -> str:
    if not changes.kinds:
        return _unchanged(old, new)
    parts = []
    for kind in changes.kinds:
        phrases = listed(changes.phrases[kind], _LISTED, "; " if kind == "launch" else ", ")
        parts.append(f"{_TITLES[kind]}{':' if kind == 'library' else ' of'} {phrases}")
    return "; ".join(parts)


def _unchanged(old: LaunchedCode, new: LaunchedCode) -> str:
    """Return a sentence that says what did not change. It names only what both sides recorded."""
    sides = [[each for each in code.kernels if each.kind != "library"] for code in (old, new)]
    seen = {
        "source": all(any(each.source for each in side) for side in sides),
        "launch": all(any(each.config for each in side) for side in sides),
        "generated": all(any(each.generated for each in side) for side in sides),
        "library": old.libraries and new.libraries,
    }
    gaps = {**old.gaps, **new.gaps}
    same = [
        _TITLES[kind] for kind in seen if seen[kind] and not any(kind in _GAPS.get(gap, ()) for gap in gaps)
    ]
    if len(same) > 1:
        text = f"none of {', '.join(same[:-1])} or {same[-1]} changed"
    elif same:
        text = f"the {same[0]} did not change"
    elif gaps or any(sides) or not (old.stages and new.stages):
        text = "no kernel was recorded on both sides"
    else:
        text = "no Triton or Inductor kernel ran, and library kernels are recorded only on a GPU"
    if same and old.stages != new.stages:
        text += ", as far as both sides ran"
    return "; ".join([text, *gaps.values()])


# Making unified diffs of stored texts, bounded in time and length.


def _text_diffs(
    changes: list[_TextChange], old: Snapshot | None, new: Snapshot | None
) -> list[tuple[str, list[str]]]:
    """Return the diff of each changed text. A snapshot is None if it stores no texts."""
    diffs = []
    for change in changes[:_MAX_DIFFS]:
        try:
            lines = _diff(_lines(change.old, old, "old"), _lines(change.new, new, "new"))
        except DamagedError as error:
            lines = [f"no diff: {error}"]
        diffs.append((change.title, lines))
    if len(changes) > _MAX_DIFFS:
        diffs.append(("more", [f"{len(changes) - _MAX_DIFFS:,} more texts differ"]))
    return diffs


def _lines(text: str | list[str] | None, snapshot: Snapshot | None, side: str) -> list[str]:
    if not isinstance(text, str):
        return text or []
    if snapshot is None:
        raise DamagedError(f"{side} was captured with --no-code")
    return read_text(snapshot.folder, text).splitlines()


def _diff(old: list[str], new: list[str]) -> list[str]:
    first = next(
        (index for index, (one, other) in enumerate(zip(old, new, strict=False)) if one != other),
        min(len(old), len(new)),
    )
    start = max(first - _CONTEXT, 0)
    end = start + _WINDOW
    lines = list(difflib.unified_diff(old[start:end], new[start:end], "old", "new", n=_CONTEXT, lineterm=""))
    shown = [_renumber(line, start)[:_MAX_LINE_LENGTH] for line in lines[:_MAX_LINES]]
    if len(lines) > _MAX_LINES or old[end:] != new[end:]:
        shown.append("... cut here: the whole texts are in each snapshot's code folder")
    return shown


def _renumber(line: str, start: int) -> str:
    if not line.startswith("@@"):
        return line
    return re.sub(r"(?<=[-+])\d+", lambda found: str(int(found[0]) + start), line)
