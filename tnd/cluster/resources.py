"""The threads and memory that the active cluster offers."""

import sys
from typing import Any

import dask

from tnd.budget import Resources, memory_budget, task_memory, thread_resources
from tnd.cluster.checks import wait_for_workers
from tnd.cluster.watch import cluster_timeout

# dask starts to spill at 70% of a worker's limit, and the libraries themselves take about this much.
_WORKER_SHARE = 0.7
_WORKER_BASELINE = 160 * 2**20


def active_client() -> Any:
    """The dask client that computations would use, or None."""
    is_chosen = dask.config.get("scheduler", None) in ("dask.distributed", "distributed")
    if not is_chosen or "distributed" not in sys.modules or task_memory.get():
        return None
    from distributed import default_client

    try:
        return default_client()
    except ValueError:
        return None


def current_resources() -> Resources:
    client = active_client()
    if client is None:
        return thread_resources()
    wait_for_workers(client, cluster_timeout())
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    budget = memory_budget()
    limit = min(worker["memory_limit"] or budget for worker in workers)
    usable = max(int(_WORKER_SHARE * limit) - _WORKER_BASELINE, limit // 8)
    return Resources(len(workers), max(worker["nthreads"] for worker in workers), usable, budget, client)
