import re
from dataclasses import replace
from datetime import date

import pytest
from gating import policy, waiver

from numdiff import NumdiffError
from numdiff.judge.policy.config import load_policy
from numdiff.judge.policy.rules import CheckDefaults, Coverage, ReleaseRequirements, Upgrade
from numdiff.judge.policy.waiver import Waiver

CLEAN = """
[[waiver]]
match = "op/*"
reason = "known"
expires = 2031-03-04
problems = ["values", "dtype"]
max_abs_error = 0.001

[release]
kernels = ["a", "b"]
dtypes = ["bfloat16"]
backward = true
device = "cuda"
upgrade = { triton = "3.6 -> 3.7" }
may_change = ["cpu"]
"""


def read(folder, data):
    path = folder / "numdiff.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return replace(load_policy(path), path=None)


def test_the_clean_file(tmp_path):
    found = read(tmp_path, CLEAN)
    assert found.waivers == (
        Waiver(
            match="op/*",
            reason="known",
            expires=date(2031, 3, 4),
            problems=("values", "dtype"),
            max_abs_error=1e-3,
        ),
    )
    assert found.requirements == ReleaseRequirements(
        coverage=(Coverage(kernels=("a", "b"), dtypes=("bfloat16",), backward=True),),
        device="cuda",
        upgrades=(Upgrade("triton.version", "3.6", "3.7"),),
        may_change=("cpu",),
    )


DATES = (
    '"2031-03-04"',
    '" 2031/3/4 "',
    '"4 March 2031"',
    '"Mar 4, 2031"',
    "2031-03-04T00:00:00",
    '"2031-03-04 00:00"',
)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        *(("2031-03-04", each) for each in DATES),
        *(("bfloat16", each) for each in ("bf16", "BFloat16", "torch.bfloat16")),
        ("\n", "\r\n"),
        ("0.001", '"1e-3"'),
        ("max_abs_error", "Max-Abs-Error"),
        ("[release]", "[Release]"),
        ("true", '"Yes"'),
        ('["a", "b"]', '"a, b"'),
        ('["values", "dtype"]', '"Values,dtype"'),
        ("triton =", "Triton.version ="),
        (" -> ", "→"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_reads_the_same(tmp_path, clean, typed, encoding):
    assert read(tmp_path, CLEAN.replace(clean, typed).encode(encoding)) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            waiver(expires='"03/04/2031"'),
            "waiver 1: expires = '03/04/2031' does not say which number is the month",
        ),
        (waiver(expires='"2031-02-30"'), "is no day of the calendar"),
        (waiver(expires=2031), "expires = 2031 is no day"),
        (waiver(""), "needs a bound on the error"),
        (waiver("max_abs_error = nan"), "max_abs_error must be a finite number"),
        (waiver("max_abs_error = inf"), "max_abs_error must be a finite number"),
        (waiver('max_abs_error = "0,001"'), "max_abs_error must be a finite number, 0 or more, not '0,001'"),
        (waiver("max_abs_eror = 1"), "did you mean 'max_abs_error'"),
        (waiver().replace('reason = "known"', ""), "it lacks reason"),
        (waiver().replace("known", " "), "reason must be text that is not blank"),
        (waiver('problems = ["corrupt"]\nunmeasured = true'), "'corrupt' cannot be waived"),
        (waiver('problems = ["error"]\nmax_abs_error = 1'), "add unmeasured = true"),
        (waiver('problems = ["nonfinite"]\nmax_abs_error = 1'), "max_nonfinite"),
        ("expires = 2031-03-04", "belongs in a [[waiver]] table"),
        ("[[release]]\ndevice = 'cpu'", "release: it must be one table"),
        ("[release]\ndtypes = ['bf17']", "release: dtypes: "),
        ("[release]\nbackward = 'maybe'", "backward must be true or false"),
        ("[release]\nupgrade = { torch = 2.10 }", "cannot tell 3.1 from 3.10"),
        ("[release]\nupgrade = 'torch'", "upgrade must be a table"),
        ("[[release.require]]\nkernel = 'a'", "release.require 1: unknown key 'kernel'"),
        ("[check]\nkernels = [1]", "check: kernels must be text"),
    ],
)
def test_a_mistake_names_the_key_and_the_cause(tmp_path, text, said):
    with pytest.raises(NumdiffError, match=re.escape(said)):
        load_policy(policy(tmp_path, text))


def test_paths_are_from_the_policy_files_folder(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.numdiff.check]\nkernels = ["k.py:a", "pkg.kernels", "softmax"]\nbaseline = "snapshots/v1"'
    )
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    assert load_policy().check == CheckDefaults(("../k.py:a", "pkg.kernels", "softmax"), "../snapshots/v1")
