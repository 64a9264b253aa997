"""From a location that the user gave to a ``Snapshot``, whatever is stored there."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

from numdiff.errors import NumdiffError
from numdiff.formats.collecting import as_lone_case, is_lone_file, read_files, read_lone_file
from numdiff.formats.registry import READABLE
from numdiff.snapshot.manifest import MANIFEST
from numdiff.snapshot.reader import MAX_MANIFEST_BYTES, Snapshot, read_snapshot
from numdiff.snapshot.storage.folder import Folder, LocalFolder, read_file
from numdiff.snapshot.storage.urls import Url, display_location, parse_location
from numdiff.text import shorten

# Copies and by-products that version control, Python, Jupyter and macOS leave in a folder.
_LITTER = re.compile(r"(\A|/)((\.git|\.hg|\.svn|__pycache__|\.ipynb_checkpoints|__MACOSX)/|\._[^/]*\Z)")
_CAPTURED = re.compile(r"[^/]+/[^/]*=[^/]*/[^/]+-(fwd|bwd)\.safetensors")
_OUR_FIELDS = {"complete", "cases", "kernels", "numdiff"}


def open_snapshot(location: str | os.PathLike[str]) -> Snapshot:
    """A capture, a tensor file, or a folder of such files. Only headers are read. It may be at a URL."""
    text, place = display_location(location), parse_location(location)
    if isinstance(place, Url):
        return _open_url(place)
    return _open(*_locate(str(place) if "://" in text and place != Path(text) else text), text)


def _open_url(url: Url) -> Snapshot:
    from numdiff.snapshot.storage.remote import RemoteFolder
    from numdiff.snapshot.writing.unfinished import read_unfinished

    folder = RemoteFolder(url)
    if folder.exists(MANIFEST):
        return _open(folder, None, str(url))
    above, name = url.parent()
    if above.links[0].path and folder.exists(""):
        return _open(RemoteFolder(above), name, str(url))
    if (unfinished := read_unfinished(folder)) is not None:
        return unfinished
    if not any(folder.files()):
        raise NumdiffError(f"{url} does not exist")
    return _open(folder, None, str(url))


def _open(folder: Folder, name: str | None, text: str) -> Snapshot:
    if name is not None and name != MANIFEST:
        return read_lone_file(folder, name, text)
    refusal = None
    if folder.exists(MANIFEST):
        try:
            return read_snapshot(folder, text)
        except NumdiffError as error:
            if name is not None or _is_our_manifest(folder, MANIFEST):
                raise
            refusal = error
    paths = [path for path in folder.files() if not _LITTER.search(path)]
    _refuse_captures(folder, paths, text, refusal)
    snapshot = read_files(folder, paths, text)
    if not snapshot.manifest.cases:
        fault = f"holds no snapshot and no tensor file: numdiff reads {READABLE}" if paths else "is empty"
        raise refusal or NumdiffError(f"{text} {fault}")
    return snapshot


def open_pair(old: str | os.PathLike[str], new: str | os.PathLike[str]) -> tuple[Snapshot, Snapshot]:
    """Both sides of a comparison. A lone file can stand against a folder with one file or sharded checkpoint."""
    first, second = open_snapshot(old), open_snapshot(new)
    if first.manifest.kind == second.manifest.kind == "inductor":
        from numdiff.formats.tools.inductor import settle_withheld

        settle_withheld(first, second)
    return _like(first, second), _like(second, first)


def _like(snapshot: Snapshot, other: Snapshot) -> Snapshot:
    """A folder's only tensor file, opened as a lone file if the other side is one."""
    manifest = snapshot.manifest
    if not is_lone_file(other) or is_lone_file(snapshot):
        return snapshot
    cases = [case for case in manifest.cases if any(run.tensors for run in case.backends.values())]
    if len(cases) != 1 or list(cases[0].backends) != [""]:
        raise NumdiffError(
            f"{other.location} is one file, but {snapshot.location} is a snapshot or a folder of several: "
            "give two files or two folders"
        )
    return replace(snapshot, manifest=replace(manifest, cases=[as_lone_case(cases[0], snapshot.store)]))


def _locate(text: str) -> tuple[Folder, str | None]:
    """The folder to read from, and the file in it if the location names one."""
    if not text:
        raise NumdiffError("an empty path was given for a snapshot")
    path = text if os.path.lexists(text) else os.path.expanduser(text)
    if os.path.isdir(path):
        return LocalFolder(path), None
    if os.path.exists(path):
        return LocalFolder(os.path.dirname(path)), os.path.basename(path)
    if os.path.lexists(path):
        raise NumdiffError(f"{text} is a link to {os.readlink(path)}, which does not exist")
    raise NumdiffError(f"{text} does not exist{_nearest(path)}")


def _nearest(path: str) -> str:
    from difflib import get_close_matches

    parent, name = os.path.split(os.path.normpath(path))
    try:
        nearest = get_close_matches(name, os.listdir(parent or "."), n=1, cutoff=0.75)
    except (OSError, ValueError):
        return ""
    return f": did you mean {os.path.join(parent, nearest[0])}?" if nearest else ""


def _is_our_manifest(folder: Folder, path: str) -> bool:
    """One that cannot be parsed counts as ours, unless it lies below the root: it may be a damaged one."""
    try:
        record = json.loads(read_file(folder, path, limit=MAX_MANIFEST_BYTES))
    except (NumdiffError, ValueError, RecursionError):
        return path == MANIFEST
    return isinstance(record, dict) and "format" in record and not _OUR_FIELDS.isdisjoint(record)


def _refuse_captures(folder: Folder, paths: list[str], location: str, refusal: NumdiffError | None) -> None:
    """Read as plain files, a capture would lose its crashes and its missing cases, and might pass."""
    inner = [
        folder.describe(path.rpartition("/")[0])
        for path in paths
        if path.endswith(f"/{MANIFEST}") and _is_our_manifest(folder, path)
    ]
    if len(inner) == 1:
        raise NumdiffError(f"{location} is not a snapshot, but holds one: did you mean {inner[0]}?")
    if inner:
        listed = ", ".join(shorten(inner, 5, "..."))
        raise NumdiffError(f"{location} holds {len(inner):,} snapshots: name one of {listed}")
    has_results = any(path.endswith(("-fwd.safetensors", "-bwd.safetensors")) for path in paths)
    parents = Path(folder.root).absolute().parents if has_results and isinstance(folder, LocalFolder) else ()
    for above in parents[:2]:
        holder = LocalFolder(str(above))
        if holder.exists(MANIFEST) and _is_our_manifest(holder, MANIFEST):
            raise NumdiffError(
                f"{location} is a part of the snapshot {above}: name that, and narrow it with --only"
            )
    if any(map(_CAPTURED.fullmatch, paths)):
        raise refusal or NumdiffError(
            f"{location} is a snapshot that has lost its {MANIFEST}: restore that file, or capture again"
        )
