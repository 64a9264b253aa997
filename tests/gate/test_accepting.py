import os
from dataclasses import replace

import fsspec
import numpy as np
import pytest
from command import numdiff as command
from gating import TRUE, X, contents, edit_manifest, flip_last_byte
from safetensors.numpy import load_file
from snapshots import ENVIRONMENT, case, crashed, jagged, nudged, tensor, verdicts, write

import numdiff
from numdiff.formats.opening import open_snapshot
from numdiff.gate import accepting
from numdiff.snapshot.ids import case_key
from numdiff.snapshot.integrity import first_fault
from numdiff.snapshot.manifest import Failure, KernelLaunch, LaunchedCode, Run, files_of
from numdiff.snapshot.storage.code_texts import text_name, write_text
from numdiff.snapshot.storage.connection import Connection, TransferError
from numdiff.snapshot.writing import revision
from numdiff.snapshot.writing.local import open_folder_writer

BOTH = {"output": X, "output.1": X, "grad.x": X}
OFF = {name: values + 1 for name, values in BOTH.items()}
UPGRADED = {**ENVIRONMENT, "triton": {"version": "3.7.1"}}


def snapshot(root, *cases, **fields):
    """With the parameters that a real capture has."""
    write(root, *cases, **fields)
    built = [
        replace(each, params=dict(pair.split("=") for pair in each.key.split(",")))
        for each in open_snapshot(root).manifest.cases
    ]
    assert all(case_key(each.params) == each.key for each in built)
    edit_manifest(root, cases=built)
    return root


def accept(old, new, *only, **options):
    done = accepting.accept(open_snapshot(old), open_snapshot(new), only=only, **options)
    after = open_snapshot(old)
    assert after.incomplete is None
    assert first_fault(after, after.manifest.cases) is None
    return done


def differing(old, new):
    return {
        id: verdict
        for id, verdict in verdicts(numdiff.compare(old, new, policy=[])).items()
        if verdict != "identical"
    }


def two_cases(folder):
    old = snapshot(folder / "old", case({"triton": BOTH}), case({"triton": BOTH}, key="n=2"))
    return old, snapshot(
        folder / "new", case({"triton": OFF}), case({"triton": OFF}, key="n=2"), environment=UPGRADED
    )


def test_one_tensor_moves_and_its_neighbours_in_the_file_stay(tmp_path):
    old, new = two_cases(tmp_path)
    (old / "README").write_text("mine")
    before, source = contents(old), contents(new)
    said = command(
        "accept", old, new, "--only", "op/n=1/triton/output.1", "--reason", "meant", status=0
    ).stdout
    stored = load_file(old / "op/n=1/triton-fwd.safetensors")
    assert (stored["output"] == X).all() and (stored["output.1"] == X + 1).all()
    after = contents(old)
    assert {name for name in before | after if before.get(name) != after.get(name)} == {
        "manifest.json",
        "op/n=1/triton-fwd.safetensors",
    }
    assert contents(new) == source
    assert sorted(os.listdir(tmp_path)) == ["new", "old"]
    manifest = open_snapshot(old).manifest
    (record,) = manifest.accepts
    assert (record.reason, record.environment, manifest.environment) == ("meant", UPGRADED, ENVIRONMENT)
    assert said.splitlines()[-1] == f"ACCEPTED  1 change into {old} (1 values)"
    assert "triton 3.7.1, NVIDIA H100: meant" in numdiff.render(numdiff.compare(old, new), everything=True)


def test_accepting_everything_takes_the_environment_and_then_there_is_nothing_left(tmp_path):
    old, new = two_cases(tmp_path)
    before = contents(old)
    assert len(accept(old, new, dry_run=True).accepted.changes) == 7
    assert contents(old) == before
    accept(old, new)
    result = numdiff.compare(old, new, policy=[])
    assert (result.counts, result.environment, result.notes) == ({"identical": 6}, [], ())
    before = contents(old)
    assert "NOTHING TO ACCEPT" in command("accept", old, new, status=0).stdout
    assert contents(old) == before


def test_every_kind_of_leaf_moves(tmp_path):
    leaves = {
        "output": jagged(X, [0, 3, 16]),
        "output.1": tensor(X, repeats=[nudged(X)]),
        "output.2": 2.5,
        "mutated.x": X,
    }
    old = snapshot(tmp_path / "old", case({"triton": BOTH}, key="a=1,b=2"))
    new = snapshot(
        tmp_path / "new",
        case({"triton": leaves, "more": BOTH}, key="b=2,a=1"),
        case({"triton": BOTH}, kernel="next"),
    )
    accept(old, new)
    assert numdiff.compare(old, new, policy=[]).counts == {"identical": 10}
    assert sorted(os.listdir(old / "op")) == ["a=1,b=2"]
    assert open_snapshot(old).manifest.kernels["op"].backends == ["triton", "more"]


