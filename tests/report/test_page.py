"""The HTML page, used in headless Chromium as a reader would use it, and printed."""

import html
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from browser import CHROMIUM, PAPERS, chromium
from gating import nasty, policy, twice, waiver
from snapshots import case, changed, crashed, in_memory, normal, nudged, write

import numdiff
from numdiff.judge.modes.compare import compare_snapshots
from numdiff.judge.policy.rules import Policy
from numdiff.report import page
from numdiff.text import printable

ODD = '</script><img src="x.png" onerror="document.title=1">\u202e{{ 7*7 }} a+b&c%20#d'
X = normal(300, 700)
ROW = X[0, :8]
MANY = 2_100  # More than are printed.
SCALED = 230  # More than have a card.
IN_VIEW = "each.checkVisibility() && each.getBoundingClientRect().top >= 0 && each.getBoundingClientRect().top < 300"


def sides():
    def kernels(new):
        wrong = {
            "small": changed(X, (150, 350), 20),
            ODD: X[0] * np.nan,
            "same": ROW,
            "wider": ROW.astype(float),
        }
        right = {"small": X, ODD: X[0], "same": ROW, "wider": ROW}
        scaled = {f"t{n}": ROW * np.float32(1 + new * (n + 1) / 100) for n in range(SCALED)}
        yield case({"eager": {f"t{n}": ROW for n in range(MANY)}}, kernel="same")
        yield case({"eager": right, "compile": right, "triton": wrong if new else right}, kernel="softmax")
        yield case({"triton": crashed(message=ODD) if new else {"output": ROW}}, kernel="log_softmax")
        yield case({"triton": scaled}, kernel="scaled")

    return in_memory(*kernels(False)), in_memory(*kernels(True))


@pytest.fixture(scope="module")
def comparison():
    return compare_snapshots(*sides(), Policy())


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    def saved(result):
        path = tmp_path_factory.mktemp("page") / "report.html"
        path.write_text(page.render(result), encoding="utf-8")
        return path

    return saved


@pytest.fixture(scope="module")
def file(comparison, save):
    return save(comparison)


@pytest.fixture(scope="module")
def address(file):
    return file.as_uri()


@pytest.fixture(scope="module")
def small(save):
    """The same snapshots with other failures around each one, in a page that is quick to load."""
    return save(
        compare_snapshots(*sides(), Policy(only=("*softmax/*", "scaled/*/t1", "scaled/*/t2")))
    ).as_uri()


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("no Chromium on PATH")
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def ids(tab):
    return tab.each("#table .id", "each.textContent")


def test_the_page_forbids_requests_and_keeps_text_as_text(file):
    text = file.read_text(encoding="utf-8")
    assert "default-src 'none'" in html.unescape(text) and "unsafe" not in text
    assert "<img" not in text and "\u202e" not in text and "{{ 7*7 }}" in text
    assert set(re.findall(r'href="(.)', text)) == {"#"}
    assert "Likely ." not in text and len(text) < 1_500_000


@pytest.mark.parametrize(
    ("scheme", "background"), [("light", "rgb(246, 247, 249)"), ("dark", "rgb(17, 20, 26)")]
)
def test_it_opens_on_the_verdict_and_fetches_nothing(tab, small, scheme, background):
    tab.open(small, scheme=scheme)
    assert tab.text("h1") == "✕ FAILED" and "numdiff explain" in tab.text("header .next")
    assert tab.value("getComputedStyle(document.body).backgroundColor") == background
    assert tab.value("document.images.length + performance.getEntriesByType('resource').length") == 0
    widths = tab.each('[data-id$="/small"] .map .level-4', "each.getBoundingClientRect().width")
    assert widths[0] >= 4  # Pixels, for one element of 210,000.


