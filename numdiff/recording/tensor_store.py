"""Writing a recording's tensors as they appear, so that only one is copied at a time. Equal tensors share a file."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from numdiff.arrays import Array
from numdiff.capture.leaves import Leaves, open_objects, opened_to_run
from numdiff.capture.materialize import materialize
from numdiff.capture.noise.measuring import Measured
from numdiff.capture.tensors import on_host, to_array
from numdiff.compat import torch_private
from numdiff.errors import NumdiffError
from numdiff.recording.ranks import add_locally, is_dtensor, placed_like, placement_of
from numdiff.snapshot.ids import FileNames
from numdiff.snapshot.integrity import digest
from numdiff.snapshot.manifest import NOISE, RESERVED_NAMES, TOTAL, Case, Entry, Run, files_of
from numdiff.snapshot.reader import SafetensorsStore
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.storage.safetensors_io import write_tensors
from numdiff.snapshot.summary import summarise
from numdiff.snapshot.tensors import MemoryStore, Store


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn an ``OSError`` in the block into a message about the recording."""
    try:
        yield
    except OSError as error:
        raise NumdiffError(f"cannot write the recording to {folder}: {error.strerror or error}") from None


class TensorStore:
    """Writes tensors under a recording's root, and finds repeated ones by their digests."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._store = SafetensorsStore(LocalFolder(str(root)))
        self._folders = FileNames(RESERVED_NAMES)
        self._written: dict[str, Entry] = {}  # By digest.
        self._placed: dict[tuple[str, str], Any] = {}  # The placements of gradients, by case and name.
        self._lock = threading.RLock()  # A backward pass runs on a thread for each device.

    def put(self, case: Case, run: Run, leaves: Leaves) -> None:
        """Store the leaves in ``run``, which is one of the case's."""
        self.put_opened(case, run, open_objects(leaves))

    def put_opened(self, case: Case, run: Run, leaves: Leaves) -> None:
        """Do what ``put`` does, for leaves that ``open_objects`` returned."""
        run.values.update(leaves.values)
        _add_unread(run, opened_to_run(Leaves(objects=leaves.objects), MemoryStore(), str, copy=False))
        for name, tensor in leaves.tensors.items():
            staged, memory = _staged(name, tensor)
            _add_unread(run, staged)
            if staged.tensors:
                entry = replace(staged.tensors[name], placement=placement_of(tensor))
                with self._lock, writing_to(self._root):
                    run.tensors[name] = self._write(case, entry, memory)

    def add(self, case: Case, run: Run, name: str, gradient: Any) -> None:
        """Store a gradient. One that is there from an earlier backward pass is added to, as ``.grad`` is."""
        with self._lock:
            if name in run.tensors:
                earlier = load(run.tensors[name], self._store, gradient.device)
                if (case.id, name) in self._placed:
                    earlier = placed_like(earlier, gradient, self._placed[case.id, name])
                gradient = add_locally(gradient, earlier)
            if is_dtensor(gradient):
                self._placed[case.id, name] = gradient.placements
            self.put(case, run, Leaves(tensors={name: gradient}))

    def put_total(self, case: Case, run: Run, share: str, gradient: torch.Tensor) -> None:
        """Store a parameter's whole gradient as a part of one call's share, if both are dense."""
        entry, stored = run.tensors[share], Run()
        if entry.layout == "strided" and gradient.layout == torch.strided:
            self.put(case, stored, Leaves(tensors={TOTAL: gradient}))
        if TOTAL in stored.tensors:
            run.tensors[share] = replace(entry, parts=entry.parts | {TOTAL: stored.tensors[TOTAL]})

    def put_with_noise(self, case: Case, entry: Entry, measured: Measured) -> Entry:
        """Store a reference again, with its noise, and return its new entry."""
        memory, spread = MemoryStore(), Entry(NOISE, entry.key, "bfloat16", entry.shape)
        memory.add(entry.file, {entry.key: to_array(measured.reference)})
        memory.add(NOISE, {entry.key: measured.noise.spread})
        with self._lock, writing_to(self._root):
            return self._write(
                case, replace(entry, parts={NOISE: spread}, noise=measured.noise.figures), memory
            )

    def load(self, entry: Entry, device: torch.device) -> torch.Tensor:
        """Return a tensor that was stored here."""
        return load(entry, self._store, device)

    def drop_unlisted(self, cases: Iterable[Case]) -> None:
        """Delete the files of partial gradients that a later sum has replaced."""
        listed = set().union(*map(files_of, cases))
        for file in {entry.file for entry in self._written.values()} - listed:
            (self._root / file).unlink(missing_ok=True)

    def _write(self, case: Case, entry: Entry, memory: MemoryStore) -> Entry:
        array = on_host(memory.array(entry))
        content = digest(array)
        if content not in self._written:
            self._written[content] = self._new_file(case, entry, array, content)
        first = self._written[content]
        parts = {name: self._write(case, part, memory) for name, part in entry.parts.items()}
        return replace(
            entry, file=first.file, key=first.key, digest=content, summary=first.summary, parts=parts
        )

    def _new_file(self, case: Case, entry: Entry, array: Array, content: str) -> Entry:
        name = FileNames()[f"{len(self._written)}-{entry.key}"]
        file = f"{self._folders[case.kernel]}/{case.key}/{name}.safetensors"
        write_tensors(self._root / file, {entry.key: array})
        return replace(entry, file=file, digest=content, summary=summarise(array))


def _add_unread(run: Run, staged: Run) -> None:
    run.unread.update(staged.unread)
    run.unread_digests.update(staged.unread_digests)


def _staged(name: str, tensor: object) -> tuple[Run, MemoryStore]:
    """Return a run that holds a copy of the tensor. torch cannot resize memory once NumPy has seen it."""
    memory = MemoryStore()
    if isinstance(tensor, torch.Tensor) and torch_private.is_inside_transform(tensor):
        return Run(unread={name: "it is inside a torch.func transform"}), memory
    return opened_to_run(Leaves(tensors={name: tensor}), memory, str, copy=True), memory


def fingerprint(tensor: torch.Tensor) -> str | None:
    """Return the digest that the tensor would be stored with."""
    staged, memory = _staged("tensor", tensor)
    return digest(on_host(memory.array(staged.tensors["tensor"]))) if staged.tensors else None


def load(entry: Entry, store: Store, device: torch.device) -> torch.Tensor:
    """Return a stored tensor with its strides, in memory of its own."""
    alone = replace(
        entry, requires_grad=False, parts={k: part for k, part in entry.parts.items() if k != TOTAL}
    )
    return materialize({"": alone}, store, device, wide=False)[""].tensor
