"""Which ids a user's globs pick."""

from collections.abc import Iterable, Iterator, Sequence

from numdiff.errors import NumdiffError
from numdiff.rule import glob_matches
from numdiff.snapshot.ids import join_id
from numdiff.snapshot.manifest import Case, Run
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import RECORDING

_SUGGESTED_FROM = 2000  # Ids searched for the nearest to a glob that matches none.


def id_matches(pattern: str, id: str) -> bool:
    """A pattern without wildcards also picks all that lies below it: a kernel, a case or a backend."""
    if "*" in pattern or "?" in pattern:
        return glob_matches(pattern, id)
    return id == pattern or id.startswith(pattern.removesuffix("/") + "/")


def selects(patterns: Sequence[str], ids: Iterable[str]) -> bool:
    """Whether any of the ids is picked. No patterns pick everything."""
    return not patterns or any(id_matches(pattern, id) for id in ids for pattern in patterns)


def leaf_names(run: Run) -> list[str]:
    return [*run.tensors, *run.values, *run.unread]


def ids_below(case: Case) -> Iterator[str]:
    """The ids of the case, of its backends and of their results."""
    case_id = case.id
    yield case_id
    for backend, run in case.backends.items():
        yield join_id(case_id, backend)
        for name in leaf_names(run):
            yield join_id(case_id, backend, name)


def judged_runs(snapshot: Snapshot, case: Case) -> list[tuple[str, Run]]:
    """The runs whose leaves can have findings. In a recording, one module's inputs are another's results."""
    inputs = [("inputs", case.inputs)] if snapshot.manifest.kind == RECORDING else []
    return [*inputs, *case.backends.items()]


def _all_ids(snapshot: Snapshot) -> Iterator[str]:
    for case in snapshot.manifest.cases:
        if snapshot.manifest.kind == RECORDING:
            yield from (join_id(case.id, "inputs", name) for name in leaf_names(case.inputs))
        yield from ids_below(case)


def require_matches(patterns: Sequence[str], snapshots: Sequence[Snapshot]) -> None:
    """A mistyped filter would narrow a comparison unseen, so each must pick something."""
    if not patterns:
        return
    ids = [id for snapshot in snapshots for id in _all_ids(snapshot)]
    for pattern in patterns:
        if not selects([pattern], ids):
            raise no_match(pattern, ids)


def no_match(pattern: str, ids: Sequence[str]) -> NumdiffError:
    from difflib import get_close_matches

    said, word = f"{pattern!r} matches no id", pattern.strip("*/")
    if word and any(word in id for id in ids):
        return NumdiffError(f"{said}: a glob must match the whole id, so try {f'*{word}*'!r}")
    parts = {part for id in ids[:_SUGGESTED_FROM] for part in (id, *id.split("/"))}
    for nearest in get_close_matches(word, parts, n=1):
        return NumdiffError(f"{said}: did you mean {pattern.replace(word, nearest)!r}?")
    return NumdiffError(f"{said}; ids look like {ids[-1]!r}" if ids else f"{said}: there are none")
