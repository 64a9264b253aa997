import argparse
import collections
import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from tensor_files import WRITERS, Opened, Reduces, dump, torch_bytes

import numdiff
from numdiff.capture.tensors import describe_tensor
from numdiff.dtypes import DTYPES
from numdiff.formats.torch_pickle import unpickler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture(params=WRITERS)
def reread(request, tmp_path):
    def write_and_open(value):
        WRITERS[request.param](value, tmp_path / "file.pt")
        return Opened(tmp_path / "file.pt")

    return write_and_open


def opened_bytes(tmp_path, data):
    (tmp_path / "file.pkl").write_bytes(data)
    return Opened(tmp_path / "file.pkl")


def rewritten(path, change, compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old,
        zipfile.ZipFile(path, "w", compression) as new,
    ):
        for name in old.namelist():
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return Opened(path)


def test_every_dtype_keeps_its_bits(reread):
    raw = torch.arange(96, dtype=torch.uint8).reshape(2, 48)
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in DTYPES if hasattr(torch, name)}
    opened = reread(tensors)
    for name, tensor in tensors.items():
        assert opened.entries[name].dtype == name
        assert opened.entries[name].shape == [2, tensor.shape[1] * (2 if "float4" in name else 1)]
        assert opened.bytes(name) == bytes(range(96))


def test_views_give_their_own_values(reread):
    base, wave = torch.randn(4, 5, 6), torch.randn(3, 2, dtype=torch.complex64)
    tensors = {
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 3],
        "expanded": base[0, 0].expand(3, 6),
        "overlapping": base.flatten().unfold(0, 4, 2),
        "scalar": base[1, 2, 3],
        "empty": base[:, :0],
        "conj": wave.conj().T,
        "neg": wave.clone().conj().imag,
        "parameter": torch.nn.Parameter(base.bfloat16().mT),
    }
    tensors["tagged"] = base + 1
    tensors["tagged"].note = "x"
    opened = reread(tensors)
    for name, tensor in tensors.items():
        entry = opened.entries[name]
        assert opened.bytes(name) == torch_bytes(tensor), name
        assert (entry.shape, entry.stride) == (list(tensor.shape), list(tensor.stride()))
        assert (entry.offset, entry.requires_grad) == (tensor.storage_offset(), tensor.requires_grad)


def test_nested_values_are_named_as_in_a_capture(reread):
    one = torch.ones(1)
    plain = [
        None,
        True,
        -(2**70),
        0.5,
        "é",
        float("nan"),
        1j,
        b"ab",
        torch.half,
        torch.device("cpu"),
        np.int8(3),
    ]
    opened = reread(
        {"a.b": one, "a": {"b": one, 3: (one,)}, "v": plain, "size": one.shape, "max": one.max(0)}
    )
    assert list(opened.entries) == ["a.b", "a.b~2", "a.3.0", "max.0", "max.1"]
    assert list(opened.values.values()) == [
        *plain[:5],
        {"float": "nan"},
        {"complex": "1j"},
        {"bytes": "6162"},
        {"dtype": "float16"},
        {"device": None},
        3,
        1,
    ]
    assert not opened.unread


def test_a_state_dict_has_its_own_names(reread):
    state = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).state_dict()
    opened = reread(state)
    assert {name: opened.numbers(name) for name in opened.entries} == {
        k: v.tolist() for k, v in state.items()
    }
    assert not opened.values and not opened.unread


def test_numpy_arrays_inside(reread):
    base = np.arange(24.0).reshape(2, 3, 4)
    arrays = {
        "plain": base,
        "fortran": np.asfortranarray(base),
        "transposed": base.transpose(1, 0, 2),
        "big": base.astype(">i2"),
        "empty": base[:0],
        "scalar": np.float32(1.5),
    }
    opened = reread({**arrays, "text": np.array(["a"])})
    assert {name: opened.numbers(name) for name in opened.entries} == {
        k: v.tolist() for k, v in arrays.items()
    }
    assert list(opened.unread) == ["text"]


