import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from command import environment
from safetensors.numpy import save_file
from tensor_files import Opened, dump

from numdiff.errors import NumdiffError
from numdiff.formats.opening import open_pair, open_snapshot

ONE = np.ones(2, np.float32)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def put(root, path, content=None):
    file = root / path
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        file.write_bytes(content)
    else:
        save_file(content or {"w": ONE}, file)
    return file


def manifest(**fields):
    return json.dumps({"format": 1, "complete": True, **fields}).encode()


def refusal(path):
    with pytest.raises(NumdiffError) as caught:
        open_snapshot(path)
    return str(caught.value)


def test_ids_are_the_path_without_its_extension_then_the_name(tmp_path):
    lone = put(tmp_path, "a/b.safetensors")
    np.save(tmp_path / "c.npy", ONE)
    torch.save({"x": torch.ones(1)}, tmp_path / "step.100")
    assert list(Opened(tmp_path).entries) == ["a/b/w", "c", "step.100/x"]
    assert list(Opened(lone).entries) == ["w"]
    assert list(Opened(tmp_path / "c.npy").entries) == ["tensor"]
    assert [open_snapshot(path).manifest.kind for path in (lone, lone.parent)] == ["safetensors"] * 2


def test_a_capture_opens_by_its_folder_or_its_manifest(tmp_path):
    file = put(tmp_path, "manifest.json", manifest(id="x"))
    assert open_snapshot(tmp_path).manifest.id == open_snapshot(file).manifest.id == "x"


@pytest.mark.parametrize("extension", ["safetensors", "npy", "npz", "pt", "pkl", "bin"])
@pytest.mark.parametrize(("content", "cause"), [(LFS, "git lfs pull"), (b"PK\x03\x04 cut short", "bad.")])
def test_a_damaged_file_hides_no_other(tmp_path, extension, content, cause):
    put(tmp_path, "good.safetensors")
    put(tmp_path, f"bad.{extension}", content)
    opened = Opened(tmp_path)
    assert opened.numbers("good/w") == [1, 1]
    if extension == "bin" and content != LFS:
        assert list(opened.unread) == ["bad.bin"]
    else:
        assert cause in opened.damage("bad")
        assert cause in Opened(tmp_path / f"bad.{extension}").damage()


def test_a_broken_link_and_a_pipe_are_damaged_files(tmp_path):
    (tmp_path / "link.npy").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.pt")
    assert "No such file" in Opened(tmp_path).damage("link")
    assert "not a regular file" in Opened(tmp_path).damage("pipe")
    assert "is a link to nowhere" in refusal(tmp_path / "link.npy")


def test_tensor_files_without_a_reader_are_listed_and_other_files_are_not(tmp_path):
    put(tmp_path, "model.safetensors")
    for name in ("model.onnx", "README.md", "._model.safetensors", ".git/lfs/x.pt", "plot.png"):
        put(tmp_path, name, b"\x00\x05\x16")
    put(tmp_path, "config.json", b'{"eps": 1}')
    put(tmp_path, "weights", b"\x89HDF\r\n")
    opened = Opened(tmp_path)
    assert (list(opened.entries), list(opened.unread)) == (["model/w"], ["model.onnx", "weights"])
    assert "model.onnx is not a kind of file that numdiff reads" in refusal(tmp_path / "model.onnx")


def test_the_bytes_decide_the_kind(tmp_path):
    dump({"x": torch.ones(1)}, tmp_path / "a.pt")
    torch.save({"x": torch.ones(1)}, tmp_path / "b.pkl")
    torch.save({"x": torch.ones(1)}, tmp_path / "c.pth.tar")
    save_file({"x": ONE[:1]}, tmp_path / "d.bin")
    opened = Opened(tmp_path)
    assert {name: opened.numbers(name) for name in opened.entries} == {
        f"{name}/x": [1] for name in ("a", "b", "c.pth.tar", "d")
    }


def test_a_missing_path_and_a_folder_with_nothing_to_read(tmp_path):
    (tmp_path / "baseline").mkdir()
    assert f"does not exist: did you mean {tmp_path}/baseline?" in refusal(tmp_path / "basline")
    assert "baseline is empty" in refusal(tmp_path / "baseline")
    put(tmp_path, "notes.txt", b"hello")
    assert "holds no snapshot and no tensor file" in refusal(tmp_path)
    assert "empty path" in refusal("")


@pytest.mark.parametrize(
    "text", [b'{"name": "app"}', b"[1]", b'{"format": "pt"}', b'{"format": 3, "files": []}']
)
def test_another_tools_manifest_is_passed_over(tmp_path, text):
    put(tmp_path, "manifest.json", text)
    put(tmp_path, "m.safetensors")
    assert list(Opened(tmp_path).entries) == ["m/w"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "has lost its manifest.json"),
        (manifest()[:-3], "truncated"),
        (manifest(format=99), "upgrade numdiff"),
        (b"{}", "not a numdiff manifest"),
    ],
)
def test_a_capture_is_never_read_as_plain_files(tmp_path, text, cause):
    put(tmp_path, "softmax/rows=1/eager-fwd.safetensors")
    if text:
        put(tmp_path, "manifest.json", text)
    assert cause in refusal(tmp_path)


def test_a_folder_of_snapshots_names_them(tmp_path):
    put(tmp_path, "v1/manifest.json", manifest())
    assert f"did you mean {tmp_path}/v1?" in refusal(tmp_path)
    put(tmp_path, "v2/manifest.json", manifest())
    assert f"holds 2 snapshots: name one of {tmp_path}/v1, {tmp_path}/v2" in refusal(tmp_path)


@pytest.mark.parametrize(("other", "shared"), [("a.npy", "'a'"), ("a/w.npy", "'a/w'")])
def test_two_files_with_one_id_are_refused(tmp_path, other, shared):
    put(tmp_path, "a.safetensors")
    np.save(put(tmp_path, other, b""), ONE)
    assert f"both give the id {shared}" in refusal(tmp_path)


def test_a_lone_file_stands_against_a_folder_with_one(tmp_path):
    lone = put(tmp_path, "lone.safetensors")
    put(tmp_path, "folder/model.safetensors")
    assert [list(Opened(side).entries) for side in open_pair(tmp_path / "folder", lone)] == [["w"], ["w"]]
    put(tmp_path, "folder/other.safetensors")
    with pytest.raises(NumdiffError, match="give two files or two folders"):
        open_pair(lone, tmp_path / "folder")


def test_readers_load_when_needed_and_torch_never(tmp_path):
    put(tmp_path, "plain/a.safetensors")
    torch.save(torch.ones(2), tmp_path / "b.pt")
    script = """
import sys
from numdiff.formats.opening import open_snapshot
open_snapshot("plain")
print([name for name in ("numdiff.formats.torch_pickle.unpickler", "numdiff.formats.views") if name in sys.modules])
print(len(open_snapshot(".").manifest.cases), "torch" in sys.modules)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment(), capture_output=True
    )
    assert result.stdout.decode().splitlines() == ["[]", "2 False"], result.stderr


@pytest.mark.parametrize("part", ["softmax", "softmax/n=1"])
def test_a_folder_inside_a_snapshot_is_not_read_as_plain_files(tmp_path, part):
    (tmp_path / "softmax/n=1").mkdir(parents=True)
    save_file({"output": ONE}, tmp_path / "softmax/n=1/eager-fwd.safetensors")
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 1, "complete": False}))
    with pytest.raises(NumdiffError, match=r"is a part of the snapshot.*--only"):
        open_snapshot(tmp_path / part)
