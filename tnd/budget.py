"""How many threads and how much memory a fit may use."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import dask
import psutil
from dask.system import cpu_count
from dask.utils import parse_bytes

from tnd.errors import InputError

BESIDE_THE_BUDGET = "Python and its libraries, which take 160 to 500 MiB in each process"
MORE_MEMORY = "give more memory (--memory, or dask's tnd.memory)"
#: The memory of a whole fit that runs as one task on a worker. It has one thread, and no client.
task_memory: ContextVar[int | None] = ContextVar("task_memory", default=None)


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
    from distributed.system import MEMORY_LIMIT

    return min(psutil.virtual_memory().available, MEMORY_LIMIT) // 2


def thread_resources() -> Resources:
    memory = memory_budget()
    threads = 1 if task_memory.get() else dask.config.get("num_workers", None) or cpu_count()
    return Resources(1, threads, memory, memory)
