"""This repository's own test set-up."""

import os

import hypothesis
import platformdirs
import pytest

# The idle threads of NumPy's BLAS spin, which takes a core from the other pytest-xdist worker.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# pytester gives each test a new home folder, where Zig would compile its runtime again.
os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", platformdirs.user_cache_dir("zig"))

pytest_plugins = ["pytester"]

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, a skip means that a tool is missing, and fails."""
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr[2]}"
    return report
