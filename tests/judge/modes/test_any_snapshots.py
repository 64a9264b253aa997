"""Whatever two snapshots hold, judging them ends in a sound report."""

import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from snapshots import case, changed, crashed, in_memory, jagged, normal, nudged, run, sparse, tensor

from numdiff.judge.modes.compare import compare_snapshots
from numdiff.judge.modes.verify import verify_snapshot
from numdiff.judge.policy.rules import Policy
from numdiff.report import json_report, terminal
from numdiff.rule import Rule

X = normal(4, 4)
LEAVES = [
    *(X, nudged(X), -X, X * 0, X * np.nan, changed(X, (0, 0), np.inf), X[:0], X[0, :1].reshape(())),
    *(X.astype("float64"), X.astype("complex64"), X.astype("int64"), X > 0),
    *(tensor(X, repeats=[-X]), tensor(X, repeats=[nudged(X), X[:2]]), tensor(X, unwritten=1)),
    *(sparse([[1, 3]], X[:2], (4, 4)), sparse([[]], X[:0], (4, 4)), jagged(X, [0, 1, 4])),
    *(None, 1.5, float("nan"), 2j, 3, "text"),
]
NAMES = ["output", "grad.x", "grad_broadcast.x", "mutated.x"]
RULES = [Rule(exact=True), Rule(rtol=0.1), Rule(min_sqnr=20, unordered=True), Rule(match="*.x", ignore=True)]

leaves = st.dictionaries(st.sampled_from(NAMES), st.sampled_from(LEAVES))
runs = st.one_of(
    leaves,
    st.builds(crashed, leaves, stage=st.sampled_from(["fwd", "bwd"])),
    st.builds(
        run,
        leaves,
        skipped=st.sampled_from([None, "no"]),
        varying=st.lists(st.sampled_from(NAMES), max_size=1),
    ),
)
cases = st.builds(
    case, st.dictionaries(st.sampled_from(["eager", "triton"]), runs), reference=st.none() | runs
)
policies = st.builds(Policy, st.lists(st.sampled_from(RULES), max_size=1).map(tuple))


def check(result):
    report = json.loads(json_report.render(result))
    assert terminal.render(result, everything=True).splitlines()[-1].startswith("PASSED") == report["passed"]
    assert len({finding.id for finding in result.findings}) == len(result.findings)
    for finding in result.findings:
        assert bool(finding.problems) == (finding.passed is False)
        assert finding.passed or finding.reason


@settings(max_examples=250)
@given(cases, cases, policies)
def test_compare(old, new, policy):
    check(compare_snapshots(in_memory(old), in_memory(new), policy))
    check(itself := compare_snapshots(in_memory(old), in_memory(old), policy))
    assert not itself.failures


@settings(max_examples=250)
@given(cases, policies, st.sampled_from([None, 0.1]))
def test_verify(only_case, policy, max_rel_error):
    result = verify_snapshot(in_memory(only_case), policy, max_rel_error=max_rel_error)
    check(result)
    assert all((finding.outcome == "pass") == (finding.passed is True) for finding in result.findings)
