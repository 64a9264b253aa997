"""What users' code may rely on. A later release may add to it, and nothing else."""

import inspect
import re

import pytest
from command import ROOT
from snapshots import ENVIRONMENT, case, normal, write

import numdiff

SIGNATURES = {
    "Kernel": "name * inputs backends sweep full exclude reference tolerance slow_backends",
    "Rule": "* match dtype command rtol atol ulps min_sqnr mean_rel_error exact outliers unordered ignore reason",
    "assert_close": "new old reference * rtol atol exact rule strict allow_inconclusive map allow_dtype_change",
    "assert_equivalent": "candidate plain * args kwargs",
    "compare": "old new * reference rtol atol exact only policy strict allow_inconclusive map allow_dtype_change "
    "trust_digests ray progress",
    "compiled": "function * options",
    "dump": "name tensor *",
    "record": "model path * include exclude depth inputs_from force noise optimizer",
    "release": "old new * rtol atol exact only policy strict allow_inconclusive map allow_dtype_change progress",
    "render": "comparison * everything",
    "verify": "snapshot * against max_rel_error rtol atol only policy strict allow_inconclusive progress",
}


def test_the_public_names():
    assert set(numdiff.__all__) == {*SIGNATURES, "Comparison", "Finding", "NumdiffError", "Rng", "Skip"}
    assert all(">>>" in getattr(numdiff, name).__doc__ for name in numdiff.__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_each_signature(name):
    parameters = inspect.signature(getattr(numdiff, name)).parameters.values()
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    named = [each.name for each in parameters if each.name not in positional]
    assert " ".join([*positional, "*", *named]) == SIGNATURES[name]


def test_the_results_have_each_attribute_that_the_manual_promises(tmp_path):
    old = write(tmp_path / "old", case({"a": {"output": normal(8)}}))
    upgraded = ENVIRONMENT | {"triton": {"version": "4"}}
    result = numdiff.release(
        old, write(tmp_path / "new", case({"a": {"output": -normal(8)}}), environment=upgraded)
    )
    finding, checklist = result.failures[0], result.checklist
    holders = [
        result,
        finding,
        finding.old,
        finding.assessment,
        result.environment[0],
        checklist,
        checklist.items[0],
    ]
    table = (ROOT / "docs/reports.md").read_text().partition("| Of | Attributes |\n")[2].partition("\n\n")[0]
    for holder, row in zip(holders, table.splitlines()[1:], strict=True):
        names = re.findall(r"`(\w+)`", row.split("|")[2])
        assert names and [name for name in names if not hasattr(holder, name)] == []