def test_a_narrower_capture_removes_nothing_unless_asked(tmp_path):
    old = snapshot(tmp_path / "old", case({"triton": BOTH, "eager": BOTH}), case({"triton": BOTH}, key="n=2"))
    request = {"axes": {"n": ["1"]}, "backends": ["triton"], "mode": "fwd"}
    new = snapshot(tmp_path / "new", case({"triton": {"output": X + 1}}), request=request)
    done = accept(old, new)
    assert {(each.id, each.verdict) for each in done.accepted.changes} == {
        ("op/n=1/triton/output", "values"),
        ("op/n=1/triton/output.1", "missing"),
    }
    assert len(done.kept) == 7
    accept(old, new, "op/n=2", remove=True)
    assert [each.id for each in open_snapshot(old).manifest.cases] == ["op/n=1"]
    assert not (old / "op/n=2").exists()
    accept(old, new, remove=True)
    assert differing(old, new) == {}


def test_what_the_same_capture_no_longer_has_is_removed(tmp_path):
    old = snapshot(tmp_path / "old", case({"triton": BOTH}), case({"triton": BOTH}, kernel="gone"))
    accept(old, snapshot(tmp_path / "new", case({"triton": BOTH})), "gone")
    assert list(open_snapshot(old).manifest.kernels) == ["op"]


UPSTREAM = {"x": X, "upstream.output": X}


@pytest.mark.parametrize(
    ("results", "fields", "only", "said"),
    [
        ({}, {"complete": False}, (), "incomplete"),
        ({}, {"shard": [1, 2]}, (), "only shard"),
        ({}, {"kind": "recording"}, (), "captures only"),
        ({}, {}, ("tritno",), "matches no id"),
        ({"backends": {"triton": crashed(), "eager": OFF}}, {}, (), "A crash cannot be accepted"),
        (
            {"inputs": UPSTREAM | {"x": X + 1}},
            {},
            ("*/triton",),
            "the input x differs in new, but op/n=1/eager/output would stay",
        ),
        (
            {"inputs": UPSTREAM | {"upstream.output": X + 1}},
            {},
            ("*/triton",),
            "op/n=1/eager/grad.x would stay",
        ),
    ],
)
def test_a_refusal_changes_nothing(tmp_path, results, fields, only, said):
    old = snapshot(
        tmp_path / "old",
        case({"triton": BOTH}, key="n=0"),
        case({"triton": BOTH, "eager": BOTH}, inputs=UPSTREAM),
    )
    second = case(**{"backends": {"triton": OFF, "eager": OFF}, "inputs": UPSTREAM, **results})
    new = snapshot(tmp_path / "new", case({"triton": OFF}, key="n=0"), second, **fields)
    before = contents(old)
    with pytest.raises(numdiff.NumdiffError, match=said):
        accept(old, new, *only)
    assert contents(old) == before


@pytest.mark.parametrize(("side", "said"), [("old", "Restore it first"), ("new", "which is damaged")])
def test_a_damaged_side_is_refused(tmp_path, side, said):
    old, new = two_cases(tmp_path)
    flip_last_byte(tmp_path / side / "op/n=1/inputs.safetensors")
    before = contents(old)
    assert said in command("accept", old, new, status=2).stderr
    assert contents(old) == before


def test_other_inputs_come_with_their_whole_case_or_with_all_its_gradients(tmp_path):
    old = snapshot(
        tmp_path / "old",
        *(
            case({"triton": BOTH}, key=key, inputs=UPSTREAM, reference={"output": TRUE, "grad.x": TRUE})
            for key in ("n=1", "n=2")
        ),
    )
    new = snapshot(
        tmp_path / "new",
        case({"triton": OFF}, inputs={"x": X + 1}, reference={"output": TRUE + 1}),
        case({"triton": OFF}, key="n=2", inputs=UPSTREAM | {"upstream.output": X + 1}),
    )
    accept(old, new, "op/n=1", "op/n=2/triton/grad.x")
    assert differing(old, new) == {"op/n=2/triton/output": "values", "op/n=2/triton/output.1": "values"}
    assert (load_file(old / "op/n=1/reference-fwd.safetensors")["output"] == TRUE + 1).all()
    assert list(open_snapshot(old).manifest.cases[1].reference.tensors) == ["output"]


def test_rules_move_only_with_their_whole_kernel(tmp_path):
    old = snapshot(tmp_path / "old", case({"triton": BOTH}))
    new = snapshot(tmp_path / "new", case({"triton": OFF}), rules=[{"atol": 9}])
    accept(old, new, "*/output")
    assert open_snapshot(old).manifest.kernels["op"].rules == []
    accept(old, new, "op")
    assert open_snapshot(old).manifest.kernels["op"].rules == [{"atol": 9}]