def test_sparse_and_jagged_tensors_match_a_capture(reread):
    dense, values = torch.tensor([[0, 1.0, 0], [2, 0, 3]]), torch.arange(1.0, 13).reshape(6, 2)
    offsets, jagged = torch.tensor([0, 2, 6]), torch.nested.nested_tensor_from_jagged
    tensors = {
        "repeats": torch.sparse_coo_tensor([[3, 0, 3, 1, 0, 3]], values, (4, 2)),
        "bfloat16": torch.sparse_coo_tensor([[1, 1, 0]], torch.tensor([1, 0.012, 2]).bfloat16(), (2,)),
        "unsorted": torch.sparse_coo_tensor([[1, 0], [0, 2]], [5, 6], (2, 3)),
        "none": torch.zeros(2, 2).to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "jagged": jagged(values, offsets),
        "holes": jagged(values, offsets, torch.tensor([1, 3])),
        "ragged last": jagged(values, offsets, torch.tensor([2, 1])).transpose(1, 2),
    }
    opened = reread(tensors)
    for name, tensor in tensors.items():
        expected, arrays = describe_tensor(tensor, "", name, copy=True)
        entry = opened.entries[name]
        assert (entry.layout, entry.shape, entry.full_shape) == (
            expected.layout,
            expected.shape,
            expected.full_shape,
        )
        assert opened.array(name).values().tolist() == arrays[name].values().tolist(), name
        assert entry.parts.keys() == expected.parts.keys()
        for part in entry.parts:
            assert opened.array(name, part).values().tolist() == arrays[f"{name}:{part}"].values().tolist()


def test_a_quantized_tensor_is_its_integers_and_their_scale(reread):
    opened = reread({"q": torch.quantize_per_tensor(torch.tensor([1.0, 2]), 0.5, 3, torch.qint8)})
    assert (opened.numbers("q.int_repr"), opened.values) == ([5, 7], {"q.scale": 0.5, "q.zero_point": 3})


def test_unknown_objects_are_unread_and_the_tensors_in_and_beside_them_are_not(reread):
    loop, linear = [], torch.nn.Linear(1, 1, bias=False)
    loop.append(loop)
    meta, pair = torch.empty(1, device="meta"), Pair(torch.ones(1), 2)
    opened = reread(
        {"module": linear, "f": len, "meta": meta, "loop": loop, "pair": pair, "x": torch.ones(1)}
    )
    assert list(opened.unread) == ["module", "f", "meta", "loop.0", "pair"]
    assert "torch.nn.modules.linear.Linear" in opened.unread["module"]
    assert list(opened.entries) == ["module._parameters.weight", "pair.0", "x"]
    assert opened.numbers("module._parameters.weight") == linear.weight.tolist()


def test_no_code_runs_even_from_a_nested_storage(reread, tmp_path):
    call = Reduces(os.mkdir, str(tmp_path / "ran"))
    nested = Reduces(torch.storage._load_from_bytes, pickle.dumps(call, 2))
    tensor = Reduces(torch._utils._rebuild_tensor_v2, nested, 0, (1,), (1,), False, {})
    opened = reread({"call": call, "nested": tensor, "x": torch.ones(1)})
    assert (list(opened.unread), list(opened.entries)) == (["call", "nested"], ["x"])
    assert not (tmp_path / "ran").exists()


