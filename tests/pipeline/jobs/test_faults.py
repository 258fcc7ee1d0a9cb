"""Kills and failed writes end, after a rerun, in the unbroken run's result, and lose no earlier one."""

import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

import tnd
from tests.support.processes import (
    EVERY_PASS,
    LONG,
    PATIENCE,
    TND,
    assert_same_fit,
    finished,
    long_fit,
    while_running,
    write_tensor,
    write_yaml,
)
from tests.support.services import s3_server

#: Runs a pipeline in forks of one process, each killed just before its n-th change to a file whose name has
#: a given word. Forking saves each the time that the imports take.
KILLER = """
import os, signal, sys
import tnd.decomposition.cp.problem, tnd.evaluation.measures, tnd.pipeline.execution

for line in sys.stdin:
    word, left = line.split()
    if not os.fork():
        left = [int(left)]

        def count(event, arguments):
            if event in ("os.rename", "os.remove", "os.rmdir") and word in str(arguments[:2]):
                left[0] -= 1
                if not left[0]:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        tnd.run(sys.argv[1], set={"fit.rank": 4})
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture
def pipeline(tmp_path):
    data = write_tensor(tmp_path / "x.zarr", (400, 48, 40))
    steps = {
        "fit": {**LONG, "input": data, "rank": 2},
        "smooth": {"do": "reconstruct", "model": "fit", "chunks": {"time": 20}},
        "score": {"do": "evaluate", "model": "fit", "input": "smooth"},
    }
    return write_yaml(tmp_path / "p.yaml", output="out", memory="6MiB", workers=1, steps=steps)


def stored(output):
    return tnd.load_model(output / "fit.zarr").weights.values, tnd.open_tensor(output / "smooth.zarr").values


def assert_nothing_left_over(output):
    assert sorted(path.name for path in output.iterdir()) == [".tnd", "fit.zarr", "score.json", "smooth.zarr"]
    assert not list(output.rglob("*.npz"))


def test_sigkill_of_the_driver_at_ten_seeded_moments(pipeline, tmp_path):
    output, rng = tmp_path / "out", random.Random(0)
    unbroken = tnd.run(pipeline, set={"fit.rank": 4, "output": "unbroken"})
    tnd.run(pipeline)
    versions = [stored(output), stored(tmp_path / "unbroken")]
    moments = [
        *((".npz", rng.randint(2, 6)) for _ in range(3)),  # while fitting
        ("fit.zarr.partial", rng.randint(1, 12)),  # while saving the model
        ("fit.zarr.replaced", 1),  # before the first of the two renames
        ("fit.zarr')", 1),  # between them
        ("steps/fit.json", 1),  # after the model is in place, and before that is on record
        ("smooth.zarr.partial", rng.randint(10, 25)),  # while writing chunks
        ("smooth.zarr.incoming", 2),  # before the old tensor is removed
        ("score.json')", 2),
    ]
    environment = {**os.environ, **EVERY_PASS}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", KILLER, pipeline], env=environment, **pipes) as killer:
        for word, count in moments:
            print(word, count, file=killer.stdin, flush=True)
            assert int(killer.stdout.readline()) == -signal.SIGKILL, word
            if word == "fit.zarr')":
                assert not (output / "fit.zarr").exists()
            for number, found in enumerate(stored(output)):
                assert any(np.array_equal(found, version[number]) for version in versions), word
            if word.endswith("partial"):
                (half_written,) = output.glob(f"{word}-*")
                for opener in (tnd.load_model, tnd.open_tensor):
                    with pytest.raises(tnd.InputError):
                        opener(half_written)
    results = tnd.run(pipeline, set={"fit.rank": 4})
    assert results.ran == ["score"]
    assert results["score"] == unbroken["score"]
    assert all(map(np.array_equal, stored(output), versions[1]))
    assert_nothing_left_over(output)


def test_a_failed_write(pipeline, tmp_path):
    output = tmp_path / "out"
    tnd.run(pipeline)
    earlier = stored(output)

    failed = subprocess.run(
        ["bash", "-c", 'ulimit -f 8; exec "$@"', "no room", *TND, "run", pipeline, "--set=fit.rank=4"],
        env={**os.environ, **EVERY_PASS, "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert failed.returncode == 1
    assert "going on without checkpoints" in failed.stderr
    assert failed.stderr.splitlines()[-1] == "tnd: step 'fit': [Errno 27] File too large"
    assert all(map(np.array_equal, stored(output), earlier))
    assert_same_fit(tnd.run(pipeline, set={"fit.rank": 4})["fit"], long_fit(tmp_path / "x.zarr", rank=4))
    assert_nothing_left_over(output)


def test_a_restart_of_the_s3_server_is_waited_out(
    stoppable_s3, data, tmp_path, monkeypatch, every_pass_saved
):
    s3 = stoppable_s3
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that it is tnd that retries
    s3.files.put(str(data), f"{s3.url}/x.zarr", recursive=True)
    steps = {
        "first": {"do": "generate", "shape": [4, 5], "rank": 1},
        "fit": {**LONG, "input": f"{s3.url}/x.zarr"},
    }
    job = tnd.submit(write_yaml(tmp_path / "p.yaml", output=f"{s3.url}/out", memory="16MiB", steps=steps))
    while_running(job, lambda: len(s3.files.find(f"{s3.url}/out/.tnd/checkpoints")) >= 2, "it is fitting")
    s3_server("stop", s3.server_folder)
    while_running(job, lambda: "trying again" in job.logs(), "a request has failed")
    s3_server("start", s3.server_folder)
    finished(job)
    assert_same_fit(f"{s3.url}/out/fit.zarr", long_fit(data))
    assert (tnd.open_tensor(f"{s3.url}/out/first.zarr") == tnd.generate(shape=(4, 5), rank=1)).all()
