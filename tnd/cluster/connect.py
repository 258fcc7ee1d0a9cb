"""Starts or joins the cluster that a command or a pipeline asks for."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
from dask.system import cpu_count
from dask.utils import format_bytes

from tnd.cluster.resources import memory_budget, parse_memory
from tnd.errors import ClusterError, InputError
from tnd.options.cluster import ClusterOptions

_SMALLEST_WORKER = 400 * 2**20
_DEFAULT_WORKER = 2**30
_CONNECT_SECONDS = 10


@contextmanager
def connect(options: ClusterOptions) -> Iterator[None]:
    """Inside this block, fits run where `options` say."""
    with ExitStack() as stack:
        if options.memory is not None:
            stack.enter_context(dask.config.set({"tnd.memory": parse_memory(options.memory)}))
        if options.cluster == "threads":
            stack.enter_context(dask.config.set(scheduler="threads", num_workers=options.workers))
        elif options.cluster == "local":
            stack.enter_context(local_client(options.workers))
        elif ":" in options.cluster:
            if options.workers is not None:
                raise InputError("workers applies to threads and local; a running cluster has its own")
            stack.enter_context(_join(options.cluster))
        else:
            raise InputError(
                f"cluster cannot be {options.cluster!r}: give threads, local, or an address such as tcp://host:8786"
            )
        yield


@contextmanager
def local_client(workers: int | None = None, set_as_default: bool = True) -> Iterator[Any]:
    """Worker processes that share the memory budget and listen on loopback only."""
    from distributed import Client, LocalCluster

    memory = memory_budget()
    workers = workers or max(1, min(cpu_count(), memory // _DEFAULT_WORKER))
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
                n_workers=workers,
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
            yield client
    finally:
        # dask sets OPENBLAS_NUM_THREADS=1 and the like in this process, for its children to inherit.
        for name in dask.config.get("distributed.nanny.pre-spawn-environ"):
            if name in environment:
                os.environ[name] = environment[name]
            else:
                os.environ.pop(name, None)


def _join(address: str) -> Any:
    from distributed import Client

    try:
        return Client(address, timeout=_CONNECT_SECONDS)
    except ValueError as error:
        raise InputError(f"{address!r} is not a scheduler's address: {error}") from error
    except OSError as error:
        raise ClusterError(f"no dask scheduler answered at {address} in {_CONNECT_SECONDS} s") from error
