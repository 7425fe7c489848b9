"""What the HTML report shows, and what a browser makes of it."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from gating import Releases
from knobs import PAIRS, scores

import harness
from harness import Input, Output
from harness.gate.charts import failing_input

pytestmark = pytest.mark.quick

SUM = """int32_t total(const int16_t x[4]) {
    %(type)s sum = 0;
    for (int i = 0; i < 4; i++)
        sum += x[i]; /* <b>bold</b> */
    return sum;
}"""


class Page(HTMLParser):
    """The tags, the pictures and the text of an HTML page."""

    def __init__(self, text):
        super().__init__()
        self.tags = set()
        self.pictures = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.pictures.append(dict(attributes)["alt"])

    def handle_data(self, data):
        self.text += data


def test_report_in_a_browser(project, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Debian's chromium")
    assert project.gate("--mcu-report=report.html", nops=300) == 1
    # The frame reports what the browser made of the page: how many pictures have no size, whether it fits a phone,
    # and its text.
    Path("frame.html").write_text("""<iframe src="report.html" width="390" onload="const page = this.contentDocument;
        const broken = [...page.images].filter(image => !image.naturalWidth).length;
        const fits = page.documentElement.scrollWidth <= page.documentElement.clientWidth;
        document.body.textContent = broken + ' broken, fits ' + fits + ' ' + page.body.innerText">""")
    quiet = "--no-first-run --disable-background-networking --disable-component-update --disable-sync --disable-quic"
    options = [
        "--headless",
        "--disable-gpu",
        *quiet.split(),
        f"--user-data-dir={tmp_path}",
        "--allow-file-access-from-files",
    ]
    if os.geteuid() == 0:
        options.append("--no-sandbox")
    command = [chromium, *options, "--dump-dom", Path("frame.html").absolute().as_uri()]
    shown = Page(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout).text
    assert shown.strip().startswith("0 broken, fits true FAILED")
    assert all(
        text in shown for text in ("<script>alert(1)</script>", "Confusion matrix", "delay", "the budget is 200")
    )
    page = Page(Path("report.html").read_text())
    assert page.pictures == ["x as bars", "Firmware against reference", "Error", "Cycles"]
    assert not page.tags & {"script", "link", "iframe"}


@pytest.mark.parametrize(
    ("shape", "stream", "kind"),
    [
        ((3,), False, "bars"),
        ((200,), False, "waveform"),
        ((50, 3), True, "waveform"),
        ((8, 8), False, "image"),
        ((3, 9, 9), False, "image"),
    ],
)
def test_input_is_drawn_as_what_it_is(shape, stream, kind):
    assert failing_input(np.ones(shape), stream)[0] == kind


def sums(mcu):
    harness.assert_agrees(mcu.model("total", Input(np.int16, 4)), lambda x: x.sum(1, float), examples=200)


def test_failure_comes_first_with_its_cause_and_a_pass_has_its_headroom(compile_text, tmp_path):
    project = Releases(compile_text, tmp_path, SUM, {"type": "volatile int32_t"}, sums)
    page = project.report()
    assert '<h1 class="passed">PASSED: 1 check, with no baseline' in page
    assert "<td>main.c:5 in total</td><td><code>sum += x[i]; /* &lt;b&gt;" in page
    page = project.report(type="volatile int16_t")
    assert '<h1 class="failed">' in page
    cause = re.search(r'<div class="cause">(.*?)</div>', page.partition("<section>")[0], re.DOTALL)[1]
    assert "main.c:5 in total:  sum += x[i]; /* <b>bold</b> */" in Page(cause).text
    assert "does not fit 16 signed bits" in cause


def test_failure_that_the_test_expects_is_folded_away(compile_text, tmp_path):
    def test(mcu):
        with pytest.raises(harness.CheckFailed):
            sums(mcu)

    page = Page(Releases(compile_text, tmp_path, SUM, {"type": "volatile int16_t"}, test).report())
    assert "PASSED" in page.text
    assert "details" in page.tags
    assert "article" not in page.tags


def test_confusion_matrix_counts_every_row(releases):
    def test(mcu):
        model = mcu.model("classify", Input(np.uint8, 2), Output(np.int32, 2))
        harness.assert_agrees(model, scores, decision=lambda y: y.argmax(1), max_changed=1000, inputs=PAIRS)

    matrix = releases(test, bias=8).report().partition("Confusion matrix")[2]
    cells = 2 * scores(PAIRS).argmax(1) + (scores(PAIRS) + np.array([8, 0])).argmax(1)
    assert re.findall(r">([\d,]+)</td>", matrix) == [f"{count:,}" for count in np.bincount(cells, minlength=4)]
