"""Jobs in the background on this machine."""

import json
import os
import signal
import time
from datetime import datetime, timedelta

import dask
import pytest

import tnd
from tests.support.processes import (
    LONG,
    PATIENCE,
    assert_resumes,
    assert_same_fit,
    command,
    finished,
    long_fit,
    sleeping_job,
    submitted,
    while_running,
    write_yaml,
)
from tnd.pipeline.jobs.submit import parse_begin
from tnd.storage.files.locations import read_json, write_json


@pytest.fixture
def sleeper(tmp_path):
    return sleeping_job(tmp_path)


def test_a_job_outlives_its_submitter_and_an_edit_of_its_file(data, tmp_path, cli):
    pipeline = write_yaml(tmp_path / "p.yaml", steps={"fit": {**LONG, "input": data}})
    job = submitted(pipeline, "--set", "fit.rank=2")
    pipeline.write_text("something else")
    assert cli("wait", job.id)["fit"]["rank"] == 2
    assert [(row["id"], row["state"]) for row in cli("status")] == [(job.id, "done")]
    assert "fit: done in" in command("logs", job.id, "--follow")
    assert_same_fit(tmp_path / "runs/p/fit.zarr", long_fit(data, rank=2))
    assert job.cancel().state == "done"


def test_status_tells_step_and_progress_and_a_cancelled_job_resumes(
    data, tmp_path, every_pass_saved, refused
):
    steps = {"fit": {**LONG, "input": data, "max_iter": 100}}
    pipeline = write_yaml(tmp_path / "p.yaml", output="out", memory="16MiB", steps=steps)
    job = tnd.submit(pipeline)
    while_running(job, lambda: "error" in (job.status().progress or ""), "it reports an error")
    status = job.status()
    assert (status.state, status.step, status.progress[:5]) == ("running", "fit", "pass ")

    os.kill(status.pid, signal.SIGSTOP)
    assert f"in use by another run (process {status.pid} " in refused("run", pipeline)
    (job.folder / "cancel").touch()  # all that a cancel from another machine can do
    os.kill(status.pid, signal.SIGCONT)
    assert job.wait(PATIENCE, check=False).state == "cancelled"

    assert_resumes(pipeline, data, 100)


def test_a_job_whose_process_died_shows_as_failed(sleeper):
    with pytest.raises(TimeoutError, match="still running"):
        sleeper.wait(0)
    os.kill(sleeper.status().pid, signal.SIGKILL)
    assert "its process died" in command("wait", sleeper.id, code=1)
    assert json.loads(command("status", sleeper.id, "--json"))["state"] == "failed"

    note = read_json(sleeper.folder / "status.json")
    write_json(sleeper.folder / "status.json", note | {"process": note["process"] | {"pid": os.getpid()}})
    assert sleeper.status().state == "failed"  # its number has gone to another process
    elsewhere = note["process"] | {"machine": "another", "heard": time.time() - 10}
    write_json(sleeper.folder / "status.json", note | {"process": elsewhere})
    assert sleeper.status().state == "running"
    with dask.config.set({"tnd.lease-seconds": 1}):
        assert "was last heard of" in sleeper.status().error
    write_json(sleeper.folder / "status.json", note)


def test_a_job_waits_for_its_time_and_for_the_job_that_makes_its_input(tmp_path):
    make = {"data": {"do": "generate", "shape": [6, 5, 4], "rank": 2}}
    use = {"fit": {"do": "cp", "input": "runs/make/data.zarr", "rank": 2}}
    with pytest.raises(tnd.InputError, match="does not exist"):
        tnd.submit(write_yaml(tmp_path / "use.yaml", steps=use))
    begin = datetime.now().astimezone().replace(microsecond=0) + timedelta(seconds=5)
    first = tnd.submit(write_yaml(tmp_path / "make.yaml", steps=make), begin=begin)
    second = submitted(tmp_path / "use.yaml", "--after", first.id)
    assert finished(second).results()["fit"]["relative_error"] < 1e-5
    assert begin.isoformat() <= first.status().started <= first.status().ended <= second.status().started


def test_a_job_fails_with_the_one_that_it_waits_for(sleeper, tmp_path, refused):
    second = tnd.submit(tmp_path / "sleeper.py", after=sleeper)
    assert second.status().state == "queued"
    assert sleeper.cancel().state == "cancelled"
    with pytest.raises(tnd.TndError, match=f"{sleeper.id} was cancelled"):
        second.wait(PATIENCE)
    assert "working" not in second.logs()
    assert "would never run" in refused("submit", tmp_path / "sleeper.py", "--after", sleeper.id)


def test_a_failed_job_names_its_step_and_error(data, tmp_path):
    steps = {"fit": {"do": "svd", "input": data, "rank": 2, "rows": "tiem"}}
    status = tnd.submit(write_yaml(tmp_path / "p.yaml", steps=steps)).wait(PATIENCE, check=False)
    assert (status.state, status.error) == (
        "failed",
        "step 'fit': rows: unknown dim 'tiem'; did you mean 'time'?",
    )


def test_times_to_begin():
    assert parse_begin("+90m") == pytest.approx(time.time() + 5400, abs=60)
    assert parse_begin("now+2hours") == pytest.approx(time.time() + 7200, abs=60)
    assert parse_begin("2100-01-01T00:00Z") == 4102444800
    an_hour_ago = datetime.now() - timedelta(hours=1)
    assert parse_begin(f"{an_hour_ago:%H:%M}") == pytest.approx(time.time() + 23 * 3600, abs=3700)


@pytest.mark.parametrize("begin", ["soon", "25:00", "+2", "+2parsecs", "2001-01-01", "01/02/2100", "+1e999h"])
def test_a_bad_time_is_refused(begin):
    with pytest.raises(tnd.InputError, match="begin"):
        parse_begin(begin)


@pytest.mark.parametrize("verb", ["status", "logs", "cancel", "wait"])
def test_an_unknown_job_is_refused(refused, verb):
    assert "unknown job '../x'" in refused(verb, "../x")
