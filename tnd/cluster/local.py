"""Worker processes on this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
from dask.system import cpu_count
from dask.utils import format_bytes

from tnd.cluster.resources import memory_budget
from tnd.errors import InputError
from tnd.options.cluster import Adapt

_SMALLEST_WORKER = 400 * 2**20
_DEFAULT_WORKER = 2**30


@contextmanager
def local_client(
    workers: int | None = None, set_as_default: bool = True, adapt: Adapt | None = None
) -> Iterator[Any]:
    """Worker processes that share the memory budget and listen on loopback only."""
    from distributed import Client, LocalCluster

    memory = memory_budget()
    workers = adapt.maximum if adapt else workers or max(1, min(cpu_count(), memory // _DEFAULT_WORKER))
    if memory // workers < _SMALLEST_WORKER:
        raise InputError(
            f"{format_bytes(memory)} is too little for {workers} worker processes: each needs "
            f"{format_bytes(_SMALLEST_WORKER)}; give more memory, fewer workers, or use threads"
        )
    environment = dict(os.environ)
    # Returning every freed buffer to the system, dask's default, makes each block fault its pages in anew.
    settings = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
    try:
        with (
            dask.config.set(settings),
            LocalCluster(
                n_workers=adapt.minimum if adapt else workers,
                threads_per_worker=max(1, cpu_count() // workers),
                memory_limit=memory // workers,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            ) as cluster,
            Client(cluster, set_as_default=set_as_default) as client,
        ):
            if adapt:
                cluster.adapt(minimum=adapt.minimum, maximum=adapt.maximum)
            yield client
    finally:
        # dask sets OPENBLAS_NUM_THREADS=1 and the like in this process, for its children to inherit.
        for name in dask.config.get("distributed.nanny.pre-spawn-environ"):
            if name in environment:
                os.environ[name] = environment[name]
            else:
                os.environ.pop(name, None)
