"""Every key of a rule can be told in every report."""

import json
from dataclasses import fields

import pytest
from gating import TRUE, X
from report_schema import validate
from snapshots import case, changed, nudged, write

import numdiff
from numdiff.report import explanation, json_report, junit, markdown, page

KEYS = {
    "match": "op/*",
    "dtype": "fp32",
    "command": None,
    "rtol": 1e-5,
    "atol": 1e-5,
    "ulps": 4,
    "min_sqnr": 90,
    "mean_rel_error": 1e-5,
    "exact": True,
    "outliers": 1,
    "unordered": True,
    "ignore": True,
    "reason": "why",
}


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder, good = tmp_path_factory.mktemp("rules"), {"output": X}
    new = {"eager": good, "near": {"output": nudged(X)}, "far": {"output": changed(X, 3, 0)}}
    return [
        write(folder / name, case(backends, reference={"output": TRUE}))
        for name, backends in (("old", dict.fromkeys(new, good)), ("new", new))
    ]


@pytest.mark.parametrize("command", ["compare", "verify", "release"])
@pytest.mark.parametrize("key", [field.name for field in fields(numdiff.Rule)])
def test_each_key_of_a_rule(sides, command, key):
    rule = numdiff.Rule(**{key: KEYS[key] or command.replace("release", "compare")})
    result = getattr(numdiff, command)(*sides[command == "verify" :], policy=[rule])
    far = "op/n=1/far/output"
    (finding,) = (each for each in result.findings if each.id == far)
    assert far in numdiff.render(result, everything=True)
    assert far in explanation.render(result, finding, colour=False, glyphs=False)
    assert all(far in each.render(result) for each in (junit, page))
    assert far in markdown.render(result) or key == "ignore"
    validate(json.loads(json_report.render(result)))
