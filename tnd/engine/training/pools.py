"""The shares of a training run, on this process's threads or on a cluster's workers."""

import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any, Self

from tnd.budget import Resources
from tnd.engine.dask_settings import large_graphs, share_the_machine
from tnd.engine.training.shards import Batching, Objective, Share, Source
from tnd.errors import ClusterError

_FEW_PARTS = 8
_LOSSES_IN_A_ROW = 3
_RESTART_SECONDS = 15


def _deal(sources: Sequence[Source], members: int, seed: int, memory: int) -> list[partial[Share]]:
    """A maker of each member's share. Few parts cannot be dealt evenly, so all members then read them all."""
    numbered = list(enumerate(sources))
    if len(sources) <= _FEW_PARTS:
        return [partial(Share, dict(numbered), seed, memory, lane, members) for lane in range(members)]
    members = min(members, len(sources))
    return [partial(Share, dict(numbered[member::members]), seed, memory) for member in range(members)]


class Team:
    """Shares in this process, one a thread."""

    def __init__(self, sources: Sequence[Source], seed: int, threads: int, memory: int) -> None:
        self._shares = [make() for make in _deal(sources, threads, seed, memory // (2 * threads))]
        self._pool = ThreadPoolExecutor(len(self._shares))

    def __len__(self) -> int:
        return len(self._shares)

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every share at once. The answers come in a fixed order."""
        return self.ask_each(method, [arguments] * len(self))

    def ask_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The same, with each share's own arguments. This thread serves the first, to spare a handover."""
        others = [self._pool.submit(self._answer, n, method, arguments[n]) for n in range(1, len(self))]
        return [self._answer(0, method, arguments[0]), *(future.result() for future in others)]

    def _answer(self, member: int, method: str, arguments: tuple[Any, ...]) -> Any:
        return getattr(self._shares[member], method)(*arguments)

    def begin(self, objective: Objective, batching: Batching) -> None:
        self.ask("begin", objective, batching)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for share in self._shares:
            share.close()


def _share_on_worker(make: partial[Share]) -> Share:
    share_the_machine()
    return make()


class _Lost(Exception):
    """The worker of a share is gone."""


class WorkerTeam(Team):
    """One share a worker, held by a dask actor. The share of a lost worker is read again on another."""

    def __init__(self, sources: Sequence[Source], seed: int, resources: Resources) -> None:
        self._client, self._closed = resources.client, False
        self._makers = _deal(sources, resources.workers, seed, resources.worker_memory // 4)
        self._homes: list[str | None] = [None] * len(self._makers)
        self._futures: list[Any] = [None] * len(self._makers)
        self._shares = [None] * len(self._makers)  # type: ignore[list-item]
        self._setup: list[tuple[str, tuple[Any, ...]]] = []
        self._pool = ThreadPoolExecutor(len(self._makers))
        for member in range(len(self)):
            self._place(member)

    def _workers(self) -> list[str]:
        return sorted(self._client.nthreads())

    def _place(self, member: int) -> None:
        self._homes[member] = None
        workers = self._workers()
        if not workers:
            raise ClusterError("the cluster has no workers left")
        self._homes[member] = home = min(workers, key=self._homes.count)
        self._shares[member] = None  # type: ignore[call-overload]
        make = partial(_share_on_worker, self._makers[member])
        with large_graphs():
            self._futures[member] = self._client.submit(
                make, actor=True, workers=[home], allow_other_workers=True, pure=False
            )

    def _call(self, member: int, method: str, arguments: tuple[Any, ...]) -> Any:
        future = self._futures[member]
        try:
            self._shares[member] = self._shares[member] or future.result()
            answer = getattr(self._shares[member], method)(*arguments)
        except (RuntimeError, CancelledError) as error:
            raise _Lost from error
        # dask never resolves some calls to a dead actor, so keep an eye on the actor itself.
        while future.status == "finished":
            try:
                return answer.result(timeout=1)
            except TimeoutError:
                continue
            except OSError as error:
                if "Actor" not in str(error):  # dask's word for a lost connection; the rest are the share's
                    raise
                break
        raise _Lost

    def _answer(self, member: int, method: str, arguments: tuple[Any, ...]) -> Any:
        calls = [(method, arguments)]
        for _ in range(_LOSSES_IN_A_ROW):
            try:
                return [self._call(member, *call) for call in calls][-1]
            except _Lost:
                if self._closed:
                    return None
                self._await_restart(self._homes[member])
                self._place(member)
                calls = [*self._setup, (method, arguments)]
        raise ClusterError(
            f"{_LOSSES_IN_A_ROW} workers in a row died on the same rows; "
            "give them more memory, or lower rank or batch_size"
        )

    def _await_restart(self, dead: str | None) -> None:
        """A nanny usually brings the worker back, which beats giving another worker two shares."""
        deadline = time.monotonic() + _RESTART_SECONDS
        while len(set(self._workers()) - {dead}) < len(self) and time.monotonic() < deadline:
            time.sleep(0.1)

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        answers = super().ask(method, *arguments)
        if method in ("stage", "begin"):
            self._setup.append((method, arguments))
        return answers

    def __exit__(self, *failure: object) -> None:
        self._closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._client.cancel(self._futures)  # dropping a share closes its file
