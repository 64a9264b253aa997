"""Leaves in memory as a snapshot's run, ready to be written or judged. NumPy arrays need no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from numdiff.arrays import Array, from_numpy
from numdiff.capture.tree import Leaves, type_name
from numdiff.snapshot.manifest import Entry, Run


@dataclass
class MemoryStore:
    """Arrays by file and key, before they are written."""

    files: dict[str, dict[str, Array]] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)  # Code and traces, by file.

    def array(self, entry: Entry) -> Array:
        return self.files[entry.file][entry.key]

    def add(self, file: str, arrays: dict[str, Array]) -> None:
        self.files.setdefault(file, {}).update(arrays)


def stage(leaves: Leaves, store: MemoryStore, file_of: Callable[[str], str], *, copy: bool) -> Run:
    """Put the tensors into ``store``, on their device. With ``copy``, later changes to them do not reach it."""
    tensors = {}
    unread = {name: f"a {type_name(value)} cannot be stored" for name, value in leaves.objects.items()}
    scalars = {name: np.asarray(value) for name, value in leaves.narrow.items()}  # So they keep their dtype.
    for name, tensor in (leaves.tensors | scalars).items():
        file = file_of(name)
        if isinstance(tensor, np.ndarray):
            array = from_numpy(tensor.copy() if copy else tensor)
            tensors[name], arrays = Entry(file, name, array.dtype.name, list(array.shape)), {name: array}
        else:
            from numdiff.capture.tensors import UnstorableError, describe

            try:
                tensors[name], arrays = describe(tensor, file, name, copy=copy)
            except UnstorableError as error:
                unread[name] = str(error)
                continue
        store.add(file, arrays)
    values = {name: value for name, value in leaves.values.items() if name not in scalars}
    return Run(tensors=tensors, values=values, unread=unread, tree=leaves.tree)
