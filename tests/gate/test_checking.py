import json
import shutil
import subprocess

import pytest
import typer
from captures import Captured, capture, write_kernels
from command import command_line, environment, numdiff
from gating import X, contents, edit_manifest, policy
from report_schema import validate
from snapshots import case, write

from numdiff import NumdiffError
from numdiff.cli.app import _guarded
from numdiff.formats.opening import open_snapshot
from numdiff.gate.checking import check_options
from numdiff.snapshot.manifest import KernelInfo

KERNELS = """
import triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=[])
@triton.jit
def copy_kernel(x_ptr, y_ptr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < 8), mask=at < 8)

def copy(x):
    y = torch.empty_like(x)
    copy_kernel[(1,)](x.contiguous(), y)
    return y

def inputs(n, m):
    return {"x": torch.rand(n, m, generator=torch.Generator().manual_seed(time.time_ns() % 2**32)).requires_grad_()}

def scale(x):
    return x * 2

backends = {"eager": lambda x: x * 2, "mine": scale, "other": scale}
double = Kernel("double", inputs=inputs, backends=backends, sweep={"n": [2, 3], "m": [4]})
tuned = Kernel("tuned", inputs=vector, backends={"mine": copy}, reference=False)
"""
FIRST = (
    "--set",
    "m=5",
    "--layouts",
    "--configs",
    "--mode",
    "fwd",
    "--backend",
    "mine",
    "--backend",
    "eager",
    "--tf32",
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A baseline from many options, with a case from other options accepted into it."""
    folder = tmp_path_factory.mktemp("project")
    write_kernels(folder, KERNELS)
    capture("kernels.py", "v1", *FIRST, cwd=folder)
    capture("kernels.py:double", "more", "--set", "n=7", "--backend", "other", cwd=folder)
    numdiff("accept", "v1", "more", "--reason", "one more case", cwd=folder, status=0)
    return folder


def held(path):
    return {
        f"{each['kernel']}/{each['key']}/{backend}/{name}"
        for each in Captured(path).manifest["cases"]
        for backend, run in each["backends"].items()
        for name in run["tensors"]
    }


def check(folder, *arguments, status):
    report = json.loads(
        numdiff("check", *arguments, "--device", "cpu", "--json", "-", cwd=folder, status=status).stdout
    )
    validate(report)
    return report


def test_it_runs_exactly_what_the_baseline_holds_in_the_present_environment(project):
    before = contents(project / "v1")
    grown = KERNELS.replace("[2, 3]", "[1, 2, 3]").replace('"other": scale', '"other": scale, "late": scale')
    write_kernels(project, grown, "grown.py")
    policy(project, '[check]\nkernels = "grown.py"\nbaseline = "v1"')
    report = check(project, status=0)
    ids = held(project / "v1")
    assert {"double/n=3,m=5,layout=sliced/mine/output", "double/n=7,m=4/other/grad.x"} < ids
    assert any("@" in id for id in ids)
    assert held(project / ".numdiff/v1") == ids
    assert (report["command"], report["counts"]) == ("check", {"identical": len(ids)})
    assert {"path": "flags.cuda.matmul.allow_tf32", "old": True, "new": False} in report["environment"]
    assert contents(project / "v1") == before
    cases, backends = report["warnings"]
    assert "the baseline lacks 4 cases: double/n=1,m=5; double/n=1,m=5,layout=transposed;" in cases
    assert "the baseline lacks 1 backend: late of double." in backends


def test_a_new_kernel_is_named_and_what_a_filter_leaves_out_is_not(project):
    write_kernels(project, KERNELS + 'extra = Kernel("extra", inputs=vector, backends=backends)', "extra.py")
    arguments = ("extra.py", "--baseline", "v1", "--only")
    assert check(project, *arguments, "tuned", status=0)["warnings"] == []
    (warning,) = check(project, *arguments, "*/other", status=0)["warnings"]
    assert "the baseline lacks 4 cases: extra; extra/layout=transposed;" in warning


def test_what_no_longer_exists_is_missing_and_can_be_accepted(project, tmp_path):
    shutil.copytree(project / "v1", tmp_path / "v1")
    write_kernels(
        tmp_path, KERNELS.replace("[2, 3]", "[2]").replace('"mine": scale, ', "").replace("tuned = ", "")
    )
    report = check(tmp_path, "kernels.py", "--baseline", "v1", "-o", "new", status=1)
    missing = {each["id"] for each in report["findings"] if each["verdict"] == "missing"}
    assert {"double/n=3,m=5", "double/n=2,m=5/mine/output", "tuned/x=8"} < missing
    assert set(report["counts"]) == {"identical", "missing"}
    numdiff("accept", "v1", "new", cwd=tmp_path, status=0)
    assert held(tmp_path / "v1") == held(tmp_path / "new")


def test_git_bisect_finds_the_commit_and_skips_one_that_cannot_be_tested(project, tmp_path):
    def git(*words):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        done = subprocess.run(
            ["git", *identity, *words], cwd=tmp_path, env=environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    git("init")
    sources = {"good": KERNELS, "untestable": "import absent", "still good": KERNELS}
    sources |= {"culprit": KERNELS.replace("return x * 2", "return x * 3")}
    for subject, source in sources.items():
        write_kernels(tmp_path, source)
        git("add", ".")
        git("commit", "-m", subject)
        git("tag", subject.replace(" ", "-"))
    git("bisect", "start", "culprit", "good")
    git("checkout", "untestable")  # Whichever of the two in the middle git would begin with.
    said = git(
        "bisect",
        "run",
        *command_line(
            "check",
            "kernels.py",
            "--baseline",
            project / "v1",
            "--only",
            "*n=2,m=5/*",
            "--device",
            "cpu",
            "--bisect",
        ),
    )
    assert "is the first bad commit" in said
    assert "culprit" in git("log", "-1", "refs/bisect/bad")
    assert "# skip:" in git("bisect", "log")
    assert git("status", "--porcelain") == ""


def test_a_baseline_whose_kernels_are_all_gone_fails(project, tmp_path):
    write_kernels(tmp_path, 'k = Kernel("else", inputs=vector, backends={"eager": torch.neg})')
    assert set(check(tmp_path, "kernels.py", "--baseline", project / "v1", status=1)["counts"]) == {"missing"}


@pytest.mark.parametrize(("status", "under_bisect"), [(0, 0), (1, 1), (2, 125)])
def test_only_a_report_without_evidence_skips_a_commit(status, under_bisect):
    def command(bisect):
        raise typer.Exit(status)

    with pytest.raises(typer.Exit) as ending:
        _guarded(command)(bisect=True)
    assert ending.value.exit_code == under_bisect


def test_a_snapshot_never_chooses_code_to_import(tmp_path):
    (tmp_path / "kernels.py").write_text("open('imported', 'w')")
    write(tmp_path / "v1", case({"triton": {"output": X}}), request={"targets": ["kernels.py"]})
    assert "never chooses code" in numdiff("check", "--baseline", "v1", cwd=tmp_path, status=2).stderr
    assert not (tmp_path / "imported").exists()


def test_built_in_kernels_come_from_the_baseline_by_their_own_names(tmp_path):
    targets = {"softmax": "all", "torch_ops.conv2d": "torch_ops", "os": "softmax"}
    root = write(tmp_path / "v1", *(case({"eager": {"output": X}}, kernel=name) for name in targets))
    edit_manifest(
        root, kernels={name: KernelInfo(["eager"], target=target) for name, target in targets.items()}
    )
    assert check_options(open_snapshot(root), []).targets == ["softmax", "torch_ops"]
    assert check_options(open_snapshot(root), ["k.py"], only=["softmax"]).targets == ["k.py", "softmax"]
    with pytest.raises(NumdiffError, match="matches no id"):
        check_options(open_snapshot(root), [], only=["softmx"])


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (("--baseline", "none"), 2, "Make one from code that you trust: numdiff capture k.py -o none"),
        (("--baseline", "none", "--bisect"), 125, "there is no baseline"),
        ((), 2, "name the baseline"),
        (("--baseline", "cut"), 2, "incomplete"),
        (("--baseline", "model"), 2, "was not made by 'numdiff capture'"),
        (("--baseline", "v1", "-o", "./v1/", "--force"), 2, "would change the baseline"),
    ],
)
def test_a_check_that_cannot_be_made_says_why(tmp_path, arguments, status, said):
    write(tmp_path / "v1", case({"triton": {"output": X}}))
    write(tmp_path / "cut", case({"triton": {"output": X}}), complete=False)
    write(tmp_path / "model", case({"": {"output": X}}), kind="recording")
    assert said in numdiff("check", "k.py", *arguments, cwd=tmp_path, status=status).stderr


def test_a_missing_remote_baseline_says_how_to_make_one(tmp_path):
    said = numdiff("check", "k.py", "--baseline", "memory://key:secret@b/v1", cwd=tmp_path, status=2).stderr
    assert said.endswith("numdiff capture k.py -o memory://b/v1\n")
