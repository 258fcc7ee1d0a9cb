"""Decides from a table's size where it trains, and in what batches."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from dask.utils import format_bytes

from tnd.budget import Resources, thread_resources
from tnd.engine import progress
from tnd.engine.training.pools import Team, WorkerTeam
from tnd.engine.training.shards import Batching, Rows, Source, Split, join
from tnd.errors import InputError, MemoryBudgetError
from tnd.options.training import LoopOptions

_WINDOW_BYTES = 32 * 2**20
_WATCHED_ROWS, _WATCHED_CELLS = 2**17, 2**22
_BATCH_CELLS = 2**20
_MERGED_ROWS = 4096
# Multiplications a step from which a second thread, or a round trip to the workers, pays.
_THREADS_PAY, _WORKERS_PAY = 3e7, 5e7


@dataclass(frozen=True)
class Workload:
    """Known before the rows are read."""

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
        """More rows afford larger batches, which make better use of the processor and the network."""
        return min(max(512, 2 ** round(math.log2(4 * math.sqrt(self.rows)))), 32768, self.largest_batch)


@dataclass(frozen=True)
class Staged:
    team: Team
    batching: Batching
    #: A random sample of the training rows; all of them where they are few.
    sample: Rows
    weight: float
    held_out_weight: float
    on_workers: bool


def _as_loaded(rows: Rows) -> tuple[Rows, None]:
    return rows, None


def _team(
    sources: Sequence[Source],
    work: Workload,
    batch: int,
    options: LoopOptions,
    seed: int,
    resources: Resources,
) -> Team:
    step_work = min(batch, work.rows) * work.row_work
    too_large = work.rows * work.row_bytes > resources.driver_memory // 2
    pays = too_large or (resources.workers > 1 and step_work > _WORKERS_PAY)
    if options.train_on == "workers" and resources.client is None:
        raise InputError(
            "train_on is workers, but there is no cluster: start a dask Client, or use --cluster local"
        )
    if resources.client is not None and (
        options.train_on == "workers" or (options.train_on == "auto" and pays)
    ):
        return WorkerTeam(sources, seed, resources)
    here = thread_resources()
    threads = min(here.threads, int(step_work // _THREADS_PAY) + 1, max(1, batch // 256))
    return Team(sources, seed, threads, here.driver_memory)


def _stage(team: Team) -> dict[Split, tuple[int, float]]:
    progress.current().begin("shuffling", 1, "tables")
    answers = team.ask("stage")
    return {
        split: (sum(a[split][0] for a in answers), sum(a[split][1] for a in answers)) for split in answers[0]
    }


@contextmanager
def staged(
    sources: Sequence[Source], work: Workload, options: LoopOptions, seed: int, resources: Resources
) -> Iterator[Staged]:
    """Read the rows into a team. If few are distinct, they are merged and every step takes them all."""
    batch = options.batch_size or work.batch
    if (need := 40 * min(batch, work.rows) * work.fields) > resources.worker_memory * resources.workers:
        raise MemoryBudgetError(f"a batch of {batch:,} rows needs {format_bytes(need)}; lower batch_size")
    with ExitStack() as stack:
        team = stack.enter_context(_team(sources, work, batch, options, seed, resources))
        totals = _stage(team)
        (rows, weight), (held_rows, held_weight) = totals["training"], totals["held out"]
        if not rows:
            raise InputError("no rows are left for training; lower validation, or set it to none")
        if not held_rows and (options.split_by or not isinstance(options.validation, float | None)):
            raise InputError("no rows are held out; give a larger validation, or more groups in split_by")
        most_watched = max(1024, min(_WATCHED_ROWS, _WATCHED_CELLS // work.fields))
        watched: Split = "held out" if held_rows else "training"
        fraction = most_watched / totals[watched][0]

        most = min(_MERGED_ROWS, work.largest_batch)
        merged: list[Any] = [None] if rows > batch == options.batch_size else team.ask("distinct", most)
        if None not in merged and len((sample := join(merged).distinct()).cells) <= most:
            sources = [Source(sample, _as_loaded, 0.0, whole=True)]
            if held_rows:
                held = join(team.ask("sample", watched, fraction)).distinct()
                sources.append(Source(held, _as_loaded, 1.0, whole=True))
            stack.close()
            work = Workload(len(sample.cells), work.fields, work.row_bytes, work.row_work)
            team = stack.enter_context(_team(sources, work, work.rows, options, seed, resources))
            _stage(team)
            batching = Batching(1, 1, watched, 1.0)
        else:
            sample = join(team.ask("sample", "training", most_watched / rows)).distinct()
            steps = math.ceil(rows / batch)
            windows = min(steps, math.ceil(rows * (work.row_bytes + 16) / _WINDOW_BYTES))
            batching = Batching(windows, math.ceil(steps / windows), watched, fraction)
        yield Staged(team, batching, sample, weight, held_weight, isinstance(team, WorkerTeam))
