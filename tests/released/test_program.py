"""A Python program that was written against the first release works in every later one.

A later release may add names, optional arguments and attributes. These tests use only ``numdiff.__all__``.
"""

import copy
import dataclasses
import inspect
import json
import pickle
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import numdiff

STORED = Path(__file__).parent / "format1"
SIGNATURES = json.loads((STORED.parent / "pinned/signatures.json").read_text())
OLD, NEW, POLICY = STORED / "old", STORED / "new", STORED / "policy.toml"
CLOSE, WRONG = (f"double/cols={cols},dtype=float32/custom/output" for cols in (16, 33))

Text, Texts, Figure = str | None, tuple[str, ...], float | None
# What docs/reports.md promised. A type is exact: an enum is no str here, and a NumPy scalar no float.
DOCUMENTED = {
    "comparison": {
        "passed": bool,
        "status": int,
        "counts": dict[str, int],
        "command": str,
        "checklist": Any,
        **dict.fromkeys(("findings", "failures"), list[numdiff.Finding]),
        **dict.fromkeys(("only", "notes", "warnings"), Texts),
        "environment": list[Any],
        "first_divergence": Text,
    },
    "finding": {
        **dict.fromkeys(("id", "kernel", "case", "verdict"), str),
        **dict.fromkeys(("backend", "name", "reason", "outcome", "against", "follows"), Text),
        **dict.fromkeys(("problems", "notes", "warnings"), Texts),
        "passed": bool | None,
        "old": Any,
        "new": Any,
        "assessment": Any,
    },
    "side": {
        "dtype": Text,
        "shape": tuple[int, ...] | None,
        "layout": str,
        "value": bool | int | float | str | dict | None,
    },
    "assessment": {
        **dict.fromkeys(("max_rel_error", "rms_error", "sqnr_db", "cosine_similarity"), Figure),
        **dict.fromkeys(
            ("mean_rel_error", "bias_ulps", "limit_used", "rtol_to_pass", "atol_to_pass"), Figure
        ),
        "max_abs_error": int | Figure,
        "max_ulp_error": int | None,
        "exceeding": int,
        "nonfinite": int,
        "region": tuple[tuple[int, ...], ...] | None,
    },
    "difference": {"path": str, "old": Text, "new": Text},
    "checklist": {"items": tuple[Any, ...], "open_items": list[Any]},
    "item": {"key": str, "title": str, "state": str, "evidence": Texts},
}


def fits(value, kind):
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(fits(value, part) for part in parts)
    if origin is dict:
        return type(value) is dict and all(fits(k, parts[0]) and fits(v, parts[1]) for k, v in value.items())
    if origin:
        return type(value) is origin and all(fits(each, parts[0]) for each in value)
    return kind is Any or type(value) is (kind or NoneType)


@pytest.fixture(scope="module")
def holders():
    """Every object of each kind that some real results hold."""
    results = [
        numdiff.compare(OLD, NEW, policy=POLICY, only="*"),
        numdiff.compare(STORED / "recordings/step", STORED / "recordings/step-wrong"),
        numdiff.verify(NEW),
        numdiff.release(STORED / "baseline", NEW, policy=POLICY),
    ]
    findings = [finding for result in results for finding in result.findings]
    return {
        "comparison": results,
        "finding": findings,
        "side": [side for each in findings for side in (each.old, each.new) if side is not None],
        "assessment": [each.assessment for each in findings if each.assessment is not None],
        "difference": results[0].environment,
        "checklist": [results[-1].checklist],
        "item": results[-1].checklist.items,
    }


def only_finding(result):
    (finding,) = result.findings
    return finding


def test_the_names():
    released = {name for name in SIGNATURES if "." not in name} | {
        "Comparison",
        "Finding",
        "NumdiffError",
        "Skip",
    }
    assert len(released) == 15 and released <= set(numdiff.__all__) & set(dir(numdiff))
    assert all(callable(getattr(numdiff, name)) for name in released)
    assert type(numdiff.__version__) is str