def test_the_worst_failures_come_first_and_have_cards(tab, address, comparison):
    tab.open(address)
    assert ids(tab)[0] == "log_softmax/n=1/triton" and "<img" in ids(tab)[1]
    assert tab.each("#table tbody tr:nth-child(2) .number") == ["NaN/inf"] * 4
    carded = set(tab.each("#failures [data-id]", "each.dataset.id"))
    assert {f"scaled/n=1/triton/t{n}" for n in range(35, SCALED)} < carded
    assert "scaled/n=1/triton/t0" not in carded
    assert "softmax/n=1/triton/wider" in carded  # It is the least of all, but the only one of its kind.
    used = [each.assessment.limit_used for each in comparison.failures if each.kernel == "scaled"]
    (said,) = (text for text in tab.each("#overview tr") if "scaled/" in text)
    ends = re.search(r"([\d,.]+) to ([\d,.e+]+) times the limit", said).groups()
    assert [float(each.replace(",", "")) for each in ends] == pytest.approx([min(used), max(used)], rel=0.01)

    tab.click("#table th:nth-child(5) button")
    assert "<img" in ids(tab)[0] and ids(tab)[1:3] == ["log_softmax/n=1/triton", "softmax/n=1/triton/small"]


@pytest.mark.parametrize(("report", "name"), [("address", "t100"), ("address", "t1"), ("small", "t1")])
def test_a_link_opens_its_failure_whether_it_is_folded_or_has_no_card(tab, request, report, name):
    id = f"scaled/n=1/triton/{name}"
    tab.open(f"{request.getfixturevalue(report)}#id={id}")
    assert tab.each(".target", f"[each.dataset.id, {IN_VIEW}]") == [[id, True]]
    assert "times the limit" in tab.text(".target") and f"numdiff explain memory memory {id}" in tab.text(
        ".target"
    )


def test_a_link_says_so_if_its_result_passes_or_is_absent(tab, small):
    for id, said in (("softmax/n=1/triton/same", "It passes"), ("gone", "no result with this id")):
        tab.open(f"{small}#id={id}")
        assert said in tab.text(".target")


