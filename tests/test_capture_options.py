"""Each capture option reaches the command line, a replay, a resume, a check and a merge from its one declaration."""

from dataclasses import replace

import pytest
import typer
from snapshots import ENVIRONMENT, case, normal, write
from typer.testing import CliRunner

from numdiff import NumdiffError
from numdiff.capture.plan.replay import finished_cases, replay_options
from numdiff.capture.protocol import CapturePlan
from numdiff.capture_options import OPTIONS, CaptureOptions, option_label, replay_flags
from numdiff.cli.capture_options import takes_capture_options
from numdiff.formats.opening import open_snapshot
from numdiff.gate.checking import check_options
from numdiff.snapshot.manifest import ShardPlan
from numdiff.snapshot.serde import to_json
from numdiff.snapshot.shards import merge_shards

OTHER_VALUES = {
    "targets": ["softmax"],
    "backends": ["a", "b"],
    "axes": {"n": ["3"]},
    "inherited_axes": {"m": ["4"]},
    "size": "full",
    "num_inputs": 3,
    "mode": "fwd",
    "repeat": 5,
    "inputs_from": "an id",
    "left_out": ["random operators"],
    "held": {"op/n=1": CaptureOptions(backends=["a"])},
    "choices": [CaptureOptions(size="full")],
}


def other_value(name):
    """Return a value that is not the default. A new option that is no switch must be added to the table."""
    default = getattr(CaptureOptions(), name)
    assert name in OTHER_VALUES or isinstance(default, bool) or name == "tf32"
    return OTHER_VALUES.get(name, not default)


def changed(name):
    return replace(CaptureOptions(), **{name: other_value(name)})


def in_scope(*scopes):
    return [name for name, info in OPTIONS.items() if info.scope in scopes]


def stored(folder, options, key="n=1", **fields):
    return open_snapshot(
        write(folder, case({"a": {"output": normal(4)}}, key=key), request=to_json(options), **fields)
    )


def parsed(flags):
    app, found = typer.Typer(), []

    @app.command()
    @takes_capture_options
    def command(given):
        found.append(given)

    result = CliRunner().invoke(app, flags)
    assert result.exit_code == 0, result.output
    return found[0]


@pytest.mark.parametrize("name", in_scope("sweep", "passes", "run"))
def test_the_suggested_replay_runs_with_the_same_options(tmp_path, name):
    options = changed(name)
    replay = replay_options(parsed(replay_flags(options)), stored(tmp_path / "old", options))
    assert getattr(replay, "inherited_axes" if name == "axes" else name) == other_value(name)


def test_a_flag_overrides_the_replayed_snapshot_even_with_the_default_value(tmp_path):
    assert (
        replay_options(parsed(["--size", "quick"]), stored(tmp_path / "old", changed("size"))).size == "quick"
    )


@pytest.mark.parametrize("name", in_scope("sweep", "run"))
def test_a_check_takes_it_from_the_baseline(tmp_path, name):
    options = check_options(stored(tmp_path / "old", changed(name)), ["kernels.py"])
    assert getattr(options, "inherited_axes" if name == "axes" else name) == other_value(name)


@pytest.mark.parametrize("name", [name for name in in_scope("local") if name != "targets"])
def test_no_snapshot_chooses_a_local_option(tmp_path, name):
    old, default = stored(tmp_path / "old", changed(name)), getattr(CaptureOptions(), name)
    assert (
        getattr(check_options(old, ["kernels.py"]), name) == getattr(replay_options({}, old), name) == default
    )


@pytest.mark.parametrize("name", OPTIONS)
def test_a_resume_and_a_merge_refuse_another_value(tmp_path, name):
    first, second = (
        stored(tmp_path / str(n), options, f"n={n}", shard=[n, 2], part=ShardPlan("plan", 2, [n - 1]))
        for n, options in ((1, CaptureOptions()), (2, changed(name)))
    )
    with pytest.raises(NumdiffError, match=f"{option_label(name)} changed from"):
        finished_cases(first, changed(name), CapturePlan(ENVIRONMENT, [], 0, {}, []), [1, 2])
    with pytest.raises(NumdiffError, match=f"{option_label(name)} is the default in"):
        merge_shards([first, second], tmp_path / "whole")
