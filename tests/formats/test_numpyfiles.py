import numpy as np
import pytest
from tensor_files import Opened

from numdiff.formats.containers import archives

BASE = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    f"{code}{order}": np.array(BASE * (1 + 2j if "c" in code else 1), code, order=order)
    for code in ("?", "i1", ">u2", "<i8", ">i8", "<f2", ">f2", ">f4", "<f8", ">c8", ">c16")
    for order in "CF"
} | {"scalar": np.array(1.5), "empty": np.zeros((0, 3), order="F")}


def test_npy_in_every_order(tmp_path):
    for index, array in enumerate(ARRAYS.values()):
        with (tmp_path / f"{index}.npy").open("wb") as file:
            np.lib.format.write_array(file, array, (index % 3 + 1, 0))
    opened = Opened(tmp_path)
    for index, array in enumerate(ARRAYS.values()):
        assert (opened.entries[str(index)].dtype, opened.numbers(str(index))) == (
            array.dtype.name,
            array.tolist(),
        )


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS, text=np.array(["a"]))
    opened = Opened(tmp_path / "a.npz")
    assert {name: opened.numbers(name) for name in opened.entries} == {
        k: v.tolist() for k, v in ARRAYS.items()
    }
    assert list(opened.unread) == ["text"]


def test_a_large_compressed_member_is_inflated_once_and_only_when_read(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_IN_MEMORY", 1000)
    array = np.asfortranarray(np.arange(90_000, dtype=">f4").reshape(300, 300))
    np.savez_compressed(tmp_path / "a.npz", x=array)
    archives._inflated.cache_clear()
    stored = Opened(tmp_path / "a.npz").array("x")
    assert archives._inflated.cache_info().misses == 0
    for start in (80_001, 7, 40_000):
        assert stored.values(start, start + 999).tolist() == array.reshape(-1)[start : start + 999].tolist()
    assert archives._inflated.cache_info().misses == 1


def test_a_damaged_member_hides_no_other(tmp_path):
    path = tmp_path / "a.npz"
    np.savez_compressed(path, bad=np.random.default_rng(0).random(5000), good=np.ones(1))
    data = bytearray(path.read_bytes())
    data[20_000] ^= 1
    path.write_bytes(data)
    assert "checksum" in Opened(path).damage("bad")
    assert Opened(path).numbers("good") == [1]


def test_a_saved_dict_is_read_as_a_pickle(tmp_path):
    np.save(tmp_path / "a.npy", {"x": np.ones(2), "n": 3})
    opened = Opened(tmp_path / "a.npy")
    assert (opened.numbers("x"), opened.values) == ([1, 1], {"n": 3})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:30], "truncated"),
        (lambda data: data + bytes(8), "follows its first 152 bytes"),
        (lambda data: data.replace(b"(3,), }" + b" " * 12, b"(9999999999999,), }"), "false shape"),
        (lambda data: data.replace(b"(3,), } ", b"(-3,), }"), "negative"),
        (lambda data: data.replace(b"(3,)", b"f(3)"), "gives no dtype, order and shape"),
        (lambda data: data[:6] + b"\x02\x00\xff\xff\xff\xff", "past the limit"),
    ],
)
def test_a_false_npy_is_damaged(tmp_path, change, cause):
    path = tmp_path / "a.npy"
    np.save(path, np.ones(3))
    path.write_bytes(change(path.read_bytes()))
    assert cause in Opened(path).damage()