def test_a_copied_link_or_command_is_exact_whatever_the_id_holds(tab, small):
    def copied(button):
        tab.click(button)
        assert tab.text(button) == "Copied"
        return tab.value("navigator.clipboard.readText()")

    tab.send("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
    tab.open(small)
    card = '[data-id*="onerror"]'
    assert copied(f"{card} .command .copy") == tab.text(f"{card} .command code")
    link = copied(f"{card} .copy.link")
    assert link in tab.each("#overview a", "each.href") and link in tab.each("#table a", "each.href")
    tab.open(link)
    assert tab.each(f"{card}.target", IN_VIEW) == [True]


def test_a_cell_of_the_grid_counts_each_verdict_and_shows_exactly_its_rows(tab, small):
    tab.open(small)
    cell = '.grid a[href$="case=softmax/n=1&backend=triton"]'
    assert tab.text(cell) == "✕ 1 nonfinite, 1 values, 1 dtype of 4"
    tab.click(cell)
    assert [id.startswith("softmax/n=1/triton/") for id in ids(tab)] == [True] * 4
    assert tab.each("#count", f"[each.innerText, {IN_VIEW}]") == [
        ["Filtered to 4 of 15: in softmax/n=1/triton.", True]
    ]


def test_the_filter_takes_text_globs_and_verdicts_and_can_be_reset(tab, small):
    tab.open(small)
    for text, wanted in {
        "T2": ["scaled/n=1/triton/t2"],
        "softmax/*/tri?on/s*": ["softmax/n=1/triton/small", "softmax/n=1/triton/same"],
        "error": ["log_softmax/n=1/triton"],
        "failed log_": ["log_softmax/n=1/triton"],
        "passed triton": ["softmax/n=1/triton/same"],
        "nan": [f"softmax/n=1/triton/{printable(ODD)}"],
        "*/triton/*<img src=*": [f"softmax/n=1/triton/{printable(ODD)}"],
        "values softmax": ["softmax/n=1/triton/small"],
        "*a" * 40 + "(": [],
    }.items():
        tab.type("#filter", text)
        assert ids(tab) == wanted
    tab.click("#reset")
    assert (len(ids(tab)), tab.each("#filter", "each.value"), tab.text("#count")) == (15, [""], "15 in all.")


def test_grid_filter_and_table_agree_after_back_forward_and_reload(tab, small):
    def state():
        return (
            tab.each("#filter, #verdict", "each.value"),
            tab.each(".grid [aria-current]", "each.hash"),
            ids(tab),
        )

    tab.open(small)
    tab.type("#filter", "scaled")
    states = [state()]
    for selector in ("#table a", '.grid a[href$="backend=compile"]', '.grid a[href*="log_softmax"]'):
        tab.click(selector)
        states.append(state())
    assert [len(each[2]) for each in states] == [2, 2, 4, 1]
    assert [len(each[1]) for each in states] == [0, 0, 1, 1]
    for expected in reversed(states[:-1]):
        tab.back()
        assert state() == expected
    tab.back(-2)
    assert state() == states[2]
    tab.reload()
    assert state() == states[2]


def test_a_pass_names_the_kernels_that_changed_first(tab, save):
    old, new = (
        in_memory(case({"a": {"output": X[0]}}, kernel="same"), case({"a": {"output": last}}, kernel="other"))
        for last in (X[0], nudged(X[0]))
    )
    tab.open(save(compare_snapshots(old, new, Policy())).as_uri())
    assert (tab.text("h1"), tab.each("#kernels .id")) == ("✓ PASSED", ["other", "same"])


def test_on_a_phone_no_failure_lies_off_to_the_side(tab, small):
    tab.open(small, width=375)
    assert tab.value("document.documentElement.scrollWidth") <= 375
    assert tab.each(".grid .chip.fail", "each.getBoundingClientRect().right <= 375") == [True] * 3


def test_figures_just_above_and_below_the_limit_differ(tab, save, tmp_path):
    zeros = np.zeros(4, np.float32)
    old = write(tmp_path / "old", case({"a": {"above": zeros, "below": zeros}}))
    new = write(tmp_path / "new", case({"a": {"above": zeros + 1.003, "below": zeros + 0.997}}))
    tab.open(save(numdiff.compare(old, new, atol=1, rtol=0, policy=[])).as_uri())
    assert tab.each("#table td:nth-child(8)") == ["1.003", "0.997"]


def test_failures_downstream_of_a_first_divergence_have_cards(comparison):
    first, *others = (each for each in comparison.failures if each.name in ("t0", "t5", "t9"))
    findings = [first, *(replace(each, follows=first.id) for each in others)]
    text = page.render(replace(comparison, findings=findings, first_divergence=first.id))
    assert re.findall(r'data-id="scaled/n=1/triton/(\w+)"', text) == ["t0", "t9", "t5"]


def test_the_element_that_a_card_calls_worst_leads_its_table(tmp_path):
    values = np.float32([1000, 1, 1, 1])
    old = write(tmp_path / "old", case({"a": {"output": values}}))
    new = write(tmp_path / "new", case({"a": {"output": values + np.float32([20, 0, 1, 0])}}))
    text = page.render(numdiff.compare(old, new, atol=0, rtol=0.01, policy=[]))
    assert "worst at [2]" in text and "the furthest past its limit, then" in text
    assert re.findall(r"<tr><td>(\[\d\])</td>", text) == ["[2]", "[0]"]


def test_a_model_s_page_names_the_first_divergence_and_the_largest_error(tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.LeakyReLU(0.1), torch.nn.Softshrink(0.01))
    for side, slope in (("old", 0.1), ("new", 0.2)):
        model[1].negative_slope = slope
        with numdiff.record(model, tmp_path / side):
            model(-torch.linspace(0.5, 1, 16))
    text = page.render(numdiff.compare(tmp_path / "old", tmp_path / "new", policy=[]))
    first, largest = re.findall(r'class="label".*?>(.*?)<', text)
    assert first == "first divergence: 1.00e+00 in 1/call=1"
    assert re.fullmatch(r"largest error: 1.\d+e\+00 in 2/call=1", largest)
    assert "with the first divergence first" in text and 'id="overview"' not in text


def printed(tab, paper):
    """Return the text of each printed page."""
    if shutil.which("pdftotext") is None:
        pytest.skip("needs pdftotext")
    done = subprocess.run(
        ["pdftotext", "-layout", "-", "-"], input=tab.pdf(paper), capture_output=True, check=True
    )
    return done.stdout.decode().split("\f")[:-1]


def test_a_printed_table_says_what_it_leaves_out(tab, address):
    tab.open(address)
    assert len(ids(tab)) == 100
    tab.click("#more")
    assert len(ids(tab)) == 600
    tab.value("dispatchEvent(new Event('beforeprint'))")
    assert tab.text("#count") == "2,343 in all. Only the first 2,000 are shown."
    tab.each("#verdict", "(each.value = 'fail', each.dispatchEvent(new Event('input')))")
    tab.type("#filter", "scaled/*/t1*")
    tab.each("#failures", "each.remove()")  # Drawing the cards would take most of the time.
    table = "".join(printed(tab, "A4")).partition("\nTensors\n")[2]
    assert "Filtered to 111 of 2,343: failures only, matching “scaled/*/t1*”." in table
    assert (
        table.count("scaled/n=1/triton/t1") == 111 and table.count("max ULP") > 1
    )  # A heading on each sheet.


# A release.

LONG = "batch=16,heads=32,sequence=4096,width=128,causal=True,dtype=bfloat16"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    for side, factor in (("old", 1), ("new", 3)):
        backends = {"triton": twice({"output": X[:4] * factor}), "known": twice({"output": ROW + factor})}
        write(folder / side, case(backends, kernel="flash_attention_backward", key=LONG))
    rules = "[release]\ndevice = 'B200'\n" + waiver(
        "max_abs_error = 3\nowner = 'Compilers'", match="*/known/*"
    )
    return lambda **options: numdiff.release(
        folder / "old", folder / "new", policy=policy(folder, rules), **options
    )


@pytest.fixture(scope="module")
def checklist(release, save):
    return save(release()).as_uri()


def test_a_checklist_opens_on_its_open_items_and_each_leads_to_its_evidence(tab, checklist):
    tab.open(checklist, height=700)
    assert tab.each(".item", "each.getBoundingClientRect().bottom < 700") == [True, True]
    device, values = tab.each(".item")
    assert device.startswith("✕ FAILED Required device.") and "not on B200" in device
    assert "by more than the limit in 1 result" in values and "constant scale factor of 3" in values
    tab.click("#item-tolerance p a")
    assert tab.each("#evidence-tolerance", IN_VIEW) == [True]
    tab.click("#evidence-tolerance a")
    assert tab.each(".target", f"[each.dataset.id, {IN_VIEW}]") == [
        [f"flash_attention_backward/{LONG}/triton/output", True]
    ]
    assert tab.each("#signature + *", "each.id") == ["appendix"]


@pytest.mark.parametrize("paper", PAPERS)
def test_a_checklist_prints_whole_with_the_sign_off_on_one_page(tab, checklist, release, paper):
    tab.open(checklist)
    figures = tab.each("#table tbody .number")
    pages = printed(tab, paper)
    (number,) = (at for at, text in enumerate(pages) if "Sign-off" in text)
    signed = "".join(pages[number].partition("Sign-off")[2].split())
    wanted = [
        "FAILED.Notreadytorelease",
        "Owner:Compilers",
        *release().checklist.digests.values(),
        "Signature,fortheverdictFAILED",
    ]
    assert [each for each in wanted if each not in signed] == []
    assert pages[number + 1].lstrip().startswith("Appendix")
    assert set(figures) <= set("".join(pages).partition("\nTensors\n")[2].split())

    # Chromium would shrink a page that is too wide, where other browsers cut it off.
    width = int((PAPERS[paper][0] - 24 / 25.4) * 96)
    tab.open(checklist, width=width, media="print")
    assert max(tab.each("body *", "each.getBoundingClientRect().right")) <= width


def test_a_pass_that_needs_a_waiver_does_not_look_clean(tab, tmp_path, save):
    old, new = (write(tmp_path / f"v{n}", case({"triton": twice({"output": ROW + n / 2})})) for n in (0, 1))
    tab.open(save(numdiff.release(old, new, policy=policy(tmp_path, waiver()))).as_uri(), width=375)
    assert tab.text("h1") == "! PASSED with 1 waiver"
    assert tab.text("#item-tolerance .chip") == "! waived"
    assert tab.text("#signature dd").endswith("but only by waiving 1 failure.")
    assert tab.value("document.documentElement.scrollWidth") <= 375


def test_a_checklist_keeps_text_as_text(tab, tmp_path, save):
    old, new, rules = nasty(tmp_path)
    tab.open(save(numdiff.release(old, new, policy=rules)).as_uri())
    assert tab.value("document.images.length") == 0 and "<img src=x" in tab.text("#signature")
    tab.click(".item li a")
    assert tab.each("#failures .target", IN_VIEW) == [True]
