"""Dumps from the debug printer of Inductor and AOTInductor: one case for each argument of each kernel.

A kernel that is launched many times leaves its files under one name, and only the numbers of its buffers say when
each was used. So a case is a kernel with one argument, and the cases are put in the order of the data flow.
"""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from numdiff.errors import DamagedError
from numdiff.formats.contents import ArrayStore, claim, dotted, put_unread
from numdiff.formats.registry import read_contents
from numdiff.snapshot.integrity import digest
from numdiff.snapshot.manifest import NO_NUMBERS, Case, Entry, Run, Unread
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.folder import Folder

BEFORE, AFTER = "before_launch", "after_launch"

# torch 2.13 leaves out the separator after ``aoti_torch``. A copy to Windows loses the colon of ``cuda:0``.
_NAME = re.compile(
    r"(?P<above>(?:.*?/)??)(?:tmp/)?(?:jit_inductor/|aoti_torch/?)?(?P<phase>before_launch|after_launch)_"
    r"(?P<rest>[^/]+?_[^/]+?)(?:_(?:cpu|cuda|xpu|mps|mtia|npu|hpu)(?:(?:%3A|\D)?\d+)?)?\.pt",
    re.DOTALL,
)
_GENERATED = re.compile(r"((?:triton_[a-z]{3}|cpp)_fused(?:_\w*?)??_\d+)_(.+)", re.DOTALL)
_USUAL_ARGUMENT = re.compile(
    r"(.+?)_((?:\w+\()?(?:buf\d+|arg\d+_\d+|primals_\d+|tangents_\d+)\)?)", re.DOTALL
)
_BUFFER = re.compile(r"(?:\w+\()?buf(\d{1,9})\)?")
_SCRATCH = re.compile(r"(workspace|semaphores)(_\w+)?")
_SERIAL = re.compile(r"_(\d{1,9})\Z")

_MAY_BE_UNWRITTEN = (
    "it may be uninitialised, or an input that is updated in place: it is judged after the launch"
)
_DIFFERS = "it differs, but " + _MAY_BE_UNWRITTEN
_DIFFERS_UNJUDGED = (
    "it may be uninitialised, but it is an earlier result on one side, or has no dump after the launch"
)


@dataclass
class _Use:
    """One argument of one kernel."""

    kernel: str
    argument: str
    path: str
    run: Run = field(default_factory=Run)
    digests: dict[str, str] = field(default_factory=dict)  # By phase.

    @property
    def buffer(self) -> int | None:
        found = _BUFFER.fullmatch(self.argument)
        return int(found[1]) if found else None

    @property
    def changed(self) -> bool:
        return len(set(self.digests.values())) > 1

    @property
    def only_reads(self) -> bool:
        """The Python wrapper dumps no ``out=`` argument."""
        return self.kernel.startswith(("extern_kernels.", "torch.ops."))


def is_dump(path: str) -> bool:
    return "_launch_" in path and _NAME.fullmatch(path) is not None


def read_dumps(folder: Folder, kinds: Mapping[str, str], store: ArrayStore) -> Iterator[tuple[Case, str]]:
    """Each case with one of its files, in the order of execution."""
    names = {path: parts for path in kinds if (parts := _NAME.fullmatch(path))}
    kernels = {found[0] for parts in names.values() if (found := _split(parts["rest"]))}
    dumps: dict[str, dict[str, _Use]] = defaultdict(dict)
    owners: dict[str, str] = {}
    for path, parts in sorted(names.items(), key=lambda item: item[1]["phase"] == AFTER):
        above, rest, phase = parts["above"], parts["rest"], parts["phase"]
        use = dumps[above].setdefault(rest, _Use(*(_split(rest) or _guess(rest, kernels)), path))
        claim(owners, f"{above}{use.kernel}/{use.argument}/{phase}", path, folder)
        store.add(use.run, path, read_contents(folder, path, kinds[path]), partial(dotted, phase))
        if phase in use.run.tensors and (content := _digest(use.run.tensors[phase], store)):
            use.digests[phase] = content
    for above in sorted(dumps):
        latest: dict[str, str | None] = {}
        for use in _in_order(list(dumps[above].values())):
            case = Case(above + use.kernel, use.argument, backends={"": use.run})
            _withhold(use, latest.get(use.argument), case.id, store)
            latest[use.argument] = use.digests.get(AFTER)
            yield case, use.path


def _split(rest: str) -> tuple[str, str] | None:
    found = _GENERATED.fullmatch(rest) or _USUAL_ARGUMENT.fullmatch(rest)
    return (found[1], found[2]) if found else None


def _guess(rest: str, kernels: set[str]) -> tuple[str, str]:
    """A named weight of a kernel that Inductor did not name: both hold underscores."""
    cuts = [found.start() for found in re.finditer("_", rest)]
    cut = next((cut for cut in reversed(cuts) if rest[:cut] in kernels), cuts[-1])
    return rest[:cut], rest[cut + 1 :]


def _digest(entry: Entry, store: ArrayStore) -> str | None:
    try:
        return digest(store.array(entry))
    except DamagedError:
        return None


