import pytest
from snapshots import case, crashed, normal, pair, verdicts, write

import numdiff
from numdiff import NumdiffError, Rule
from numdiff.judge.policy.config import MAX_POLICY_BYTES, load_policy

X = normal(8, 16)
OFF = X * 1.01
CLEAN = '# Café\n[[rule]]\nmatch = "*/grad.*"\ndtype = "bfloat16"\nmin_sqnr = 30\noutliers = 2\nunordered = true\n'
RULE = Rule(match="*/grad.*", dtype="bfloat16", min_sqnr=30, outliers=2, unordered=True)


def sides(tmp_path, old_rules=(), new_rules=()):
    old = write(tmp_path / "old", case({"a": {"output": X}}), rules=old_rules)
    return old, write(tmp_path / "new", case({"a": {"output": OFF}}), rules=new_rules)


def test_flags_override_the_file_which_overrides_the_kernel(tmp_path):
    paths = sides(tmp_path, [{"rtol": 0.1}], [{"rtol": 0.1}])
    attempts = [{}, {"policy": [Rule(rtol=1e-3)]}, {"policy": [Rule(rtol=1e-3)], "rtol": 0.02}]
    found = [numdiff.compare(*paths, **options).findings[0] for options in attempts]
    assert [(each.tolerance.source, each.passed) for each in found] == [
        ("kernel", True),
        ("policy", False),
        ("flags", True),
    ]


def test_new_cannot_loosen_its_own_gate(tmp_path):
    result = numdiff.compare(*sides(tmp_path, new_rules=[{"rtol": 0.1}]))
    assert (result.status, result.warnings) == (
        1,
        ("op declares another tolerance in new than in old: old's applies",),
    )


def test_a_stored_rule_that_is_not_understood_is_refused(tmp_path):
    with pytest.raises(NumdiffError, match=r"holds a rule for 'op' .* unknown key 'max_drift'"):
        numdiff.compare(*sides(tmp_path, [{"max_drift": 1}]))


def test_the_last_matching_rule_applies_and_idle_ones_are_warned_of(tmp_path):
    rules = [
        Rule(exact=True),
        Rule(match="*/output", rtol=0.1),
        Rule(dtype="bf16", exact=True),
        Rule(match="*p"),
    ]
    result = numdiff.compare(*sides(tmp_path), policy=rules)
    assert (result.passed, result.findings[0].tolerance.name) == (True, "rule 2")
    assert result.warnings == (
        "rule 1 (match '*') never applies: a later rule overrides it",
        "rule 3 (match '*', dtype bfloat16) matches nothing",
        "rule 4 (match '*p') matches nothing",
    )


def test_what_is_ignored_is_uncovered_and_never_a_pass(tmp_path):
    result = numdiff.compare(*sides(tmp_path), policy=[Rule(ignore=True, reason="dropout")])
    assert (result.status, result.findings[0].reason) == (2, "ignored by rule 1: dropout")


@pytest.mark.parametrize(("match", "verdict"), [("*/grad.x", "error"), ("op/n=1/triton", "uncovered")])
def test_a_crash_is_ignored_only_with_all_that_it_lost(tmp_path, match, verdict):
    paths = pair(tmp_path, {"output": X, "grad.x": X}, crashed())
    assert verdicts(numdiff.compare(*paths, policy=[Rule(match=match, ignore=True)])) == {"triton": verdict}


def test_the_nearest_file_applies_and_is_named(tmp_path, monkeypatch):
    paths = sides(tmp_path)
    (tmp_path / "pyproject.toml").write_text("[[tool.numdiff.rule]]\nrtol = 0.1\n")
    (tmp_path / "part").mkdir()
    (tmp_path / "part/pyproject.toml").write_text("not even TOML, and not ours")
    monkeypatch.chdir(tmp_path / "part")
    assert "rtol 0.1 (policy: ../pyproject.toml, rule 1)" in numdiff.render(
        numdiff.compare(*paths), everything=True
    )
    (tmp_path / "numdiff.toml").write_text("[[rule]]\nexact = true\n")
    assert load_policy().rules == (Rule(exact=True),)
    (tmp_path / "part/.git").mkdir()
    assert load_policy().rules == ()


@pytest.mark.parametrize(
    "data",
    [
        *(
            CLEAN.encode(name)
            for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
        ),
        *(CLEAN.replace("\n", end).encode() for end in ("\r\n", "\r")),
        *(CLEAN.replace("bfloat16", name).encode() for name in ("BFloat16", "bf16", " torch.bfloat16 ")),
        CLEAN.replace("30", '"30"').replace("= 2", "= '2'").replace("true", '"True"').encode(),
        CLEAN.replace("min_sqnr", "Min-SQNR").replace("[[rule]]", "[rule]").encode(),
        CLEAN.replace("[[rule]]", "[[tool.numdiff.rule]]").encode(),
    ],
)
def test_the_file_as_people_save_it_reads_the_same(tmp_path, data):
    (tmp_path / "p.toml").write_bytes(data)
    assert load_policy(tmp_path / "p.toml").rules == (RULE,)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[[rule]]\nrtoll = 1", "rule 1: unknown key 'rtoll': did you mean 'rtol'"),
        ("[[rules]]\nrtol = 1", "unknown key 'rules': did you mean 'rule'"),
        ("rtol = 1", "'rtol' belongs in a [[rule]] table"),
        ("[[rule]]\n[[rule]]\natol = '0,5'", "rule 2: atol must be a finite number, 0 or more, not '0,5'"),
        ("[[rule]]\natol = nan", "atol must be a finite number"),
        ("[[rule]]\ndtype = 'bflaot16'", "did you mean 'bfloat16'"),
        ("[[rule]]\nexact = 'maybe'", "exact must be true or false"),
        ("[[rule]]\nrtol = 1\nRTOL = 2", "'rtol' is given twice"),
        ("[[rule]]\nrtol = 0,5\n", "'rtol = 0,5'"),
        ("[[rule]]\nmatch = \u201c*\u201d\n", "curly quotes"),
        ("[[rule]]\nrtol =\xa01\n", "no-break space"),
        ("rule = 3", "begin each with [[rule]]"),
        pytest.param("rule = " + "[" * 5000, "nested too deeply", id="nested"),
        pytest.param("#" * (MAX_POLICY_BYTES + 1), "past the limit", id="huge"),
    ],
)
def test_a_bad_file_gets_a_message_with_the_key_and_the_cause(tmp_path, text, said):
    (tmp_path / "p.toml").write_text(text, encoding="utf-8")
    with pytest.raises(NumdiffError) as raised:
        load_policy(tmp_path / "p.toml")
    assert said in str(raised.value) and "p.toml" in str(raised.value)
