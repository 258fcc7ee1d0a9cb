"""Worker pools: the shards of a training run, on this process's threads or on a cluster's workers."""

import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from tnd.budget import Resources
from tnd.engine.dask_settings import large_graphs, share_the_machine
from tnd.engine.training.shards import Shard
from tnd.engine.training.splits import DataPart
from tnd.errors import ClusterError

_FEW_PARTS = 8  # so few cannot be dealt evenly, so each shard reads them all and takes every n-th row
_MOST_ATTEMPTS = 3  # if so many workers die in a row, the call itself is what kills them
_RESTART_SECONDS = 15  # time enough for a nanny to bring a worker back


def _deal(parts: Sequence[DataPart], count: int, seed: int, memory: int) -> list[partial[Shard]]:
    """The makers of up to `count` shards, each of which may keep `memory` bytes off the disk."""
    numbered = list(enumerate(parts))
    if len(parts) <= _FEW_PARTS:
        return [partial(Shard, dict(numbered), seed, memory, slice(n, None, count)) for n in range(count)]
    count = min(count, len(parts))
    return [partial(Shard, dict(numbered[n::count]), seed, memory) for n in range(count)]


class WorkerPool(AbstractContextManager["WorkerPool"]):
    """Shards in this process, one a thread."""

    def __init__(self, parts: Sequence[DataPart], seed: int, threads: int, memory: int) -> None:
        self._shards: list[Any] = [make() for make in _deal(parts, threads, seed, memory // (2 * threads))]
        self._threads = ThreadPoolExecutor(len(self))

    def __len__(self) -> int:
        return len(self._shards)

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every shard at once. The answers come in a fixed order."""
        return self.ask_each(method, [arguments] * len(self))

    def ask_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The same, with each shard's own arguments. This thread serves the first, to spare a handover."""
        others = [self._threads.submit(self._answer, n, method, arguments[n]) for n in range(1, len(self))]
        return [self._answer(0, method, arguments[0]), *(future.result() for future in others)]

    def _answer(self, shard: int, method: str, arguments: tuple[Any, ...]) -> Any:
        return getattr(self._shards[shard], method)(*arguments)

    def __exit__(self, *failure: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for shard in self._shards:
            shard.close()


def _shard_on_worker(make: partial[Shard]) -> Shard:
    share_the_machine()
    return make()


class _WorkerLost(Exception):
    """The worker of a shard is gone."""


class ClusterPool(WorkerPool):
    """One shard a worker, held by a dask actor. The shard of a lost worker is read again on another."""

    def __init__(self, parts: Sequence[DataPart], seed: int, resources: Resources) -> None:
        self._client = resources.client
        self._closed = False
        self._makers = _deal(parts, resources.workers, seed, resources.worker_memory // 4)
        self._shards = [None] * len(self._makers)
        self._addresses: list[str | None] = [None] * len(self)
        self._futures: list[Any] = [None] * len(self)
        #: The calls that bring a new shard to where the others are.
        self._setup: list[tuple[str, tuple[Any, ...]]] = []
        self._threads = ThreadPoolExecutor(len(self))
        for shard in range(len(self)):
            self._place(shard)

    def _place(self, shard: int) -> None:
        """Start the shard's actor on the worker that has the fewest."""
        self._addresses[shard] = self._shards[shard] = None
        if not (workers := sorted(self._client.nthreads())):
            raise ClusterError("the cluster has no workers left")
        self._addresses[shard] = address = min(workers, key=self._addresses.count)
        make = partial(_shard_on_worker, self._makers[shard])
        with large_graphs():
            self._futures[shard] = self._client.submit(
                make, actor=True, workers=[address], allow_other_workers=True, pure=False
            )

    def _call(self, shard: int, method: str, arguments: tuple[Any, ...]) -> Any:
        future = self._futures[shard]
        try:
            self._shards[shard] = self._shards[shard] or future.result()
            answer = getattr(self._shards[shard], method)(*arguments)
        except (RuntimeError, CancelledError) as error:
            raise _WorkerLost from error
        # dask never resolves some calls to a dead actor, so poll the actor itself too.
        while future.status == "finished":
            try:
                return answer.result(timeout=1)
            except TimeoutError:
                continue
            except OSError as error:
                if "Actor" not in str(error):  # dask's word for a lost connection; the rest are the shard's
                    raise
                break
        raise _WorkerLost

    def _answer(self, shard: int, method: str, arguments: tuple[Any, ...]) -> Any:
        calls = [(method, arguments)]
        for _ in range(_MOST_ATTEMPTS):
            try:
                return [self._call(shard, *call) for call in calls][-1]
            except _WorkerLost:
                if self._closed:
                    return None
                self._await_restart(self._addresses[shard])
                self._place(shard)
                calls = [*self._setup, (method, arguments)]
        raise ClusterError(
            f"{_MOST_ATTEMPTS} workers in a row died on the same rows; "
            "give them more memory, or lower rank or batch_size"
        )

    def _await_restart(self, dead: str | None) -> None:
        """A nanny usually brings the worker back, which beats giving another worker two shards."""
        deadline = time.monotonic() + _RESTART_SECONDS
        while len(set(self._client.nthreads()) - {dead}) < len(self) and time.monotonic() < deadline:
            time.sleep(0.1)

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        answers = super().ask(method, *arguments)
        if method in ("stage", "begin"):
            self._setup.append((method, arguments))
        return answers

    def __exit__(self, *failure: object) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.cancel(self._futures)  # dropping a shard closes its file
