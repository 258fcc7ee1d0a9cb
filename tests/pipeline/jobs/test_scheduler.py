"""Jobs on a running `dask scheduler` with two `dask worker` processes."""

import os
import signal
import sys
from contextlib import contextmanager

import dask
import pytest

import tnd
from tests.support.processes import (
    LONG,
    PATIENCE,
    assert_same_fit,
    checkpoints,
    command,
    dask_cluster,
    finished,
    long_fit,
    submitted,
    while_running,
    write_yaml,
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("cluster"), workers=2) as running:
        yield running


@pytest.fixture
def pipeline(data, tmp_path, cluster):
    steps = {"fit": {**LONG, "input": data}}
    return write_yaml(tmp_path / "p.yaml", cluster=cluster.address, output="out", steps=steps)


def test_a_job_finishes_after_its_submitter_has_exited(pipeline, data, tmp_path, cluster):
    from distributed import get_task_stream

    with cluster.client(2) as client, get_task_stream(client) as stream:
        job = submitted(pipeline)
        assert job.status().state in ("queued", "running")
        assert "relative error" in command("wait", job.id)
    assert len({task["worker"] for task in stream.data}) == 2
    assert_same_fit(tmp_path / "out/fit.zarr", long_fit(data))


def test_it_survives_sigkill_in_mid_pass_of_the_worker_that_started_it(pipeline, data, tmp_path, cluster):
    with cluster.client(2) as client:
        victim = min(pids := client.run(os.getpid))
        job = tnd.submit(pipeline)
        while_running(job, lambda: len(checkpoints(tmp_path / "out")) >= 3, "three passes are saved")
        os.kill(pids[victim], signal.SIGSTOP)
        while_running(job, lambda: client.processing()[victim], "it has a part of a pass")
        os.kill(pids[victim], signal.SIGKILL)
    finished(job)
    cluster.add_worker()
    assert_same_fit(tmp_path / "out/fit.zarr", long_fit(data))


def test_cancel_and_a_dead_driver(tmp_path, cluster):
    script = tmp_path / "p.py"
    script.write_text("import distributed, time\nprint(distributed.get_client().status)\ntime.sleep(3600)\n")
    cluster.client(2).close()
    jobs = [tnd.submit(script, cluster=cluster.address) for _ in range(2)]
    for job in jobs:
        while_running(job, lambda job=job: "running" in job.logs(), "the script has its client")
    os.kill(jobs[1].status().pid, signal.SIGKILL)
    assert [jobs[0].cancel().state, jobs[1].wait(PATIENCE, check=False).state] == ["cancelled", "failed"]


def test_a_scheduler_that_requires_tls(tmp_path):
    from distributed import Security

    made, files = Security.temporary(), {}
    for name, content in (("cert", made.tls_ca_file), ("key", made.tls_client_key)):
        files[name] = tmp_path / f"{name}.pem"
        files[name].write_text(content)
    flags = [f"--tls-ca-file={files['cert']}", f"--tls-cert={files['cert']}", f"--tls-key={files['key']}"]
    settings = {"ca-file": files["cert"], "client.cert": files["cert"], "client.key": files["key"]}
    (tmp_path / "p.py").write_text("import distributed\nprint(distributed.get_client().scheduler.address)")
    with (
        dask.config.set({f"distributed.comm.tls.{key}": str(path) for key, path in settings.items()}),
        dask_cluster(tmp_path, 1, *flags) as secured,
    ):
        assert "tls://127.0.0.1" in finished(tnd.submit(tmp_path / "p.py", cluster=secured.address)).logs()


@contextmanager
def altered_worker(cluster, change, restore):
    with cluster.client(2) as client:
        worker = max(client.nthreads())
        client.run(change, workers=[worker])
        try:
            yield worker
        finally:
            client.run(restore, workers=[worker])


@pytest.mark.parametrize(("version", "message"), [(None, "lacks tnd"), ("0.0.1", "has tnd 0.0.1")])
def test_a_worker_without_this_tnd_is_reported(pipeline, tmp_path, cluster, version, message):
    def change():
        from types import SimpleNamespace

        sys.modules["hidden"] = __import__("tnd")
        sys.modules["tnd"] = version and SimpleNamespace(__version__=version)

    with altered_worker(cluster, change, lambda: sys.modules.update(tnd=sys.modules.pop("hidden"))) as worker:
        for start in (tnd.run, tnd.submit):
            with pytest.raises(tnd.ClusterError, match=f"the worker {worker} {message}"):
                start(pipeline)
    assert not (tmp_path / "out/.tnd/steps").exists()


def test_workers_that_cannot_see_the_input_are_reported(data, tmp_path, cluster, monkeypatch):
    monkeypatch.chdir(data.parent)
    path = f"/proc/self/cwd/{data.name}"  # each process has its own
    pipeline = write_yaml(
        tmp_path / "p.yaml", cluster=cluster.address, steps={"fit": {**LONG, "input": path}}
    )
    with pytest.raises(tnd.ClusterError, match=r"cannot see .*No such file"):
        tnd.run(pipeline)
    (cluster.folder / data.name).mkdir()  # as an empty mount point
    assert "cannot see" in command(
        "cp", path, "--rank=2", "-o", tmp_path / "m", "--cluster", cluster.address, code=1
    )
