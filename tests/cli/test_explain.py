import shlex

import numpy as np
import pytest
from command import numdiff
from snapshots import case, changed, crashed, jagged, normal, nudged, sparse, write, write_plain
from typer.testing import CliRunner

from numdiff.cli.app import app

X = normal(64, 200)
RUN = "op/m=1,n=2/triton"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("snapshots")

    def side(name, bad, close, other):
        leaves = {
            "output": bad,
            "grad.x": close,
            "grad.w": X,
            "grad.s": sparse([[1, 5]], bad[30:32], (9, 200)),
            "grad.j": jagged(bad, [0, 10, 64]),
            "loss": float(bad.sum()),
        }
        backends = {"eager": {"output": X}, "triton": leaves, "other": other}
        write(root / name, case(backends, key="m=1,n=2", reference={"output": X.astype(float) * (1 + 1e-8)}))
        write_plain(root / f"{name}.safetensors", weight=bad)
        np.save(root / f"{name}.npy", bad)

    side("old", X, X, {"output": X})
    side("new", changed(X, (31, 150), 40), nudged(X), crashed(message="boom\x1b[2J"))
    return root


@pytest.fixture
def explain(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def invoke(line, status):
        result = CliRunner().invoke(app, ["explain", *line.split()])
        assert result.exit_code == status and "Traceback" not in result.output, result.output
        return result.output

    return invoke


def test_it_gives_the_worst_elements_a_histogram_and_a_map(explain):
    lines = explain(f"old new {RUN}/output", 1).splitlines()
    value = f"{X[31, 150]:.2e}"
    assert ["[31,", "150]", value, "4.00e+01", value, f"{40 - X[31, 150]:.2e}"] in [
        line.split() for line in lines
    ]
    assert any(line.split()[:2] == ["0", "12,799"] for line in lines)
    assert f"  28 {'·' * 50}█{'·' * 16}" in lines


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        (f"old new {RUN}/grad.x", 0, "distance in ULPs of float32"),
        (f"old new {RUN}/grad.x --exact", 1, "not bitwise equal"),
        (f"old new {RUN}/grad.w", 0, "all 12,800 values of float32 are equal"),
        (f"old new {RUN}/grad.s", 1, "among the stored values"),
        (f"old new {RUN}/grad.j", 1, "batch row 1, position 21"),
        (f"old new {RUN}/loss", 1, "worst elements"),
        ("old new op/n=2,m=1/triton/output", 1, "one element is wrong"),
        ("old new op/m=1,n=2/other", 1, "boom\\x1b[2J"),
        ("old new op/m=1,n=2/other/output", 1, "FAIL error"),
        (f"new {RUN}/output", 1, "one element is wrong"),
        ("new op/m=1,n=2/eager/output", 0, "worst elements"),
        ("old.safetensors new.safetensors weight", 1, "one element is wrong"),
        ("old.npy new.npy *", 1, "one element is wrong"),
        (f"old new {RUN}/ouptut", 2, f"the nearest is '{RUN}/output'"),
        (f"old new {RUN}", 2, "names 6 findings"),
        ("old new op/m=1,n=2/inputs/x", 2, "nothing was judged"),
        ("old new", 2, "give the id"),
        ("old.safetensors new.safetensors weight --repro r.py", 2, "only 'numdiff capture' stores them"),
        (f"old new {RUN}/grad.x --repro r.py", 2, "does not fail"),
        (f"old new {RUN}/output --repro r.txt", 2, "ends in .py"),
    ],
)
def test_any_finding_of_any_format(explain, line, status, said):
    assert said in explain(line, status)


@pytest.mark.parametrize(
    "line",
    [
        "compare old new --only */grad.x --exact",
        "compare old new --only */grad.x --rtol 1e-9",
        "verify old --only */eager/* --max-rel-error 1e-9",
    ],
)
def test_the_suggested_command_gives_the_same_verdict(explain, line):
    suggested = CliRunner().invoke(app, line.split()).output.splitlines()[-2]
    assert suggested.startswith("next: numdiff explain --")
    explain(" ".join(shlex.split(suggested)[3:]), 1)


def test_the_next_command_keeps_the_policy_and_the_reference(tmp_path):
    for name, factor in (("old", 1), ("new", 1.001), ("true", 1)):
        write_plain(tmp_path / f"{name}.safetensors", x=X * np.float32(factor))
    (tmp_path / "my rules.toml").write_text('[[rule]]\nmatch = "*"\nrtol = 1e-4\nreason = "tight"\n')
    options = ("--policy", "my rules.toml", "--reference", "true.safetensors")
    report = numdiff("compare", "old.safetensors", "new.safetensors", *options, cwd=tmp_path, status=1).stdout
    words = shlex.split(report.splitlines()[-2])[2:]
    assert words[1:3] == ["--policy=my rules.toml", "--reference=true.safetensors"]
    assert "rtol 0.0001" in numdiff(*words, cwd=tmp_path, status=1).stdout


def test_a_passing_finding_of_a_lone_shard_does_not_exit_0(tmp_path):
    whole = case({"triton": {"output": normal(4)}})
    old, new = write(tmp_path / "old", whole), write(tmp_path / "new", whole, shard=[1, 2])
    assert "only shard 1/2" in numdiff("explain", old, new, "op/n=1/triton/output", status=2).stderr


def test_it_shows_the_inputs_at_the_worst_element(tmp_path):
    inputs = {"x": changed(X, (31, 150), 88.75), "bias": np.arange(200.0) + 0.5, "unrelated": normal(7)}
    for name, output in {"old": X, "new": changed(X, (31, 150), np.inf)}.items():
        write(tmp_path / name, case({"a": {"output": output}}, inputs=inputs))
    said = (
        CliRunner().invoke(app, ["explain", str(tmp_path / "old"), str(tmp_path / "new"), "*output"]).output
    )
    titles, worst = said.partition("worst elements")[2].splitlines()[1:3]
    assert titles.split()[-2:] == ["x", "bias"] and worst.split()[-2:] == ["88.75", "150.5"]
