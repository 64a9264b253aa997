"""Whole cases and runs: what is absent, crashed, skipped, damaged or incomplete."""

import pytest
from snapshots import (
    case,
    changed,
    crashed,
    normal,
    nudged,
    pair,
    run,
    verdicts,
    write,
    write_plain,
)

import numdiff

X = normal(8, 16)
OUT = {"output": X}
BOTH = {"output": X, "grad.x": X}
SKIPPED = run(skipped="needs sm90")
ABSENT = object()


@pytest.mark.parametrize(
    ("old", "new", "expected", "status"),
    [
        (OUT, crashed(), {"triton": "error"}, 1),
        (crashed(), OUT, {"triton": "uncovered"}, 2),
        (crashed(), crashed(), {"triton": "uncovered"}, 2),
        (OUT, SKIPPED, {"triton": "missing"}, 1),
        (SKIPPED, SKIPPED, {"triton": "uncovered"}, 2),
        (SKIPPED, OUT, {"triton": "added"}, 2),
        (SKIPPED, crashed(), {"triton": "error"}, 1),
        (crashed(), SKIPPED, {"triton": "uncovered"}, 2),
        ({}, {}, {"triton": "uncovered"}, 2),
        (BOTH, crashed(OUT, stage="bwd"), {"triton": "error", "output": "identical"}, 1),
        (crashed(OUT, stage="bwd"), SKIPPED, {"triton": "missing"}, 1),
        (crashed(OUT, stage="bwd"), crashed(), {"triton": "error"}, 1),
        (crashed(OUT, stage="bwd"), BOTH, {"triton": "uncovered", "output": "identical"}, 2),
        (
            crashed({"output.0": X, "output.1": X}, stage="bwd"),
            crashed({"output.0": -X}, stage="bwd"),
            {"triton": "uncovered", "output.0": "values", "output.1": "missing"},
            1,
        ),
    ],
)
def test_runs_that_stopped(tmp_path, old, new, expected, status):
    result = numdiff.compare(*pair(tmp_path, old, new))
    assert (verdicts(result), result.status) == (expected, status)


def test_a_failure_is_named_with_its_kind_and_message(tmp_path):
    result = numdiff.compare(*pair(tmp_path, OUT, crashed(kind="out_of_memory", message="2 GiB short")))
    assert result.failures[0].reason == "new ran out of memory in the forward pass: 2 GiB short"


def test_missing_cases_and_backends_fail_and_added_ones_are_listed(tmp_path):
    old = write(tmp_path / "old", case({"a": OUT, "b": OUT}), case({"a": OUT}, key="n=2"))
    new = write(
        tmp_path / "new",
        case({"a": OUT, "c": OUT}),
        case({"a": OUT}, key="n=3"),
        case({"a": crashed()}, key="n=4"),
    )
    assert verdicts(numdiff.compare(old, new)) == {
        "a/output": "identical",
        "b/output": "missing",
        "c/output": "added",
        "op/n=2": "missing",
        "op/n=3": "added",
        "op/n=4/a": "error",
    }


def test_inputs_that_newly_fail_are_one_finding(tmp_path):
    stopped = crashed(stage="inputs")
    old = write(tmp_path / "old", case({"a": OUT, "b": OUT}))
    new = write(tmp_path / "new", case({"a": stopped, "b": stopped}, inputs=stopped))
    assert verdicts(numdiff.compare(old, new)) == {"op/n=1": "error"}
    assert verdicts(numdiff.compare(new, old)) == {"op/n=1": "uncovered"}


def test_cases_match_whatever_the_order_of_their_axes(tmp_path):
    old = write(tmp_path / "old", case({"a": OUT}, key="m=1,n=2"))
    new = write(tmp_path / "new", case({"a": OUT}, key="n=2,m=1"))
    assert verdicts(numdiff.compare(old, new)) == {"op/m=1,n=2/a/output": "identical"}


@pytest.mark.parametrize("fields", [{"complete": False}, {"shard": [1, 2]}, {"planned": 5}])
def test_an_incomplete_side_never_passes(tmp_path, fields):
    whole, part = (
        write(tmp_path / "whole", case({"a": OUT})),
        write(tmp_path / "part", case({"a": OUT}), **fields),
    )
    for sides in ((whole, part), (part, whole), (part, part)):
        result = numdiff.compare(*sides)
        assert (result.status, result.passed, bool(result)) == (2, False, False)
        assert numdiff.render(result).splitlines()[-1].startswith("INCOMPLETE")


def test_snapshots_without_cases_compare_nothing(tmp_path):
    assert numdiff.compare(write(tmp_path / "old"), write(tmp_path / "new")).status == 2


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(
    ("file", "damaged"),
    [("triton-bwd", "grad.x"), ("inputs", "inputs/x"), ("reference-fwd", "reference/output")],
)
def test_a_damaged_file_does_not_hide_the_others(tmp_path, side, file, damaged):
    sides = pair(tmp_path, BOTH, {"output": -X, "grad.x": X}, reference=OUT)
    path = sides[side] / "op/n=1" / f"{file}.safetensors"
    path.write_bytes(path.read_bytes()[:-3])
    result = numdiff.compare(*sides)
    assert verdicts(result) == {"output": "values", "grad.x": "identical", damaged: "corrupt"}
    assert f"{path} is truncated" in numdiff.render(result)


