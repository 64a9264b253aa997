"""Keeping a limit that was stated for ordinary inputs from failing correct results in a variation."""

from dataclasses import replace

from numdiff.judge.pairs import TensorPair
from numdiff.judge.pipeline import judge_pair
from numdiff.judge.policy.rules import Tolerance
from numdiff.judge.properties import variation_of
from numdiff.judge.results import Finding, with_warnings
from numdiff.rule import Rule

_HARDER = ("values", "size")  # These kinds of variation change how large a correct result's error is.
_WHY = "past the stated limit, but within what rounding explains for this variation's inputs"


def unless_rounding_explains(pair: TensorPair, finding: Finding) -> Finding:
    """Return a finding that fails a stated limit as the default rule judges it, if that passes by measured noise."""
    if finding.problems != ("values",):
        return finding
    rule, variation = pair.tolerance.rule, variation_of(pair)
    if variation is None or variation.kind not in _HARDER:
        return finding
    is_stated = pair.tolerance.has_limits or pair.max_rel_error is not None
    if not is_stated or (rule is not None and _holds_for_any_inputs(rule)):
        return finding
    default = judge_pair(replace(pair, tolerance=Tolerance(), max_rel_error=None))
    measured = default.assessment is not None and default.assessment.noise_used
    return with_warnings(default, [_WHY]) if default.passed and measured else finding


def _holds_for_any_inputs(rule: Rule) -> bool:
    """Return whether a rule counts units in the last place, or allows no difference at all."""
    limits = {rule.rtol, rule.atol} - {None}
    return rule.exact or rule.ulps is not None or limits == {0} or rule.mean_rel_error == 0
