"""The private names of pytest and Hypothesis that the plugin uses still do what it needs."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from in_process import PytestProject

from harness.plugin import internals

pytestmark = pytest.mark.quick


@pytest.mark.filterwarnings("error")  # any registered mark will do
def test_filters_are_evaluated_as_pytest_does(request):
    assert internals.matches_keywords(request.node, "evaluated and not absent")
    assert not internals.matches_keywords(request.node, "absent")
    assert internals.matches_marks(request.node, "filterwarnings and not skip")
    assert not internals.matches_marks(request.node, "skip")


def test_cache_names_the_test_that_failed(tmp_path, monkeypatch, capsys):
    project = PytestProject(tmp_path, monkeypatch, capsys)
    project.write("test_it.py", "def test_fails(): assert 0")
    project.run("--sw")
    project.write(
        "test_cache.py",
        """
        from harness.plugin import internals
        def test(cache):
            assert "test_it.py::test_fails" in internals.last_failed(cache)
            assert internals.stepwise_start(cache) == "test_it.py::test_fails"
        """,
    )
    project.run("test_cache.py").assert_outcomes(passed=1)


@pytest.fixture
def overridden():
    pass


class TestOverride:
    @pytest.fixture(scope="class")
    @classmethod
    def overridden(cls):
        pass

    def test_fixture_of_a_test_is_the_nearest(self, request, overridden):
        assert internals.fixtures_of(request.node)["overridden"].scope == "class"


def drawing(decorate=lambda test: test, max_examples=20, **options):
    """Return a @given function, and the list of the numbers that it draws."""
    drawn = []

    @decorate
    @settings(max_examples=max_examples, **options)
    @given(st.integers())
    def test(number):
        drawn.append(number)

    return test, drawn


def examples(*arguments, **options):
    test, drawn = drawing(*arguments, **options)
    test()
    return drawn


def test_settings_can_be_replaced(monkeypatch):
    test, drawn = drawing()
    assert internals.settings_of(test).max_examples == 20
    internals.replace_settings(test, settings(max_examples=3), monkeypatch)
    test()
    assert len(drawn) == 3


def test_examples_are_fixed_unless_a_test_has_its_own_seed(monkeypatch):
    internals.fix_examples(monkeypatch)
    assert examples(derandomize=False) == examples(derandomize=True) != examples(seed(1))


def test_examples_do_not_follow_the_modules_that_are_imported(tmp_path, monkeypatch):
    internals.fix_examples(monkeypatch)
    before = examples(max_examples=200)  # few draws take a constant
    (tmp_path / "with_constants.py").write_text(f"NUMBERS = {list(range(700_000, 700_500))}")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("with_constants")
    assert examples(max_examples=200) == before
