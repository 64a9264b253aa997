"""What differs between two records of launched kernels, from their digests and settings alone."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from numdiff.judge.comparison import Difference
from numdiff.snapshot.manifest import KernelLaunch, LaunchedCode
from numdiff.snapshot.settings import value_text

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


@dataclass(frozen=True, slots=True)
class TextChange:
    """Each side is a stored text's name, a list of library kernels, or None where there is nothing."""

    kind: str
    title: str
    old: str | list[str] | None
    new: str | list[str] | None


@dataclass
class Changes:
    phrases: dict[str, list[str]] = field(default_factory=dict)  # By kind.
    launch: list[Difference] = field(default_factory=list)
    texts: list[TextChange] = field(default_factory=list)

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(kind for kind in _TITLES if kind in self.phrases)

    def say(self, kind: str, phrase: str) -> None:
        self.phrases.setdefault(kind, []).append(phrase)


def changes_between(old: LaunchedCode, new: LaunchedCode) -> Changes:
    """A kernel is new or gone only if the other side finished that stage, and could record its kind."""
    changes = Changes()
    olds, news = _by_name(old, new), _by_name(new, old)
    _match_renamed(changes, olds, news)
    for key in {**olds, **news}:
        was, now = olds.get(key, []), news.get(key, [])
        other = new if was else old
        if key[0] == "library":
            continue
        if was and now:
            _both(changes, was, now)
        elif key[0] not in other.gaps and any(each.stage in other.stages for each in was or now):
            _one_side(changes, (was or now)[0], gone=bool(was))
    if old.libraries and new.libraries:
        _libraries(changes, old, new)
    return changes


def _by_name(code: LaunchedCode, other: LaunchedCode) -> dict[tuple[str, str], list[KernelLaunch]]:
    """Without the stages that the other side never came to. The first that it did not finish, it may have begun."""
    reached = {*other.stages, *(each.stage for each in other.kernels)}
    groups: dict[tuple[str, str], list[KernelLaunch]] = {}
    for each in code.kernels:
        if each.stage in reached:
            groups.setdefault((each.kind, each.name), []).append(each)
    return groups


def _match_renamed(
    changes: Changes,
    olds: dict[tuple[str, str], list[KernelLaunch]],
    news: dict[tuple[str, str], list[KernelLaunch]],
) -> None:
    """Where one Triton kernel took another's place, takes both out and compares them."""
    gone, added = (
        [key for key in one if key[0] == "triton" and key not in other]
        for one, other in ((olds, news), (news, olds))
    )
    if len(gone) == len(added) == 1 and olds[gone[0]][0].stage == news[added[0]][0].stage:
        was, now = olds.pop(gone[0]), news.pop(added[0])
        name = f"{now[0].name} (in place of {was[0].name})"
        changes.say("source", name)
        changes.texts.append(TextChange("source", f"source of {name}", was[0].source, now[0].source))
        _configs(changes, now[0].name, was, now)


def _one_side(changes: Changes, kernel: KernelLaunch, *, gone: bool) -> None:
    kind, text = ("source", kernel.source) if kernel.kind == "triton" else ("generated", kernel.generated)
    changes.say(kind, f"{kernel.name} ({'no longer launched' if gone else 'newly launched'})")
    sides = (text, None) if gone else (None, text)
    changes.texts.append(TextChange(kind, f"{_TITLES[kind]} of {kernel.name}", *sides))


def _both(changes: Changes, was: list[KernelLaunch], now: list[KernelLaunch]) -> None:
    name, triton = was[0].name, was[0].kind == "triton"
    edited = _texts(changes, "source", name, [each.source for each in was], [each.source for each in now])
    moved = _configs(changes, name, was, now)
    # PTX follows from the source and the configuration: it is news only when they are the same.
    if not (triton and (edited or moved)):
        generated = [each.generated for each in was], [each.generated for each in now]
        _texts(changes, "generated", name, *generated)


def _texts(changes: Changes, kind: str, name: str, was: list[str | None], now: list[str | None]) -> bool:
    if not any(was) or not any(now):
        return False
    pairs = list(zip_longest(_only(filter(None, was), now), _only(filter(None, now), was)))
    if pairs:
        changes.say(kind, name)
        changes.texts += [TextChange(kind, f"{_TITLES[kind]} of {name}", *pair) for pair in pairs]
    return bool(pairs)


def _only(these: Iterable[str], others: Iterable[str | None]) -> list[str]:
    known = set(others)
    return [each for each in dict.fromkeys(these) if each not in known]


