"""A report replaces no data, and the last run's reports never stay in place."""

import json
import os

import jsonschema
import pytest
from command import ROOT
from gating import X, policy
from snapshots import write_plain
from typer.testing import CliRunner

from numdiff.api import snapshots
from numdiff.cli.app import app

REPORTS = {"json": "r.json", "junit": "r.xml", "markdown": "r.md", "html": "r.html"}
FLAGS = [word for name, file in REPORTS.items() for word in (f"--{name}", file)]
PAIR = ["old.safetensors", "new.safetensors"]


def numdiff(*words):
    return CliRunner().invoke(app, list(words))


@pytest.fixture
def green(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in PAIR:
        write_plain(tmp_path / name, x=X)
    assert numdiff("compare", *PAIR, *FLAGS).exit_code == 0
    return tmp_path


def assert_all_say(folder, said):
    for file in REPORTS.values():
        text = (folder / file).read_text()
        assert said in text and "PASSED" not in text
    report = json.loads((folder / "r.json").read_text())
    jsonschema.validate(report, json.loads((ROOT / "numdiff/report/report.schema.json").read_text()))
    assert (report["passed"], report["status"]) == (False, 2)
    assert 'errors="1"' in (folder / "r.xml").read_text()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["compare", PAIR[0], "gone.safetensors"], "does not exist"),
        (["compare", *PAIR, "--rtol", "much"], "--rtol"),
        (["compare", *PAIR, "--strict", "--allow-inconclusive"], "only one of them"),
        (["verify", PAIR[0]], "is not a capture"),
        (["release", *PAIR, "--policy", "gone.toml"], "cannot read the policy"),
        (["check", "--baseline", "gone"], "there is no baseline"),
    ],
)
def test_after_an_error_every_report_says_what_happened(green, words, said):
    assert numdiff(*words, *FLAGS).exit_code == 2
    assert_all_say(green, said)


def test_the_last_reports_are_gone_before_the_work_begins(green, monkeypatch):
    def interrupted(*_, **__):
        assert_all_say(green, "was killed")
        raise KeyboardInterrupt

    monkeypatch.setattr(snapshots, "compare", interrupted)
    assert numdiff("compare", *PAIR, *FLAGS).exit_code == 130
    assert_all_say(green, "interrupted")


def test_a_report_that_cannot_be_written_leaves_no_other_green(green):
    assert numdiff("compare", *PAIR, "--json", "r.json", "--html", "r.md/r.html").exit_code == 2
    assert "cannot write the report" in json.loads((green / "r.json").read_text())["error"]


@pytest.mark.parametrize("name", ["numdiff.toml", "link", "rules.cfg", "kernels.py", "dumps/outputs.json"])
def test_a_report_replaces_no_input(green, name):
    policy(green, "strict = true\n")
    os.symlink("numdiff.toml", "link")
    os.mkdir("dumps")
    for file in ("rules.cfg", "kernels.py", "dumps/outputs.json"):
        (green / file).write_text("# mine\n")
    before = (green / name).read_bytes()
    done = numdiff("compare", "dumps", PAIR[1], "--policy", "rules.cfg", "--json", name)
    assert (done.exit_code, (green / name).read_bytes()) == (2, before)
    assert "would overwrite data" in done.output


def test_wrong_usage_replaces_only_reports(green):
    (green / "old.json").write_text("[1]")
    assert numdiff("compare", "--json", "old.json", "new.json").exit_code == 2
    assert (green / "old.json").read_text() == "[1]"
