"""Keeps two runs from writing to one output, on any storage and without file locks.

A run leaves a note of its own and then reads all the others, so of two runs at least one sees the other.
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

_TRIES = 4
_BEATS_A_LEASE = 10
#: No clock is taken to be off by more than this.
_CLOCK_SKEW_SECONDS = 600

_held: ContextVar[tuple[Location, ...]] = ContextVar("leases", default=())
#: Notes of this process that it could not remove, as when the server was down.
_given_up: set[Location] = set()


@contextmanager
def hold(folder: Location, output: object) -> Iterator[Location]:
    """Hold `output` while inside this block, by a note in `folder`. A dead run's note is removed."""
    own = folder / f"{uuid.uuid4().hex}.json"

    def renew() -> None:
        if own.exists():
            write_json(own, heartbeat_record())

    token = _held.set((*_held.get(), own))
    try:
        _take(own, output)
        with heartbeat(renew, lease_seconds() / _BEATS_A_LEASE):
            yield own
    finally:
        _held.reset(token)
        _given_up.add(own)
        with best_effort():
            remove(own)
            _given_up.discard(own)
            folder.rmdir()


def confirm() -> None:
    """Raise if another run took over while this one was suspended or cut off."""
    if not all(note.exists() for note in _held.get()):
        raise TndError("another run has taken over this output, so this one stops")


def _take(own: Location, output: object) -> None:
    for attempt in range(_TRIES):
        holder = _holder(own)
        if holder is None:
            with suppress(FileNotFoundError):  # the last holder may be removing the folder
                write_json(own, heartbeat_record())
                if (holder := _holder(own)) is None:
                    return
            remove(own)  # two began at once; both step back, each for its own while
            time.sleep(random.uniform(0, 0.1 * 2**attempt))
        else:
            break
    who = f" (process {holder['pid']} on {holder['host']})" if holder else ""
    raise InputError(f"{output} is in use by another run{who}; wait for it, or choose another output")


def _holder(own: Location) -> dict[str, Any] | None:
    for place in children(own.parent):
        if place != own and place.suffix == ".json":
            note = read_json(place)
            if "heard" in note and _lives(place, note):
                return note
            remove(place)
    return None


def _lives(place: Location, note: dict[str, Any]) -> bool:
    if place in _given_up or time.time() - note["heard"] > _CLOCK_SKEW_SECONDS:
        return False
    if (alive := is_alive(note)) is not None:
        return alive
    deadline = time.monotonic() + lease_seconds()
    while time.monotonic() < deadline:
        time.sleep(lease_seconds() / (3 * _BEATS_A_LEASE))
        if (latest := read_json(place)) != note:
            return bool(latest)
    return False
