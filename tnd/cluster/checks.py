"""Finds out before any work whether a cluster can do it."""

import time
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from typing import Any

from tnd.errors import ClusterError

POLL_SECONDS = 5  # between questions to a queue of jobs


def count_workers(client: Any) -> int:
    return len(client.nthreads())


def wait_for_workers(client: Any, seconds: float, check: Callable[[], None] | None = None) -> None:
    """`check` is called now and then, to raise if waiting is in vain."""
    deadline = time.monotonic() + seconds
    next_check = time.monotonic() + 1
    while not count_workers(client):
        if time.monotonic() > deadline:
            raise ClusterError(f"no worker joined the cluster at {client.scheduler.address} in {seconds:g} s")
        if check and time.monotonic() >= next_check:
            next_check = time.monotonic() + POLL_SECONDS
            check()
        time.sleep(0.1)


def raise_first(problems: dict[str, str], advice: str) -> None:
    """Raise for the first process that has a problem, if any has."""
    if problems:
        first = min(problems)
        more = f" (as do {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise ClusterError(f"{first} {problems[first]}{more}; {advice}")


def check_installation(client: Any) -> None:
    """The workers and the scheduler, which also loads tasks, must have this version of tnd."""

    def installed() -> str | None:  # nested, so that it travels by value to processes that lack tnd
        try:
            return str(import_module("tnd").__version__)
        except (ImportError, AttributeError):
            return None

    found = {f"the worker {address}": answer for address, answer in client.run(installed).items()}
    found["the scheduler"] = client.run_on_scheduler(installed)
    own = version("tnd")
    problems = {
        who: f"has tnd {answer}" if answer else "lacks tnd" for who, answer in found.items() if answer != own
    }
    raise_first(problems, f"install tnd {own} there, as it is here")
