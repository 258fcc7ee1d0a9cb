"""Passes over a table: a function of one part, run on threads or on a cluster's workers."""

import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import dask
from dask.delayed import Delayed
from toolz import partition_all

from tnd.budget import thread_resources
from tnd.cluster.resources import current_resources
from tnd.engine import progress
from tnd.engine.blas import single_threaded_blas
from tnd.engine.dask_settings import large_graphs
from tnd.storage.files import changes
from tnd.storage.tables.base import Table

Mapped = TypeVar("Mapped")

_PART_MEMORY = 192 * 2**20  # what a thread needs to work on one part
_WAVE_A_THREAD = 8  # parts that are submitted at once


def _call(function: Callable[[Any, int], Mapped], part: Any, position: int) -> Mapped:
    with single_threaded_blas:
        return function(part, position)


def _opaque(value: Any) -> Delayed:
    """`value` as one task, which dask neither searches nor hashes."""
    if isinstance(value, Delayed):
        return value
    return dask.delayed(value, f"tnd-{uuid.uuid4().hex}", traverse=False)


def part_tasks(function: Callable[[Any, int], Any], parts: Sequence[Any]) -> list[Delayed]:
    """`function(part, position)` for each part, not yet run."""
    shared = _opaque(function)
    return [dask.delayed(_call, pure=False)(shared, _opaque(part), at) for at, part in enumerate(parts)]


def map_parts(
    function: Callable[[Any, int], Mapped],
    parts: Sequence[Any],
    label: str,
    local: bool = False,
    large_results: bool = False,
) -> Iterator[Mapped]:
    """`function(part, position)` for each part, in order. `local` keeps the work off any cluster.

    The parts of a dask collection go at once, since they may share work, unless they have `large_results`.
    """
    changes.glance(changes.watched())
    resources = thread_resources() if local else current_resources()
    report = progress.current()
    report.begin(label, len(parts), "parts")
    is_lazy = any(isinstance(part, Delayed) for part in parts)
    wave = len(parts) if is_lazy and not large_results else _WAVE_A_THREAD * resources.threads
    if resources.client is not None:
        # Results wait on the workers for their turn, so only two waves are under way.
        waves = deque(map(list, partition_all(wave, part_tasks(function, parts))))
        futures: deque[Any] = deque()
        while waves or futures:
            if waves and len(futures) <= wave:
                with large_graphs():
                    futures += resources.client.compute(waves.popleft())
            yield futures.popleft().result()
            report.advance(1)
        return
    threads = max(1, min(resources.threads, resources.driver_memory // _PART_MEMORY))
    with single_threaded_blas:
        if is_lazy:
            for batch in partition_all(wave, part_tasks(function, parts)):
                yield from dask.compute(*batch, num_workers=threads)
                report.advance(len(batch))
            return
        pool = ThreadPoolExecutor(threads)
        try:
            for result in pool.map(function, parts, range(len(parts))):
                report.advance(1)
                yield result
        finally:
            pool.shutdown(cancel_futures=True)


def map_table(function: Callable[[Any, int], Mapped], table: Table, label: str) -> Iterator[Mapped]:
    """`map_parts` over a table. One that is in memory is not worth sending to a cluster."""
    return map_parts(function, table.parts, label, local=table.in_memory)
