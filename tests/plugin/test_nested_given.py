"""A @given function that is defined inside a test."""

import hypothesis
import pytest
from in_process import PytestProject

pytestmark = pytest.mark.quick

TESTS = """
from hypothesis import given, settings, strategies as st

settings.register_profile("strict", deadline=200, max_examples=7)
settings.load_profile("strict")

def in_force():
    seen = []

    @given(st.none())
    def nested(_):
        seen.append(settings())

    nested()
    return seen[0]

def test_with_a_target(mcu):
    assert (in_force().deadline, in_force().max_examples) == (None, 7)

def test_without():
    assert in_force().deadline.total_seconds() == 0.2
"""


def test_it_has_no_deadline_only_while_a_target_is_in_use(tmp_path, monkeypatch, capsys, compile_text, request):
    own_profile = hypothesis.settings.get_current_profile_name()
    request.addfinalizer(lambda: hypothesis.settings.load_profile(own_profile))
    project = PytestProject(tmp_path, monkeypatch, capsys)
    project.write("test_it.py", TESTS)
    project.run(f"--mcu-firmware={compile_text('int one(void) { return 1; }')}").assert_outcomes(passed=2)
