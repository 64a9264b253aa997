"""Every kind of comparison goes through the one pipeline, and its findings are plain values."""

import inspect
import pickle
from typing import get_args

import numpy as np
import pytest
import torch
from snapshots import case, normal, nudged, tensor, write

import numdiff
from numdiff.formats.opening import open_snapshot
from numdiff.gate.accepting import accept
from numdiff.judge import pipeline
from numdiff.judge.measure import arrays_behind
from numdiff.judge.tolerance import assumed_noise
from numdiff.judge.verdicts import FAILING, VERDICTS, Verdict

GOOD = normal(8, 32)
ID = "op/n=1/mine/output"


def snapshots(folder, new):
    return [
        write(
            folder / side,
            case(
                {"eager": {"output": GOOD}, "mine": {"output": values}},
                reference={"output": GOOD.astype("f8")},
            ),
        )
        for side, values in (("old", GOOD), ("new", new))
    ]


def recordings(folder):
    model, x = torch.nn.Linear(8, 8), numdiff.Rng(0).normal((4, 8))
    for side, factor in (("old", 1), ("new", 2)):
        model.forward = lambda x, factor=factor: x * factor
        with numdiff.record(model, folder / side):
            model(x)
    return folder / "old", folder / "new"


COMMANDS = {
    "compare": (lambda folder: numdiff.compare(*snapshots(folder, -GOOD)), ID),
    "verify": (lambda folder: numdiff.verify(snapshots(folder, -GOOD)[1]), ID),
    "accept": (lambda folder: accept(*map(open_snapshot, snapshots(folder, -GOOD)), dry_run=True), ID),
    "recordings": (lambda folder: numdiff.compare(*recordings(folder)), "(model)/call=1/output"),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_breakpoint_in_the_rule_has_the_pipeline_and_the_id_on_its_stack(tmp_path, monkeypatch, command):
    run, id = COMMANDS[command]
    checks, seen = assumed_noise._limits, set()

    def at_breakpoint(*arguments, **options):
        frames = [each.frame for each in inspect.stack(0) if each.frame.f_code is pipeline.judge.__code__]
        seen.update(str(frame.f_locals["pair"].id) for frame in frames)
        return checks(*arguments, **options)

    monkeypatch.setattr(assumed_noise, "_limits", at_breakpoint)
    run(tmp_path)
    assert seen == {id}


def test_findings_do_not_depend_on_the_size_of_a_batch(tmp_path, monkeypatch):
    def side(name, change):
        results = {f"output.{number}": change(number, normal(4, 16, seed=number)) for number in range(7)}
        return write(tmp_path / name, *(case({"a": results}, key=f"n={n}") for n in range(3)))

    sides = (
        side("old", lambda _, values: values),
        side("new", lambda n, values: (nudged(values), -values)[n % 2]),
    )
    whole = numdiff.compare(*sides)
    monkeypatch.setattr(pipeline, "_BATCH", 3)
    assert numdiff.compare(*sides).findings == whole.findings
    assert whole.counts == {"close": 12, "values": 9}


def test_a_failure_holds_no_values_and_its_report_finds_the_run_that_failed(tmp_path):
    large = normal(256, 256)
    old = write(tmp_path / "old", case({"a/b": {"output": large}}, kernel="x/y", key="m=1,n=2"))
    varying = tensor(large, repeats=[nudged(large), large * 2])
    new = write(tmp_path / "new", case({"a/b": {"output": varying}}, kernel="x/y", key="n=2,m=1"))
    comparison = numdiff.compare(old, new)
    (finding,) = comparison.failures
    assert finding.verdict == "nondeterministic" and len(pickle.dumps(finding)) < 4096
    arrays = arrays_behind(comparison, pickle.loads(pickle.dumps(finding)))
    assert np.array_equal(arrays.new.values(), 2 * large.reshape(-1))


def test_every_verdict_is_declared_and_each_failing_one_fails_a_checklist_item(tmp_path):
    keys = {item.key for item in numdiff.release(*snapshots(tmp_path, GOOD)).checklist.items}
    assert tuple(VERDICTS) == get_args(Verdict)
    assert {VERDICTS[verdict].checklist_item for verdict in FAILING} <= keys
