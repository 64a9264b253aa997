"""Working out what ``numdiff check`` runs: a baseline's cases, backends and passes, in the present environment."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from numdiff.capture.plan.calls import require_functions
from numdiff.capture.plan.catalogue import is_built_in
from numdiff.capture.plan.replay import case_slot
from numdiff.capture.protocol import CapturePlan
from numdiff.capture_options import CaptureOptions, sweep_of, values_in
from numdiff.errors import NumdiffError
from numdiff.formats.opening import open_snapshot
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, OUTPUT, FileNames, role, selects
from numdiff.snapshot.manifest import MANIFEST, Case, Run, leaf_names
from numdiff.snapshot.reader import Snapshot, require_matches, stored_options
from numdiff.snapshot.storage.urls import Url, display_location, parse_location
from numdiff.text import counted, shorten

HOME = Path(".numdiff")


def is_absent(location: str) -> bool:
    """Return whether no baseline was ever made at this location."""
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
    """Open a baseline, which must be a whole capture."""
    baseline = open_snapshot(location)
    if baseline.manifest.kind != "capture":
        raise NumdiffError(
            f"{location} was not made by 'numdiff capture', so it cannot be run: use 'numdiff compare'"
        )
    if baseline.incomplete or not baseline.manifest.cases:
        raise NumdiffError(baseline.incomplete or f"{location} holds no cases")
    return baseline


def check_options(
    baseline: Snapshot, targets: Sequence[str], *, only: Sequence[str] = (), tf32: bool | None = None
) -> CaptureOptions:
    """Return the options that capture the baseline's cases again.

    ``targets`` are the user's. The baseline adds only built-in kernels to them, and never a precision flag.
    """
    require_matches(only, [baseline])
    before, *later = stored_options(baseline)
    cases = [case for case in baseline.manifest.cases if _chosen(case, only)]
    held = {case_slot(case): _passes_of(baseline, case, only, before) for case in cases}
    modes = {each.mode for each in held.values()}
    sweeps = [sweep for each in (before, *later) for sweep in each.choices or [sweep_of(each)]]
    return replace(
        CaptureOptions(**values_in(before, "sweep", "passes", "run")),
        targets=_targets(baseline, cases, targets),
        axes={},
        inherited_axes=sweep_of(before).axes,
        backends=list(dict.fromkeys(name for each in held.values() for name in each.backends)),
        configs=any(each.configs for each in held.values()),
        mode=modes.pop() if len(modes) == 1 else "both",
        broadcast=any(each.broadcast for each in held.values()),
        tf32=tf32,
        inputs_from=baseline.manifest.id,
        collected=before.collected,
        left_out=before.left_out,
        held=held,
        choices=list({repr(each): each for each in sweeps}.values()),
    )


def unchecked_warnings(baseline: Snapshot, plan: CapturePlan, only: Sequence[str]) -> list[str]:
    """Return warnings about the cases and the backends that the code has gained since the baseline was made."""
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
    """Return whether a pattern could pick a result of a case that has not run. The start of the pattern decides."""
    starts = (re.split(r"[*?]", pattern)[0] for pattern in only)
    return selects(only, [case_id]) or any(f"{case_id}/".startswith(each) for each in starts)


def _lacking(what: str, names: list[str]) -> str:
    return (
        f"not checked, as the baseline lacks {counted(len(names), what)}: {'; '.join(shorten(names, 3))}. "
        "To add to it, run 'numdiff capture --inputs-from BASELINE -o NEW --verify' on your kernels, "
        "and then 'numdiff accept BASELINE NEW'"
    )


def _chosen(case: Case, only: Sequence[str]) -> dict[str, Run]:
    return {
        name: run
        for name, run in case.backends.items()
        if case.run_id(name).is_selected(only, leaf_names(run))
    }


def _passes_of(baseline: Snapshot, case: Case, only: Sequence[str], before: CaptureOptions) -> CaptureOptions:
    runs = _chosen(case, only)
    declared = {name: baseline.manifest.declared_backend(case.kernel, name) for name in runs}
    roles = {role(name) for run in runs.values() for name in leaf_names(run)}
    stages = {run.failure.stage for run in runs.values() if run.failure}
    broadcast = GRAD_BROADCAST in roles or "bwd_broadcast" in stages
    backward = broadcast or GRAD in roles or "bwd" in stages
    mode: Literal["fwd", "bwd", "both"] = "fwd" if not backward else "both" if OUTPUT in roles else "bwd"
    if not roles and not backward:  # Nothing ran, so it shows no passes.
        mode, broadcast = before.mode, before.broadcast
    configs = any(name != backend for name, backend in declared.items())
    passes = CaptureOptions(**values_in(before, "passes"))
    return replace(
        passes,
        backends=list(dict.fromkeys(declared.values())),
        mode=mode,
        broadcast=broadcast,
        configs=configs,
    )


def _targets(baseline: Snapshot, cases: list[Case], named: Sequence[str]) -> list[str]:
    if stored_options(baseline)[0].collected:
        require_functions(baseline, cases, list(named))
        return list(named)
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
    """Return the folder for a baseline's latest check. Git ignores it, so the checkout stays clean for a bisection."""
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
    """Raise if a check's output would overlap its baseline."""
    one, other = (
        each.expanduser().resolve() if isinstance(each, Path) else PurePosixPath(str(each))
        for each in (output, parse_location(baseline))
    )
    if one.is_relative_to(other) or other.is_relative_to(one):
        raise NumdiffError(
            f"the capture in {output} would change the baseline {display_location(baseline)}, "
            "which only 'numdiff accept' does: choose another folder with -o"
        )
