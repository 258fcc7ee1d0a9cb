"""Ends work on a cluster that has gone, for which dask itself would wait for ever."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask

from tnd.errors import ClusterError, InputError


def cluster_timeout() -> float:
    """The seconds for which a running cluster may be silent, or without workers."""
    return float(dask.config.get("tnd.cluster-seconds", 120))


class _Watchdog(threading.Thread):
    def __init__(self, client: Any, worker_seconds: float) -> None:
        super().__init__(daemon=True)
        self._client = client
        self._seconds = cluster_timeout()
        self._worker_seconds = worker_seconds
        self.over = threading.Event()
        self.problem: str | None = None

    def count_workers(self) -> int | None:
        """The number of workers, or None without an answer."""
        try:
            return len(self._client.sync(self._client.scheduler.ncores, callback_timeout=self._seconds))
        except Exception:  # dask has many errors for a connection that is closed
            return None

    def run(self) -> None:
        answered = had_workers = time.monotonic()
        while not self.over.wait(min(5, self._seconds / 4)):
            workers = self.count_workers()
            now = time.monotonic()
            if workers is not None:
                answered = now
            if workers != 0 or not self._client.futures:  # an idle cluster may scale down to nothing
                had_workers = now
            if now - answered >= self._seconds:
                self.problem = f"has not answered for {self._seconds:g} s"
            elif now - had_workers >= self._worker_seconds:
                self.problem = f"has had no workers for {self._worker_seconds:g} s"
            if self.problem and not self.over.is_set():
                self._client.close()  # whoever waits for it gets an error
                return


@contextmanager
def watching(client: Any, worker_seconds: float) -> Iterator[None]:
    """Inside this block, whatever error the loss of the cluster causes becomes one that says so."""
    address = client.scheduler.address
    watchdog = _Watchdog(client, worker_seconds)
    watchdog.start()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if watchdog.problem or client.status != "running" or watchdog.count_workers() is None:
            problem = watchdog.problem or "has closed the connection"
            raise ClusterError(f"the cluster at {address} {problem}; run again once it is back") from error
        raise
    finally:
        watchdog.over.set()
        if watchdog.problem:
            watchdog.join()  # a client cannot be closed from two threads at once
