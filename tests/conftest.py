"""Settings and fixtures of all tests. Helpers that several folders share are in `tests.support`."""

import gc
import importlib
import json
import os
import pkgutil
from pathlib import Path

import dask
import pytest
from hypothesis import HealthCheck, settings
from matplotlib import pyplot

import tnd
from tnd.cli import main

# So that a failed assertion in a helper shows its values, as one in a test does.
pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.density", "tests.support.embedding", "tests.support.services"]

pyplot.switch_backend("agg")

settings.register_profile(
    "tnd",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("tnd")


def pytest_collection_finish():
    # Hypothesis draws on the constants of the modules loaded so far, so its examples would depend on which
    # tests ran before.
    for module in pkgutil.walk_packages(tnd.__path__, "tnd."):
        importlib.import_module(module.name)
    # What is loaded now stays to the end, and each full collection would go through it again.
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    """A test works in an empty folder, never meets the user's jobs, and leaves no figure open."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state-home"))
    monkeypatch.delenv("TND_JOBS", raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")  # a search for credentials stays on this machine
    yield
    pyplot.close("all")


@pytest.fixture(autouse=True)
def _no_scheduler_left_behind():
    """One that outlived its client would break all later work of a program."""
    before = dask.config.get("scheduler", None)
    yield
    after = dask.config.get("scheduler", None)
    dask.config.set(scheduler=before)
    assert after == before


@pytest.fixture(scope="session")
def public_data():
    """The folder of the data sets that are not part of the repository."""
    if not (folder := os.environ.get("TND_TEST_DATA")):
        pytest.skip("set TND_TEST_DATA to the folder of public data sets")
    return Path(folder).absolute()


@pytest.fixture
def cli(capsys):
    """Runs a command that must succeed, and returns its JSON result."""

    def run(*arguments):
        code = main([*map(str, arguments), "--json"])
        printed = capsys.readouterr()
        assert code == 0, printed.err
        return json.loads(printed.out)

    return run


@pytest.fixture
def refused(capsys):
    """Runs a command that must end with exit code 2 and one line, and returns the line."""

    def run(*arguments):
        code = main([*map(str, arguments)])
        printed = capsys.readouterr()
        assert (code, printed.out, printed.err.count("\n")) == (2, "", 1), printed.err
        return printed.err

    return run


@pytest.fixture
def caplog(caplog):
    """A local cluster silences the handlers of dask's logger, and pytest's own is one of them."""
    caplog.handler.setLevel(0)
    return caplog
