"""How many threads and how much memory a fit may use."""

import sys
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import dask
import psutil
from dask.system import cpu_count
from dask.utils import parse_bytes

from tnd.cluster.checks import wait_for_workers
from tnd.cluster.watch import patience
from tnd.errors import InputError

# dask starts to spill at 70% of a worker's limit, and the libraries themselves take about this much.
_WORKER_SHARE = 0.7
_WORKER_BASELINE = 160 * 2**20


@dataclass(frozen=True)
class Resources:
    """Memory counts arrays, not the interpreter. Without a client, the one worker is the driver itself."""

    workers: int
    threads_each: int
    worker_memory: int
    driver_memory: int
    client: Any = None

    @property
    def threads(self) -> int:
        return self.workers * self.threads_each


#: The memory of a whole fit that runs as one task on a worker. It has one thread, and no client.
task_memory: ContextVar[int | None] = ContextVar("task_memory", default=None)


def parse_memory(size: int | str) -> int:
    try:
        parsed = parse_bytes(size)
    except (ValueError, OverflowError):
        parsed = 0
    if parsed <= 0:
        raise InputError(f"memory cannot be {size!r}: give a size such as 2GiB")
    return parsed


def memory_budget() -> int:
    """dask's config key `tnd.memory`, or half of what is available under any cgroup limit."""
    if (configured := task_memory.get() or dask.config.get("tnd.memory", None)) is not None:
        return parse_memory(configured)
    available = psutil.virtual_memory().available
    return min(available, _memory_limit()) // 2


def _memory_limit() -> int:
    from distributed.system import MEMORY_LIMIT

    return MEMORY_LIMIT


def active_client() -> Any:
    """The dask client that computations would use, or None."""
    if "distributed" not in sys.modules or dask.config.get("scheduler", None) not in (
        "dask.distributed",
        "distributed",
    ):
        return None
    if task_memory.get():
        return None
    from distributed import default_client

    try:
        return default_client()
    except ValueError:
        return None


def thread_resources() -> Resources:
    memory = memory_budget()
    threads = 1 if task_memory.get() else dask.config.get("num_workers", None) or cpu_count()
    return Resources(1, threads, memory, memory)


def current_resources() -> Resources:
    client = active_client()
    if client is None:
        return thread_resources()
    wait_for_workers(client, patience())
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    budget = memory_budget()
    limit = min(worker["memory_limit"] or budget for worker in workers)
    usable = max(int(_WORKER_SHARE * limit) - _WORKER_BASELINE, limit // 8)
    return Resources(len(workers), max(worker["nthreads"] for worker in workers), usable, budget, client)
