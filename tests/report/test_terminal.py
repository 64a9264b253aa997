import copy
import re
import shlex
import subprocess

import numpy as np
import pytest
from snapshots import ENVIRONMENT, case, changed, crashed, normal, nudged, pair, run, tensor, write

import numdiff
from numdiff.report.terminal import SCREEN_LINES
from numdiff.text import shell_line, times

X = normal(64, 129)
OUT = {"output": X}


def report(*sides, everything=False, **options):
    return numdiff.render(numdiff.compare(*sides, **options), everything=everything)


def test_a_failure_gives_its_place_its_figures_and_the_next_command(tmp_path):
    old, new = pair(tmp_path, OUT, {"output": changed(X, (slice(None), 128), 0)}, reference=OUT)
    lines = report(old, new).splitlines()
    row = abs(X[:, 128]).argmax()
    used = numdiff.compare(old, new).failures[0].assessment.limit_used
    assert f"FAIL values  op/n=1/triton/output  ({times(used)} times the limit)" in lines
    assert any(
        line.startswith("  where      64 of 8,256 elements, all in [:, 128]; worst at") for line in lines
    )
    largest = f"{abs(X[row, 128]):.2e} at [{row}, 128] (old {X[row, 128]:.2e}, new 0"
    assert largest in report(old, new, everything=True) and "max ULP" not in "".join(lines)
    assert shlex.split(lines[-2]) == [
        "next:",
        "numdiff",
        "explain",
        str(old),
        str(new),
        "op/n=1/triton/output",
    ]
    assert lines[-1] == "FAILED  1 of 1 tensor (1 with wrong values)"


def test_the_tolerances_that_it_offers_do_pass(tmp_path):
    sides = pair(tmp_path, OUT, {"output": X * 1.012345})
    words = next(
        line for line in report(*sides, everything=True).splitlines() if "would pass" in line
    ).split()
    for name in ("rtol", "atol"):
        offered = float(words[words.index(f"--{name}") + 1])
        assert numdiff.compare(*sides, **{name: offered}).passed
        assert not numdiff.compare(*sides, **{name: offered * 0.98}).passed


def test_the_environments_difference_heads_it(tmp_path):
    environment = copy.deepcopy(ENVIRONMENT) | {"triton": {"version": "3.7.1"}, "variables": {"__X": "1"}}
    flagged = run(OUT, flags={"cuda.matmul.allow_tf32": True}, interpreted=True)
    old = write(tmp_path / "old", case({"a": OUT}))
    new = write(tmp_path / "new", case({"a": flagged}), environment=environment)
    assert report(old, new).splitlines()[:6] == [
        f"old  {old}  triton 3.6.0",
        f"new  {new}  triton 3.7.1",
        "same torch 2.11.0, NVIDIA H100, the inputs of the one case",
        "diff variables.__X: unset -> 1",
        "diff flags.cuda.matmul.allow_tf32: False -> True",
        "note Triton kernels ran in the interpreter in new, which says nothing of code compiled for a GPU",
    ]


def test_it_fits_one_screen_however_much_fails_and_all_lists_everything(tmp_path):
    def side(name, results, **fields):
        return write(tmp_path / name, *(case(results(n), kernel=f"k{n}") for n in range(20)), **fields)

    small = X[:2]
    shared = {"output.1": tensor(small, unwritten=1), "output.2": small * 0}
    old = side("old", lambda n: {"a": {"output.0": small, **shared}, "b": OUT, "c": crashed(message="x" * n)})
    new = side(
        "new",
        lambda n: {"a": {"output.0": -small, "output.3": small, **shared}, "b": crashed(message="a\n" * 999)},
        environment={"variables": {f"V{n}": "1" for n in range(30)}},
    )
    lines = report(old, new).splitlines()
    assert len(lines) <= SCREEN_LINES and max(map(len, lines)) < 500
    assert lines[-1].startswith("FAILED  60 of 120 findings (20 crashed, 20 missing, 20 with wrong values)")
    everything = report(old, new, everything=True)
    assert all(finding.id in everything for finding in numdiff.compare(old, new).findings)
    assert "(--all)" not in everything


def test_uncovered_findings_are_counted_on_the_last_line(tmp_path):
    old = write(tmp_path / "old", case({"a": OUT, "b": crashed()}))
    new = write(tmp_path / "new", case({"a": {"output": nudged(X)}, "b": crashed()}))
    assert (
        report(old, new).splitlines()[-1]
        == "PASSED  2 findings: 1 close; changed: op; 1 not judged (1 failed on both sides)"
    )


@pytest.mark.parametrize("everything", [False, True])
def test_text_from_a_snapshot_stays_text(tmp_path, everything):
    odd = "[bold]\x1b[2J\nPASSED \u202e"
    old = write(tmp_path / "old", case({"a": {odd: X}, "b": OUT}, kernel=odd))
    new = write(tmp_path / "new", case({"a": {odd: -X}, "b": crashed(message=odd)}, kernel=odd))
    text = report(old, new, everything=everything)
    assert "[bold]\\x1b[2J\\nPASSED \\u202e" in text
    assert not {"\x1b", "\u202e"} & set(text) and "\nPASSED" not in text


@pytest.mark.parametrize("word", ["a b", "it's", "$HOME *", "tab\there's \\ é\n"])
def test_a_printed_command_pastes_into_a_shell(word):
    line = shell_line(["printf", "%s", word])
    assert line.isprintable()
    assert subprocess.run(["bash", "-c", line], capture_output=True, check=True).stdout.decode() == word


def kernels(tmp_path, results):
    old = write(tmp_path / "old", *(case({"a": OUT}, kernel=name) for name in results))
    new = write(tmp_path / "new", *(case({"a": {"output": x}}, kernel=name) for name, x in results.items()))
    return old, new


def test_a_pass_lists_the_changed_kernels_first_and_names_them_on_its_last_line(tmp_path):
    lines = report(*kernels(tmp_path, {f"k{n}": nudged(X) if n == 19 else X for n in range(20)})).splitlines()
    titles = next(number for number, line in enumerate(lines) if line.startswith("kernel "))
    assert lines[titles + 1].startswith("k19 ")
    assert lines[-1] == "PASSED  20 tensors: 19 identical, 1 close; changed: k19; 0 not judged"


def test_the_worst_failure_leads_and_unrelated_kernels_share_no_group(tmp_path):
    results = {"slight": X * 1.01, "gross": X * 3, "broken": changed(X, (5, 7), np.nan)}
    text = report(*kernels(tmp_path, results))
    heads = [line.split()[2].partition("/")[0] for line in text.splitlines() if line.startswith("FAIL ")]
    assert heads == ["broken", "gross", "slight"] and "more like it" not in text
    assert "worst at [5, 7]" in text.partition("\n\nFAIL values")[0]


@pytest.mark.parametrize("new", [X * 300, X * 0, changed(X, 3, np.inf), changed(X, (1, 1), 1e30)])
def test_no_report_gives_a_figure_or_a_word_that_helps_nobody(tmp_path, new):
    text = report(*pair(tmp_path, OUT, {"output": new}, reference=OUT), everything=True).replace(
        str(tmp_path), ""
    )
    assert not re.findall(r"max rel 0\.00e|error inf|would pass|\b(?:steps?|yardstick|mend)\b", text)


@pytest.mark.parametrize(
    ("share", "text"), [(1.003, "1.003"), (0.9997, "0.9997"), (1, "1"), (41.33, "41.3"), (52_345, "52,300")]
)
def test_a_multiple_near_its_limit_shows_which_side_it_is_on(share, text):
    assert times(share) == text
