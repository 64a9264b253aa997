"""What ``check`` runs: a baseline's cases, backends and passes, in the present environment."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from numdiff.capture.plan.catalogue import is_built_in
from numdiff.capture.plan.replay import case_slot, options_of
from numdiff.capture.protocol import CaptureOptions, CapturePlan, Choice, Held
from numdiff.errors import NumdiffError
from numdiff.formats.opening import open_snapshot
from numdiff.judge.runs import Place
from numdiff.judge.selection import leaf_names, require_matches, selects
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, OUTPUT, FileNames, role
from numdiff.snapshot.manifest import MANIFEST, Case, Run
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.serde import RecordError, from_json
from numdiff.snapshot.storage.urls import Url, display_location, parse_location

HOME = Path(".numdiff")

_LISTED = 3


def is_absent(location: str) -> bool:
    """Whether no baseline was ever made there."""
    place = parse_location(location)
    if isinstance(place, Url):
        return _is_empty(place)
    if not location:
        return False
    path = place.expanduser()
    return not os.path.lexists(path) or (os.path.isdir(path) and set(os.listdir(path)) <= {".gitkeep"})


def _is_empty(url: Url) -> bool:
    from numdiff.snapshot.storage.remote import RemoteFolder

    folder = RemoteFolder(url)
    return not (folder.exists(MANIFEST) or folder.exists("") or any(folder.files()))


def open_baseline(location: str) -> Snapshot:
    baseline = open_snapshot(location)
    if baseline.manifest.kind != "capture":
        raise NumdiffError(
            f"{location} was not made by 'numdiff capture', so it cannot be run: use 'numdiff compare'"
        )
    if baseline.incomplete or not baseline.manifest.cases:
        raise NumdiffError(baseline.incomplete or f"{location} holds no cases")
    return baseline


def check_request(
    baseline: Snapshot, targets: Sequence[str], *, only: Sequence[str] = (), tf32: bool | None = None
) -> CaptureOptions:
    """``targets`` are the user's. The baseline adds only built-in kernels, and never a precision flag."""
    require_matches(only, [baseline])
    before = options_of(baseline)
    cases = [case for case in baseline.manifest.cases if _chosen(case, only)]
    held = {case_slot(case): _held(baseline, case, only, before) for case in cases}
    modes = {each.mode for each in held.values()}
    return CaptureOptions(
        targets=_targets(baseline, cases, targets),
        backends=list(dict.fromkeys(name for each in held.values() for name in each.backends)),
        inherited_axes={**before.inherited_axes, **before.axes},
        size=before.size,
        num_inputs=before.num_inputs,
        layouts=before.layouts,
        configs=any(each.configs for each in held.values()),
        mode=modes.pop() if len(modes) == 1 else "both",
        repeat=before.repeat,
        broadcast=any(each.broadcast for each in held.values()),
        reference=before.reference,
        poison=before.poison,
        code=before.code,
        tf32=tf32,
        inputs_from=baseline.manifest.id,
        held=held,
        choices=list({repr(each): each for each in _choices(baseline)}.values()),
    )


def unchecked(baseline: Snapshot, plan: CapturePlan, only: Sequence[str]) -> list[str]:
    """A warning of the cases, and one of the backends, that the code has gained since the baseline was made."""
    held = set(map(case_slot, baseline.manifest.cases))
    cases = [id for each, id in plan.unheld.items() if each not in held and _may_pick(only, id)]
    backends = [
        f"{name} of {kernel}"
        for kernel, info in plan.kernels.items()
        for name in info.backends
        if name not in baseline.manifest.kernels.get(kernel, info).backends
    ]
    return [_lacking(what, names) for what, names in (("case", cases), ("backend", backends)) if names]


def _may_pick(only: Sequence[str], case_id: str) -> bool:
    """The ids below a case that has not run are not known, so a pattern's start decides."""
    starts = (re.split(r"[*?]", pattern)[0] for pattern in only)
    return selects(only, [case_id]) or any(f"{case_id}/".startswith(each) for each in starts)


