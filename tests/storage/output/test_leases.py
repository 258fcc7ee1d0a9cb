"""One output, one run."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest

import tnd
from tests.support.processes import PATIENCE
from tnd.storage.files.heartbeat import heartbeat, heartbeat_record
from tnd.storage.files.locations import children, locate, remove, write_json
from tnd.storage.output.destination import Destination
from tnd.storage.output.leases import hold


@pytest.fixture(params=["path", "url"])
def folder(request, tmp_path):
    return locate(tmp_path / "leases" if request.param == "path" else f"memory://{uuid.uuid4().hex}/leases")


def test_of_runs_that_begin_together_never_two_go_on(folder):
    start, tried = threading.Barrier(4), threading.Barrier(4)

    def contend(_):
        start.wait(PATIENCE)
        try:
            with hold(folder, "it"):
                tried.wait(PATIENCE)
        except tnd.InputError:
            tried.wait(PATIENCE)
            return False
        return True

    with ThreadPoolExecutor(4) as pool:
        winners = [sum(pool.map(contend, range(4))) for _ in range(10)]
    assert max(winners) == 1
    assert not children(folder)


def test_a_run_on_another_machine_holds_its_lease_only_while_it_is_heard_of(folder):
    def beat():
        write_json(folder / "other.json", heartbeat_record() | {"machine": "another", "host": "node7"})

    beat()
    with heartbeat(beat, 0.05), pytest.raises(tnd.InputError, match="on node7"), hold(folder, "it"):
        pass
    with dask.config.set({"tnd.lease-seconds": 0.3}), hold(folder, "it") as own:
        assert children(folder) == [own]
    write_json(folder / "old.json", heartbeat_record() | {"machine": "another", "heard": time.time() - 3600})
    with dask.config.set({"tnd.lease-seconds": 3600}), hold(folder, "it") as own:
        assert children(folder) == [own]


def test_a_lease_that_could_not_be_removed_does_not_block_its_own_process(folder, monkeypatch):
    with monkeypatch.context() as patch, hold(folder, "it"):
        patch.setattr("tnd.storage.output.leases.remove", lambda lease: (folder / "absent").read_bytes())
    assert len(children(folder)) == 1
    with hold(folder, "it") as own:
        assert children(folder) == [own]


def test_a_run_that_lost_its_lease_stores_nothing(folder, tmp_path):
    with hold(folder, "it") as own:
        remove(own)
        with pytest.raises(tnd.TndError, match="taken over"):
            tnd.ingest(np.ones((2, 2)), tmp_path / "x.zarr")
    assert not list(tmp_path.glob("x.zarr*"))


def test_a_command_refuses_an_output_in_use_and_clears_a_killed_ones_leftovers(tmp_path, refused, cli):
    arguments = ["generate", "--shape=3,4", "--rank=1", "-o", tmp_path / "x.zarr"]
    with Destination(tmp_path / "x.zarr", "tensor").leased():
        assert "in use by another run" in refused(*arguments)
    for name in ("x.zarr.partial-0123abcd", "x.zarr.partial-mine"):
        (tmp_path / name).mkdir()
    cli(*arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["x.zarr", "x.zarr.partial-mine"]
