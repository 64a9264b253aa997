"""The page in headless Chromium. A second page holds it in a frame, uses it as a reader would, and says what it saw."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from snapshots import case, changed, crashed, in_memory, normal

from numdiff.judge.modes.compare import compare_snapshots
from numdiff.judge.policy.rules import Policy
from numdiff.report import page

ODD = '</script><img src="x.png" onerror="document.title=1">\u202e{{ 7*7 }}'
X = normal(300, 700)
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
READER = """<pre id="seen"></pre>
<iframe src="report.html" width="1200" height="900" onload="read(this.contentWindow)"></iframe>
<script>
function read(frame) {
  const page = frame.document, one = (query) => page.querySelector(query);
  const ids = () => [...page.querySelectorAll("#table .id")].map((cell) => cell.textContent);
  const set = (query, value) => { one(query).value = value; one(query).dispatchEvent(new frame.Event("input")); };
  const seen = { first: page.body.innerText.slice(0, 60), rows: ids().length, count: one("#count").textContent };
  seen.background = frame.getComputedStyle(page.body).backgroundColor;
  seen.images = page.images.length;
  seen.requests = frame.performance.getEntriesByType("resource").length;
  seen.overflow = page.documentElement.scrollWidth - frame.innerWidth;
  seen.hottest = one(".map .level-4").getBoundingClientRect().width;
  one("#more").click(); seen.more = ids().length;
  set("#verdict", "fail"); seen.failing = ids();
  set("#verdict", ""); set("#filter", "T9999"); seen.filtered = ids();
  set("#filter", ""); page.querySelectorAll("#table th")[4].click(); seen.sorted = ids().slice(0, 2);
  one(".grid .chip.pass").click(); seen.cell = one("#count").textContent;
  document.getElementById("seen").textContent = JSON.stringify(seen);
}
</script>"""


@pytest.fixture(scope="module")
def text():
    many = {f"t{n}": X[0, :4] for n in range(10_000)}
    old = in_memory(case({"a": many, "b": {"small": X, "large": X, ODD: X[0]}, "c": {"output": X[0]}}))
    wrong = {"small": changed(X, (150, 350), 20), "large": X * 50, ODD: X[0] * np.nan}
    new = in_memory(case({"a": many, "b": wrong, "c": crashed(message=ODD)}))
    return page.render(compare_snapshots(old, new, Policy()))


def test_the_page_forbids_requests_and_keeps_text_as_text(text):
    assert "default-src 'none'" in html.unescape(text) and "unsafe" not in text
    assert "<img" not in text and "\u202e" not in text and "{{ 7*7 }}" in text
    assert set(re.findall(r'href="(.)', text)) == {"#"}
    assert len(text) < 1_500_000


@pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH")
@pytest.mark.parametrize(
    ("scheme", "background"), [(1, "rgb(246, 247, 249)"), (0, "rgb(17, 20, 26)")], ids=["light", "dark"]
)
def test_it_works_in_a_browser(text, tmp_path, scheme, background):
    (tmp_path / "report.html").write_text(text, encoding="utf-8")
    (tmp_path / "reader.html").write_text(READER)
    flags = [
        *(
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
        ),
        *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *("--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"),
        f"--blink-settings=preferredColorScheme={scheme}",
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    command = [BROWSER, *flags, "--dump-dom", (tmp_path / "reader.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search('<pre id="seen">(.*?)</pre>', dom)[1]))
    assert "FAILED" in seen["first"] and seen["background"] == background
    assert (seen["rows"], seen["more"], seen["count"]) == (100, 600, "10,004 of 10,004")
    assert seen["images"] == seen["requests"] == 0 and seen["overflow"] <= 0
    assert seen["hottest"] >= 4  # Pixels, for one element of 210,000.
    assert len(seen["failing"]) == 4 and any("<img" in each for each in seen["failing"])
    assert seen["filtered"] == ["op/n=1/a/t9999"]
    assert seen["sorted"] == ["op/n=1/b/large", "op/n=1/b/small"]
    assert seen["cell"] == "10,000 of 10,004"
