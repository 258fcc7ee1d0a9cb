"""Jobs on a real Slurm."""

import os
import re
import shutil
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


def wrap(tmp_path, monkeypatch, name, script):
    """Puts lines of bash in front of one of Slurm's commands, which they reach as $real."""
    wrapper = tmp_path / "bin" / name
    wrapper.parent.mkdir(exist_ok=True)
    wrapper.write_text(f'#!/bin/bash\nreal={shutil.which(name)}\n{script}\nexec "$real" "$@"\n')
    wrapper.chmod(0o700)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")


@pytest.mark.parametrize("processes", [1, 2])
def test_a_job_of_workers_that_ends_early_is_replaced(tmp_path, processes):
    cluster = profile(tmp_path, processes, cores=processes)
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "100ms"}),
        connect(ClusterOptions(cluster=str(cluster))) as client,
    ):
        first, (job,) = set(client.nthreads()), slurm_queue("%i")
        subprocess.run(["scancel", job], check=True)
        until(lambda: len(set(client.nthreads()) - first) == processes, "other workers join")
        assert len(set(slurm_queue("%i")) - {job}) == 1


def test_a_requeued_driver_waits_and_can_be_cancelled(tmp_path):
    job = sleeping_job(tmp_path, cluster=profile(tmp_path, 1))
    subprocess.run(["scontrol", "requeue", job.status().slurm_job], check=True)
    while_running(job, lambda: job.status().state == "queued", "Slurm holds it again")
    assert (job.status().progress, job.status().error) == ("requeued by Slurm", None)
    assert job.cancel().state == "cancelled"
    until(lambda: not slurm_queue(), "all jobs have left the queue")


def test_timeouts_of_squeue_are_outlasted(tmp_path, monkeypatch):
    answer = "slurm_load_jobs error: Socket timed out on send/recv operation"
    busy = tmp_path / "busy"
    wrap(
        tmp_path, monkeypatch, "squeue", f"if rm {busy}/1 || rm {busy}/2; then echo {answer} >&2; exit 1; fi"
    )
    busy.mkdir()
    for name in "12":
        (busy / name).touch()
    with connect(
        ClusterOptions(cluster=str(profile(tmp_path, 1, job_script_prologue=["sleep 1"])))
    ) as client:
        assert (len(client.nthreads()), list(busy.iterdir())) == (1, [])


def held_job(tmp_path, **options):
    (tmp_path / "p.py").touch()
    return tnd.submit(tmp_path / "p.py", cluster=profile(tmp_path, 1, **options), begin="+1h")


def test_the_driver_has_the_workers_project(tmp_path):
    held_job(tmp_path, project="climate")
    assert slurm_queue("%a") == ["climate"]


def test_slurms_variables_in_the_environment_are_harmless(tmp_path, monkeypatch):
    filters = ["SQUEUE_PARTITION", "SQUEUE_NAMES", "SQUEUE_ACCOUNT", "SCANCEL_NAME", "SBATCH_PARTITION"]
    others = {"SQUEUE_FORMAT2": "jobid", "SBATCH_WAIT": "1", "SBATCH_ARRAY_INX": "0-1"}
    with monkeypatch.context() as patch:
        for name, value in (dict.fromkeys(filters, "other") | others).items():
            patch.setenv(name, value)
        job = held_job(tmp_path, queue="main")
        assert job.status().state == "queued"
        assert job.cancel().state == "cancelled"
        with connect(ClusterOptions(cluster=str(tmp_path / "slurm.yaml"))) as client:
            assert client.submit(os.getenv, "SLURM_ARRAY_JOB_ID").result() is None
    assert set(slurm_queue()) <= {"COMPLETING"}


def test_jobs_are_followed_to_the_cluster_that_they_were_sent_to(tmp_path, monkeypatch):
    """--clusters needs slurmdbd, so wrappers make the local Slurm the cluster `far` and print as it would."""
    scripts = {
        "sbatch": """
            for word; do [[ $word = --clusters=* ]] || kept+=("$word"); done
            [ -f "${kept[-1]}" ] && sed -i /--clusters/d "${kept[-1]}"
            "$real" "${kept[@]}" | sed -E 's/^[0-9]+$/&;far/; s/^Submitted.*/& on cluster far/'; exit""",
        "squeue": '[ "$1" = --clusters=far ] || exit 0; shift; echo CLUSTER: far',
        "scancel": '[ "$1" = --clusters=far ] || exit 0; shift',
    }
    with monkeypatch.context() as patch:
        for name, script in scripts.items():
            wrap(tmp_path, patch, name, script)
        job = held_job(tmp_path, job_extra_directives=["--clusters=far"])
        assert job.status().state == "queued"
        assert job.cancel().state == "cancelled"
        with connect(ClusterOptions(cluster=str(tmp_path / "slurm.yaml"))) as client:
            assert len(client.nthreads()) == 1
    assert set(slurm_queue()) <= {"COMPLETING"}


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
