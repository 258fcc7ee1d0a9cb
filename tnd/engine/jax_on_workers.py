"""Settings that must be in place before JAX first computes on a dask worker."""

import os


def share_the_machine() -> None:
    """Left alone, JAX starts a thread for every core in each worker, and takes most of a GPU's memory."""
    from distributed import get_worker

    os.environ.setdefault("PJRT_NPROC", str(get_worker().state.nthreads))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
