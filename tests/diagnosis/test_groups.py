import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from snapshots import ENVIRONMENT, case, changed, normal, pair, run, tensor, write, write_plain

import numdiff
from numdiff.diagnosis import groups
from numdiff.report import json_report, page
from numdiff.snapshot.manifest import Variation

X = normal(16, 130)


def reports(result):
    return numdiff.render(result), json.loads(json_report.render(result)), page.render(result)


def sums(root, *, masked, sizes=(128, 129, 200, 512, 1000), variations=()):
    """A row sum whose Triton backend drops the last partial tile of 128."""

    def one(cols, dtype, name):
        x = normal(48, cols, seed=cols, dtype=np.float64)
        true, lossy = x.sum(1), x[:, : cols if masked else cols // 128 * 128].sum(1)
        backends = {"eager": {"output": true.astype(dtype)}, "triton": {"output": lossy.astype(dtype)}}
        key = f"cols={cols},dtype={dtype}" + (f",variation={name}" if name else "")
        inputs = run({"x": x}, variation=Variation("variation", name, "layout")) if name else None
        return case(backends, key=key, inputs=inputs, reference={"output": true})

    return write(root, *(one(*each) for each in product(sizes, ("float32", "float16"), (None, *variations))))


def test_a_tail_on_a_reduced_axis_shows_in_what_its_cases_share(tmp_path):
    old, new = sums(tmp_path / "old", masked=True), sums(tmp_path / "new", masked=False)
    for result in (numdiff.compare(old, new), numdiff.verify(new)):
        text, record, html = reports(result)
        trait = "only in the backend triton, only where cols is not a multiple of 128"
        trait += "; likely the code for a partial tile, such as its tail mask, along cols"
        assert f"  fails      {trait}\n" in text and trait in html and "5 more like it" in text
        worst_first = sorted(result.failures, key=lambda each: -each.assessment.limit_used)
        assert record["groups"] == [
            {"pattern": None, "traits": [trait], "ids": [each.id for each in worst_first]}
        ]


def test_a_tail_is_reported_though_more_variations_inherit_it_than_are_looked_at(tmp_path):
    result = numdiff.verify(sums(tmp_path / "new", masked=False, variations=[f"v{n}" for n in range(12)]))
    assert len(result.failures) > groups.GLANCE
    assert "tail mask, along cols" in numdiff.render(result)
    (group,) = groups.diagnose(result).groups
    assert {each.id for each in group.findings} == {each.id for each in result.failures}


def test_a_lost_tail_gives_one_group_and_one_cause_though_it_looks_like_a_factor(tmp_path):
    def side(name, factor):
        sizes = {cols: factor if cols % 128 else 1 for cols in (128, 200, 256, 1000)}
        results = {
            cols: {"output": X * by, "grad.x": X + (1 - by) * normal(16, 130, seed=1) / 99}
            for cols, by in sizes.items()
        }
        return write(
            tmp_path / name, *(case({"a": each}, key=f"cols={cols}") for cols, each in results.items())
        )

    text = numdiff.render(numdiff.compare(side("old", 1), side("new", 0.85)))
    assert (text.count("FAIL "), text.count("likely")) == (1, 1)
    assert "scale factor of 0.85" in text and "3 more like it" in text and "tail mask, along cols" in text


def test_no_mask_is_blamed_where_size_alone_sets_the_failures_apart(tmp_path):
    sides = (sums(tmp_path / str(masked), masked=masked, sizes=(128, 1000)) for masked in (True, False))
    text = numdiff.render(numdiff.compare(*sides))
    assert "only where cols" in text and "tail mask" not in text


def test_only_gradients(tmp_path):
    good = {"output": X, "grad.x": X, "grad.w": X}
    result = numdiff.compare(*pair(tmp_path, good, good | {"grad.x": X * 2, "grad.w": X * 2}))
    assert [(each.pattern, each.traits) for each in groups.diagnose(result).groups] == [
        ("scale", ("only in gradients",))
    ]


def test_a_pattern_is_in_every_report_of_compare_and_verify(tmp_path):
    unwritten = tensor(changed(X, np.s_[:, 128:], np.nan), unwritten=32)
    old, new = (
        write(
            tmp_path / name,
            case({"eager": {"output": X}, "triton": {"output": values}}, reference={"output": X}),
        )
        for name, values in (("old", X), ("new", unwritten))
    )
    for result in (numdiff.compare(old, new), numdiff.verify(new)):
        text, record, html = reports(result)
        assert [each["kind"] for each in record["findings"][1]["patterns"]] == ["tail", "unwritten"]
        assert all("last partial tile" in each and "from unwritten memory" in each for each in (text, html))
        assert "times the limit" not in text


def test_a_tensor_that_became_zero_is_not_said_to_prove_little(tmp_path):
    new = write(
        tmp_path / "new",
        case(
            {"triton": {"output": X * 0}},
            reference={"output": X},
        ),
        source="reference",
    )
    text, record, _ = reports(numdiff.verify(new))
    assert "became zero" in text and "proves little" not in text + str(record)


def test_a_failure_by_bias_alone_has_a_region(tmp_path):
    true = normal(64, 64, dtype=np.float64)
    old = true.astype(np.float16)
    new = np.where(abs(old) > abs(true), np.nextafter(old, np.float16(0)), old)
    result = numdiff.compare(*pair(tmp_path, {"output": old}, {"output": new}))
    assert result.failures[0].assessment.region is None
    assert reports(result)[1]["findings"][0]["region"] == [[0, 64], [0, 64]]


def test_the_settings_tell_tf32_from_noise_of_its_size(tmp_path):
    noisy = {"output": X + 9e-4 * normal(16, 130, seed=1)}
    old = write(tmp_path / "old", case({"a": {"output": X}}))
    for allowed in (False, True):
        environment = ENVIRONMENT | {"flags": {"cuda.matmul.allow_tf32": allowed}}
        new = write(tmp_path / str(allowed), case({"a": noisy}), environment=environment)
        assert ("  likely     TF32" in numdiff.render(numdiff.compare(old, new))) is allowed


def test_noise_of_tf32s_size_is_a_hint_in_every_report_and_no_pattern(tmp_path):
    result = numdiff.compare(*pair(tmp_path, {"output": X}, {"output": X + 3e-4 * normal(16, 130, seed=1)}))
    text, record, html = reports(result)
    (finding,) = record["findings"]
    assert finding["patterns"] == [] and "TF32" in finding["hint"]
    assert f"  hint       {finding['hint']}\n" in text and finding["hint"] in html


def test_failures_past_the_budget_are_counted_and_all_examines_them(tmp_path):
    count = groups.GLANCE + 20
    sides = [
        write_plain(tmp_path / f"{n}.safetensors", **{f"t{i}": X[:2] * n for i in range(count)})
        for n in (1, 2)
    ]
    result = numdiff.compare(*sides)
    assert "FAIL 20 more, not searched for a pattern" in numdiff.render(result)
    assert numdiff.render(result, everything=True).count("constant scale factor of 2") == count


def test_the_first_divergence_leads_and_its_followers_are_folded(tmp_path):
    result = numdiff.compare(*pair(tmp_path, dict.fromkeys("abc", X), dict.fromkeys("abc", -X)))
    first = result.findings[2].id
    findings = [each if each.id == first else replace(each, follows=first) for each in result.findings]
    text, record, html = reports(replace(result, findings=findings, first_divergence=first))
    assert [line.split("  (")[0] for line in text.splitlines() if line.startswith("FAIL ")] == [
        f"FAIL values  {first}",
        f"FAIL 2 more failures downstream of {first} (--all)",
    ]
    assert record["first_divergence"] == first
    assert [each["follows"] for each in record["findings"]] == [first, first, None]
    assert html.count("<article>") == 2 and "<b>2 failures</b> downstream of" in html


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (changed(X, slice(5, None), X[4]), None),  # A copy over overlapping memory.
        (changed(X, X < 0, 0), None),  # A gradient formula that is wrong for negative values.
        (changed(X, 3, np.nan), None),
        (changed(X, slice(5, None), 0), "a grid or loop that stops early"),
        (X * 2, "a wrong or missing multiplier, divisor or normaliser"),
    ],
)
def test_a_cause_is_named_only_where_the_data_supports_it(tmp_path, new, cause):
    lines = numdiff.render(numdiff.compare(*pair(tmp_path, {"output": X}, {"output": new}))).splitlines()
    assert any(line.startswith("  pattern ") for line in lines)
    assert [line.split(None, 1)[1] for line in lines if line.startswith("  likely ")] == [cause] * bool(cause)
