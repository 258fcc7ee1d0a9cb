"""Retries requests to a server through transient errors, and reports the others in tnd's own words.

A library's error is never chained to these: it may show where a server redirected to, signature and all.
"""

import errno
import logging
import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dask.config

from tnd.errors import InputError, TndError
from tnd.redaction import redacted

_RETRY_SECONDS = 120
_CLEANUP_SECONDS = 2
#: Pauses double from the first to the longest. A request is logged once, at its third failure.
_FIRST_PAUSE, _LOGGED_PAUSE, _LONGEST_PAUSE = 1 / 16, 1 / 4, 5.0
#: What the server said about the location, and not a failure to ask it.
ANSWERS = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
}
MISUSES = (ValueError, TypeError, LookupError, AttributeError, NotImplementedError, ImportError)
#: botocore's errors for a bad name or setting. It is optional, so they go by name.
_BAD_SETTINGS = {"ParamValidationError", "ProfileNotFound", "ConfigParseError", "InvalidRegionError"}
#: The HTTP statuses below 500 after which another try may succeed.
_BUSY = (408, 425, 429)

#: The servers and buckets that have answered. A name that then fails to resolve is no typing error.
_reached: set[str] = set()


class StorageError(TndError):
    """A server stays out of reach. It is no `OSError`, so that nothing takes it for an absent file."""


class ForbiddenError(InputError):
    """A plain 403. To those who may not list its files, S3 says the same of an absent one."""


class Backoff:
    """The pauses between the tries of one request."""

    def __init__(self, url: object) -> None:
        self._url = str(url)
        self._server = "/".join(self._url.split("/")[:3])
        self._pause = _FIRST_PAUSE
        self._started = time.monotonic()

    def answered(self) -> None:
        _reached.add(self._server)

    def after(self, error: Exception) -> float:
        """The seconds to wait before the next try. It raises where another try is of no use.

        Call it outside the `except` block, which would keep `error` as the context of what it raises.
        """
        if isinstance(error, TndError):
            raise error
        url, reason = self._url, _reason(error)
        for kind, code in ANSWERS.items():
            if isinstance(error, kind):
                self.answered()
                raise kind(code, os.strerror(code), url)
        name, status = type(error).__name__, getattr(error, "status", None)
        if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in name:
            problem = f"no access to {url}: {reason}; credentials come from the environment"
            if status == 403 or _s3_code(error) in ("403", "AccessDenied"):
                raise ForbiddenError(f"{problem}. Without s3:ListBucket, S3 says this of absent files too")
            raise InputError(problem)
        if name in _BAD_SETTINGS or (self._server not in _reached and _is_unknown_host(error)):
            raise InputError(f"cannot use {url}: {reason}")
        limit = float(dask.config.get("tnd.retry-seconds", _RETRY_SECONDS))
        is_permanent = isinstance(error, MISUSES) or getattr(error, "errno", None) == errno.EINVAL
        is_refused = isinstance(status, int) and status < 500 and status not in _BUSY
        if is_permanent or is_refused or time.monotonic() - self._started > limit:
            raise StorageError(f"a request to {url} failed: {reason}")
        if self._pause == _LOGGED_PAUSE:
            logging.getLogger("tnd").info("a request to %s failed: %s; trying again", url, reason)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return self._pause


def _reason(error: Exception) -> str:
    """The error's words, with only the host of each URL: a redirect can be signed in its path too."""
    if isinstance(getattr(error, "status", None), int) and hasattr(error, "request_info"):  # aiohttp's
        answer: Any = error
        words = f"{answer.status} {answer.message}" if answer.status else type(error).__name__
    else:
        words = str(error) or type(error).__name__
    return re.sub(r"(://[^/\s'\"]*)[^\s'\"]*|\?[^\s'\"]+", r"\1", redacted(words))


def _s3_code(error: Exception) -> str | None:
    """It tells a refusal from credentials that are wrong or have expired."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _is_unknown_host(error: BaseException | None) -> bool:
    if error is None or isinstance(error, socket.gaierror):
        return error is not None and error.errno == socket.EAI_NONAME
    return _is_unknown_host(error.__cause__ or error.__context__)


def retried(url: object, request: Callable[[], Any]) -> Any:
    """The result of a request to `url`, which must be safe to repeat."""
    backoff = Backoff(url)
    while True:
        try:
            result = request()
        except Exception as error:
            failure = error
        else:
            backoff.answered()
            return result
        time.sleep(backoff.after(failure))


@contextmanager
def best_effort() -> Iterator[None]:
    """For cleaning up: it neither waits long for a server that is down, nor hides the error before it."""
    with dask.config.set({"tnd.retry-seconds": _CLEANUP_SECONDS}), suppress(TndError, OSError):
        yield
