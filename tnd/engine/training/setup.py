"""Decides from a table's size where it trains, and in what batches."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from dask.utils import format_bytes

from tnd.budget import Resources, thread_resources
from tnd.engine import progress
from tnd.engine.training.pools import ClusterPool, WorkerPool
from tnd.engine.training.rows import WeightedRows, join
from tnd.engine.training.shards import Batching, Split
from tnd.engine.training.splits import DataPart, validation_data
from tnd.errors import InputError, MemoryBudgetError
from tnd.options.training import LoopOptions

_WINDOW_BYTES = 32 * 2**20  # the rows that are read back at once
_BATCH_CELLS = 2**20  # keeps the batches of a wide table small
_BYTES_A_BATCH_CELL = 40  # with its arrangement and its gradient's temporaries
_SAMPLE_ROWS, _SAMPLE_CELLS = 2**17, 2**22  # enough to measure a loss on
_MERGED_ROWS = 4096  # so few distinct rows cost little more than one batch
# Multiplications a step from which a second thread, or a round trip to the workers, pays.
_THREADS_PAY, _WORKERS_PAY = 3e7, 5e7


@dataclass(frozen=True)
class Workload:
    """The size of a training run, as known before the rows are read."""

    rows: int
    fields: int
    row_bytes: int
    #: Multiplications to compute the loss of one row.
    row_work: float

    @property
    def largest_batch(self) -> int:
        return max(256, _BATCH_CELLS // self.fields)

    @property
    def batch(self) -> int:
        """The default batch size, about 4√rows. Larger batches use the processor and the network better."""
        return min(max(512, 2 ** round(math.log2(4 * math.sqrt(self.rows)))), 32768, self.largest_batch)


@dataclass(frozen=True)
class Staged:
    """A worker pool that holds the rows, and what reading them showed."""

    pool: WorkerPool
    batching: Batching
    #: A random sample of the training rows; all of them where they are few.
    sample: WeightedRows
    weight: float
    held_out_weight: float

    @property
    def workers(self) -> int | None:
        return len(self.pool) if isinstance(self.pool, ClusterPool) else None


def _pool(
    parts: Sequence[DataPart], work: Workload, batch: int, train_on: str, seed: int, resources: Resources
) -> WorkerPool:
    step_work = min(batch, work.rows) * work.row_work
    too_large = work.rows * work.row_bytes > resources.driver_memory // 2
    pays = too_large or (resources.workers > 1 and step_work > _WORKERS_PAY)
    if train_on == "workers" and resources.client is None:
        raise InputError(
            "train_on is workers, but there is no cluster: start a dask Client, or use --cluster local"
        )
    if resources.client is not None and (train_on == "workers" or (train_on == "auto" and pays)):
        return ClusterPool(parts, seed, resources)
    here = thread_resources()
    threads = min(here.threads, int(step_work // _THREADS_PAY) + 1, max(1, batch // 256))
    return WorkerPool(parts, seed, threads, here.driver_memory)


def _stage(pool: WorkerPool) -> dict[Split, tuple[int, float]]:
    progress.current().begin("shuffling", 1, "tables")
    answers = pool.ask("stage")
    return {
        split: (sum(a[split][0] for a in answers), sum(a[split][1] for a in answers)) for split in answers[0]
    }


@contextmanager
def staged(
    parts: Sequence[DataPart], work: Workload, options: LoopOptions, seed: int, resources: Resources
) -> Iterator[Staged]:
    """Read the rows into a worker pool. If few are distinct, they are merged and each step takes them all."""
    batch = options.batch_size or work.batch
    need = _BYTES_A_BATCH_CELL * min(batch, work.rows) * work.fields
    if need > resources.worker_memory * resources.workers:
        raise MemoryBudgetError(f"a batch of {batch:,} rows needs {format_bytes(need)}; lower batch_size")
    with ExitStack() as stack:
        pool = stack.enter_context(_pool(parts, work, batch, options.train_on, seed, resources))
        totals = _stage(pool)
        (rows, weight), (held_rows, held_weight) = totals["training"], totals["validation"]
        if not rows:
            raise InputError("no rows are left for training; lower validation, or set it to none")
        if not held_rows and (options.split_by or validation_data(options) is not None):
            raise InputError("no rows are held out; give a larger validation, or more groups in split_by")
        sampled = max(1024, min(_SAMPLE_ROWS, _SAMPLE_CELLS // work.fields))
        validated_on: Split = "validation" if held_rows else "training"
        fraction = sampled / totals[validated_on][0]

        most = min(_MERGED_ROWS, work.largest_batch)
        merged: list[Any] = [None] if rows > batch == options.batch_size else pool.ask("distinct", most)
        if None not in merged and len((sample := join(merged).distinct()).cells) <= most:
            parts = [DataPart(sample, None, 0.0)]
            if held_rows:
                parts.append(DataPart(join(pool.ask("sample", "validation", fraction)).distinct(), None, 1.0))
            stack.close()
            work = replace(work, rows=len(sample.cells))
            pool = stack.enter_context(_pool(parts, work, work.rows, options.train_on, seed, resources))
            _stage(pool)
            batching = Batching(1, 1, validated_on, 1.0)
        else:
            sample = join(pool.ask("sample", "training", sampled / rows)).distinct()
            steps = math.ceil(rows / batch)
            windows = min(steps, math.ceil(rows * (work.row_bytes + 16) / _WINDOW_BYTES))
            batching = Batching(windows, math.ceil(steps / windows), validated_on, fraction)
        yield Staged(pool, batching, sample, weight, held_weight)