def test_each_tensor_of_a_plain_file_on_one_side_is_listed(tmp_path):
    write_plain(tmp_path / "old/a.safetensors", u=X, v=X)
    write_plain(tmp_path / "new/b.safetensors", u=X)
    result = numdiff.compare(tmp_path / "old", tmp_path / "new")
    assert verdicts(result) == {"a/u": "missing", "a/v": "missing", "b/u": "added"}


def test_a_damaged_plain_file_is_one_finding(tmp_path):
    for side in ("old", "new"):
        write_plain(tmp_path / side / "a.safetensors", u=X, v=X)
        write_plain(tmp_path / side / "b.safetensors", u=X)
    (tmp_path / "new/a.safetensors").write_bytes(b"")
    (tmp_path / "new/c.safetensors").write_bytes(b"")
    result = numdiff.compare(tmp_path / "old", tmp_path / "new")
    assert verdicts(result) == {"a": "corrupt", "b/u": "identical", "c": "corrupt"}


@pytest.mark.parametrize("side", ["old", "new"])
@pytest.mark.parametrize(("values", "verdict"), [(changed(X, (1, 2), 50), "values"), (nudged(X), "close")])
def test_an_edited_file_is_judged_on_its_values_despite_equal_digests(tmp_path, side, values, verdict):
    sides = pair(tmp_path, OUT, OUT)
    write_plain(tmp_path / side / "op/n=1/triton-fwd.safetensors", output=values)
    (finding,) = numdiff.compare(*sides).findings
    assert finding.verdict == verdict
    assert [warning.partition(":")[0] for warning in finding.warnings] == [f"edited after capture in {side}"]


def test_an_edited_reference_is_pointed_out(tmp_path):
    old, new = pair(tmp_path, OUT, {"output": nudged(X)}, reference=OUT)
    assert not numdiff.compare(old, new).findings[0].warnings
    write_plain(old / "op/n=1/reference-fwd.safetensors", output=nudged(X))
    assert "edited after capture in the reference" in numdiff.render(numdiff.compare(old, new))


def test_a_filter_narrows_both_sides_and_the_report_says_so(tmp_path):
    old = write(tmp_path / "old", case({"a": BOTH, "b": OUT}), case({"b": OUT}, key="n=2"))
    new = write(tmp_path / "new", case({"a": {"output": X, "grad.x": -X}, "b": crashed()}))
    narrowed = numdiff.compare(old, new, only="*/a/output")
    assert verdicts(narrowed) == {"a/output": "identical"}
    assert "narrowed to ids that match '*/a/output'" in numdiff.render(narrowed)
    assert verdicts(numdiff.compare(old, new, only="*/b/output")) == {"b": "error", "op/n=2": "missing"}
    for glob in ("op/n=1/a", "*/a"):
        assert set(verdicts(numdiff.compare(old, new, only=[glob]))) == {"a/output", "a/grad.x"}
    assert verdicts(numdiff.compare(old, new, only=["*/b"])) == {"b": "error", "op/n=2": "missing"}


@pytest.mark.parametrize(("glob", "hint"), [("*/trtion/*", r"'\*/triton/\*'"), ("output", r"'\*output\*'")])
def test_a_filter_that_matches_nothing_is_refused(tmp_path, glob, hint):
    with pytest.raises(numdiff.NumdiffError, match=hint):
        numdiff.compare(*pair(tmp_path, OUT, OUT), only=["*", glob])


def test_a_given_reference_tells_different_from_worse(tmp_path):
    true = normal(64, 64, dtype="float64")
    rough = (true * (1 + 1e-4 * normal(64, 64, seed=1))).astype("float32")
    files = {"rough": rough, "fine": true.astype("float32"), "true": true}
    rough, fine, true = (
        write_plain(tmp_path / f"{name}.safetensors", y=values) for name, values in files.items()
    )
    assert verdicts(numdiff.compare(rough, fine)) == {"y": "values"}
    assert verdicts(numdiff.compare(rough, fine, reference=true)) == {"y": "improved"}
    assert verdicts(numdiff.compare(fine, rough, reference=true)) == {"y": "values"}
    with pytest.raises(numdiff.NumdiffError, match="has no tensor with the name and shape"):
        numdiff.compare(rough, fine, reference=write_plain(tmp_path / "other.safetensors", z=X))


def test_more_tensors_than_a_batch_keep_their_own_verdicts(tmp_path):
    old = {f"t{n}": X[0] + n for n in range(4200)}
    new = old | {"t7": -old["t7"], "t4100": -old["t4100"]}
    paths = write_plain(tmp_path / "a.safetensors", **old), write_plain(tmp_path / "b.safetensors", **new)
    heard = []
    result = numdiff.compare(*paths, progress=lambda done, total: heard.append((done, total)))
    assert {finding.id for finding in result.failures} == {"t7", "t4100"}
    assert result.counts == {"identical": 4198, "values": 2}
    assert heard[-1] == (2 * 4200 * 64, 2 * 4200 * 64)
