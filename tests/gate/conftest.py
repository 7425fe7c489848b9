"""The projects that the tests of the gate share."""

import shutil

import pytest
from gated_project import GatedProject
from gating import Releases
from knobs import DEFAULTS, KNOBS, SEARCHED, SEARCHED_DEFAULTS, searches


@pytest.fixture
def releases(compile_text, tmp_path):
    """A function that saves a baseline of a test, and returns its `Releases`."""

    def saved(test, source=KNOBS, defaults=DEFAULTS, options=None, **changes):
        return Releases(compile_text, tmp_path, source, defaults | changes, test, **options or {}).save()

    return saved


@pytest.fixture
def searched(releases):
    """Releases with the baseline of a short search, and a longer search to gate."""
    project = releases(searches(20), SEARCHED, SEARCHED_DEFAULTS, {"max_cycles": 10**5})
    project.test = searches(3000)
    return project


@pytest.fixture(scope="session")
def saved_projects():
    """The folder of the first `project`, as it was once its baseline had been saved."""
    return []


@pytest.fixture
def project(tmp_path, tmp_path_factory, monkeypatch, capsys, compile_text, saved_projects):
    """A pytest project with its baseline in v1.json."""
    made = GatedProject(tmp_path, monkeypatch, capsys, compile_text)
    if saved_projects:
        shutil.copytree(saved_projects[0], tmp_path, dirs_exist_ok=True)
    else:
        made.write_tests()
        assert made.save() == 0, made.text
        saved_projects.append(shutil.copytree(tmp_path, tmp_path_factory.mktemp("saved"), dirs_exist_ok=True))
    return made
