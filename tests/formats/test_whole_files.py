"""What is read beside a file's plain tensors, under which names, and what does not count as a difference."""

import argparse
import bz2
import collections
import datetime
import gzip
import io
import json
import lzma
import pathlib
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tensor_files import WRITERS, Opened

import numdiff
from numdiff.formats.containers import compression
from numdiff.formats.unread import holds_number

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
X = torch.linspace(1, 2, 8)
Result = collections.namedtuple("Result", "loss tokens")


def outcome(tmp_path, old, new, name="a.pt", write=torch.save):
    """The status, and the gap or else the verdict of each finding that is not identical."""
    for side, value in (("old", old), ("new", new)):
        write(value, tmp_path / f"{side}-{name}")
    result = numdiff.compare(tmp_path / f"old-{name}", tmp_path / f"new-{name}")
    return result.status, {f.id: f.gap or f.verdict for f in result.findings if f.verdict != "identical"}


def tagged(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def test_a_tensors_attributes_are_compared_under_its_name(tmp_path):
    old, new = (tagged(X.to(torch.float8_e4m3fn), scale=torch.tensor([scale])) for scale in (1.0, 448.0))
    assert outcome(tmp_path, {"w": old}, {"w": new}) == (1, {"w.scale": "values"})
    assert outcome(tmp_path, old, X.to(torch.float8_e4m3fn)) == (1, {"scale": "missing"})


def test_the_marks_that_torch_leaves_on_a_tensor_are_no_difference(tmp_path):
    marked = tagged(X.clone(), _dynamo_weak_dynamic_indices={0}, _is_hf_initialized=True)
    assert outcome(tmp_path, marked, X) == (0, {})


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (Result(1.5, 7), (0, {"r": "unread"})),
        (Result(1.5 + 2e-16, 7), (0, {"r": "unread", "r.0": "close"})),
        (Result(99.0, 7), (1, {"r": "unread", "r.0": "values"})),
        (Result(1.5, 8), (2, {"r": "inconclusive"})),
    ],
)
def test_an_unknown_objects_floats_are_judged_and_the_rest_must_be_equal(tmp_path, new, expected):
    assert outcome(tmp_path, {"x": X, "r": Result(1.5, 7)}, {"x": X, "r": new}) == expected


def test_only_a_table_of_versions_is_passed_over_as_a_state_dicts_metadata(tmp_path):
    def state(metadata):
        return tagged(collections.OrderedDict(x=X), _metadata=metadata)

    assert outcome(tmp_path, state({"": {"version": 1}}), state({"": {"version": 2}})) == (0, {})
    scales = (state({"": {"scale": torch.tensor(scale)}}) for scale in (1.0, 448.0))
    assert outcome(tmp_path, *scales)[0] == 1


def test_a_duration_is_a_number(tmp_path):
    assert outcome(tmp_path, *({"x": X, "t": datetime.timedelta(days)} for days in (1, 448)))[0] == 2


def test_where_and_when_a_checkpoint_was_made_is_no_difference(tmp_path):
    def checkpoint(run, function):
        arguments = argparse.Namespace(
            lr=0.1, logs=f"runs/Dec2{run}_14-20-51", device=torch.device("cpu", run)
        )
        when = datetime.datetime(2026, 1, run)
        return {"x": X, "args": arguments, "at": when, "in": pathlib.Path(f"/{run}"), "f": function}

    status, findings = outcome(tmp_path, checkpoint(1, len), checkpoint(2, abs))
    assert (status, set(findings.values())) == (0, {"unread"})


def test_a_list_that_one_side_shares_is_read_under_both_names(tmp_path):
    shared = [1.5, 2]
    old = argparse.Namespace(x=X, a=shared, b=shared)
    assert outcome(tmp_path, old, argparse.Namespace(x=X, a=[1.5, 2], b=[1.5, 2]))[0] == 0
    assert outcome(tmp_path, old, argparse.Namespace(x=X, a=[1.5, 2], b=[9.5, 2]))[1]["b.0"] == "values"


@pytest.mark.parametrize("writer", [*WRITERS, "npy"])
def test_each_field_of_records_is_a_tensor(tmp_path, writer):
    dtype = np.dtype(
        [("é", "i1"), ("pair", ">f8", (2,)), ("inner", [("b", "u2")]), ("text", "S3")], align=True
    )
    array = np.zeros((2, 3), dtype, order="F")
    array["é"], array["inner"]["b"] = np.arange(6).reshape(2, 3), np.arange(6, 12).reshape(2, 3)
    array["pair"] = np.arange(12).reshape(2, 3, 2) / 4
    WRITERS.get(writer, lambda value, path: np.save(path, value))(array, tmp_path / "a.npy")
    opened = Opened(tmp_path / "a.npy")
    expected = {"é": array["é"], "pair": array["pair"], "inner.b": array["inner"]["b"]}
    assert {name: opened.numbers(name) for name in opened.entries} == {
        k: v.tolist() for k, v in expected.items()
    }
    assert list(opened.unread) == ["text"]


