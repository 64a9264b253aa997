import json

import numpy as np
import pytest
from command import numdiff as command
from gating import X, every_verdict, nasty
from jsonschema import Draft202012Validator, ValidationError
from report_schema import schema, validate
from snapshots import jagged, pair, sparse, write_plain

import numdiff
from numdiff.judge.verdicts import VERDICTS
from numdiff.report import json_report


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    return every_verdict(tmp_path_factory.mktemp("verdicts"))


def report_of(comparison):
    return json.loads(json_report.render(comparison))


def test_the_command_prints_a_valid_schema_that_names_every_verdict():
    printed = json.loads(command("--schema", status=0).stdout)
    Draft202012Validator.check_schema(printed)
    assert printed == schema()
    assert printed["$defs"]["verdict"]["enum"] == list(VERDICTS)


@pytest.mark.parametrize("name", ["compare", "release", "verify"])
def test_each_commands_report_fits(sides, name):
    """tests/gate/test_checking.py does the same for ``check``."""
    old, new, policy = sides
    paths = [new] if name == "verify" else [old, new]
    report = json.loads(command(name, *paths, "--policy", policy, "--json", "-", status=1).stdout)
    validate(report)
    assert report["command"] == name
    assert name == "verify" or list(report["counts"]) == list(VERDICTS)


def test_unusual_leaves_limits_and_histories_fit(tmp_path):
    def leaves(scale):
        values = X * np.float32(scale)
        tensors = [jagged(values, [0, 16]), sparse([[0, 2]], values[0, :2], [4]), values * 1j, values > scale]
        others = [
            np.array([2**62 * int(scale > 1)]),
            np.array([1.7e308 * (scale - 2)]),
            scale * 1.0,
            "a" * scale,
            None,
            X[:0],
        ]
        return {f"output.{number}": leaf for number, leaf in enumerate(tensors + others)}

    old, new = pair(tmp_path, leaves(1), leaves(3))
    for options in ({}, {"exact": True}, {"rtol": 1}, {"policy": [numdiff.Rule(min_sqnr=9, reason="r")]}):
        validate(report_of(numdiff.compare(old, new, **options)))
    command("accept", old, new, status=0)
    accepted = report_of(numdiff.release(old, new))
    validate(accepted)
    assert accepted["accepts"] and accepted["drift"]
    validate(
        report_of(numdiff.compare(*(write_plain(tmp_path / f"{n}.safetensors", y=X + n) for n in (0, 1))))
    )
    first, second, policy = nasty(tmp_path)
    validate(report_of(numdiff.release(first, second, policy=policy)))


@pytest.mark.parametrize(
    "wrong", [{"verdict": "fine"}, {"passed": False}, {"max_abs_error": "nan"}, {"extra": 1}]
)
def test_the_schema_refuses_a_wrong_finding(sides, wrong):
    report = report_of(numdiff.compare(*sides[:2], only="identical"))
    report["findings"][0] |= wrong
    with pytest.raises(ValidationError):
        validate(report)
