"""Defaults of zarr, BLAS and JAX that would cost values, cores or memory."""

import os
import subprocess
import sys

import dask
import jax
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import tnd
from tests.support.stores import budget, stored
from tnd.engine.passes import Pass, PassSpec, Total
from tnd.engine.tensors.source import Source
from tnd.storage.arrays.opened import OpenArray


@pytest.mark.parametrize("chunks", [None, (7, 9, 11)])
def test_blocks_smaller_than_a_shard_all_arrive(tmp_path, client, chunks):
    values = np.random.default_rng(0).random((20, 18, 22))
    sharded = stored(tmp_path, values, (5, 6, 11), shards=(20, 18, 22))
    np.testing.assert_array_equal(
        tnd.ingest(sharded.chunk(10), tmp_path.with_suffix(".zarr"), chunks=chunks), values
    )


def blas_threads():
    return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


def test_blas_has_one_thread_inside_a_pass_and_its_own_number_after(tmp_path):
    with budget(2**24), dask.config.set(num_workers=2):
        source = Source.of(OpenArray.of(stored(tmp_path, np.ones((64, 256, 256)), (2, 256, 256))))
    work = Pass(lambda block: [np.array(blas_threads())], [], PassSpec([Total(merge=np.maximum)]))
    with threadpool_limits(2, "blas"):
        assert (source.run(work)[0], blas_threads()) == (1, 2)


def test_jax_keeps_its_shapes_its_global_settings_and_a_gpus_memory(client):
    def fit(**options):
        table = np.random.default_rng(0).integers(3, size=(977, 9))
        tnd.fit_density(table, rank=2, epochs=3, batch_size=100, validation=None, **options)

    def count(event, seconds, **details):
        compilations.append(event.endswith("backend_compile_duration"))

    compilations = []
    fit(model="born", train_on="driver")
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        fit(model="born", train_on="driver", seed=1)  # other batches, of which some are not full
    finally:
        jax.monitoring.clear_event_listeners()
    assert not any(compilations)
    assert (jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision) == (False, None)
    fit(model="hmm", train_on="workers")
    assert "false" in client.run(os.getenv, "XLA_PYTHON_CLIENT_PREALLOCATE").values()


def test_the_limit_on_blas_threads_holds_and_is_lifted_from_any_thread():
    script = """
from concurrent.futures import ThreadPoolExecutor
import numpy, threadpoolctl
from tnd.engine.blas import single_threaded_blas as limit

def threads():
    return threadpoolctl.threadpool_info()[0]["num_threads"]

with ThreadPoolExecutor(1) as other:
    for first, last in [(lambda f: f(), lambda f: other.submit(f).result())[::step] for step in (1, -1)]:
        first(limit.__enter__)
        print(threads())
        last(limit.__exit__)
        print(threads())
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["1", str(min(2, len(os.sched_getaffinity(0))))] * 2
