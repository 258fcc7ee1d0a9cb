"""Worker processes on this machine."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import Any

import dask
from dask.system import cpu_count
from dask.utils import format_bytes

from tnd.budget import memory_budget
from tnd.errors import InputError
from tnd.options.cluster import Adapt

_SMALLEST_WORKER = 400 * 2**20
_DEFAULT_WORKER = 2**30
#: Variables that dask sets in this process besides those in its configuration.
_ALSO_SET = ("PYTHONHASHSEED", "DASK_PARENT", "__DASK_PARENT_PID")


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """An interrupt waits for the end of this block, since dask cannot stop a cluster that is half started.

    What is started here never gets the terminal's Ctrl-C: the driver stops its workers in good order.
    """
    resource_tracker.ensure_running()  # starting it would unblock the signal
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda got, _: caught.append(got)) for number in numbers}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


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
        with ExitStack() as stack:
            stack.enter_context(dask.config.set(settings))
            with _deferring_interrupts():
                cluster = LocalCluster(
                    n_workers=adapt.minimum if adapt else workers,
                    threads_per_worker=max(1, cpu_count() // workers),
                    memory_limit=memory // workers,
                    host="127.0.0.1",
                    dashboard_address="127.0.0.1:0",
                    worker_dashboard_address="127.0.0.1:0",
                    scheduler_kwargs={"dashboard": False},
                    silence_logs=logging.CRITICAL,
                )
                stack.enter_context(cluster)
                client = stack.enter_context(Client(cluster, set_as_default=set_as_default))
            if adapt:
                cluster.adapt(minimum=adapt.minimum, maximum=adapt.maximum)
            yield client
    finally:
        # dask sets OPENBLAS_NUM_THREADS=1 and the like in this process, for its children to inherit.
        for name in (*dask.config.get("distributed.nanny.pre-spawn-environ"), *_ALSO_SET):
            if name in environment:
                os.environ[name] = environment[name]
            else:
                os.environ.pop(name, None)
