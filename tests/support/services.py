import os
import subprocess
import uuid
from pathlib import Path

import pytest

import tnd
from tests.support.processes import EVERY_PASS, ROOT, dask_cluster, write_tensor


@pytest.fixture(autouse=True)
def own_state(tmp_path_factory, monkeypatch):
    """Jobs go to a folder of the test's own, whose name tries every script, and none outlives the test."""
    state = tmp_path_factory.mktemp("state") / 'it\'s a "$(touch x)" %j\nstate'
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    monkeypatch.delenv("TND_JOBS", raising=False)
    yield state / "tnd"
    monkeypatch.delenv("TND_JOBS", raising=False)
    for job in tnd.list_jobs():
        job.cancel()


@pytest.fixture
def every_pass_saved(monkeypatch):
    monkeypatch.setenv(*next(iter(EVERY_PASS.items())))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_tensor(tmp_path_factory.mktemp("data") / "x.zarr")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("cluster"), workers=2) as running:
        yield running


@pytest.fixture
def slurm(monkeypatch, tmp_path):
    if not (folder := os.environ.get("TND_TEST_SLURM")):
        pytest.skip("no Slurm: run `cluster/one-node-slurm start FOLDER`, and set TND_TEST_SLURM=FOLDER")
    monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
    monkeypatch.chdir(tmp_path)
    yield
    subprocess.run(["scancel", "--partition=main"], check=True)


class S3:
    def __init__(self, folder):
        self.folder, self.url = folder, f"s3://test-{uuid.uuid4().hex[:12]}"

    def server(self, command):
        subprocess.run([ROOT / "storage/local-s3", command, self.folder], check=True)


@pytest.fixture
def s3(monkeypatch):
    """A new bucket on the local server."""
    if not (folder := os.environ.get("TND_TEST_S3")):
        pytest.skip("no S3 server: run `storage/local-s3 start FOLDER`, and set TND_TEST_S3=FOLDER")
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for line in (Path(folder) / "environment").read_text().splitlines():
        monkeypatch.setenv(*line.removeprefix("export ").split("=", 1))
    s3fs.S3FileSystem.clear_instance_cache()
    bucket = S3(folder)
    bucket.files = s3fs.S3FileSystem(use_listings_cache=False)
    bucket.files.mkdir(bucket.url)
    return bucket
