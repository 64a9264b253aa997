"""Viewing new under old's names, for ``--map``."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from numdiff.errors import NumdiffError
from numdiff.judge.policy.name_map import MapIndex, NameMap, old_names
from numdiff.snapshot.ids import PARAM, join_id
from numdiff.snapshot.manifest import RECORDING, Case, Run, leaf_names, map_runs, runs_of
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.recordings import BUFFER, SETTING, prefix_of, replayed_from

T = TypeVar("T")

# In a recording, a leaf's role and then a module's attribute: ``grad.param.`` and ``weight``.
_ATTRIBUTE = re.compile(rf"((?:\w+\.)?(?:{PARAM}|{BUFFER}|{SETTING})\.)(.+)", re.DOTALL)
_DISPLACED = " (new's)"  # Ends a name of new's that a map gives to something else.


@dataclass(eq=False)
class Renamer:
    """Gives new's modules, files and tensors the names that the maps lead to, where old has those names."""

    old: Snapshot
    new: Snapshot
    maps: MapIndex
    used: set[NameMap] = field(default_factory=set)
    renamed: int = 0  # So many names changed.

    def view(self) -> Snapshot:
        """Return new under old's names. Raises if two of its names would become one."""
        kernels = self._unique({name: self._kernel(name) for name in _leaves(self.new)})
        if replayed_from(self.new) and any(name != target for name, target in kernels.items()):
            raise NumdiffError(
                f"{self.new.location} is a replay, which gives old's inputs only to modules that have old's names: "
                "record it without inputs_from to pair its modules with a map"
            )
        leaves = {
            kernel: self._unique({name: self._leaf(kernel, kernels[kernel], name) for name in names})
            for kernel, names in _leaves(self.new).items()
        }
        if not self.renamed:
            return self.new
        manifest = self.new.manifest
        cases = [self._case(case, kernels[case.kernel], leaves[case.kernel]) for case in manifest.cases]
        return replace(
            self.new, manifest=replace(manifest, cases=cases, kernels=_keyed(manifest.kernels, kernels))
        )

    @cached_property
    def _old_leaves(self) -> dict[str, dict[str, None]]:
        return _leaves(self.old)

    @cached_property
    def _old_spellings(self) -> dict[str, dict[tuple[str, str], str]]:
        """For each of old's kernels, its leaves by each way in which a map may spell them."""
        return {
            kernel: {each: name for name in names for each in self._spellings(kernel, name)}
            for kernel, names in self._old_leaves.items()
        }

    @cached_property
    def _old_attributes(self) -> set[tuple[str, str]]:
        """The spellings of all of old's weights. Where one side fuses a module, they are with another call."""
        return {each for known in self._old_spellings.values() for each in known if each[0]}

    @cached_property
    def _old_kernels(self) -> set[str]:
        """Old's kernels, and the modules that it has weights of without calling them."""
        weights = (name for role, name in self._old_attributes if role == f"{PARAM}.")
        return {*self._old_leaves, *(name.rpartition(".")[0] for name in weights)} - {""}

    def _spellings(self, kernel: str, name: str) -> Iterator[tuple[str, str]]:
        """Yield a leaf's role, and a name that maps are matched against. A weight has its name in the state dict."""
        if self.new.manifest.kind == RECORDING and (found := _ATTRIBUTE.fullmatch(name)):
            yield found[1], prefix_of(kernel) + found[2]
        else:
            yield from dict.fromkeys([("", name), ("", join_id(kernel, name))])

    def _leaf(self, kernel: str, old_kernel: str, name: str) -> str | None:
        known, prefix = (self._old_spellings.get(old_kernel, {}), prefix_of(old_kernel))
        for role, spelt in self._spellings(kernel, name):
            for candidate, maps in old_names(spelt, self.maps.for_name(spelt)):
                if (role, candidate) in known:
                    self.used.update(maps)
                    return known[role, candidate]
                if (role, candidate) in self._old_attributes and candidate.startswith(prefix):
                    self.used.update(maps)
                    return role + candidate.removeprefix(prefix)
        return None

    def _kernel(self, name: str) -> str | None:
        for candidate, maps in old_names(name, self.maps.for_name(name)):
            if candidate in self._old_kernels:
                self.used.update(maps)
                return candidate
        return None

    def _unique(self, targets: Mapping[str, str | None]) -> dict[str, str]:
        """Return the name for each of new's. One that no map changes gives way to one that a map does."""
        sources: dict[str, str] = {}
        for name, target in targets.items():
            if target is not None and sources.setdefault(target, name) != name:
                raise NumdiffError(
                    f"the maps pair old's {target!r} with both {sources[target]!r} and {name!r} in "
                    f"{self.new.location}: make them more specific"
                )
        self.renamed += sum(target != name for target, name in sources.items())
        return {
            name: name + _DISPLACED * (name in sources) if target is None else target
            for name, target in targets.items()
        }

    def _case(self, case: Case, kernel: str, names: Mapping[str, str]) -> Case:
        def renamed(run: Run) -> Run:
            return replace(
                run,
                tensors=_keyed(run.tensors, names),
                values=_keyed(run.values, names),
                unread=_keyed(run.unread, names),
                unread_digests=_keyed(run.unread_digests, names),
                repeats=_keyed(run.repeats, names),
                varying=[names.get(name, name) for name in run.varying],
                tree=_renamed_tree(run.tree, names),
            )

        return map_runs(replace(case, kernel=kernel), renamed)


def with_stored_name(pair: NameMap) -> NameMap:
    """Return a map that was proposed for the view, with the name that new stores."""
    return replace(pair, new=pair.new.removesuffix(_DISPLACED))


def _leaves(snapshot: Snapshot) -> dict[str, dict[str, None]]:
    """Return the names of the leaves in all the cases of each kernel, module or file."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for case in snapshot.manifest.cases:
        found[case.kernel].update(dict.fromkeys(leaf_names(*(run for _, run in runs_of(case)))))
    return dict(found)


def _keyed(items: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    return {names.get(name, name): item for name, item in items.items()}


def _renamed_tree(node: Any, names: Mapping[str, str]) -> Any:
    if isinstance(node, dict):
        return {key: each if key == "keys" else _renamed_tree(each, names) for key, each in node.items()}
    if isinstance(node, list):
        return [_renamed_tree(each, names) for each in node]
    return names.get(node, node) if isinstance(node, str) else node