def _configs(changes: Changes, name: str, was: list[KernelLaunch], now: list[KernelLaunch]) -> bool:
    olds, news = _settings(was, now), _settings(now, was)
    # A configuration that was added or dropped is shown against the other side's first.
    distinct = {repr(each): each for pair in _paired(olds, news) for each in _differences(*pair)}
    if found := list(distinct.values()):
        tuned = {setting for each in (*was, *now) for setting in each.tuned}
        by = " (autotuned)" if any(each.path in tuned for each in found) else ""
        summary = (
            _of_graph(found) if was[0].kind == "inductor" else _listed(list(map(_moved, found)), _SETTINGS)
        )
        changes.say("launch", f"{name}{by}: {summary}")
        changes.launch += [Difference(f"{name}.{each.path}", each.old, each.new) for each in found]
    return bool(found)


def _paired(olds: list[str], news: list[str]) -> list[tuple[str, str]]:
    """In the order of their launches."""
    pairs = zip_longest(_only(olds, news), _only(news, olds))
    return [(one or olds[0], other or news[0]) for one, other in pairs]


def _moved(difference: Difference, path: str | None = None) -> str:
    return f"{path or difference.path} {value_text(difference.old)} -> {value_text(difference.new)}"


def _of_graph(found: list[Difference]) -> str:
    """Inductor's paths are KERNEL.SETTING, with names that list every fused operator."""
    kernels = {each.path.rpartition(".")[0] for each in found}
    known = [each for each in found if each.old is not None and each.new is not None] or found
    moves = list(dict.fromkeys(_moved(each, each.path.rpartition(".")[2]) for each in known))
    return f"{_listed(moves, _LISTED)} in {len(kernels):,} kernel{'s' * (len(kernels) > 1)}"


def _settings(these: list[KernelLaunch], others: list[KernelLaunch]) -> list[str]:
    """Only a compiled kernel knows its default options: against one that was not, the shared settings count."""
    if any(each.generated for each in these) == any(each.generated for each in others):
        return [json.dumps(each.config, sort_keys=True) for each in these]
    shared = {setting for each in others for setting in each.config}
    kept = ({key: value for key, value in each.config.items() if key in shared} for each in these)
    return [json.dumps(config, sort_keys=True) for config in kept]


@lru_cache(4096)
def _differences(old: str, new: str) -> list[Difference]:
    """Constants first: the options and the grid tend to follow from them."""
    from deepdiff import DeepDiff

    was, now = json.loads(old), json.loads(new)
    options: dict[str, Any] = {"ignore_private_variables": False, "threshold_to_diff_deeper": 0}
    tree = DeepDiff(was, now, view="tree", zip_ordered_iterables=True, **options)
    paths = {level.path(output_format="list")[0] for levels in tree.values() for level in levels}
    ordered = sorted(paths, key=lambda path: (path == "grid", path))
    return [Difference(path, was.get(path), now.get(path)) for path in ordered]


def _libraries(changes: Changes, old: LaunchedCode, new: LaunchedCode) -> None:
    stages = set(old.stages) & set(new.stages)
    was, now = (
        sorted({each.name for each in code.kernels if each.kind == "library" and each.stage in stages})
        for code in (old, new)
    )
    if was != now:
        gone, added = ([_short(name) for name in _only(*sides)] for sides in ((was, now), (now, was)))
        changes.say("library", f"{_listed(gone, 2) or 'none'} -> {_listed(added, 2) or 'none'}")
        changes.texts.append(TextChange("library", _TITLES["library"], was, now))


def _short(name: str) -> str:
    """A C++ kernel's name can run to a thousand characters. The diff has them whole."""
    name = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name)
    return name if len(name) <= _NAME_LENGTH else f"{name[: _NAME_LENGTH - 3]}..."


def _listed(items: list[str], limit: int, separator: str = ", ") -> str:
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return separator.join(items[:limit]) + more


def sentence_of(changes: Changes, old: LaunchedCode, new: LaunchedCode) -> str:
    if not changes.kinds:
        return _unchanged(old, new)
    parts = []
    for kind in changes.kinds:
        phrases = _listed(changes.phrases[kind], _LISTED, "; " if kind == "launch" else ", ")
        parts.append(f"{_TITLES[kind]}{':' if kind == 'library' else ' of'} {phrases}")
    return "; ".join(parts)


def _unchanged(old: LaunchedCode, new: LaunchedCode) -> str:
    """Names only what both sides recorded."""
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
