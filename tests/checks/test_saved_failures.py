"""The file of saved failures is read whole and written back alike."""

import math

import pytest

from harness import HarnessError
from harness.checks.saved import SavedFailures

pytestmark = pytest.mark.quick

FORMAT_1 = """\
{"version": 1, "failures": [
  {"test": "test_a", "check": "agreement of f", "reason": "f gives NaN", "inputs": [[NaN, -Infinity, 1e-45]]},
  {"test": "test_c", "check": "budget of g #2", "reason": "", "inputs": [[18446744073709551615]], "ticket": "ours"}
]}
"""


@pytest.fixture
def saved(tmp_path):
    saved = SavedFailures(tmp_path / "test_it.py", "test_a")
    saved.path.write_text(FORMAT_1)
    return saved


def test_other_lines_stay_as_they_were_when_one_is_added(saved):
    saved.add("budget of f", [[[1, 2]]], "f is slow")
    lines = saved.path.read_text().splitlines(keepends=True)
    added = '  {"test": "test_a", "check": "budget of f", "reason": "f is slow", "inputs": [[[1, 2]]]},\n'
    assert lines.pop(2) == added
    assert "".join(lines) == FORMAT_1


def test_input_that_is_there_already_is_not_added_even_if_it_is_nan(saved):
    (inputs,) = saved.inputs_of("agreement of f")
    assert math.isnan(inputs[0][0])
    saved.add("agreement of f", inputs, "again")
    assert saved.path.read_text() == FORMAT_1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "Expected `object`, got `array`"),
        ('{"version": 2}', "format version 2"),
        ('{"version": 1}', "missing required field `failures`"),
        (FORMAT_1.replace('"reason": ""', '"reason": 3'), r"Expected `str`, got `int` - at `\$.failures\[1\].reason`"),
    ],
)
def test_damaged_file_is_refused_with_the_place(saved, text, message):
    saved.path.write_text(text)
    with pytest.raises(HarnessError, match=message):
        saved.entries()
