"""What numdiff reads from other tools' files, in a form that tests can set against torch and NumPy."""

import pickle

import pytest
import torch

from numdiff.errors import DamagedError
from numdiff.formats.opening import open_snapshot
from numdiff.snapshot.ids import join_id
from numdiff.snapshot.manifest import runs_of


def dump(value, path, protocol=4):
    path.write_bytes(pickle.dumps(value, protocol))


WRITERS = {
    "zip": torch.save,
    "legacy": lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
    "pickle2": lambda value, path: dump(value, path, 2),
    "pickle4": dump,
    "pickle5": lambda value, path: dump(value, path, 5),
}


class Opened:
    """The leaves of a snapshot by id."""

    def __init__(self, source):
        self.snapshot = source if hasattr(source, "manifest") else open_snapshot(source)
        self.entries, self.values, self.unread = {}, {}, {}
        for case in self.snapshot.manifest.cases:
            for backend, run in runs_of(case):
                for mine, theirs in (
                    (self.entries, run.tensors),
                    (self.values, run.values),
                    (self.unread, run.unread),
                ):
                    mine.update({join_id(case.id, backend, name): leaf for name, leaf in theirs.items()})

    def array(self, name, part=None):
        entry = self.entries[name]
        return self.snapshot.store.array(entry.parts[part] if part else entry)

    def numbers(self, name, part=None):
        array = self.array(name, part)
        return array.values().reshape(array.shape).tolist()

    def bytes(self, name):
        return b"".join(block.tobytes() for block in self.array(name).blocks())

    def damage(self, name=""):
        with pytest.raises(DamagedError) as caught:
            self.bytes(name)
        return str(caught.value)


def torch_bytes(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return bytes(plain.untyped_storage().tolist())


class Reduces:
    """Pickles as a call of ``function``."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call
