"""Runs a scheduled pass, on this process's threads or as a dask graph."""

import math
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.callbacks import Callback
from dask.core import flatten
from dask.task_spec import DataNode, Task, TaskRef

from tnd.engine import progress
from tnd.engine.blas import single_threaded_blas
from tnd.engine.dask_settings import large_graphs
from tnd.engine.passes import Pass, Sums, Total, accumulate, run_blocks
from tnd.engine.tensors.expressions import held_within
from tnd.engine.tensors.schedule import Schedule
from tnd.errors import ClusterError
from tnd.kernels.boxes import Aligned, Box, Grid, Shape, extent, pick
from tnd.storage.arrays.opened import Data
from tnd.storage.arrays.readable import FillingReadable, Readable

_PROGRESS_MARKS = 64


def execute(data: Data, work: Pass, schedule: Schedule) -> Sums:
    if isinstance(data, da.Array) or schedule.resources.client is not None:
        return _execute_graph(data, work, schedule)
    run = partial(run_blocks, work, tile=schedule.tile)
    with _on_threads(schedule, partial(_reader, data), run) as results:
        return accumulate(work.spec.totals, schedule.region, results)


def load(data: Data, schedule: Schedule) -> np.ndarray:
    """The whole tensor as one C-ordered array."""
    if isinstance(data, da.Array) and schedule.resources.client is not None:
        return np.ascontiguousarray(data.compute())
    out = np.empty(data.shape, data.dtype)
    if isinstance(data, da.Array):
        sizes = dict.fromkeys(flatten(data.__dask_keys__()), data.nbytes / data.npartitions)
        with _watching(schedule, sizes):
            da.store(data, out, lock=False, scheduler="threads", num_workers=schedule.threads_each)
        return out

    def read(block: Box) -> None:
        if isinstance(data, Readable):
            data.read_into(block, out[block])
        else:
            out[block] = data[block]

    with _on_threads(schedule, lambda: read, lambda blocks, read: list(map(read, blocks))) as results:
        list(results)
    return out


def _reader(data: np.ndarray | Readable) -> Callable[[Box], np.ndarray]:
    """For one run. Blocks share a buffer, since dask's workers would fault in new pages for each."""
    if not isinstance(data, FillingReadable):
        return data.read if isinstance(data, Readable) else data.__getitem__
    buffer = np.empty(0, data.dtype)

    def read(box: Box) -> np.ndarray:
        nonlocal buffer
        if (size := math.prod(extent(box))) > buffer.size:
            buffer = np.empty(size, data.dtype)
        data.read_into(box, block := buffer[:size].reshape(extent(box)))
        return block

    return read


@contextmanager
def _watching(schedule: Schedule, sizes: Mapping[Any, float]) -> Iterator[None]:
    """Holds dask's threads to the budget, and reports the bytes that each finished task stands for."""
    report, room = progress.current(), schedule.resources.worker_memory - schedule.layout.cached_bytes
    with held_within(room), Callback(posttask=lambda key, *_: report.advance(sizes.get(key, 0))):
        yield


@contextmanager
def _on_threads(schedule: Schedule, reader: Callable[[], Any], run: Callable[..., Any]) -> Iterator[Any]:
    """Each run's box and `run(blocks, read)`, in order. An error or Ctrl-C stops all at their next block."""
    report, stop, runs = progress.current(), threading.Event(), schedule.all_runs

    def reported(read: Callable[[Box], Any], block: Box) -> Any:
        if stop.is_set():
            raise CancelledError
        values = read(block)
        report.advance(math.prod(extent(block)) * schedule.layout.itemsize)
        return values

    def guarded(box: Box) -> tuple[Box, Any] | None:
        try:
            return box, run(schedule.blocks(box), partial(reported, reader()))
        except BaseException as error:
            if stop.is_set() and isinstance(error, CancelledError):
                return None  # the run that failed says why
            stop.set()
            raise

    if len(runs) == 1:
        yield map(guarded, runs)
        return
    pool = ThreadPoolExecutor(schedule.threads_each, "tnd")
    try:
        with single_threaded_blas:
            yield filter(None, pool.map(guarded, runs))
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _stream(work: Pass, tile: Shape, blocks: Grid, source: Readable, *operands: Aligned) -> Sums:
    with single_threaded_blas:
        return run_blocks(work.with_operands(operands), blocks, _reader(source), tile)


def _apply(work: Pass, tile: Shape, blocks: Grid, block: np.ndarray, *operands: Aligned) -> Sums:
    with single_threaded_blas:
        return run_blocks(work.with_operands(operands), blocks, lambda box: np.asarray(block), tile)


