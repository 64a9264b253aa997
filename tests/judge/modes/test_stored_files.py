"""What a snapshot's files hold besides the results: inputs, unused references, and tensors added by hand."""

import pytest
from command import numdiff as command
from safetensors.numpy import load_file, save_file
from snapshots import case, changed, normal, verdicts, write

import numdiff

X = normal(8, 16)
FILES = {"inputs": "inputs", "reference": "reference-fwd", "eager": "eager-fwd"}


def snapshot(path, x=X):
    return write(
        path, case({"eager": {"output": X}}, inputs={"x": x}, reference={"output": X.astype("float64")})
    )


def file_of(root, label):
    return root / "op/n=1" / f"{FILES[label]}.safetensors"


def rewrite(file, **tensors):
    save_file(load_file(file) | tensors, file)


@pytest.mark.parametrize("label", ["inputs", "reference"])
@pytest.mark.parametrize(
    "damage", [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:-1])]
)
def test_verify_fails_on_a_file_that_cannot_be_read(tmp_path, label, damage):
    damage(file_of(snapshot(tmp_path / "one"), label))
    result = numdiff.verify(tmp_path / "one")
    assert result.status == 1
    assert (result.failures[0].backend, result.failures[0].verdict, result.failures[0].outcome) == (
        label,
        "corrupt",
        "fail",
    )


def test_verify_fails_on_an_input_with_another_value(tmp_path):
    root = snapshot(tmp_path / "one")
    assert numdiff.verify(root).passed
    rewrite(file_of(root, "inputs"), x=changed(X, (0, 0), 1))
    assert "does not match its digest" in command("verify", root, status=1).stdout


def test_a_replay_of_a_damaged_input_is_not_blamed_on_the_kernel(tmp_path):
    old, damaged = snapshot(tmp_path / "old"), changed(X, (0, 0), 1)
    rewrite(file_of(old, "inputs"), x=damaged)
    result = numdiff.compare(old, snapshot(tmp_path / "new", damaged))
    assert verdicts(result) == {"op/n=1": "inputs"}
    assert "x changed after capture in old" in result.findings[0].reason


def test_a_replay_is_advised_only_if_olds_inputs_are_intact(tmp_path):
    intact, damaged = snapshot(tmp_path / "intact"), snapshot(tmp_path / "damaged")
    rewrite(file_of(damaged, "inputs"), x=changed(X, (0, 0), 1))
    (finding,) = numdiff.compare(damaged, intact).findings
    assert not finding.command and "restore old from a copy" in finding.reason
    assert "Restore old's damaged inputs" in numdiff.render(numdiff.release(damaged, intact))
    assert numdiff.compare(intact, damaged).findings[0].command[-2:] == ("--inputs-from", str(intact))


@pytest.mark.parametrize("label", FILES)
def test_a_tensor_added_by_hand_is_named_by_every_command(tmp_path, label):
    clean, edited = snapshot(tmp_path / "clean"), snapshot(tmp_path / "edited")
    rewrite(file_of(edited, label), extra=X)
    said = f"'extra' was added to {file_of(edited, label)} after capture"
    for result in (numdiff.compare(clean, edited), numdiff.compare(edited, clean), numdiff.verify(edited)):
        found = [
            (each.id, each.verdict, each.warnings) for each in result.findings if each.passed is not True
        ]
        assert found == [(f"op/n=1/{label}/extra", "uncovered", (said,))]
    assert [
        item.evidence for item in numdiff.release(clean, edited).checklist.items if item.key == "intact"
    ] == [(said,)]
    assert said in command("show", edited, "--check", status=1).stdout
    assert said in command("accept", clean, edited, status=2).stderr


@pytest.mark.parametrize("side", ["old", "new"])
def test_an_edited_reference_is_inconclusive_although_the_results_are_identical(tmp_path, side):
    old, new = snapshot(tmp_path / "old"), snapshot(tmp_path / "new")
    rewrite(file_of(tmp_path / side, "reference"), output=changed(X, (0, 0), 9).astype("float64"))
    result = numdiff.compare(old, new)
    assert (result.status, [each.id for each in result.unsettled]) == (2, ["op/n=1/reference/output"])
