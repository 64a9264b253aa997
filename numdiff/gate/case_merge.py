"""Merging chosen results of a newer capture into one case of a baseline. Nothing is read or written here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import Any

from numdiff.errors import NumdiffError
from numdiff.snapshot.ids import TensorId, follows_upstream, is_upstream, is_weight
from numdiff.snapshot.manifest import NO_RUN, Case, Run, leaf_names, with_parts_and_repeats

LeafKey = tuple[str, str | None]  # A backend, and one of its results or None for its run as a whole.
Removable = Callable[[Case, str, str | None], bool]  # Whether a backend, or a leaf, may go if new lacks it.


@dataclass
class MergedCase:
    """A case after an accept. Its entries are the very objects of the two manifests, which tells where their bytes
    are.
    """

    case: Case | None
    changed: list[LeafKey] = field(default_factory=list)
    kept: list[LeafKey] = field(default_factory=list)  # Chosen, but new was not asked for them.
    whole: bool = False  # It holds nothing that new does not.
    new_inputs: bool = False
    new_references: set[str] = field(default_factory=set)


def merge_case(old: Case | None, new: Case | None, only: Sequence[str], removable: Removable) -> MergedCase:
    """Return old's case with the results of new that ``only`` picks."""
    case = old or new
    assert case is not None
    olds, news = (side.backends if side else {} for side in (old, new))
    merged, runs = MergedCase(old), {}
    taken: set[LeafKey] = set()
    for backend in {**olds, **news}:
        was, now = olds.get(backend), news.get(backend)
        chosen = _chosen(case, backend, was, now, only)
        kept = [name for name in chosen if _lacks(now, name) and not removable(case, backend, name)]
        names = list(filterfalse(set(kept).__contains__, chosen))
        _refuse_crash(case.run_id(backend), was, now, names)
        merged.kept += [(backend, name) for name in kept]
        merged.changed += [
            (backend, name) for name in names if leaf_state(was, name) != leaf_state(now, name)
        ]
        taken.update((backend, name) for name in names)
        runs[backend] = _merged_run(was, now, names)
    backends = {backend: run for backend, run in runs.items() if run is not None}
    held: list[LeafKey] = [(backend, name) for backend, run in backends.items() for name in leaf_names(run)]
    held += [(backend, None) for backend, run in backends.items() if not leaf_names(run)]
    left = [leaf for leaf in held if leaf not in taken]
    merged.whole = not left
    if not taken or not backends or new is None:
        merged.case = replace(case, backends=backends) if backends else None
    elif old is None:
        merged.case = replace(new, backends=backends, trace=None)
    else:
        merged.case = _on_right_inputs(merged, replace(old, backends=backends), new, taken, left)
    return merged if merged.changed else replace(merged, case=old)


def leaf_state(run: Run | None, name: str | None) -> Any:
    """Return a value that is equal for two runs if swapping this result between them changes nothing that is
    judged.
    """
    if run is None or name is None:
        return run and (run.failure and run.failure.stage, run.skipped is None)
    if name in run.tensors:
        entry = run.tensors[name]
        return (
            [each.digest for each in with_parts_and_repeats(entry)],
            entry.full_shape,
            entry.unwritten,
            name in run.varying,
        )
    if name in run.values:
        return repr(run.values[name]), name in run.varying
    return (run.unread[name], run.unread_digests.get(name)) if name in run.unread else None


def _chosen(
    case: Case, backend: str, was: Run | None, now: Run | None, only: Sequence[str]
) -> list[str | None]:
    """Return the names of the chosen results. None stands for the run itself, which is chosen when all of them are."""
    id = case.run_id(backend)
    names = leaf_names(was or NO_RUN, now or NO_RUN)
    chosen: list[str | None] = [name for name in names if id.is_selected(only, [name])]
    return [*chosen, None] if len(chosen) == len(names) and id.is_selected(only, names) else chosen


def _lacks(run: Run | None, name: str | None) -> bool:
    return leaf_state(run, name) is None


def _refuse_crash(id: TensorId, was: Run | None, now: Run | None, names: list[str | None]) -> None:
    """Raise if a crash would be accepted, since the run would be uncovered from then on."""
    lost = any(
        leaf_state(was, name) != leaf_state(now, name) and (name is None or _lacks(now, name))
        for name in names
    )
    if now is not None and now.failure is not None and lost:
        raise NumdiffError(
            f"{id}: {now.failure.describe('new').splitlines()[0]}. "
            "A crash cannot be accepted: fix it, waive it, or leave it out with --only"
        )


