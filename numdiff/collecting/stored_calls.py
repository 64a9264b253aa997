"""Storing the chosen calls as a snapshot of inputs, which lasts until their capture is whole.

So a capture that is interrupted can be finished without the program, by ``numdiff capture --inputs-from``.
"""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from numdiff.capture_options import CaptureOptions
from numdiff.collecting.spool import SHARED_FROM
from numdiff.snapshot.manifest import SHARED, Case, Entry
from numdiff.snapshot.reader import Snapshot, read_snapshot
from numdiff.snapshot.serde import to_json
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.storage.safetensors_io import write_tensors
from numdiff.snapshot.storage.urls import Url
from numdiff.snapshot.writing.local import write_manifest
from numdiff.snapshot.writing.staging import link_or_copy


def store_calls(spooled: Snapshot, request: CaptureOptions, output: Path | Url | None) -> Snapshot:
    """Write the calls to a new folder beside the output. Failing that, it is in the temporary folder."""
    try:
        if isinstance(output, Path):
            parent, name = os.path.split(os.path.abspath(output))
            os.makedirs(parent, exist_ok=True)
            return _store(spooled, request, os.path.relpath(tempfile.mkdtemp("", f"{name}-calls-", parent)))
        return _store(spooled, request, os.path.relpath(tempfile.mkdtemp("", "numdiff-calls-", os.curdir)))
    except OSError:
        return _store(spooled, request, tempfile.mkdtemp(prefix="numdiff-calls-"))


def _store(spooled: Snapshot, request: CaptureOptions, folder: str) -> Snapshot:
    try:
        cases = list(_laid_out(spooled, Path(folder)))
        # Without an id, a capture of these inputs is no replay of an earlier one.
        write_manifest(
            Path(folder), replace(spooled.manifest, id=None, request=to_json(request), cases=cases)
        )
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return read_snapshot(LocalFolder(folder), folder)


def _laid_out(spooled: Snapshot, root: Path) -> Iterator[Case]:
    """Write each case's inputs to one file, apart from large ones that several have, and yield the cases."""
    cases = spooled.manifest.cases
    users = Counter(key for case in cases for key in {entry.key for entry in case.inputs.tensors.values()})
    (root / SHARED).mkdir()
    for number, case in enumerate(cases):
        tensors: dict[str, Entry] = {}
        own, file = {}, f"inputs-{number}.safetensors"
        for name, entry in case.inputs.tensors.items():
            if users[entry.key] > 1 and entry.nbytes >= SHARED_FROM:
                tensors[name] = replace(entry, file=f"{SHARED}/{entry.file}")
                if not (root / tensors[name].file).exists():
                    link_or_copy(Path(spooled.folder.describe(entry.file)), root / tensors[name].file)
            else:
                tensors[name] = replace(entry, file=file, key=name, stored_axes=None)
                own[name] = spooled.store.array(entry)
        write_tensors(root / file, own)
        yield replace(case, inputs=replace(case.inputs, tensors=tensors))
