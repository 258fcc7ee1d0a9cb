"""Keeps two runs from writing to one output, on any storage and without file locks.

A run writes its own lease file and then reads all the others, so of two runs at least one sees the other.
"""

import random
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from tnd.errors import InputError, TndError
from tnd.storage.files.heartbeat import heartbeat, heartbeat_record, is_alive, lease_seconds
from tnd.storage.files.locations import Location, children, read_json, remove, write_json
from tnd.storage.files.retries import best_effort

#: Runs that start together step back this often before they give up.
_TRIES = 4
#: So many that a few lost heartbeats do not cost a lease.
_BEATS_PER_LEASE = 10
#: No clock is taken to be off by more than this.
_CLOCK_SKEW_SECONDS = 600

_held: ContextVar[tuple[Location, ...]] = ContextVar("leases", default=())
#: Leases of this process that it could not remove, as when the server was down.
_abandoned: set[Location] = set()


@contextmanager
def hold(folder: Location, output: object) -> Iterator[Location]:
    """Hold `output` while inside this block, by a lease in `folder`. A dead run's lease is removed."""
    own = folder / f"{uuid.uuid4().hex}.json"

    def renew() -> None:
        if own.exists():
            write_json(own, heartbeat_record())

    token = _held.set((*_held.get(), own))
    try:
        _acquire(own, output)
        with heartbeat(renew, lease_seconds() / _BEATS_PER_LEASE):
            yield own
    finally:
        _held.reset(token)
        _abandoned.add(own)
        with best_effort():
            remove(own)
            _abandoned.discard(own)
            folder.rmdir()


def is_held() -> bool:
    return bool(_held.get())


def confirm() -> None:
    """Raise if another run took over while this one was suspended or cut off."""
    if not all(lease.exists() for lease in _held.get()):
        raise TndError("another run has taken over this output, so this one stops")


def _acquire(own: Location, output: object) -> None:
    for attempt in range(_TRIES):
        if holder := _holder(own):
            break
        with suppress(FileNotFoundError):  # the last holder may be removing the folder
            write_json(own, heartbeat_record())
            if (holder := _holder(own)) is None:
                return
        remove(own)  # two began at once; both step back, each for a random time
        time.sleep(random.uniform(0, 0.1 * 2**attempt))
    who = f" (process {holder['pid']} on {holder['host']})" if holder else ""
    raise InputError(f"{output} is in use by another run{who}; wait for it, or choose another output")


def _holder(own: Location) -> dict[str, Any] | None:
    for lease in children(own.parent):
        if lease != own and lease.suffix == ".json":
            record = read_json(lease)
            if "heard" in record and _is_live(lease, record):
                return record
            remove(lease)
    return None


def _is_live(lease: Location, record: dict[str, Any]) -> bool:
    """A holder on another machine counts as alive if it renews its lease before that runs out."""
    if lease in _abandoned or time.time() - record["heard"] > _CLOCK_SKEW_SECONDS:
        return False
    if (alive := is_alive(record)) is not None:
        return alive
    deadline = time.monotonic() + lease_seconds()
    while time.monotonic() < deadline:
        time.sleep(lease_seconds() / (3 * _BEATS_PER_LEASE))
        if (latest := read_json(lease)) != record:
            return bool(latest)
    return False
