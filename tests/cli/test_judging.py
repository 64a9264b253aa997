"""compare, verify and show, through the real command."""

import json
import os
import subprocess
import sys

import pytest
from command import command_line, environment, findings, numdiff
from snapshots import case, changed, normal, nudged, run, tensor, write, write_plain
from typer.testing import CliRunner

from numdiff.cli import output
from numdiff.cli.app import COMMANDS, app

X = normal(8, 16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("snapshots")
    for name, values in {"old": X, "close": nudged(X), "bad": changed(X, (1, 2), 30)}.items():
        backends = {"eager": {"output": tensor(X, stride=[1, 8], device="cpu")}, "tritön": {"output": values}}
        write(root / name, case(backends, reference={"output": X.astype("float64")}))
    return root


@pytest.fixture
def inside(folder, monkeypatch):
    """Runs the command in this process, which is quicker."""
    monkeypatch.chdir(folder)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("compare old close", 0, "PASSED  2 tensors: 1 identical, 1 close"),
        ("compare old close --exact", 1, "exact (flags)"),
        ("compare old bad", 1, "FAILED  1 of 2 tensors (1 with wrong values); 1 identical"),
        ("compare old bad --atol 40", 0, "zeros would pass"),
        ("compare old bad --only */eager/* --all", 0, "identical  op/n=1/eager/output  float32"),
        ("verify close", 0, "PASSED"),
        ("verify bad", 1, "(eager "),
        ("verify bad --max-rel-error 5", 0, "PASSED"),
        ("show old --check", 0, "PASSED  the digests of 4 tensors match"),
        ("compare old", 2, "Missing argument"),
        ("compare old clsoe", 2, "error: clsoe does not exist: did you mean close?"),
        ("compare old bad --rtol -1", 2, "rtol must be a finite number"),
        ("compare old bad --rtol nan", 2, "rtol must be a finite number"),
        ("compare old bad --exact --atol 1", 2, "cannot be combined"),
        ("compare old bad --policy none.toml", 2, "cannot read the policy none.toml"),
        ("compare old bad --json .", 2, "not the folder '.'"),
        ("compare old bad --json --all", 2, "is followed by --all"),
        ("compare old close --json old/manifest.json/report.json", 2, "cannot write the report"),
        ("compare old bad --json bad/manifest.json", 2, "would overwrite data"),
        ("verify old --max-rel-error 0", 2, "above 0"),
        ("show old */eagre/*", 2, "did you mean '*/eager/*'"),
    ],
)
def test_exit_status_and_message(inside, line, status, said):
    result = inside(*line.split())
    assert (result.exit_code, said in result.output) == (status, True), result.output
    assert "Traceback" not in result.output


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_each_help_has_an_example(inside, command):
    assert f"numdiff {command}" in inside(*command.split(), "--help").output.partition("Example")[2]


def test_a_report_on_standard_output_is_alone_there(folder):
    result = numdiff("compare", "old", "bad", "--json", "-", cwd=folder, status=1)
    assert json.loads(result.stdout)["counts"] == {"identical": 1, "values": 1}
    assert result.stderr.splitlines()[-1].startswith("FAILED")
    assert findings("verify", "bad", cwd=folder)["op/n=1/tritön/output"]["outcome"] == "fail"


def test_a_report_file_gets_its_folder(inside, tmp_path):
    assert inside("compare", "old", "close", "--json", tmp_path / "a/b.json").exit_code == 0
    assert json.loads((tmp_path / "a/b.json").read_text())["passed"] is True


def test_show_gives_each_tensors_layout_and_summary(inside):
    lines = inside("show", "old", "*/eager/*").output.splitlines()
    figures = [
        f"{value:.5g}" for value in (X.min(), X.max(), X.astype(float).mean(), X.astype(float).std(ddof=1))
    ]
    described = "op/n=1/eager/output float32 [8, 16] [1, 8] strided no cpu no 128"
    assert lines[3].split() == [*described.split(), *figures, "0", "0"]


def test_show_finds_edits_and_damage_and_lists_what_is_no_tensor(inside, tmp_path):
    root = write(tmp_path / "one", case({"a": {"output": X, "grad.x": None}, "b": run(skipped="needs sm90")}))
    write_plain(root / "op/n=1/a-fwd.safetensors", output=-X)
    plain, checked = inside("show", root), inside("show", root, "--check")
    assert (plain.exit_code, checked.exit_code) == (0, 1)
    assert "op/n=1/a/grad.x: is None" in plain.output and "it was skipped: needs sm90" in plain.output
    assert "a-fwd.safetensors was edited after capture" in checked.output
    (root / "op/n=1/inputs.safetensors").unlink()
    assert inside("show", root).exit_code == 1
    assert inside("show", root / "op/n=1/a-fwd.safetensors", "--check").exit_code == 2


@pytest.mark.parametrize("line", ["compare old close", "verify close", "show old"])
def test_a_small_job_imports_nothing_heavy(folder, line):
    imports = numdiff(*line.split(), cwd=folder, env={"PYTHONPROFILEIMPORTTIME": "1"}, status=0).stderr
    names = {entry.rpartition("|")[2].strip() for entry in imports.splitlines()}
    assert "numpy" in names and not names & {
        "torch",
        "triton",
        "numba",
        "rich.console",
        "deepdiff",
        "tomllib",
    }


@pytest.mark.parametrize(("new", "status"), [("close", 0), ("bad", 1)])
def test_a_reader_that_has_gone_does_not_change_the_status(folder, tmp_path, new, status):
    reading, writing = os.pipe()
    os.close(reading)
    line = command_line("compare", "old", new, "--json", tmp_path / "r.json")
    result = subprocess.run(line, cwd=folder, env=environment(), stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (status, b"")
    assert json.loads((tmp_path / "r.json").read_text())["status"] == status


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_not_a_pass(folder):
    with open("/dev/full", "w") as full:
        line = command_line("compare", "old", "close")
        result = subprocess.run(line, cwd=folder, env=environment(), stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, b"cannot write to standard output" in result.stderr) == (2, True)


def test_a_terminal_without_unicode_gets_escapes(folder):
    result = numdiff("compare", "old", "bad", cwd=folder, env={"PYTHONIOENCODING": "ascii"}, status=1)
    assert "trit\\xf6n" in result.stdout


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [(KeyboardInterrupt, 130, "interrupted"), (ZeroDivisionError, 2, "bug in numdiff")],
)
def test_an_accident_is_never_a_verdict(inside, monkeypatch, error, status, said):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr("numdiff.judge.check.check_values", fail)
    result = inside("compare", "old", "close")
    assert (result.exit_code, said in result.output) == (status, True)


@pytest.mark.parametrize("terminal", [False, True])
def test_the_progress_bar_is_for_terminals_only(capsys, monkeypatch, terminal):
    monkeypatch.setattr(output, "_BAR_AFTER_SECONDS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    with output.progress_bar("comparing") as advance:
        if advance:
            advance(5_000_000, 10_000_000)
    assert ("5.0/10.0 MB" in capsys.readouterr().err) == terminal