def _merge(totals: list[Total], outer: Box, boxes: list[Box], *sums: Sums) -> Sums:
    return accumulate(totals, outer, zip(boxes, sums, strict=True))


class Graph:
    """A task for each run (or for each block of a dask array), and a fixed tree of merges above them."""

    def __init__(self, data: Data, work: Pass, schedule: Schedule) -> None:
        self.work, self.schedule = work, schedule
        self.token = uuid.uuid4().hex
        self.tasks: dict[Any, Any] = {}
        self.leaves: list[tuple[Any, int]] = []
        if isinstance(data, da.Array):
            blocks = data[schedule.region].rechunk(tuple(tuple(np.diff(e).tolist()) for e in schedule.edges))
            self.tasks.update(blocks.__dask_optimize__(blocks.__dask_graph__(), blocks.__dask_keys__()))
            self.blocks_name: str | None = blocks.name
            self.block_numbers = [{edge: number for number, edge in enumerate(e)} for e in schedule.edges]
        else:
            self.blocks_name, self.source = None, self._constant("source", (), data)
        self.outputs = self._reduce(schedule.region, math.inf if self.blocks_name else schedule.run_count)

    def _constant(self, name: str, label: tuple[Any, ...], value: Any) -> TaskRef:
        # In the graph and not scattered, so that it outlives the worker that held it.
        key = (f"{name}-{self.token}", *label)
        self.tasks.setdefault(key, DataNode(key, value))
        return TaskRef(key)

    def _add(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        key = (f"{name}-{self.token}", len(self.tasks))
        self.tasks[key] = Task(key, function, *arguments)
        return key

    def _leaf(self, box: Box) -> Any:
        operands = []
        for number, operand in enumerate(self.work.operands):
            part = operand.restrict(box)
            ends = () if part is operand else (n for s in pick(box, operand.modes) for n in (s.start, s.stop))
            operands.append(self._constant("operand", (number, *ends), part))
        common = (self.work.with_operands(()), self.schedule.tile, self.schedule.blocks(box))
        if self.blocks_name:
            index = (numbers[side.start] for numbers, side in zip(self.block_numbers, box, strict=True))
            key = self._add("pass", _apply, *common, TaskRef((self.blocks_name, *index)), *operands)
        else:
            key = self._add("pass", _stream, *common, self.source, *operands)
        self.leaves.append((key, self.schedule.read_bytes(box)))
        return key

    def _reduce(self, box: Box, count: float) -> list[tuple[Box, Any]]:
        halves = self.schedule.halves(box) if count > 1 else ()
        if not halves:
            return [(box, self._leaf(box))]
        parts = [part for half in halves for part in self._reduce(half, count / 2)]
        # Totals too large to join on a worker go to the driver in pieces.
        if len(parts) > 2 or self.schedule.total_bytes(box) > self.schedule.resources.worker_memory / 16:
            return parts
        boxes, inputs = [part for part, _ in parts], [TaskRef(key) for _, key in parts]
        return [(box, self._add("merge", _merge, list(self.work.spec.totals), box, boxes, *inputs))]

    def marks(self) -> dict[Any, float]:
        """Tiny tasks that tell when a share of the bytes is done, without holding on to its totals."""
        chosen = self.leaves[:: math.ceil(len(self.leaves) / _PROGRESS_MARKS)]
        scale = sum(size for _, size in self.leaves) / sum(size for _, size in chosen)
        return {self._add("done", len, TaskRef(key)): size * scale for key, size in chosen}


def _execute_graph(data: Data, work: Pass, schedule: Schedule) -> Sums:
    graph, client = Graph(data, work, schedule), schedule.resources.client
    boxes, keys = [box for box, _ in graph.outputs], [key for _, key in graph.outputs]
    if client is None:
        with _watching(schedule, dict(graph.leaves)):
            results = dask.threaded.get(graph.tasks, keys, num_workers=schedule.threads_each)
    else:
        results = _gather(client, graph, keys)
    return accumulate(work.spec.totals, schedule.region, zip(boxes, results, strict=True))


def _gather(client: Any, graph: Graph, keys: list[Any]) -> list[Sums]:
    from distributed import KilledWorker, as_completed

    marks, report = graph.marks(), progress.current()
    with large_graphs():
        futures = client.get(graph.tasks, [*keys, *marks], sync=False)
    try:
        for future in as_completed(futures[len(keys) :]):
            if future.status != "finished":
                future.result()
            report.advance(marks[future.key])
        return client.gather(futures[: len(keys)])
    except KilledWorker as error:
        advice = "give them more memory, or see their logs"
        raise ClusterError(f"workers keep dying on this pass; {advice}") from error
    finally:
        for future in futures:
            future.release()
