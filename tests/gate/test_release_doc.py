"""The guide to a release and its reference page, as a team would follow them."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from command import ROOT, environment
from gating import policy

from numdiff.judge.policy.config import load_policy

PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


def blocks(page, language=r"\w+"):
    """Return the language and the text of each fenced block."""
    return re.findall(rf"^```({language})\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text(), re.M | re.S)


def without_figures(text):
    return re.sub(r"\d+", "0", text)


def test_the_guide_leads_to_a_passed_release_and_the_workflow_agrees(tmp_path):
    who = {f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    env = environment(PATH=PATH, GITHUB_STEP_SUMMARY=str(tmp_path / "summary.md"), **who)

    def shell(line):
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
        status = re.search(r"# exits (\d)", line)
        assert done.returncode == (int(status[1]) if status else 0), line + done.stdout + done.stderr
        return done.stdout

    source = blocks("declare-a-kernel", "python")[0][1]
    (tmp_path / "kernels.py").write_text(re.sub(r'"cols": \[.*?\]', '"cols": [200]', source))
    said = shell("git init")
    for language, text in blocks("sign-off-a-release"):
        if language == "toml":
            policy(tmp_path, text)
        elif language == "sh":
            said = [shell(line) for line in text.splitlines()][-1]
        else:
            assert all(without_figures(part) in without_figures(said) for part in text.split("...\n")), said
    report = json.loads((tmp_path / "release.json").read_text())
    assert (list(report["counts"]), len(report["accepts"])) == (["identical"], 2)
    assert {"key": "coverage", "state": "ticked"}.items() <= report["checklist"]["items"][4].items()

    for line in re.findall(r"run: (numdiff .*)", blocks("release", "yaml")[0][1]):
        shell(line)
    assert (tmp_path / "summary.md").read_text().startswith("## numdiff release: PASSED")
    assert sorted(os.listdir(tmp_path / "numerics")) == ["junit.xml", "new", "release.html"]


def test_the_references_policies_can_be_read(tmp_path):
    _, waiver, upgrade = (load_policy(policy(tmp_path, text)) for _, text in blocks("release", "toml"))
    assert waiver.waivers[0].owner and upgrade.requirements.upgrades


def test_the_workflow_passes_actionlint():
    actionlint = shutil.which("actionlint", path=PATH)
    if actionlint is None:
        pytest.skip("needs actionlint")

    def lint(text):
        return subprocess.run([actionlint, "-"], input=text, capture_output=True, text=True)

    ((_, workflow),) = blocks("release", "yaml")
    done = lint(workflow)
    assert done.returncode == 0, done.stdout + done.stderr
    assert lint(workflow.replace("ref_type", "ref_kind")).returncode == 1
