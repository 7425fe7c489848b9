"""A word means one thing throughout the package, and messages count things in plain English."""

import ast
import collections
import re

import pytest
from folders import ROOT

pytestmark = pytest.mark.quick

PACKAGE = ROOT / "harness"


def test_no_two_public_classes_share_a_name():
    homes = collections.defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for name in re.findall(r"^class ([A-Z]\w*)", path.read_text(), re.MULTILINE):
            homes[name].append(str(path.relative_to(PACKAGE)))
    assert "Emulator" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_no_text_has_a_plural_in_brackets():
    texts = [(PACKAGE / "gate" / "report.html").read_text()]
    for path in PACKAGE.rglob("*.py"):
        if "(s)" in (source := path.read_text()):
            texts += [str(node.value) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    assert [found for text in texts for found in re.findall(r"\w+\(s\)", text)] == []
