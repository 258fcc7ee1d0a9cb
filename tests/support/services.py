"""Fixtures for what outlives a call: dask clusters, submitted jobs, and the Slurm and S3 servers."""

import fcntl
import os
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
import pytest
from distributed import Client

import tnd
from tests.support.processes import ROOT, slurm_queue, until
from tnd.cluster.local import local_client


@pytest.fixture(scope="session")
def scheduler():
    """The address of a real cluster of two worker processes, which tests share and must leave whole."""
    with dask.config.set({"tnd.memory": "4GiB"}):
        starting = local_client(2, set_as_default=False)
        cluster = starting.__enter__()
    yield cluster.scheduler.address
    starting.__exit__(None, None, None)


@pytest.fixture
def client(scheduler):
    """Makes that cluster the active one for a test."""
    with Client(scheduler) as active:
        yield active


@pytest.fixture
def state_folder(tmp_path_factory, monkeypatch):
    """The test's own folder of jobs and keys, whose name tests every script's quoting. No job outlives it."""
    state = tmp_path_factory.mktemp("state") / 'it\'s a "$(touch x)" %j\nstate'
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    yield state / "tnd"
    monkeypatch.delenv("TND_JOBS", raising=False)
    for job in tnd.list_jobs():
        job.cancel()


@pytest.fixture
def slurm(monkeypatch):
    """The local Slurm with an empty queue. Tests that run at the same time take turns on it."""
    if not (folder := os.environ.get("TND_TEST_SLURM")):
        pytest.skip("no Slurm: run `cluster/one-node-slurm start FOLDER`, and set TND_TEST_SLURM=FOLDER")
    monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
    with Path(folder, "tests.lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        yield
        subprocess.run(["scancel", "--partition=main"], check=True)
        until(lambda: not slurm_queue(), "all jobs have left the queue")


@dataclass
class Bucket:
    url: str
    #: An s3fs file system that reaches the bucket.
    files: Any
    server_folder: Path


def s3_server(command, folder):
    """Starts or stops the server that keeps its data in `folder`."""
    subprocess.run([ROOT / "storage/local-s3", command, folder], check=True)


def _shared_s3_folder():
    if not (folder := os.environ.get("TND_TEST_S3")):
        pytest.skip("no S3 server: run `storage/local-s3 start FOLDER`, and set TND_TEST_S3=FOLDER")
    return Path(folder)


def _new_bucket(server_folder, monkeypatch):
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for line in (server_folder / "environment").read_text().splitlines():
        monkeypatch.setenv(*line.removeprefix("export ").split("=", 1))
    s3fs.S3FileSystem.clear_instance_cache()
    files = s3fs.S3FileSystem(use_listings_cache=False)
    url = f"s3://test-{uuid.uuid4().hex[:12]}"
    files.mkdir(url)
    return Bucket(url, files, server_folder)


@pytest.fixture
def s3(monkeypatch, state_folder):
    """A new bucket on the local server, which tests share and must leave running."""
    return _new_bucket(_shared_s3_folder(), monkeypatch)


@pytest.fixture
def stoppable_s3(monkeypatch, tmp_path):
    """A new bucket on a server of the test's own."""
    _shared_s3_folder()  # without it there may be no MinIO
    folder = tmp_path / "s3"
    s3_server("start", folder)
    try:
        yield _new_bucket(folder, monkeypatch)
    finally:
        s3_server("stop", folder)
