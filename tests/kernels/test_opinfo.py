"""The operators of ``op_db``. Importing it changes a process, so these tests look only at what a capture stores."""

import subprocess
import sys

import pytest
import torch
from captures import Captured, write_kernels
from command import numdiff as command

import numdiff

OPERATORS = ("fmod", "linalg.svd", "randn", "rand_like", "split_with_sizes_copy", "__getitem__", "matmul")
# Another version of torch, without expecttest: fewer samples, other values, and singular vectors of the other sign.
OTHER_VERSION = """
sys.modules["expecttest"] = None
from numdiff.compat.op_database import operator_entries

def negated(*args, **kwargs):
    u, s, vh = torch.linalg.svd(*args, **kwargs)
    return u.neg_() if "out" in kwargs else -u, s, vh.neg_() if "out" in kwargs else -vh

for entry in operator_entries():
    if entry.full_name == "fmod":
        entry.sample_inputs_func = lambda *args, made=entry.sample_inputs_func: list(made(*args))[-1:]
    if entry.full_name == "linalg.svd":
        entry.op = negated
    if entry.full_name == "matmul":
        entry.op = lambda a, b, out=None: a @ b if out is None else out.copy_(2 * a @ b)
torch.backends.cudnn.benchmark = False  # Importing the database must not forbid this.
other = Kernel("other", inputs=vector, backends={"eager": lambda x: x})
"""
FAULTY = {
    f"opinfo.matmul/sample=0,n=67,variant=out,dtype=float32{end}" for end in ("", ",variation=out_sliced")
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("opinfo")
    targets = [f"opinfo.{name}" for name in OPERATORS]
    options = ["--device", "cpu", "--jobs", "1", "--no-space-check"]
    options += ["--thorough", "--set", "variation=out_sliced,overlapping"]
    command("capture", *targets, "-o", "old", *options, cwd=folder, status=0)
    other = write_kernels(folder, OTHER_VERSION)
    command("capture", other, *targets, "--inputs-from", "old", "-o", "new", *options, cwd=folder, status=0)
    return folder


def test_each_variant_is_captured_and_passes(folder):
    result = numdiff.verify(folder / "old")
    assert result.passed
    long = "opinfo.fmod/sample=0,n=67,variant={},dtype=float32/eager/{}"
    wanted = [("plain", "grad.input"), ("out", "mutated.out"), ("inplace", "mutated.input")]
    assert {long.format(*each) for each in wanted} <= {each.id for each in result.findings if each.passed}


def test_a_lengthened_sample_is_a_real_call_of_the_operator(folder):
    old = Captured(folder / "old")
    inputs = old.tensors("opinfo.fmod", "inputs", 2)
    assert inputs["input"].shape[-1] == 67
    assert torch.equal(
        old.tensors("opinfo.fmod", "eager", 2)["output"], inputs["input"].fmod(inputs["args.0"])
    )


def test_thorough_varies_lengthened_samples_and_never_lets_out_overlap_in_part(folder):
    cases = Captured(folder / "old").manifest["cases"]
    varied = [case["params"] for case in cases if "variation" in case["params"]]
    assert all("n" in each for each in varied)
    pairs = {(each["variant"], each["variation"]) for each in varied}
    assert {("out", "out_sliced"), ("plain", "overlapping")} <= pairs
    assert ("out", "overlapping") not in pairs


@pytest.mark.parametrize(
    "name", ["randn", "rand_like"]
)  # The second has an empty sample, which draws nothing.
def test_a_random_operator_is_skipped_with_the_reason(folder, name):
    findings = numdiff.verify(folder / "old", only=f"opinfo.{name}").findings
    assert {each.gap for each in findings} == {"skipped"}
    assert all("random numbers" in each.reason for each in findings)


def test_a_replay_ignores_other_samples_and_signs_but_not_a_fault(folder):
    result = numdiff.compare(folder / "old", folder / "new", only="opinfo.*")
    assert {each.case for each in result.failures} == FAULTY
    assert not result.unsettled
    assert {each.kernel for each in result.findings if each.is_evidence} >= {
        "opinfo.fmod",
        "opinfo.linalg.svd",
    }


def test_the_reference_does_not_share_a_fault_of_the_out_variant(folder):
    failures = numdiff.verify(folder / "new").failures
    assert {each.case for each in failures} == FAULTY


@pytest.mark.slow
def test_the_script_of_a_finding_runs_its_copy_of_the_catalogue_beside_an_installed_numdiff(folder):
    finding = f"{min(FAULTY)}/eager/output"
    command("explain", "old", "new", finding, "--repro", "repro.py", cwd=folder, status=1)
    done = subprocess.run([sys.executable, "repro.py"], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "FIXED: the fault is gone\n"), (
        done.stderr
    )  # This torch is right.