def _merged_run(was: Run | None, now: Run | None, names: list[str | None]) -> Run | None:
    if not names:
        return was
    old, new, chosen = was or NO_RUN, now or NO_RUN, set(names)
    if None in chosen and chosen.issuperset(leaf_names(old)):
        return now
    run = with_leaves(old if was else new, old, new, chosen)
    same_names = set(leaf_names(run)) == set(leaf_names(old))
    return replace(run, tree=old.tree if same_names else None, interpreted=old.interpreted or new.interpreted)


def with_leaves(base: Run, old: Run, new: Run, names: set[Any]) -> Run:
    """Return ``base`` with new's results of these names, and old's other results."""

    def mixed(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
        sources = ((name, second if name in names else first) for name in {**first, **second})
        return {name: source[name] for name, source in sources if name in source}

    return replace(
        base,
        tensors=mixed(old.tensors, new.tensors),
        values=mixed(old.values, new.values),
        repeats=mixed(old.repeats, new.repeats),
        unread=mixed(old.unread, new.unread),
        unread_digests=mixed(old.unread_digests, new.unread_digests),
        varying=list(mixed(dict.fromkeys(old.varying), dict.fromkeys(new.varying))),
    )


def _on_right_inputs(
    merged: MergedCase, case: Case, new: Case, taken: set[LeafKey], left: list[LeafKey]
) -> Case:
    """Give the case the inputs that its results came from, or raise if they came from different ones."""
    differing = list(_differing_inputs(case, new))
    forward = [name for name in differing if not is_upstream(name)]
    upstream = differing if any(follows_upstream(name or "") for _, name in taken) else []
    stale = left if forward else [leaf for leaf in left if upstream and follows_upstream(leaf[1] or "")]
    if stale:
        backend, name = stale[0]
        raise NumdiffError(
            f"{case.id}: the input {(forward or upstream)[0]} differs in new, but {case.run_id(backend).leaf(name)} "
            "would stay, made from the old one. Capture again with --inputs-from, or accept the whole case"
        )
    if forward:
        merged.changed = list(dict.fromkeys([*merged.changed, *sorted(taken, key=repr)]))
        merged.new_inputs, merged.new_references = True, set(leaf_names(new.reference or NO_RUN))
        return replace(case, inputs=new.inputs, reference=new.reference, device=new.device, trace=None)
    added = {name for name in leaf_names(new.inputs) if is_weight(name) and _lacks(case.inputs, name)}
    return replace(
        case,
        inputs=with_leaves(case.inputs, case.inputs, new.inputs, {*upstream, *added}),
        reference=_reference(merged, case, new, taken, new_upstream=bool(upstream)),
        device=new.device if merged.whole else case.device,
    )


def _differing_inputs(old: Case, new: Case) -> Iterator[str]:
    """Yield the inputs that differ. Parameters may come and go with a backend that is a module."""
    for name in leaf_names(old.inputs, new.inputs):
        was, now = leaf_state(old.inputs, name), leaf_state(new.inputs, name)
        if name in old.inputs.unread and name not in old.inputs.unread_digests:  # Only its kind was stored.
            was, now = old.inputs.unread[name], new.inputs.unread.get(name)
        if was != now and (not is_weight(name) or (was is not None and now is not None)):
            yield name


def _reference(
    merged: MergedCase, case: Case, new: Case, taken: set[LeafKey], *, new_upstream: bool
) -> Run | None:
    """Return the case's reference. The first stays until every backend has moved on, as then the function may be
    new.
    """
    was, now = case.reference or NO_RUN, new.reference or NO_RUN
    names = set()
    for name in {name for _, name in taken if name is not None}:
        holders = [backend for backend, run in case.backends.items() if not _lacks(run, name)]
        moved = any((backend, name) in taken for backend in holders) and all(
            leaf_state(case.backends[backend], name) == leaf_state(new.backends.get(backend), name)
            for backend in holders
        )
        void = not holders or (new_upstream and follows_upstream(name))
        if leaf_state(was, name) != leaf_state(now, name) and (
            void
            or (
                not _lacks(now, name)
                and (moved or _lacks(was, name))
                and not _lacks_only_noise(was, now, name)
            )
        ):
            names.add(name)
    merged.new_references = {name for name in names if not _lacks(was, name)}
    return with_leaves(was if leaf_names(was) else now, was, now, names) if names else case.reference


def _lacks_only_noise(was: Run, now: Run, name: str) -> bool:
    """Return whether the newer reference is the older one without its measured noise."""
    old, new = was.tensors.get(name), now.tensors.get(name)
    return bool(old and new and old.digest == new.digest and old.noise and not new.noise)