@pytest.mark.parametrize("name", SIGNATURES)
def test_each_argument_keeps_its_name_place_and_default(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(numdiff, owner), method) if method else getattr(numdiff, owner)
    parameters = inspect.signature(function).parameters
    for place, (argument, text) in enumerate(SIGNATURES[name].items()):
        kind, _, default = text.partition(" = ")
        now = parameters[argument]
        if kind == "POSITIONAL_OR_KEYWORD":
            assert list(parameters).index(argument) == place
        assert now.kind.name in (kind, "POSITIONAL_OR_KEYWORD" if kind == "KEYWORD_ONLY" else kind)
        assert not default or repr(now.default) == default
    added = [each for key, each in parameters.items() if key not in SIGNATURES[name]]
    named = [each for each in added if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    assert [each.name for each in named if each.default is each.empty] == []


def test_each_attribute_keeps_its_type(holders):
    assert all(holders.values())
    wrong = {
        f"{holder}.{name}: {type(getattr(each, name)).__name__}"
        for holder, attributes in DOCUMENTED.items()
        for each in holders[holder]
        for name, kind in attributes.items()
        if not fits(getattr(each, name), kind)
    }
    assert wrong == set()


def test_a_comparison_says_what_happened():
    result = numdiff.compare(str(OLD), str(NEW), only=[CLOSE, WRONG])
    assert isinstance(result, numdiff.Comparison) and not result and result.passed is False
    assert (result.status, result.command, result.only) == (1, "compare", (CLOSE, WRONG))
    assert json.loads(json.dumps(result.counts)) == {"close": 1, "values": 1}
    assert (result.checklist, result.first_divergence) == (None, None)
    differences = [(each.path, each.old, each.new) for each in result.environment]
    assert differences == [("variables.MKL_NUM_THREADS", None, "1")]
    assert [each.id for each in result.failures] == [WRONG]
    assert numdiff.compare(old=OLD, new=NEW, only=CLOSE)


def test_a_finding_says_what_happened():
    finding = only_finding(numdiff.compare(OLD, NEW, only=WRONG))
    place = (finding.kernel, finding.case, finding.backend, finding.name)
    assert place == ("double", "double/cols=33,dtype=float32", "custom", "output")
    assert f"{finding.verdict}|{finding.verdict:>7}|{finding.verdict!r}" == "values| values|'values'"
    assert json.dumps([finding.verdict, finding.problems, finding.passed]) == '["values", ["values"], false]'
    assert (finding.old.dtype, finding.old.shape, finding.old.layout) == ("float32", (4, 33), "strided")
    assert finding.old == finding.new and finding.old.value is None and finding.reason
    figures = {
        "max_abs_error": 2.200485,
        "max_rel_error": 1,
        "max_ulp_error": 1074582717,
        "rms_error": 0.267209,
        "sqnr_db": 17.80156,
        "cosine_similarity": 0.99167,
        "mean_rel_error": 1 / 33,
        "bias_ulps": -32328287,
        "rtol_to_pass": 1,
        "atol_to_pass": 2.200485,
        "exceeding": 4,
        "nonfinite": 0,
    }
    assert {name: getattr(finding.assessment, name) for name in figures} == pytest.approx(figures, rel=1e-4)
    assert finding.assessment.region == ((0, 4), (32, 33)) and finding.assessment.limit_used > 1


def test_sides_give_plain_values_and_layouts():
    sides = {each.name: each.new for each in numdiff.compare(OLD, OLD, only=["views", "layouts"]).findings}
    assert (sides["output.pair.1"].value, sides["output.pair.1"].dtype) == ("text", None)
    assert (sides["output.jagged"].layout, sides["output.jagged"].shape) == ("jagged", (2, -1, 3))
    assert (sides["output.csr"].layout, sides["output.csr"].shape) == ("sparse_csr", (4, 4))


def test_a_failure_names_the_one_that_it_follows(holders):
    result = holders["comparison"][1]
    assert {each.follows for each in result.failures} == {None, result.first_divergence}
    assert result.first_divergence == "square/call=1/output"


@pytest.mark.parametrize("holder", ["finding", "side", "assessment", "difference", "checklist", "item"])
def test_results_can_be_pickled_copied_and_replaced(holders, holder):
    plain = [name for name, kind in DOCUMENTED[holder].items() if kind is not Any]
    for each in holders[holder]:
        for again in (pickle.loads(pickle.dumps(each)), copy.deepcopy(each), dataclasses.replace(each)):
            assert [repr(getattr(again, name)) for name in plain] == [
                repr(getattr(each, name)) for name in plain
            ]
        assert dataclasses.replace(each) == each
        assert set(dataclasses.asdict(each)) >= set(plain) - {"passed", "open_items"}


def test_a_replaced_finding_or_comparison_is_consistent():
    result = numdiff.compare(OLD, NEW, only=WRONG)
    excused = dataclasses.replace(only_finding(result), verdict="waived", notes=("known",))
    assert (excused.passed, excused.notes, excused.id) == (True, ("known",), WRONG)
    assert dataclasses.replace(result, findings=[excused]).counts == {"waived": 1}
    with pytest.raises(AttributeError):
        excused.verdict = "close"


@pytest.mark.parametrize("judge", [numdiff.compare, numdiff.release])
@pytest.mark.parametrize(
    ("id", "options", "verdict"),
    [
        (WRONG, {"rtol": 1.5}, "close"),
        (WRONG, {"atol": 3}, "close"),
        (WRONG, {"rtol": 0.5, "atol": 0.5}, "values"),
        (CLOSE, {"exact": True}, "values"),
        (WRONG, {"policy": POLICY}, "waived"),
        (WRONG, {"policy": str(POLICY)}, "waived"),
        (WRONG, {"policy": [numdiff.Rule(atol=3)]}, "close"),
    ],
)
def test_the_limits_of_compare_and_release(judge, id, options, verdict):
    assert only_finding(judge(OLD, NEW, only=id, **options)).verdict == verdict


@pytest.mark.parametrize(
    ("options", "outcome", "against"),
    [
        ({}, "fail", "eager"),
        ({"against": "late"}, "fail", "late"),
        ({"max_rel_error": 0.5}, "pass", "reference"),
        ({"rtol": 1.5}, "pass", "reference"),
        ({"atol": 3}, "pass", "reference"),
        ({"policy": [numdiff.Rule(min_sqnr=10, command="verify")]}, "pass", "reference"),
    ],
)
def test_the_arguments_of_verify(options, outcome, against):
    result = numdiff.verify(snapshot=NEW, only=WRONG, **options)
    finding = only_finding(result)
    assert (result.command, finding.outcome, finding.against) == ("verify", outcome, against)


def test_release_gives_a_checklist():
    result = numdiff.release(OLD, NEW, only=CLOSE, policy=POLICY)
    states = {item.key: item.state for item in result.checklist.items}
    assert (result.command, result.status, result.failures) == ("release", 1, [])
    assert (states["tolerance"], states["upgrade"]) == ("ticked", "failed")
    assert [item.key for item in result.checklist.open_items] == [
        key for key, state in states.items() if state in ("failed", "unproven")
    ]


@pytest.mark.parametrize(
    ("judge", "places"),
    [(numdiff.compare, (OLD, NEW)), (numdiff.release, (OLD, NEW)), (numdiff.verify, (NEW,))],
)
def test_progress_gets_two_integers(judge, places):
    calls = []
    judge(*places, only="double", progress=lambda done, total: calls.append((done, total)))
    assert calls and fits(calls, list[tuple[int, ...]])


def test_plain_files_with_a_reference(tmp_path):
    true = np.linspace(1, 2, 64)
    files = {"old": true.astype("float16").astype("float32"), "new": true.astype("float32"), "true": true}
    for name, values in files.items():
        save_file({"y": values}, tmp_path / f"{name}.safetensors")
    old, new, reference = (tmp_path / f"{name}.safetensors" for name in files)
    assert numdiff.compare(old, new, ray=None).counts == {"values": 1}
    assert numdiff.compare(old, new, reference=reference).counts == {"improved": 1}


def test_trusted_digests_give_the_same_verdicts():
    assert numdiff.compare(OLD, NEW, trust_digests=True).counts == numdiff.compare(OLD, NEW).counts


def test_render_gives_plain_text():
    result = numdiff.compare(OLD, NEW, only="*/custom/output")
    text = numdiff.render(result)
    assert type(text) is str and WRONG in text and CLOSE not in text and "\x1b" not in text
    assert text.splitlines()[-1].startswith("FAILED")
    assert CLOSE in numdiff.render(comparison=result, everything=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda: numdiff.compare(OLD, STORED / "absent"),
        lambda: numdiff.compare(OLD, NEW, only="absent"),
        lambda: numdiff.verify(NEW, against="absent"),
        lambda: numdiff.release(STORED / "absent", NEW),
        lambda: numdiff.Rule(rtol=-1),
        lambda: numdiff.Kernel("a/b", inputs=dict, backends={"eager": abs}),
        lambda: numdiff.Rng().integers(3),
    ],
)
def test_a_job_that_cannot_be_done_raises_numdiff_error(call):
    with pytest.raises(numdiff.NumdiffError) as caught:
        call()
    assert isinstance(caught.value, Exception) and not isinstance(caught.value, AssertionError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value) != ""


