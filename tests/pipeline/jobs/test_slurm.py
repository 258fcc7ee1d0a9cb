"""Jobs on a real Slurm."""

import os
import re
import signal
import stat
import subprocess

import dask
import psutil
import pytest

import tnd
from tests.support.processes import (
    LONG,
    PATIENCE,
    assert_resumes,
    assert_same_fit,
    checkpoints,
    command,
    finished,
    long_fit,
    sleeping_job,
    slurm_queue,
    submitted,
    until,
    while_running,
    write_yaml,
)
from tnd.cluster.connect import connect
from tnd.options.cluster import ClusterOptions

pytestmark = pytest.mark.usefixtures("slurm")
AWKWARD = "a \"b\" 'c' $(touch ran) `touch ran`;\n#SBATCH --hold\ntouch ran"


def profile(folder, workers=2, **options):
    options = {"cores": 1, "memory": "1500MiB", "interface": "lo", "walltime": "00:10:00", **options}
    return write_yaml(folder / "slurm.yaml", type="slurm", workers=workers, options=options)


def test_sbatch_runs_a_pipeline_on_slurm_workers_over_tls_from_and_to_s3(s3, data, tmp_path, state_folder):
    s3.files.put(str(data), f"{s3.url}/x.zarr", recursive=True)
    steps = {
        "fit": {**LONG, "input": f"{s3.url}/x.zarr"},
        "score": {"do": "evaluate", "model": "fit", "input": f"{s3.url}/x.zarr"},
        "smooth": {"do": "reconstruct", "model": "fit"},
    }
    cluster = profile(tmp_path, job_name=AWKWARD, local_directory=tmp_path / AWKWARD.replace("$", ""))
    pipeline = write_yaml(
        tmp_path / f"{AWKWARD}.yaml", cluster=cluster.name, output=f"{s3.url}/out", steps=steps
    )
    job = submitted(pipeline)

    while_running(job, lambda: "2 workers joined" in job.logs(), "the workers join")
    assert slurm_queue() == ["RUNNING"] * 3
    scheduler = re.search(r"tls://127\.0\.0\.1:\d+", job.logs())[0]
    everyone = psutil.process_iter(["cmdline"])
    nannies = [process for process in everyone if scheduler in (process.info["cmdline"] or ())]
    assert len(nannies) == 2
    family = [psutil.Process(job.status().pid), *nannies, *(c for n in nannies for c in n.children())]
    sockets = [each for process in family for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert {stat.S_IMODE(key.stat().st_mode) for key in state_folder.glob("keys/.*")} == {0o600}

    finished(job)
    expected = long_fit(data)
    assert_same_fit(f"{s3.url}/out/fit.zarr", expected)
    assert job.results()["score"]["relative_error"] == pytest.approx(expected.info.relative_error)
    assert abs(tnd.open_tensor(f"{s3.url}/out/smooth.zarr") - expected.reconstruct()).max() < 1e-7
    until(lambda: not slurm_queue(), "all jobs have left the queue")
    assert not list((state_folder / "keys").iterdir())
    assert not list(tmp_path.rglob("ran"))
    written = [path.read_bytes() for path in state_folder.rglob("*") if path.is_file()]
    written += s3.files.cat(s3.files.glob(f"{s3.url}/out/**/*.json")).values()
    assert not any(os.environ["AWS_SECRET_ACCESS_KEY"].encode() in content for content in written)


def test_after_slurms_termination_signal_submitting_again_resumes(data, tmp_path, every_pass_saved):
    steps = {"fit": {**LONG, "input": data, "max_iter": 40}}
    pipeline = write_yaml(tmp_path / "p.yaml", cluster=profile(tmp_path, 1), output="out", steps=steps)
    job = tnd.submit(pipeline)
    while_running(job, lambda: len(checkpoints(tmp_path / "out")) >= 3, "three passes are saved")
    subprocess.run(["scancel", job.status().slurm_job], check=True)  # SIGTERM, as at the time limit
    status = job.wait(PATIENCE, check=False)
    assert (status.state, status.step) == ("failed", "fit")
    assert "SIGTERM" in status.error
    until(lambda: not slurm_queue(), "the workers' jobs are cancelled too")

    assert_resumes(pipeline, data, 40)


def test_slurm_holds_scheduled_jobs_and_cancels_them(data, tmp_path):
    pipeline = write_yaml(
        tmp_path / "p.yaml", cluster=profile(tmp_path), steps={"fit": {**LONG, "input": data}}
    )
    first = tnd.submit(pipeline, begin="+1h")
    second = tnd.submit(pipeline, after=first)
    until(lambda: sorted(slurm_queue("%r")) == ["BeginTime", "Dependency"], "Slurm holds both")
    assert [job.status().state for job in (first, second)] == ["queued", "queued"]
    assert "cancelled" in command("cancel", first.id)
    assert f"{first.id} was cancelled" in command("wait", second.id, code=1)


def test_a_killed_slurm_job_shows_as_failed(tmp_path):
    job = sleeping_job(tmp_path, cluster=profile(tmp_path, 1))
    os.kill(job.status().pid, signal.SIGKILL)
    assert job.wait(PATIENCE, check=False).state == "failed"
    assert "working" in command("logs", job.id)


def test_a_job_of_workers_that_ends_early_is_replaced(tmp_path):
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "100ms"}),
        connect(ClusterOptions(cluster=str(profile(tmp_path, 1)))) as client,
    ):
        first = set(client.nthreads())
        subprocess.run(["scancel", *slurm_queue("%i")], check=True)
        until(lambda: set(client.nthreads()) - first, "another worker joins")


def test_workers_that_cannot_start_are_reported(data, tmp_path):
    broken = profile(tmp_path, job_script_prologue=["exit 3"])
    with pytest.raises(tnd.ClusterError, match="ended before any worker joined; see their logs"):
        tnd.run(write_yaml(tmp_path / "p.yaml", cluster=broken, steps={"fit": {**LONG, "input": data}}))


def test_what_slurm_refuses_is_reported(data, tmp_path):
    steps = {"fit": {**LONG, "input": data}}
    pipeline = write_yaml(tmp_path / "p.yaml", cluster=profile(tmp_path, queue="nowhere"), steps=steps)
    with pytest.raises(tnd.ClusterError, match="invalid partition"):
        tnd.submit(pipeline)
    assert tnd.list_jobs() == []
    with pytest.raises(tnd.ClusterError, match="invalid partition"):
        tnd.run(pipeline)
