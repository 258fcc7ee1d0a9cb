"""Data, pipeline files, jobs and dask clusters, for tests that start real processes."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr
import yaml
from distributed import Client

import tnd

ROOT = Path(__file__).parents[2]
TND = [sys.executable, "-m", "tnd"]
#: The seconds after which any wait fails. Only a broken test gets that far, even on a busy machine.
PATIENCE = 240
#: A step of exactly 12 sweeps, long enough to be interrupted.
LONG = {"do": "cp", "rank": 7, "method": "als", "init": "random", "tol": 0, "max_iter": 12}
#: Every pass is saved, however quick.
EVERY_PASS = {"DASK_TND__CHECKPOINT_OVERHEAD": "inf"}


def write_tensor(path, shape=(160, 128, 128), seed=0):
    """Noise over a rank-3 tensor, by default of 20 MiB: too large to be gathered on a driver."""
    rng = np.random.default_rng(seed)
    values = np.einsum("ir,jr,kr->ijk", *(rng.standard_normal((size, 3)) for size in shape))
    x = xr.DataArray(values + rng.standard_normal(shape), {"time": np.arange(shape[0])}, ("time", "y", "x"))
    chunks = {"x_": {"chunks": (20, *shape[1:]), "compressors": None}}
    x.to_dataset(name="x_").to_zarr(path, consolidated=False, encoding=chunks)
    return path


def write_yaml(path, **document):
    path.write_text(yaml.safe_dump(json.loads(json.dumps(document, default=str)), sort_keys=False))
    return path


def snapshot(folder):
    """The content of every file under it."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def until(condition, what):
    """Waits for `condition()` to be true, and returns it. `what` names it if that never happens."""
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return found


def command(*arguments, code=0):
    """Runs tnd in a process of its own, and returns what it printed."""
    done = subprocess.run([*TND, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == code, done.stderr
    return done.stdout if code == 0 else done.stderr


def submitted(*arguments):
    """A job whose submitter has exited."""
    return tnd.Job(command("submit", *arguments).strip())


def finished(job):
    """The job, once it has ended. It must be done."""
    status = job.wait(PATIENCE, check=False)
    assert status.state == "done", (status, job.logs())
    return job


def slurm_queue(field="%T"):
    """That field, by default the state, of each job in the queue."""
    listing = subprocess.run(["squeue", "--noheader", f"--format={field}"], capture_output=True, check=True)
    return listing.stdout.decode().split()


def checkpoints(output, step="fit"):
    """The checkpoint files of a step, in a pipeline's output folder."""
    return list((output / ".tnd/checkpoints" / step).glob("*.npz"))


def replayed(job):
    """How many checkpoints it went on from."""
    return int(re.search(r"went on from (\d+) checkpoints", job.logs())[1])


def assert_resumes(pipeline, data, sweeps):
    """Submitted again, a stopped fit goes on from its checkpoints in `out` to an unbroken one's result."""
    output = pipeline.parent / "out"
    saved = len(checkpoints(output))
    assert replayed(finished(tnd.submit(pipeline))) >= max(1, saved - 2)  # a sweep may just have replaced two
    assert_same_fit(output / "fit.zarr", long_fit(data, max_iter=sweeps))


def while_running(job, condition, what):
    """Like `until`, but it fails at once if the job ends first."""

    def check():
        assert job.status().state in ("queued", "running"), (job.status(), job.logs())
        return condition()

    return until(check, what)


def sleeping_job(folder, **options):
    """A job whose script, `sleeper.py`, has begun and would go on for an hour."""
    script = folder / "sleeper.py"
    script.write_text("import time\nprint('working')\ntime.sleep(3600)\n")
    job = tnd.submit(script, **options)
    while_running(job, lambda: "working" in job.logs(), "the script runs")
    return job


def assert_same_fit(found, expected, rtol=1e-8):
    found, expected = (tnd.load_model(m) if isinstance(m, str | Path) else m for m in (found, expected))
    np.testing.assert_allclose(found.info.history, expected.info.history, rtol=rtol)
    np.testing.assert_allclose(found.weights, expected.weights, rtol=rtol)
    for dim, factor in expected.factors.items():
        np.testing.assert_allclose(found.factors[dim], factor, rtol=0, atol=rtol)


def long_fit(data, **changes):
    """What the step LONG gives in this process, without a pipeline."""
    options = {**LONG, **changes}
    del options["do"]
    return tnd.cp(str(data), **options)


@dataclass
class Cluster:
    """The processes of a dask cluster, the scheduler first."""

    address: str
    folder: Path
    processes: list
    flags: tuple

    def add_worker(self):
        options = ["--nthreads=1", "--memory-limit=2GiB", "--no-nanny", "--host=127.0.0.1"]
        return self.start("worker", self.address, *options)

    def start(self, *arguments):
        quiet = ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments, *quiet, *self.flags],
                stderr=log,
                cwd=self.folder,
                env={**os.environ, **EVERY_PASS, "OPENBLAS_NUM_THREADS": "1"},
            )
        self.processes.append(process)
        return process

    def client(self, workers):
        """A client, once there are that many workers."""
        client = Client(self.address, set_as_default=False, timeout=PATIENCE)
        until(lambda: len(client.nthreads()) == workers, f"the cluster has {workers} workers")
        return client


@contextmanager
def dask_cluster(folder, workers, *flags):
    """`dask scheduler` and `dask worker` as a user starts them."""
    cluster, note = Cluster("", folder, [], flags), folder / "scheduler.json"
    try:
        cluster.start("scheduler", "--host=127.0.0.1", "--port=0", f"--scheduler-file={note}")
        until(lambda: note.exists() and note.read_text().rstrip().endswith("}"), "the scheduler listens")
        cluster.address = json.loads(note.read_text())["address"]
        for _ in range(workers):
            cluster.add_worker()
        cluster.client(workers).close()
        yield cluster
    finally:
        for process in reversed(cluster.processes):
            process.kill()
            process.wait()