X = torch.arange(1.0, 65.0)
OFF = X * 1.01
ONE_OFF = X.index_fill(0, torch.tensor(3), 9)


@pytest.mark.parametrize(
    ("new", "passing", "failing"),
    [
        (X.nextafter(OFF), {}, {"exact": True}),
        (OFF, {"rtol": 0.02}, {}),
        (OFF, {"atol": 1}, {"rtol": 0.001, "atol": 0.001}),
    ],
)
def test_the_limits_of_assert_close(new, passing, failing):
    assert numdiff.assert_close({"y": [new, 0.5]}, {"y": [X.numpy(), 0.5]}, **passing) is None
    with pytest.raises(AssertionError, match=r"value\.y\.0"):
        numdiff.assert_close(new={"y": [new, 0.5]}, old={"y": [X, 0.5]}, **failing)


def test_assert_close_takes_a_reference():
    numdiff.assert_close(X, OFF, X.double())
    with pytest.raises(AssertionError):
        numdiff.assert_close(OFF, X, reference=X.double())


@pytest.mark.parametrize(
    ("new", "passing", "failing"),
    [
        (OFF, {"rtol": 0.02}, {"rtol": 0.005}),
        (OFF, {"atol": 1}, {"atol": 0.1}),
        (X.nextafter(OFF).nextafter(OFF), {"ulps": 2}, {"ulps": 1}),
        (OFF, {"min_sqnr": 35}, {"min_sqnr": 45}),
        (OFF, {"mean_rel_error": 0.02}, {"mean_rel_error": 0.005}),
        (X.nextafter(OFF), {"exact": False}, {"exact": True}),
        (ONE_OFF, {"atol": 0.1, "outliers": 1}, {"atol": 0.1}),
        (X.flip(0), {"unordered": True}, {}),
        (OFF, {"match": "*.0", "ignore": True, "reason": "free"}, {"match": "*.1", "ignore": True}),
        (OFF, {"dtype": torch.float32, "command": "compare", "atol": 1}, {"dtype": "f64", "atol": 1}),
    ],
)
def test_each_key_of_a_rule(new, passing, failing):
    sides = [(each, X.double()) for each in (new, X)]
    numdiff.assert_close(*sides, rule=numdiff.Rule(**passing))
    with pytest.raises(AssertionError):
        numdiff.assert_close(*sides, rule=numdiff.Rule(**failing))


