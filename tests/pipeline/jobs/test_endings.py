"""Whatever ends a command early, it ends soon and in one line, leaves no process, and loses nothing."""

import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager

import dask
import psutil
import pytest

import tnd
from tests.support.processes import PATIENCE, TND, command, dask_cluster, snapshot, until, write_yaml
from tnd.cli import main
from tnd.cluster import connect
from tnd.cluster.resources import active_client
from tnd.options.cluster import ClusterOptions
from tnd.pipeline.ledger import Ledger

ENDLESS = ["--rank=7", "--method=als", "--init=random", "--tol=0", "--max-iter=1000000"]
# Root may write anywhere, unless it gives up that right.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)


@pytest.fixture
def earlier(tmp_path):
    """An earlier result, whose folder must be as it was when the test ends."""
    path = tmp_path / "results/model.zarr"
    tnd.svd(tnd.generate(shape=(4, 3), rank=1), rank=1).save(path)
    before = snapshot(path.parent)
    yield path
    assert snapshot(path.parent) == before


@contextmanager
def fitting(data, output, *flags):
    """A command in a process group of its own, as a terminal starts it."""
    arguments = [
        "env",
        "--default-signal=INT",
        *TND,
        "cp",
        data,
        *ENDLESS,
        "-o",
        output,
        "--overwrite",
        *flags,
    ]
    with psutil.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def ending(process):
    """Its exit code, and what it said besides its progress."""
    lines = process.communicate(timeout=PATIENCE)[1].splitlines()
    return process.returncode, [line for line in lines if line and "%  " not in line]


@pytest.mark.parametrize(
    ("cluster", "when"), [("threads", "fitting"), ("local", "starting"), ("local", "fitting")]
)
def test_ctrl_c(data, earlier, cluster, when):
    with fitting(data, earlier, "--cluster", cluster, "--workers=1") as process:
        if when == "fitting":
            assert "%" in process.stderr.readline()
        else:
            until(lambda: len(process.children()) > 1, "a worker starts, after Python's resource tracker")
        family = process.children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert ending(process) == (130, ["tnd: interrupted"])
    until(lambda: not any(map(is_working, family)), "its processes have ended")


DROPS_ITS_SIGNAL = """
import signal, weakref

class Thing:
    def __init__(self): ...

thing = Thing()
other = weakref.ref(thing, lambda _: None)  # called next, so it drops the interrupt again
stop = weakref.ref(thing, lambda _: signal.raise_signal(signal.SIGTERM))
del thing
Thing()
"""


def test_a_signal_that_arrives_in_a_finalizer(tmp_path):
    (script := tmp_path / "script.py").write_text(DROPS_ITS_SIGNAL)
    assert command("run", script, code=130).strip() == "tnd: interrupted"
    assert "stopped by SIGTERM" in tnd.submit(script).wait(PATIENCE, check=False).error


def test_an_interrupt_that_breaks_a_lock(data, earlier, monkeypatch, capsys):
    def wait(self, source):
        with (lock := threading.Lock()):
            lock.release()  # as a wait does, until it is woken
            raise KeyboardInterrupt

    monkeypatch.setattr("tnd.decomposition.method.Fit.run", wait)
    assert main(["cp", str(data), "--rank=1", "-o", str(earlier), "--overwrite"]) == 130
    assert capsys.readouterr().err.strip() == "tnd: interrupted"


def is_working(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("listens", [False, True])
def test_a_scheduler_that_never_answers(data, earlier, listens, monkeypatch, capsys):
    monkeypatch.setattr(connect, "CONNECT_SECONDS", 0.3)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"tcp://127.0.0.1:{port.getsockname()[1]}"
        assert (
            main(["cp", str(data), "--rank=1", "-o", str(earlier), "--overwrite", "--cluster", address]) == 1
        )
        assert capsys.readouterr().err.startswith(f"tnd: no dask scheduler answered at {address} in 0.3 s")
        with pytest.raises(tnd.ClusterError, match="no dask scheduler answered"):
            tnd.submit(write_yaml(earlier.parents[1] / "p.yaml", steps=fit_of(data)), cluster=address)
    assert tnd.list_jobs() == []


def fit_of(data):
    return {"fit": {"do": "cp", "input": data, "rank": 1}}


def test_a_cluster_that_falls_silent_or_loses_its_workers(tmp_path):
    def wait_after(process, blow):
        with connect.connect(ClusterOptions(cluster=cluster.address)) as client:
            work = client.submit(time.sleep, 3600, pure=False)
            process.send_signal(blow)
            work.result(PATIENCE)

    with dask_cluster(tmp_path, 1) as cluster, dask.config.set({"tnd.cluster-seconds": 3}):
        scheduler, worker = cluster.processes
        with pytest.raises(tnd.ClusterError, match="has not answered for 3 s"):
            wait_after(scheduler, signal.SIGSTOP)
        scheduler.send_signal(signal.SIGCONT)
        with pytest.raises(tnd.ClusterError, match="has had no workers for 3 s"):
            wait_after(worker, signal.SIGKILL)


def test_a_pipeline_that_lost_its_cluster_does_not_go_on_here(data, tmp_path, scheduler, monkeypatch):
    def finish(*arguments, original=Ledger.finish):
        original(*arguments)
        active_client().close()

    path = write_yaml(tmp_path / "p.yaml", steps={"first": fit_of(data)["fit"], **fit_of(data)})
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "finish", finish)
        with pytest.raises(tnd.ClusterError, match="has closed the connection"):
            tnd.run(path, cluster=scheduler)
    assert tnd.run(path).ran == ["fit"]


def test_a_scheduler_that_dies_during_a_fit(data, earlier, tmp_path):
    with (
        dask_cluster(tmp_path, 1) as cluster,
        fitting(data, earlier, "--cluster", cluster.address) as process,
    ):
        assert "%" in process.stderr.readline()
        cluster.processes[0].kill()
        line = f"tnd: the cluster at {cluster.address} has closed the connection; run again once it is back"
        code, said = ending(process)
    assert (code, said[-1]) == (1, line)
    assert not any("Traceback" in each for each in said)


@pytest.mark.parametrize(
    "words",
    [
        "cp DATA --rank=1 -o results/new/model.zarr",
        "cp DATA --rank=1 -o results/model.zarr --overwrite",
        "run p.yaml",
        "new pipeline -o results/p.yaml",
    ],
)
def test_a_read_only_output(data, earlier, tmp_path, words):
    write_yaml(tmp_path / "p.yaml", output="results", steps=fit_of(data))
    earlier.parent.chmod(0o555)
    arguments = [*AS_A_USER, *TND, *(data if word == "DATA" else word for word in words.split())]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    earlier.parent.chmod(0o755)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line[:17]) == (2, "tnd: cannot write")


def test_an_unforeseen_error_shows_its_traceback_only_on_request(data, earlier, monkeypatch, capsys):
    monkeypatch.setattr("tnd.decomposition.method.Fit.run", lambda self, source: 1 / 0)
    arguments = ["cp", str(data), "--rank=1", "-o", str(earlier), "--overwrite"]
    assert main(arguments) == 1
    assert capsys.readouterr().err.startswith("tnd: ZeroDivisionError: division by zero (set TND_DEBUG=1")
    monkeypatch.setenv("TND_DEBUG", "1")
    with pytest.raises(ZeroDivisionError):
        main(arguments)
