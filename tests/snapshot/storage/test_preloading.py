"""Small tensors that are read together."""

import dataclasses
import os

import numpy as np
import pytest

from numdiff.arrays import MemorySource, from_numpy
from numdiff.judge.tolerance.assessment import ArrayPair
from numdiff.snapshot.storage.folder import FileSource, LocalFolder
from numdiff.snapshot.storage.safetensors_io import preload, read_tensors, write_tensors


@pytest.fixture
def values():
    rng = np.random.default_rng(0)
    return {f"{number:03}": rng.random(rng.choice([0, 1, 700, 4000])) for number in range(200)}


@pytest.fixture
def arrays(values, tmp_path):
    write_tensors(tmp_path / "file", {name: from_numpy(each) for name, each in values.items()})
    return read_tensors(LocalFolder(str(tmp_path)), "file")


@pytest.mark.parametrize("step", [1, -1, 7])
def test_each_gets_its_own_bytes_in_any_order(values, arrays, step):
    arrays["elsewhere"] = from_numpy(values.setdefault("elsewhere", np.arange(5.0)))
    names = [*list(arrays)[::step], "elsewhere", "003"]
    found = preload(arrays[name] for name in names)
    for name in names:
        assert type(found[arrays[name]].source) is MemorySource
        np.testing.assert_array_equal(found[arrays[name]].values(), values[name])


def test_neighbours_share_a_read(arrays, monkeypatch):
    reads, read = [], FileSource.read
    monkeypatch.setattr(FileSource, "read", lambda *given: reads.append(given) or read(*given))
    assert len(preload(arrays.values())) == 200
    assert len(reads) < 12


def test_what_a_shortened_file_lacks_is_left_out(arrays, tmp_path):
    os.truncate(tmp_path / "file", 1_000_000)
    found = preload(arrays.values())
    assert found
    assert all(array.source.offset + array.nbytes <= 1_000_000 for array in found)


def test_a_pair_of_other_arrays_keeps_every_other_field():
    pair = ArrayPair(*(field.name for field in dataclasses.fields(ArrayPair)))
    assert pair.with_arrays(1, 2) == dataclasses.replace(pair, old=1, new=2)
