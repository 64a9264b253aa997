"""Mutated files give tensors or a NumdiffError, and nothing else.

For a longer run: NUMDIFF_FUZZ=ROUNDS[:SEED] pytest tests/formats/test_fuzzing.py
"""

import base64
import gzip
import io
import json
import os
import pickletools
import random
import re
import zipfile

import numpy as np
import pytest
import torch
from safetensors.numpy import save
from tensor_files import WRITERS

from numdiff.errors import DamagedError, NumdiffError
from numdiff.formats.opening import open_snapshot
from numdiff.snapshot.manifest import entries_of

ROUNDS, _, SEED = os.environ.get("NUMDIFF_FUZZ", "200").partition(":")
OPCODES = [operation.code.encode("latin-1") for operation in pickletools.opcodes]
NUMBERS = [b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0" * 4, b"\xff" * 8, b"\0", b"\1", b"\2"]
JSON_VALUES = [
    b"-1",
    b"0",
    b"1e999",
    b"9" * 19,
    b"null",
    b"true",
    b'""',
    b"[]",
    b"{}",
    b'"\\ud800"',
    b'"../x"',
    b"[[]]",
]
TENSORS = save({"w": np.ones((2, 3), np.float32), "e": np.ones((0, 2), np.int8)})
ENTRY = {"file": "t.safetensors", "key": "w", "dtype": "float32", "shape": [2, 3]}
RUN = {"tensors": {"output": {**ENTRY, "parts": {"indices": ENTRY}}}, "values": {"n": [1]}}
CASE = {"kernel": "k", "key": "n=1", "inputs": RUN, "backends": {"b": RUN}}


def written(write, *arguments, **named):
    file = io.BytesIO()
    write(file, *arguments, **named)
    return file.getvalue()


def torch_sample(writer, folder):
    base = torch.arange(6.0).reshape(3, 2)
    tagged = base.clone()
    tagged.scale = 0.5
    value = {
        "views": [torch.nn.Parameter(base.T), base.to(torch.float8_e5m2), (base * 1j).conj()],
        "sparse": (torch.sparse_coo_tensor([[1, 0, 1]], base, (2, 2)), base.to_sparse_csr()),
        "jagged": torch.nested.nested_tensor_from_jagged(base, torch.tensor([0, 2, 3]), torch.tensor([1, 1])),
        "quantized": torch.quantize_per_tensor(base, 0.5, 0, torch.qint8),
        "numpy": [np.ones((2, 1, 2)).transpose(1, 2, 0), np.int8(1), np.array([None, 1])],
        "compound": [np.ma.array([1.0, 2], mask=[0, 1]), np.zeros(2, "i2,(2,)f4"), tagged],
        (1, "k"): [range(3), {1}, 1j, b"ab", torch.half, base.shape],
    }
    WRITERS[writer](value, folder / "sample")
    data = (folder / "sample").read_bytes()
    (folder / "sample").unlink()
    if writer == "zip":  # A storage's key is its address, except in a zip.
        return data
    keys = {key: b"%0*d" % (len(key), n) for n, key in enumerate(dict.fromkeys(re.findall(rb"\d{8,}", data)))}
    return re.sub(rb"\d{8,}", lambda found: keys[found[0]], data)


def sample(kind, folder):
    """The name and bytes of the file to mutate."""
    array = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    if kind in WRITERS:
        return "f.pt", torch_sample(kind, folder)
    if kind in ("manifest", "index"):
        (folder / "t.safetensors").write_bytes(TENSORS)
    text = base64.b64encode(written(np.save, array)).decode()
    outputs = {"outputs": {"y": {"values": {"array": text}}}, "runner_name": "r"}
    name, data = {
        "safetensors": ("f.safetensors", TENSORS),
        "npy": ("f.npy", written(np.save, array)),
        "records": ("f.npy", written(np.save, np.zeros((2, 2), "i2,(2,)f4,S3"))),
        "gzip": ("f.npy.gz", gzip.compress(written(np.save, array), mtime=0)),
        "npz": ("f.npz", written(np.savez, a=array)),
        "deflated": ("f.npz", written(np.savez_compressed, a=array, b=np.zeros(999))),
        "polygraphy": ("f.json", {"lst": [["r", [outputs]], ["s", []]], "polygraphy_class": "RunResults"}),
        "index": ("m.safetensors.index.json", {"weight_map": {"w": "t.safetensors", "e": "t.safetensors"}}),
        "manifest": ("manifest.json", {"format": 1, "complete": True, "shard": [1, 1], "cases": [CASE]}),
    }[kind]
    return name, data if isinstance(data, bytes) else json.dumps(data).encode()


def mutated(data, rng):
    if data.startswith(b"PK") and rng.random() < 0.5:
        return with_mutated_member(data, rng)
    if data[8:9] == b"{" and rng.random() < 0.7:  # Keep a safetensors header's length true.
        end = 8 + int.from_bytes(data[:8], "little")
        header = mutated(data[8:end], rng)
        return len(header).to_bytes(8, "little") + header + data[end:]
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        tokens = list(re.finditer(rb'\d+|"[^"]*"|\[[^][]*\]', data)) if data.startswith(b"{") else []
        if tokens and rng.random() < 0.7:
            token = rng.choice(tokens)
            data = data[: token.start()] + rng.choice(JSON_VALUES) + data[token.end() :]
            continue
        piece = rng.choice(
            [rng.randbytes(1), rng.choice(OPCODES), rng.choice(NUMBERS), data[other : other + 9]]
        )
        data = data[:at] + piece + data[at + rng.choice([len(piece)] * 6 + [0, 1, 9, len(data)]) :]
    return data


def with_mutated_member(data, rng):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w") as new:
        for index, name in enumerate(old.namelist()):
            new.writestr(zipfile.ZipInfo(name), old.read(name) if index else mutated(old.read(name), rng))
    return file.getvalue()


def is_sound(folder):
    try:
        snapshot = open_snapshot(folder)
    except NumdiffError:
        return False
    sound = snapshot.incomplete is None
    for entry in (entry for case in snapshot.manifest.cases for entry in entries_of(case)):
        try:
            array = snapshot.store.array(entry)
            count = min(array.size, 4096)
            assert array.values(0, count).size == array.values(array.size - count).size == count
        except DamagedError:
            sound = False
    return sound


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "kind",
    [*WRITERS, "safetensors", "npy", "records", "gzip", "npz", "deflated", "polygraphy", "index", "manifest"],
)
def test_mutated_files_raise_nothing_else(tmp_path, kind):
    name, data = sample(kind, tmp_path)
    (tmp_path / name).write_bytes(data)
    assert is_sound(tmp_path)
    rng, refused = random.Random(kind + SEED), 0
    for _ in range(int(ROUNDS)):
        (tmp_path / name).write_bytes(mutated(data, rng))
        refused += not is_sound(tmp_path)
    assert refused > int(ROUNDS) // 10
