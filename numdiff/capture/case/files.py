"""Moving a case's results from the device to host memory, under the paths of their files."""

import functools
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import safetensors

from numdiff.arrays import Array, MemorySource
from numdiff.capture.hooks.profiling import TraceEvent, trace_file
from numdiff.capture.tensors import on_host
from numdiff.dtypes import DTYPES
from numdiff.snapshot.ids import MUTATED, OUTPUT, FileNames, role
from numdiff.snapshot.manifest import CONTROL, NOISE, TRACE, Entry, Run, with_parts_and_repeats
from numdiff.snapshot.storage.safetensors_io import write_tensors
from numdiff.snapshot.tensors import MemoryStore


@dataclass
class CaseFiles:
    """Holds a case's tensors in host memory, under the paths that they will be written to."""

    folder: str
    names: FileNames
    device_room: int = 0  # So many more bytes may also stay on the device, to be verified there.
    store: MemoryStore = field(default_factory=MemoryStore)
    # The same, each on its device if there was room.
    resident: MemoryStore = field(default_factory=MemoryStore)
    trace: list[TraceEvent] = field(default_factory=list)

    def take_trace(self) -> str | None:
        if not self.trace:
            return None
        path = f"{self.folder}/{TRACE}"
        self.store.texts[path] = trace_file(self.trace)
        return path

    def take(self, entry: Entry, source: MemoryStore, file: str) -> Entry:
        path, array = f"{self.folder}/{file}", source.array(entry)
        host = on_host(array)
        self.device_room -= array.nbytes if host is not array else 0
        self.store.add(path, {entry.key: host})
        self.resident.add(path, {entry.key: array if self.device_room >= 0 else host})
        parts = {name: self.take(part, source, file) for name, part in entry.parts.items()}
        return replace(entry, file=path, parts=parts)

    def take_result(self, backend: str, name: str, entry: Entry, source: MemoryStore) -> Entry:
        stem = self.names[backend]
        kind = {OUTPUT: "fwd", MUTATED: "mutated"}.get(role(name), "bwd")
        repeats = [self.take(repeat, source, f"{stem}-repeats.safetensors") for repeat in entry.repeats]
        parts = {
            name: self.take(part, source, f"{stem}-{NOISE if name == NOISE else kind}.safetensors")
            for name, part in entry.parts.items()
        }
        taken = self.take(replace(entry, parts={}), source, f"{stem}-{kind}.safetensors")
        return replace(taken, parts=parts, repeats=repeats)

    def with_control(self, entry: Entry, control: Entry, source: MemoryStore) -> Entry:
        """Return a result that was taken already, with its control in the same file."""
        part = self.take(control, source, entry.file.removeprefix(f"{self.folder}/"))
        return replace(entry, parts=entry.parts | {CONTROL: part})

    def without_unwritable(self, run: Run) -> Run:
        """Return the run with those tensors unread whose dtype the safetensors library here is too old to write."""
        tensors, unread = dict(run.tensors), dict(run.unread)
        for name, entry in run.tensors.items():
            if not _is_writable(entry.dtype):
                unread[name] = f"safetensors {safetensors.__version__} cannot store {entry.dtype}: upgrade it"
                for each in with_parts_and_repeats(tensors.pop(name)):
                    del self.store.files[each.file][each.key]
                    if not self.store.files[each.file]:
                        del self.store.files[each.file]
        return replace(run, tensors=tensors, unread=unread)


@functools.cache
def _is_writable(dtype_name: str) -> bool:
    """Return whether safetensors knows a dtype. If it cannot even write bytes, the disk is to blame instead."""
    return _writes_sample(dtype_name) or not _writes_sample("uint8")


def _writes_sample(dtype_name: str) -> bool:
    dtype = DTYPES[dtype_name]
    sample = Array(dtype, (8,), MemorySource(np.zeros(dtype.bits, np.uint8)))
    try:
        with tempfile.TemporaryDirectory(prefix="numdiff-") as folder:
            write_tensors(Path(folder, "sample"), {"sample": sample})
    except Exception:  # Its type differs between versions.
        return False
    return True