def test_a_text_stays_while_any_case_lists_it(tmp_path):
    old, new = two_cases(tmp_path)
    for root in (old, new):
        name = text_name(root.name.encode(), "py")
        write_text(root / "code" / name, root.name.encode())
        code = LaunchedCode(kernels=[KernelLaunch("triton", "k", source=name)])
        cases = open_snapshot(root).manifest.cases
        edit_manifest(
            root,
            cases=[
                replace(each, backends={"triton": replace(each.backends["triton"], code=code)})
                for each in cases
            ],
        )
    accept(old, new, "op/n=1")
    assert sorted(contents(old / "code").values()) == [b"new", b"old"]
    accept(old, new)
    assert list(contents(old / "code").values()) == [b"new"]


@pytest.mark.parametrize("reference", ["fixed", "moving", "none"])
def test_small_steps_cannot_add_up_unseen(tmp_path, reference):
    def step(number):
        values = TRUE * (1 + 1e-4 * 1.5**number)
        true = {"fixed": {"output": TRUE}, "moving": {"output": values}, "none": None}[reference]
        return snapshot(
            tmp_path / str(number), case({"triton": {"output": values.astype(np.float32)}}, reference=true)
        )

    old = step(0)
    for number in (1, 2):
        accept(old, step(number))
    said = command("accept", old, step(3), status=0).stdout
    wanted = (
        "1.00e-04 in the first baseline, 3.38e-04 now (3.38x)"
        if reference == "fixed"
        else "moved by 2.37e-04 in all"
    )
    if reference != "none":
        assert "WARNING   op/n=1/triton/output: accepted 3 times" in said
        assert wanted in said
    later = step(4)
    for judge in (numdiff.compare, numdiff.release):
        assert wanted in numdiff.render(judge(old, later, policy=[]))


def test_the_first_reference_stays_until_every_backend_has_moved(tmp_path):
    old = snapshot(tmp_path / "old", case({"eager": BOTH, "triton": BOTH}, reference={"output": TRUE}))
    new = snapshot(tmp_path / "new", case({"eager": OFF, "triton": OFF}, reference={"output": TRUE + 1}))
    for only, true in (("*/triton", TRUE), ("*/eager", TRUE + 1)):
        accept(old, new, only)
        assert (load_file(old / "op/n=1/reference-fwd.safetensors")["output"] == true).all()


def test_a_full_disk_a_lock_or_a_change_meanwhile_leave_the_baseline_alone(tmp_path, monkeypatch):
    old, new = two_cases(tmp_path)
    stale = open_snapshot(old)
    edit_manifest(old, id="another")
    before = contents(old)
    with pytest.raises(numdiff.NumdiffError, match="changed while"):
        accepting.accept(stale, open_snapshot(new))
    with open_folder_writer(old, force=True), pytest.raises(numdiff.NumdiffError, match="is writing to"):
        accept(old, new)

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(revision, "write_tensors", full)
    with pytest.raises(numdiff.NumdiffError, match="No space left"):
        accept(old, new)
    assert contents(old) == before
    assert sorted(os.listdir(tmp_path)) == ["new", "old"]


def test_accepting_settles_an_unread_result_and_a_fixed_crash(tmp_path):
    def unread(digest):
        return Run(unread={"output": "an object"}, unread_digests={"output": digest})

    old, new = two_cases(tmp_path)
    for side, digest in ((old, "a"), (new, "b")):
        first, second = open_snapshot(side).manifest.cases
        if side == old:
            second = replace(second, backends={"triton": Run(failure=Failure("crash", "segfault"))})
        edit_manifest(side, cases=[replace(first, backends={"triton": unread(digest)}), second])
    assert not numdiff.compare(old, new).passed
    done = accept(old, new)
    assert numdiff.compare(old, new).passed
    assert done.accepted.replaced_environment == ENVIRONMENT


def test_a_baseline_in_a_store_changes_with_its_manifest_or_not_at_all(tmp_path, monkeypatch):
    old, new = two_cases(tmp_path)
    url, store, upload = f"memory://{tmp_path.name}/old", fsspec.filesystem("memory"), Connection.upload
    for name, data in contents(old).items():
        store.pipe(f"{url}/{name}", data)

    def failing(connection, path, file):
        if path == "manifest.json":
            raise TransferError("the line is down")
        upload(connection, path, file)

    with monkeypatch.context() as patch, pytest.raises(numdiff.NumdiffError, match="line is down"):
        patch.setattr(Connection, "upload", failing)
        accept(url, new)
    assert differing(url, old) == {}
    accept(url, new, "op/n=1/triton/output")
    assert differing(url, old) == {"output": "values"}
    accept(url, new)
    assert differing(url, new) == {}
    listed = set().union(*map(files_of, open_snapshot(url).manifest.cases))
    assert set(open_snapshot(url).folder.files()) == {*listed, "manifest.json"}
    assert not store.exists(f"{url}/op/n=1/triton-fwd.safetensors")
