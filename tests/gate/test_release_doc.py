"""docs/release.md, as a team would follow it."""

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

PAGE = (ROOT / "docs/release.md").read_text()
PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


def test_its_commands_lead_to_a_passed_release(tmp_path):
    who = {f"GIT_{role}_{key}": "test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    env = environment(PATH=PATH, GITHUB_STEP_SUMMARY=str(tmp_path / "summary.md"), **who)

    def shell(script):
        done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source = (ROOT / "examples/fused_softmax.py").read_text().replace("[256, 1000, 1024]", "[256]")
    (tmp_path / "kernels.py").write_text(source)
    policy(tmp_path, blocks("toml")[0])
    capture, commit, check, accept, release = blocks("sh")
    shell(f"git init\n{capture}{commit}")

    reciprocal = source.replace(
        "weights / tl.sum(weights, axis=0)", "weights * (1 / tl.sum(weights, axis=0))"
    )
    (tmp_path / "kernels.py").write_text(reciprocal)
    assert " close" in shell(check).splitlines()[-1]
    assert "ACCEPTED" in shell(accept)
    shell(release)
    report = json.loads((tmp_path / "release.json").read_text())
    assert (list(report["counts"]), len(report["accepts"])) == (["identical"], 1)
    assert {"key": "coverage", "state": "ticked"}.items() <= report["checklist"]["items"][4].items()

    shell("\n".join(re.findall(r"run: (numdiff .*)", blocks("yaml")[0])))
    assert (tmp_path / "summary.md").read_text().startswith("## numdiff release: PASSED")
    assert sorted(os.listdir(tmp_path / "numerics")) == ["junit.xml", "new", "release.html"]


def test_its_policies_can_be_read(tmp_path):
    first, waiver, upgrade = (load_policy(policy(tmp_path, text)) for text in blocks("toml"))
    assert first.requirements.coverage and waiver.waivers and upgrade.requirements.upgrades


def test_its_workflow_passes_actionlint():
    actionlint = shutil.which("actionlint", path=PATH)
    if actionlint is None:
        pytest.skip("needs actionlint")

    def lint(text):
        return subprocess.run([actionlint, "-"], input=text, capture_output=True, text=True)

    (workflow,) = blocks("yaml")
    done = lint(workflow)
    assert done.returncode == 0, done.stdout + done.stderr
    assert lint(workflow.replace("ref_type", "ref_kind")).returncode == 1
