import json
import os
from pathlib import Path

import dask
import pytest
from hypothesis import HealthCheck, settings
from matplotlib import pyplot

from tnd.cli import main
from tnd.cluster.local import local_client

pytest_plugins = [f"tests.support.{name}" for name in ("density", "embedding", "results", "services")]

settings.register_profile(
    "tnd",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("tnd")


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@pytest.fixture(autouse=True)
def no_scheduler_left_behind():
    """One that outlived its client would break all later work of a program."""
    before = dask.config.get("scheduler", None)
    yield
    after = dask.config.get("scheduler", None)
    dask.config.set(scheduler=before)
    assert after == before


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("TND_TEST_DATA")):
        pytest.skip("set TND_TEST_DATA to the folder of public data sets")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def scheduler():
    """The address of a real cluster of two worker processes."""
    with dask.config.set({"tnd.memory": "4GiB"}):
        starting = local_client(2, set_as_default=False)
        cluster = starting.__enter__()
    yield cluster.scheduler.address
    starting.__exit__(None, None, None)


@pytest.fixture
def client(scheduler):
    """Makes that cluster the active one for a test."""
    from distributed import Client

    with Client(scheduler) as active:
        yield active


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