def test_a_masked_array_is_its_data_its_mask_and_its_fill_value(tmp_path):
    old, new = (np.ma.array(X.numpy(), mask=X.numpy() > limit) for limit in (1.5, 1.9))
    assert old.fill_value > 1e19  # Asking for it stores it.
    assert outcome(tmp_path, {"m": old}, {"m": new}) == (1, {"m.mask": "values"})
    assert Opened(tmp_path / "old-a.pt").numbers("m") == X.tolist()


def test_each_save_into_one_file_is_compared(tmp_path):
    def write(values, path):
        with path.open("wb") as file:
            for value in values:
                torch.save({"x": value}, file)

    assert outcome(tmp_path, [X, X, X], [-X, X, -X], write=write) == (1, {"x": "values", "part3.x": "values"})


def test_torchscript_keeps_numbers_in_its_constants_and_its_code(tmp_path):
    def write(function, path):
        function.save(str(path))

    def script(factor):
        return torch.jit.CompilationUnit(f"def f(x):\n    return x * {factor}\n").f

    old, new = (torch.jit.trace(lambda x, constant=each: x + constant, X.clone()) for each in (X, -X))
    assert outcome(tmp_path, old, new, write=write)[1]["constants.0"] == "values"
    for factor, gap in ((2, "unread"), (3, "inconclusive")):
        assert outcome(tmp_path, script(2), script(factor), write=write)[1]["other_members"] == gap


def test_the_order_of_a_torchscript_classs_constants_is_no_difference(tmp_path):
    def write(lines, path):
        torch.save(X, path)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("a/code/m.py", "class M(Module):\n" + "".join(lines))

    eps, size = "  eps : Final[float] = 0.1\n", "  size : Final[int] = 2\n"
    assert outcome(tmp_path, [eps, size], [size, eps], write=write)[0] == 0
    assert outcome(tmp_path, [eps, size], [size, eps.replace("0.1", "0.9")], write=write)[0] == 2


def test_safetensors_metadata_counts_only_if_it_holds_numbers(tmp_path):
    def compared(old, new):
        return outcome(
            tmp_path, old, new, "a.safetensors", lambda each, path: save_file({"x": X}, path, each)
        )

    assert compared({"format": "pt", "torch_version": "2.9"}, {"torch_version": "2.13", "by": "run-7"}) == (
        0,
        {},
    )
    assert compared({"torch": "2.9", "GPU": "CUDA 12.8"}, {"torch": "2.13", "GPU": "CUDA 13.0"})[0] == 0
    assert compared({"scale": "1"}, {"scale": "1"}) == (0, {"__metadata__.scale": "unread"})
    assert compared({"scale": "1"}, {"scale": "448"}) == (2, {"__metadata__.scale": "inconclusive"})


def test_which_texts_hold_numbers():
    assert all(map(holds_number, ["1", "-1.5e-3", '{"a":2}', "[0.5, 1]", "scale=4", "nan"]))
    assert not any(map(holds_number, ["pt", "fp8", "2.9.1", "runs/7/x", "2026-01-31 12:00:05", "info"]))


def test_a_tensor_of_an_unknown_dtype_hides_no_other(tmp_path):
    def write(data, path):
        narrow = {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}
        text = json.dumps({"n": narrow, "x": {"dtype": "U8", "shape": [1], "data_offsets": [3, 4]}}).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + data)

    assert outcome(tmp_path, b"abcd", b"abcd", "a.safetensors", write) == (0, {"n": "unread"})
    assert outcome(tmp_path, b"abcd", b"abcz", "a.safetensors", write) == (1, {"n": "unread", "x": "values"})
    assert outcome(tmp_path, b"abcd", b"azcd", "a.safetensors", write) == (2, {"n": "inconclusive"})


@pytest.mark.parametrize(("extension", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_reads_as_its_content(tmp_path, extension, library, monkeypatch):
    file = io.BytesIO()
    np.savez_compressed(file, x=X.numpy())
    save_file({"x": X}, tmp_path / "plain.safetensors")
    plain = (tmp_path / "plain.safetensors").read_bytes()
    files = {"a.pickle": pickle.dumps({"x": X}), "b.npz": file.getvalue(), "c.safetensors": plain}
    for name, data in files.items():
        (tmp_path / f"{name}.{extension}").write_bytes(library.compress(data))
    (tmp_path / f"cut.pkl.{extension}").write_bytes(library.compress(files["a.pickle"])[:-9])
    opened = Opened(tmp_path)
    assert [opened.numbers(f"{name}/x") for name in "abc"] == [X.tolist()] * 3
    assert "truncated or damaged" in opened.damage("cut")
    monkeypatch.setattr(compression, "FREE_BYTES", 9)
    monkeypatch.setattr(compression, "MAX_RATIO", 0)
    assert "expands past the limit of 9 bytes" in Opened(tmp_path / f"a.pickle.{extension}").damage()