def test_a_rule_is_a_value():
    keys = {
        "match": "*/grad.*",
        "dtype": "bfloat16",
        "command": "verify",
        "rtol": 0.1,
        "atol": 0.2,
        "ulps": 3,
    }
    keys |= {"min_sqnr": 4, "mean_rel_error": 0.5, "exact": False, "outliers": 6, "unordered": True}
    keys |= {"ignore": False, "reason": "why"}
    rule = numdiff.Rule(**keys | {"dtype": "bf16"})
    assert {key: getattr(rule, key) for key in keys} == keys
    assert json.loads(json.dumps(dataclasses.asdict(rule))).items() >= keys.items()
    assert {rule, numdiff.Rule(**keys), pickle.loads(pickle.dumps(rule))} == {rule}
    assert dataclasses.replace(rule, rtol=1).rtol == 1


def test_a_kernel_keeps_what_it_was_given():
    given = {"inputs": dict, "backends": {"eager": abs, "slow": abs}, "sweep": {"n": [1]}, "full": [{"n": 2}]}
    given |= {
        "exclude": bool,
        "reference": abs,
        "tolerance": [numdiff.Rule(ulps=1)],
        "slow_backends": ["slow"],
    }
    kernel = numdiff.Kernel("name", **given)
    assert kernel.name == "name" and {key: getattr(kernel, key) for key in given} == given
    other = dataclasses.replace(kernel, name="other", reference=False)
    assert (other.name, other.reference, other.backends) == ("other", False, given["backends"])
    assert len({kernel, other}) == 2