def test_cuda_tensors_are_read_without_a_gpu(reread, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    opened = reread(torch.tensor([2.0]))
    assert (opened.entries["tensor"].device, opened.numbers("tensor")) == ("cuda:0", [2])


@pytest.mark.parametrize("protocol", [0, 1, 3])
def test_other_pickle_protocols(tmp_path, protocol):
    dump({"x": torch.tensor([1.0, 2]), "n": [10**30, -1.5, "a\n", False]}, tmp_path / "file.pkl", protocol)
    opened = Opened(tmp_path / "file.pkl")
    assert (opened.numbers("x"), list(opened.values.values())) == ([1, 2], [10**30, -1.5, "a\n", False])


def test_a_zip_that_is_big_endian_compressed_or_short_of_a_storage(tmp_path):
    def change(name, data):
        if name.endswith("data/0"):
            return np.frombuffer(data, "<f4").astype(">f4").tobytes()
        return None if name.endswith("data/1") else b"big" if name.endswith("byteorder") else data

    torch.save([torch.tensor([1 + 2j]), torch.ones(1)], tmp_path / "file.pt")
    opened = rewritten(tmp_path / "file.pt", change, zipfile.ZIP_DEFLATED)
    assert opened.numbers("0") == [1 + 2j]
    assert "lacks the storage '1'" in opened.damage("1")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_cut_file_is_damaged(tmp_path, writer):
    WRITERS[writer]({"x": torch.ones(99)}, tmp_path / "whole")
    data = (tmp_path / "whole").read_bytes()
    for size in (0, 1, 40, len(data) // 2, len(data) - 1):
        assert "file.pkl is " in opened_bytes(tmp_path, data[:size]).damage()


def test_a_second_pickle_in_the_file_is_not_passed_over(tmp_path):
    first, second = pickle.dumps(torch.ones(1)), pickle.dumps({"x": torch.zeros(1)})
    opened = opened_bytes(tmp_path, first + second)
    assert (opened.numbers("tensor"), opened.numbers("part2.x")) == ([1], [0])
    assert f"follows its first {len(first)} bytes" in opened_bytes(tmp_path, first + second[:-1]).damage()


def view_of(offset, shape, strides):
    storage = torch.ones(4)._typed_storage()
    return Reduces(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, {})


@pytest.mark.parametrize(
    ("offset", "shape", "strides", "cause"),
    [
        (1, (4,), (1,), "needs 20 bytes, and has 16"),
        (0, (2,), (2**62,), "false shape"),
        (3, (2,), (-1,), "negative"),
        (-1, (1,), (1,), "negative"),
        (0, (1,) * 65, (1,) * 65, "64 dimensions"),
        (0, (2, 2), (1,), "impossible"),
        (0, (0, 2**62, 2**62), (0, 0, 0), "impossible"),
    ],
)
def test_a_false_view_is_damaged_and_its_neighbour_is_not(reread, offset, shape, strides, cause):
    opened = reread([view_of(offset, shape, strides), view_of(1, (2,), (2,))])
    assert cause in opened.damage("0")
    assert opened.numbers("1") == [1, 1]


def doubling(leaf):
    for _ in range(60):
        leaf = [leaf, leaf]
    return pickle.dumps(leaf)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: doubling([]), "shared references"),
        (lambda: pickle.dumps(["x" * 10**6] * 1000), "shared references"),
        (lambda: pickle.dumps(view_of(0, (2**20, 2**20), (0, 0))), "expands to tensors past the limit"),
        (lambda: b"\x80\x04N" + b"\x85" * 50_000 + b".", "nested more than 100 deep"),
        (lambda: b"\x80\x04\x8e" + (2**62).to_bytes(8, "little") + b".", "false size"),
        (lambda: b"\x80\x04\x8d" + (2**62).to_bytes(8, "little") + b".", "bytes of text"),
        (lambda: b"\x80\x04\x8b\xff\xff\xff\x7f.", "integer of over"),
    ],
)
def test_a_small_pickle_cannot_ask_for_much(tmp_path, make, cause):
    assert cause in opened_bytes(tmp_path, make()).damage()


def test_a_huge_memo_index_and_a_deep_key_cost_little(tmp_path):
    opened = opened_bytes(tmp_path, b"\x80\x04}r\xff\xff\xff\x7fN" + b"\x85" * 50_000 + b"K\x07s.")
    assert "nested more than 100 deep" in opened.damage()


def test_operations_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(unpickler, "MAX_OPERATIONS", 100)
    assert "limit of 100 pickle operations" in opened_bytes(tmp_path, pickle.dumps([0] * 200)).damage()


def test_a_tensor_that_an_object_holds_twice_has_both_names(tmp_path):
    x = torch.arange(4.0)
    for name, other in (("copied.pt", x.clone()), ("tied.pt", x)):
        torch.save(argparse.Namespace(embed=x, head=other), tmp_path / name)
    assert numdiff.compare(tmp_path / "copied.pt", tmp_path / "tied.pt").counts == {
        "identical": 2,
        "uncovered": 1,
    }
