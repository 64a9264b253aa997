import re

import pytest
from gating import NASTY, X, every_verdict, nasty
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from snapshots import case, crashed, in_memory

import numdiff
from numdiff.judge.modes.compare import compare_snapshots
from numdiff.judge.policy.rules import Policy
from numdiff.report import markdown
from numdiff.text import printable

READER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def tokens(text):
    return [each for token in READER.parse(text) for each in (token, *(token.children or ()))]


def test_it_names_the_verdict_each_failure_and_what_was_waived(tmp_path):
    old, new, policy = every_verdict(tmp_path)
    result = numdiff.compare(old, new, policy=policy)
    text = markdown.render(result)
    assert text.startswith("## numdiff compare: FAILED\n")
    assert [each.id for each in result.failures if each.id not in text] == []
    for wanted in (
        "- `waived/n=1/triton/output: values",
        "Unused, valid until",
        "fails on both sides",
        "numdiff explain",
    ):
        assert wanted in text


@pytest.mark.parametrize("judge", [numdiff.compare, numdiff.release])
def test_text_from_a_snapshot_stays_text(tmp_path, judge):
    old, new, policy = nasty(tmp_path)
    text = markdown.render(judge(old, new, policy=policy))
    found = tokens(
        re.sub(r'\[Evidence\]\(#numdiff-evidence-\w+\)|<a name="numdiff-evidence-\w+"></a>', "", text)
    )
    assert not {"html_block", "html_inline", "link_open", "image"} & {each.type for each in found}
    assert not re.search("img|@g|alert|amp", " ".join(each.content for each in found if each.type == "text"))
    assert not re.search("[\x00-\x09\x0b-\x1f\u202e\ud800]", text)
    cells = [found[at + 2].content for at, each in enumerate(found) if each.type == "td_open"]
    assert any(cell.startswith(NASTY.split("\n")[0]) for cell in cells)
    assert sum(each.type == "table_open" for each in found) == 3


@given(st.text("`|\\ <>*_[]a\t", min_size=1, max_size=12).filter(str.strip))
def test_a_cell_reads_back_as_it_was(text):
    table = f"| h | i |\n|---|---|\n{markdown._row(markdown.code(text), 'next')}"
    cells = [(each.type, each.content) for each in tokens(table) if each.type in ("code_inline", "text")]
    assert cells[2:] == [("code_inline", printable(text.strip())), ("text", "next")]


def test_a_long_report_is_cut_with_a_count_and_keeps_its_end():
    kernels = [f"{'語' * 150}{number}" for number in range(700)]
    old = in_memory(*(case({"triton": {"output": X[0]}}, kernel=name) for name in kernels))
    new = in_memory(*(case({"triton": crashed(message="`" * 9999)}, kernel=name) for name in kernels))
    text = markdown.render(compare_snapshots(old, new, Policy()))
    assert 40_000 < len(text.encode()) <= markdown.MAX_BYTES
    failures = text.partition("### Kernels")[0]
    left_out = int(re.search(r"and (\d+) more: the JSON", failures)[1])
    assert failures.count("\nFAIL error") + failures.count("\n| error |") + left_out == 700
    assert tokens(text)[-1].content.startswith("numdiff explain")
