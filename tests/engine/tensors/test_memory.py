"""Plans against the memory that a process really takes, and against the size of the graph."""

import json
import subprocess
import sys

import numpy as np
import pytest
import zarr

import tnd
from tests.support.stores import budget
from tnd.budget import Resources
from tnd.decomposition.tucker import compression
from tnd.engine.passes import Pass
from tnd.engine.tensors.cache import layout_of
from tnd.engine.tensors.execution import Graph
from tnd.engine.tensors.schedule import schedule_pass
from tnd.storage.arrays.zarr_array import ZarrArray

MEASURE = """
import json, pathlib, re, sys
import dask, numpy as np, tnd
from tnd.api.operation import Call
from tnd.api.catalog import OPERATIONS

def status(name):
    return 1024 * int(re.search(name + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

path, command, options, memory = json.loads(sys.argv[1])
dask.config.set({"tnd.memory": memory, "num_workers": 2})
call = Call(OPERATIONS[command], options, f"{path}.copy" if command == "ingest" else None)
x = tnd.open_tensor(path)
# Load the libraries first.
tnd.tucker(np.random.default_rng(0).random((70, 70, 70), np.float32), rank=2, max_iter=1)
plan = call.plan([x])
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
call.run({"input": x})
print(json.dumps([status("VmHWM") - before, plan.driver_bytes if plan else memory]))
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("memory") / "x.zarr"
    tnd.ingest(tnd.generate(shape=(512, 512, 400), rank=8, noise=0.1), path, chunks=(64, 128, 200))
    return str(path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize(
    ("command", "options", "memory"),
    [
        ("svd", {"rank": 8}, 160),
        ("svd", {"rank": 8, "center": True}, 2000),
        ("tucker", {"rank": 8}, 160),
        ("tucker", {"rank": 8, "method": "sthosvd"}, 160),
        ("tt", {"rank": 8}, 160),
        ("cp", {"rank": 8}, 160),
        ("cp", {"rank": 8, "method": "als", "max_iter": 2}, 160),
        ("ingest", {}, 160),
    ],
)
def test_real_peak_memory_is_within_the_plan(store, command, options, memory):
    arguments = json.dumps([store, command, options, memory * 2**20])
    printed = subprocess.run([sys.executable, "-c", MEASURE, arguments], capture_output=True, check=True)
    used, planned = json.loads(printed.stdout)
    assert planned / 5 < used <= planned <= memory * 2**20


def test_the_number_of_tasks_follows_the_workers_and_not_the_data():
    def tasks(shape, workers):
        data = ZarrArray(zarr.create_array({}, shape=shape, chunks=(64, 64, 64), dtype="f4"), None)
        spec = compression.spec(3, {0: 8, 1: 8, 2: 8})
        schedule = schedule_pass(
            layout_of(data), spec, data.dtype, Resources(workers, 1, 2**31, 2**31, object())
        )
        return len(Graph(data, Pass(len, [], spec), schedule).tasks)

    assert tasks((1024,) * 3, 2) == tasks((4096,) * 3, 2) < tasks((4096,) * 3, 16) <= 8 * 16


def test_ranks_that_outgrow_the_budget_are_refused():
    noise = tnd.generate(shape=(300, 300, 300), rank=1, noise=100)
    with budget("40MiB"), pytest.raises(tnd.MemoryBudgetError):
        tnd.tucker(noise, max_error=0.01)


def test_kept_data_makes_way_for_ranks_that_grow(tmp_path):
    values = np.random.default_rng(0).standard_normal((150, 140, 130))
    x = tnd.ingest(values, tmp_path / "x.zarr", chunks=(50, 35, 26))
    with budget(4.2 * values.nbytes):
        model = tnd.tt(x, max_error=0.5)
    assert model.info.passes > 1
    assert model.relative_error(values) <= 0.5
