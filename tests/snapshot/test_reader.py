import json

import pytest

from numdiff import NumdiffError
from numdiff.snapshot.reader import read_snapshot
from numdiff.snapshot.storage.folder import LocalFolder


def case(key="n=1", **entry):
    tensor = {"file": "k/a.safetensors", "key": "x", "dtype": "float32", "shape": [1], **entry}
    return {"kernel": "k", "key": key, "inputs": {"tensors": {"x": tensor}}}


def opened(folder, text):
    (folder / "manifest.json").write_bytes(text if isinstance(text, bytes) else json.dumps(text).encode())
    return read_snapshot(LocalFolder(str(folder)), "here")


def manifest(*cases, **changes):
    return {"format": 1, "complete": True, "cases": list(cases), **changes}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{"format": 1, "comp', "truncated or not valid JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"[" * 100_000, "nested too deeply"),
        ([], "names no format version"),
        (manifest(format=2), "format 2, newer than format 1: upgrade numdiff"),
        (manifest(case(shape=["1"])), "cases.0.inputs.tensors.x.shape.0 should be an integer, not '1'"),
        (manifest({"key": ""}), "cases.0 lacks 'kernel'"),
        (manifest(case("a=1,b=2"), case("b=2,a=1")), "twice"),
        *[
            (manifest(case(file=path)), "outside the snapshot")
            for path in ("../x", "/etc/x", "k/../../x", "C:/x", "..\\x", "", "k/\0")
        ],
    ],
)
def test_a_bad_manifest_gets_one_message_that_names_it(tmp_path, text, words):
    with pytest.raises(NumdiffError, match=f"manifest.json.*{words}"):
        opened(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_and_a_later_release_extended_still_opens(tmp_path, encoding):
    text = json.dumps(manifest(case(later=1), later=2), indent=1).replace("\n", "\r\n")
    assert opened(tmp_path, text.encode(encoding)).manifest.cases[0].id == "k/n=1"


def test_an_incomplete_snapshot_has_the_whole_lines_of_its_journal(tmp_path):
    (tmp_path / "journal.jsonl").write_text(f"{json.dumps(case())}\n{json.dumps(case('n=2'))[:-9]}")
    snapshot = opened(tmp_path, manifest(complete=False, planned=3))
    assert "incomplete (1 of 3 cases)" in snapshot.incomplete


@pytest.mark.parametrize("changes", [{"planned": 2}, {"shard": [1, 2]}])
def test_a_part_is_incomplete(tmp_path, changes):
    assert "incomplete" in opened(tmp_path, manifest(case(), **changes)).incomplete
