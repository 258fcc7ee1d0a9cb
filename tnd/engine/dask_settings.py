"""Settings of dask and of its workers that long work needs."""

import os

import dask


def large_graphs() -> dask.config.set:
    """Keeps dask from warning about the size of what has to travel anyway, such as a million labels."""
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"})


def share_the_machine() -> None:
    """Left alone, JAX starts a thread for every core in each worker, and takes most of a GPU's memory.

    Call it before JAX first computes on a worker.
    """
    from distributed import get_worker

    os.environ.setdefault("PJRT_NPROC", str(get_worker().state.nthreads))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
