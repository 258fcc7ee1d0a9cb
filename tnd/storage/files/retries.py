"""Retries requests to a server through transient errors."""

import errno
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dask.config

from tnd.errors import InputError, TndError

_RETRY_SECONDS = 120
_CLEANUP_SECONDS = 2
#: Pauses double from the first to the longest. A request is logged once, at its third failure.
_FIRST_PAUSE, _LOGGED_PAUSE, _LONGEST_PAUSE = 1 / 16, 1 / 4, 5.0
#: What the server said about the location, and not a failure to ask it.
_ANSWERS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_PERMANENT = (ValueError, TypeError, NotImplementedError, ImportError)


class StorageError(TndError):
    """A server stays out of reach. It is no `OSError`, so that nothing takes it for an absent file."""


class Backoff:
    """The pauses between the tries of one request."""

    def __init__(self, url: object) -> None:
        self._url = url
        self._pause = _FIRST_PAUSE
        self._started = time.monotonic()

    def after(self, error: Exception) -> float:
        """The seconds to wait before the next try. It raises where another try is of no use."""
        if isinstance(error, (*_ANSWERS, TndError)):
            raise error
        is_denied = isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)
        if is_denied or "Credentials" in type(error).__name__:
            advice = "credentials come from the environment"
            raise InputError(f"no access to {self._url}: {error}; {advice}") from error
        limit = float(dask.config.get("tnd.retry-seconds", _RETRY_SECONDS))
        is_permanent = isinstance(error, _PERMANENT) or getattr(error, "errno", None) == errno.EINVAL
        if is_permanent or time.monotonic() - self._started > limit:
            raise StorageError(f"a request to {self._url} failed: {error}") from error
        if self._pause == _LOGGED_PAUSE:
            logging.getLogger("tnd").info("a request to %s failed; trying again", self._url)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return self._pause


def retried(url: object, request: Callable[[], Any]) -> Any:
    """The result of a request to `url`, which must be safe to repeat."""
    backoff = Backoff(url)
    while True:
        try:
            return request()
        except Exception as error:
            time.sleep(backoff.after(error))


@contextmanager
def best_effort() -> Iterator[None]:
    """For cleaning up: it neither waits long for a server that is down, nor hides the error before it."""
    with dask.config.set({"tnd.retry-seconds": _CLEANUP_SECONDS}), suppress(TndError, OSError):
        yield
