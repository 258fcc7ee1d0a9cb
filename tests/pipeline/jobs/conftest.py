import pytest

from tests.support.processes import EVERY_PASS, write_tensor


@pytest.fixture(autouse=True)
def _own_jobs(state_folder):
    """Each test sees only its own jobs."""


@pytest.fixture
def every_pass_saved(monkeypatch):
    for name, value in EVERY_PASS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The path of a tensor that is too large to be gathered on a driver."""
    return write_tensor(tmp_path_factory.mktemp("data") / "x.zarr")