def _lacking(what: str, names: list[str]) -> str:
    more = f"; and {len(names) - _LISTED:,} more" * (len(names) > _LISTED)
    return (
        f"not checked, as the baseline lacks {len(names):,} {what}{'s' * (len(names) > 1)}: "
        f"{'; '.join(names[:_LISTED])}{more}. Add to it with 'numdiff capture' and 'numdiff accept'"
    )


def requests_of(baseline: Snapshot) -> list[CaptureOptions]:
    """Of the first capture, and of each that was accepted from."""
    try:
        later = [from_json(CaptureOptions, accept.request) for accept in baseline.manifest.accepts]
    except RecordError as error:
        raise NumdiffError(
            f"the manifest of {baseline.location} is damaged: an accept's request.{error}"
        ) from None
    return [options_of(baseline), *later]


def _choices(baseline: Snapshot) -> Iterator[Choice]:
    for each in requests_of(baseline):
        yield from each.choices or [
            Choice(each.size, each.inherited_axes | each.axes, each.num_inputs, each.layouts)
        ]


def _chosen(case: Case, only: Sequence[str]) -> dict[str, Run]:
    return {
        name: run
        for name, run in case.backends.items()
        if Place.of(case, name).is_selected(only, leaf_names(run))
    }


def _held(baseline: Snapshot, case: Case, only: Sequence[str], before: CaptureOptions) -> Held:
    runs = _chosen(case, only)
    info = baseline.manifest.kernels.get(case.kernel)
    declared = {name: name if info and name in info.backends else name.partition("@")[0] for name in runs}
    roles = {role(name) for run in runs.values() for name in leaf_names(run)}
    stages = {run.failure.stage for run in runs.values() if run.failure}
    broadcast = GRAD_BROADCAST in roles or "bwd_broadcast" in stages
    backward = broadcast or GRAD in roles or "bwd" in stages
    mode: Literal["fwd", "bwd", "both"] = "fwd" if not backward else "both" if OUTPUT in roles else "bwd"
    if not roles and not backward:  # Nothing ran, so it shows no passes.
        mode, broadcast = before.mode, before.broadcast
    configs = any(name != backend for name, backend in declared.items())
    return Held(list(dict.fromkeys(declared.values())), mode, broadcast, configs)


def _targets(baseline: Snapshot, cases: list[Case], named: Sequence[str]) -> list[str]:
    infos: dict[str, Any] = {case.kernel: baseline.manifest.kernels.get(case.kernel) for case in cases}
    origins = {kernel: (info and info.target) or "" for kernel, info in infos.items()}
    files = {kernel: kernel.partition(".")[0] for kernel, target in origins.items() if is_built_in(target)}
    built_in = [file for file in files.values() if is_built_in(file)]
    theirs = dict.fromkeys(target or kernel for kernel, target in origins.items() if kernel not in files)
    if not named and (theirs or not built_in):
        raise NumdiffError(
            f"{baseline.location} holds kernels from {', '.join(theirs or origins)}, and a snapshot never chooses code "
            "to import: name the files or modules on the command line, or as kernels under [check] in numdiff.toml"
        )
    return list(dict.fromkeys([*named, *built_in]))


def kept_folder(baseline: str) -> Path:
    """Where the last check of a baseline is kept. Git ignores it, so the checkout stays clean for a bisection."""
    try:
        HOME.mkdir(exist_ok=True)
        if not (HOME / ".gitignore").exists():
            (HOME / ".gitignore").write_text("*\n")
    except OSError as error:
        raise NumdiffError(
            f"cannot keep the capture in {HOME}: {error.strerror}; choose a folder with -o"
        ) from None
    return HOME / FileNames()[os.path.basename(os.path.abspath(baseline))]


def require_apart(output: Path | Url, baseline: str) -> None:
    one, other = (
        each.expanduser().resolve() if isinstance(each, Path) else PurePosixPath(str(each))
        for each in (output, parse_location(baseline))
    )
    if one.is_relative_to(other) or other.is_relative_to(one):
        raise NumdiffError(
            f"the capture in {output} would change the baseline {display_location(baseline)}, "
            "which only 'numdiff accept' does: choose another folder with -o"
        )
