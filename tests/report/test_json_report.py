import json

import numpy as np
import pytest
from snapshots import changed, normal, nudged, pair

import numdiff
from numdiff.report import json_report

X = normal(8, 16)


def loaded(comparison):
    return json.loads(json_report.render(comparison), parse_constant=pytest.fail)


def test_a_finding_has_the_documented_fields(tmp_path):
    new = changed(X, (3, 15), 0)
    sides = pair(
        tmp_path, {"output": X, "grad.x": X}, {"output": nudged(X), "grad.x": new}, reference={"grad.x": X}
    )
    report = loaded(numdiff.compare(*sides))
    assert (report["format"], report["passed"], report["counts"]) == (1, False, {"close": 1, "values": 1})
    passing, failing = report["findings"]
    assert passing.keys() == failing.keys()
    expected = {
        "id": "op/n=1/triton/grad.x",
        "verdict": "values",
        "passed": False,
        "problems": ["values"],
        "old": {"dtype": "float32", "shape": [8, 16]},
        "max_abs_error": float(abs(X[3, 15])),
        "max_abs_index": [3, 15],
        "max_rel_error": 1.0,
        "max_ulp_error": int(abs(X[3, 15]).view(np.int32)),
        "exceeding": 1,
        "region": [[3, 4], [15, 16]],
    }
    assert {key: failing[key] for key in expected} == expected
    assert failing["tolerance"]["source"] == "default" and len(failing["tolerance"]) > 1
    error = np.linalg.norm(new - X) / np.linalg.norm(X)
    assert failing["reference_error"]["new"]["rel_rms"] == pytest.approx(error, rel=1e-5)


def test_it_is_strict_json_whatever_the_values(tmp_path):
    huge = np.array([1.7e308, 1.0])
    old = {
        "nan": X,
        "huge": huge,
        "complex": np.array([1j]),
        "int": np.array([2**63 - 1]),
        "plain": float("inf"),
    }
    new = {
        "nan": X * np.nan,
        "huge": -huge,
        "complex": np.array([2j]),
        "int": np.array([-(2**63)]),
        "plain": None,
    }
    findings = {
        each["id"].rpartition("/")[2]: each
        for each in loaded(numdiff.compare(*pair(tmp_path, old, new)))["findings"]
    }
    assert not any(each["passed"] for each in findings.values())
    assert (findings["nan"]["worst"]["new"], findings["complex"]["worst"]["new"]) == ("nan", "2j")
    assert findings["int"]["max_abs_error"] == 2**64 - 1


def test_nothing_compared_is_not_passed(tmp_path):
    report = loaded(numdiff.compare(*pair(tmp_path, {"output": None}, {"output": None})))
    assert (report["passed"], report["status"], report["findings"][0]["passed"]) == (False, 2, None)