def _withhold(use: _Use, written: str | None, case_id: str, store: ArrayStore) -> None:
    """Before a launch, a buffer counts only if it is what an earlier launch left under that name."""
    for phase in use.digests:
        if _SCRATCH.fullmatch(use.argument):
            del use.run.tensors[phase]
            put_unread(use.run, phase, Unread("it is the kernel's scratch memory", NO_NUMBERS))
        elif phase == BEFORE and use.buffer is not None and use.digests[phase] != written:
            store.withheld[case_id] = replace(use.run.tensors.pop(phase), digest=use.digests[phase])
            put_unread(
                use.run, phase, Unread(_MAY_BE_UNWRITTEN, NO_NUMBERS if AFTER in use.digests else None)
            )


def settle_withheld(old: Snapshot, new: Snapshot) -> None:
    """With both sides at hand: a withheld buffer that is the same in both is compared, and any other says so."""
    stores = cast(list[ArrayStore], [old.store, new.store])
    runs = [{case.id: case.backends.get("", Run()) for case in side.manifest.cases} for side in (old, new)]
    for case_id in {*stores[0].withheld, *stores[1].withheld} & runs[0].keys() & runs[1].keys():
        found = [
            (each[case_id], entry, entry.digest or _digest(entry, store))
            for store, each in zip(stores, runs, strict=True)
            if (entry := store.withheld.get(case_id) or each[case_id].tensors.get(BEFORE))
        ]
        digests = [each for _, _, each in found if each]
        # What a launch leaves is judged, so what it started from matters only if it is known to be a result.
        harmless = all(run.unread_digests.get(BEFORE) == NO_NUMBERS for run, _, _ in found)
        for run, entry, content in found if len(digests) == 2 else ():
            unread = Unread(_DIFFERS, NO_NUMBERS) if harmless else Unread(_DIFFERS_UNJUDGED, content)
            _settle(run, entry, None if digests[0] == digests[1] else unread)


def _settle(run: Run, entry: Entry, unread: Unread | None) -> None:
    later = {name: each for name, each in run.tensors.items() if name != BEFORE}
    run.tensors.clear()
    run.tensors.update(later if unread else {BEFORE: entry, **later})
    run.unread.pop(BEFORE, None)
    run.unread_digests.pop(BEFORE, None)
    if unread:
        put_unread(run, BEFORE, unread)


def _in_order(uses: list[_Use]) -> list[_Use]:
    """The graph's inputs, then the buffers by number, each with its writer first; forward before backward."""
    buffers: dict[str, list[int]] = defaultdict(list)
    for use in uses:
        if use.buffer is not None:
            buffers[use.kernel].append(use.buffer)
    for numbers in buffers.values():
        numbers.sort()
    backward = _backward(uses)
    mutated = {use.argument for use in uses if use.changed}
    writes = {(use.kernel, use.buffer) for use in uses if use.changed}
    left = {(use.argument, use.digests.get(AFTER)) for use in uses if use.changed}

    def key(use: _Use) -> tuple[object, ...]:
        numbers, place = buffers.get(use.kernel, []), use.buffer
        if place is None and use.argument in mutated:  # A cache or a running mean is a result too.
            place = numbers[-1] if numbers else _place_by_serial(use.kernel, buffers)
        later = bisect_right(numbers, -1 if place is None else place)
        following = numbers[later] if later < len(numbers) else math.inf
        # A reader's own result is the next buffer. A writer has none, or one from a later launch.
        rank = (
            not use.changed,
            use.only_reads,
            (use.argument, use.digests.get(BEFORE)) in left,
            -following,
        )
        when = (
            (-1, following, (use.kernel, following) not in writes)
            if place is None
            else (place, use.buffer is None, *rank)
        )
        return id(use) in backward, when, _serial(use.kernel), use.kernel, use.argument

    return sorted(uses, key=key)


def _serial(kernel: str) -> float:
    found = _SERIAL.search(kernel)
    return int(found[1]) if found else math.inf


def _place_by_serial(kernel: str, buffers: Mapping[str, list[int]]) -> int:
    """After the first launches of the kernels that were generated before it."""
    serial = _serial(kernel)
    return max((numbers[0] for other, numbers in buffers.items() if _serial(other) < serial), default=-1)


def _backward(uses: list[_Use]) -> set[int]:
    """The ``id`` of each use in a backward graph, whose buffers are numbered from 0 again.

    It starts from the upstream gradients, and spreads through shared buffers and generated kernels.
    """
    groups: dict[object, list[_Use]] = defaultdict(list)
    for use in uses:
        for link in _links(use):
            groups[link].append(use)
    pending = [use for use in uses if "_backward_" in use.kernel or use.argument.startswith("tangents_")]
    if (
        pending
    ):  # The other inputs that only a backward graph has are named after the operators that made them.
        pending += [
            use for use in uses if not re.match(r"buf\d|primals_|arg\d|_|workspace|semaph", use.argument)
        ]
    found = {id(use) for use in pending}
    while pending:
        for link in _links(pending.pop()):
            fresh = [use for use in groups.pop(link, ()) if id(use) not in found]
            found.update(map(id, fresh))
            pending += fresh
    return found


def _links(use: _Use) -> list[object]:
    links: list[object] = [use.kernel] if "_fused" in use.kernel else []
    return links + (
        [(use.argument, use.digests[AFTER])] if use.buffer is not None and AFTER in use.digests else []
    )