def test_skip_is_an_exception_with_a_reason():
    assert issubclass(numdiff.Skip, Exception) and str(numdiff.Skip("needs Hopper")) == "needs Hopper"


def test_rng_draws_the_same_bits():
    """Baselines of the pytest fixture store no inputs, so they rest on these."""
    rng = numdiff.Rng("seed")
    draws = [
        rng.normal(3, dtype=torch.float64, mean=1, std=2),
        rng.uniform((2,), -1, 3, dtype=torch.bfloat16),
        rng.integers(shape=[3], low=5, high=1000, dtype=torch.int32),
        numdiff.Rng().normal(2),
        numdiff.Rng(seed=7).uniform(2),
    ]
    assert [(each.dtype, each.tolist()) for each in draws] == [
        (torch.float64, [2.6316544895051384, 2.333941061563392, 0.5733152007053506]),
        (torch.bfloat16, [0.40625, -0.07080078125]),
        (torch.int32, [964, 38, 55]),
        (torch.float32, [-1.1730989217758179, -0.35014358162879944]),
        (torch.float32, [0.648449182510376, 0.3570418357849121]),
    ]


def test_compiled_hands_its_options_to_torch_at_the_first_call():
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return graph.forward

    def twice(x):
        return x * 2

    function = numdiff.compiled(twice, backend=backend)
    assert (function.__name__, graphs) == ("twice", [])
    assert torch.equal(function(x=X), X * 2) and len(graphs) == 1


class Dumping(torch.nn.Module):
    def forward(self, x):
        numdiff.dump(name="inner", tensor={"x": x})
        return x * 2


@pytest.mark.parametrize(
    ("options", "recorded"),
    [
        ({}, {"0", "1", "1.0", "1.1"}),
        ({"include": "1"}, {"1", "1.0", "1.1"}),
        ({"include": ["1"], "exclude": ["*.1"]}, {"1", "1.0"}),
        ({"exclude": "1"}, {"0"}),
        ({"depth": 1}, {"0", "1"}),
    ],
)
def test_the_filters_of_record(tmp_path, options, recorded):
    model = torch.nn.Sequential(Dumping(), torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU()))
    with numdiff.record(model=model, path=str(tmp_path / "run"), **options):
        assert torch.equal(model(X), X * 2)
    findings = numdiff.compare(tmp_path / "run", tmp_path / "run").findings
    assert {each.kernel for each in findings} == {"(model)", "inner", *recorded}
    assert "inner/dump=1/dump.x" in [each.id for each in findings]


def test_record_replaces_a_snapshot_only_by_force(tmp_path):
    model = Dumping()

    def record(name, x, **options):
        with numdiff.record(model, tmp_path / name, **options):
            model(x)

    record("old", X)
    record("new", OFF)
    with pytest.raises(numdiff.NumdiffError):
        record("new", X)
    assert numdiff.compare(tmp_path / "old", tmp_path / "new").status == 1
    record("new", X, force=True)
    assert numdiff.compare(tmp_path / "old", tmp_path / "new").status == 0
    assert numdiff.dump("outside", X) is None
