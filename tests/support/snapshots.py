"""Snapshots built by hand from NumPy arrays, without torch or a worker."""

from dataclasses import dataclass, field, replace

import numpy as np

from numdiff.arrays import Array, MemorySource, from_numpy
from numdiff.capture.leaves import encode_value
from numdiff.dtypes import DTYPES
from numdiff.snapshot.ids import GRAD, GRAD_BROADCAST, role
from numdiff.snapshot.integrity import add_digests
from numdiff.snapshot.manifest import FORMAT, Case, Entry, Failure, KernelInfo, Manifest, Run
from numdiff.snapshot.reader import Snapshot
from numdiff.snapshot.storage.folder import LocalFolder
from numdiff.snapshot.storage.safetensors_io import write_tensors
from numdiff.snapshot.tensors import MemoryStore
from numdiff.snapshot.writing.local import new_manifest, write_manifest

ENVIRONMENT = {
    "torch": {"version": "2.11.0"},
    "triton": {"version": "3.6.0"},
    "device": {"type": "cuda", "name": "NVIDIA H100"},
    "flags": {"cuda.matmul.allow_tf32": False},
}


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def nudged(values):
    """Every other element one step up or down: a harmless change."""
    flat = values.reshape(-1).copy()
    flat[::4], flat[2::4] = np.nextafter(flat[::4], np.inf), np.nextafter(flat[2::4], -np.inf)
    return flat.reshape(values.shape)


def changed(values, index, to):
    result = values.copy()
    result[index] = to
    return result


def bfloat16(values):
    bits = np.asarray(values, np.float32).view(np.uint32)
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2")
    return Array(DTYPES["bfloat16"], rounded.shape, MemorySource(rounded.reshape(-1).view(np.uint8)))


@dataclass
class Tensor:
    """Values, with their other runs, their parts and any further fields of their ``Entry``."""

    values: object
    repeats: tuple = ()
    parts: dict = field(default_factory=dict)
    fields: dict = field(default_factory=dict)


def tensor(values, *, repeats=(), **fields):
    return Tensor(values, tuple(repeats), fields=fields)


def sparse(indices, values, shape):
    parts = {"indices": np.array(indices, np.int64)}
    return Tensor(values, parts=parts, fields={"layout": "sparse_coo", "full_shape": list(shape)})


def jagged(values, offsets, lengths=None):
    parts = {"offsets": np.array(offsets)} | ({} if lengths is None else {"lengths": np.array(lengths)})
    shape = [len(offsets) - 1, -1, *values.shape[1:]]
    return Tensor(values, parts=parts, fields={"layout": "jagged", "full_shape": shape})


@dataclass
class Results:
    leaves: dict
    fields: dict


def run(leaves=None, **fields):
    """Leaves by name, with any further fields of their ``Run``."""
    return Results(leaves or {}, fields)


def crashed(leaves=None, *, stage="fwd", kind="exception", message="boom"):
    return run(leaves, failure=Failure(kind, message, stage))


def case(backends, *, kernel="op", key="n=1", inputs=None, reference=None):
    """``backends`` holds, for each name, a dict of leaves or a ``run``."""
    inputs = {"x": normal(4, seed=99)} if inputs is None else inputs
    return {"kernel": kernel, "key": key, "inputs": inputs, "reference": reference, "backends": backends}


def write(root, *cases, rules=(), source=None, **fields):
    """A snapshot at ``root``. ``source`` is where the references came from: by default, the first backend."""
    store, kernels = MemoryStore(), {}
    built = [add_digests(_case(store, **each), store) for each in cases]
    for each in built:
        backends = list(each.backends)
        origin = source or next(iter(backends), None)
        kernels.setdefault(each.kernel, KernelInfo(backends, origin, list(rules), "kernels.py"))
    root.mkdir(parents=True)
    for file, arrays in store.files.items():
        write_tensors(root / file, arrays)
    manifest = new_manifest(environment=ENVIRONMENT, kernels=kernels, cases=built, planned=len(built))
    write_manifest(root, replace(manifest, **{"complete": True, **fields}))
    return root


def in_memory(*cases):
    """A ``Snapshot`` that was never written, so that it has no digests and no summaries."""
    store = MemoryStore()
    built = [_case(store, **each) for each in cases]
    kernels = {
        each.kernel: KernelInfo(list(each.backends), next(iter(each.backends), None)) for each in built
    }
    return Snapshot("memory", Manifest(FORMAT, True, kernels=kernels, cases=built), store, LocalFolder(""))


def _case(store, kernel, key, inputs, reference, backends):
    folder = "".join(letter if letter.isprintable() else "_" for letter in f"{kernel}/{key}")
    return Case(
        kernel,
        key,
        inputs=_run(store, f"{folder}/inputs", inputs),
        reference=None if reference is None else _run(store, f"{folder}/reference", reference),
        backends={name: _run(store, f"{folder}/{name}", results) for name, results in backends.items()},
    )


def _run(store, stem, results):
    results = results if isinstance(results, Results) else run(results)
    tensors, values = {}, {}
    for name, leaf in results.leaves.items():
        if isinstance(leaf, np.ndarray | Array | Tensor):
            part = (
                "" if stem.endswith("/inputs") else "-bwd" if role(name) in (GRAD, GRAD_BROADCAST) else "-fwd"
            )
            tensors[name] = _entry(store, f"{stem}{part}.safetensors", name, leaf)
        else:
            values[name] = encode_value(leaf)
    return Run(tensors=tensors, values=values, **results.fields)


def _entry(store, file, key, leaf):
    leaf = leaf if isinstance(leaf, Tensor) else Tensor(leaf)
    array = leaf.values if isinstance(leaf.values, Array) else from_numpy(leaf.values)
    store.add(file, {key: array})
    return Entry(
        file,
        key,
        array.dtype.name,
        list(array.shape),
        parts={name: _entry(store, file, f"{key}:{name}", part) for name, part in leaf.parts.items()},
        repeats=[_entry(store, file, f"{key}:run{n}", each) for n, each in enumerate(leaf.repeats, 2)],
        **leaf.fields,
    )


def write_plain(path, **tensors):
    """One plain safetensors file."""
    write_tensors(path, {name: from_numpy(values) for name, values in tensors.items()})
    return path


def pair(folder, old, new, **options):
    """Two snapshots of one case, ``op/n=1``, with one backend, ``triton``."""
    sides = {"old": old, "new": new}
    return [write(folder / side, case({"triton": results}, **options)) for side, results in sides.items()]


def verdicts(comparison):
    """By id, less the prefixes that ``pair`` gives."""
    short = (each.id.removeprefix("op/n=1/").removeprefix("triton/") for each in comparison.findings)
    return dict(zip(short, (each.verdict for each in comparison.findings), strict=True))
