"""Gets the stored bytes of chunks. Requests to a server overlap, and neighbouring ranges share one."""

import asyncio
import io
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import LocalStore

from tnd.storage.files.retries import StorageError
from tnd.storage.files.urls import CONNECTIONS

#: Ranges this close are fetched together, up to a request of the second size.
_GAP_BYTES, REQUEST_BYTES = 2**16, 2**22

Streams = Generator[BinaryIO | None, None, None]


class ByteRange(NamedTuple):
    """A whole file of a store, or a range of one. A negative `start` counts from the end."""

    key: str
    start: int = 0
    size: int | None = None


def is_local(store: Store) -> bool:
    return type(store) is LocalStore


def fetch(store: Store, places: Sequence[ByteRange], at_once: int = CONNECTIONS) -> Streams:
    """The bytes at each place, or None where there is no file. For a range inside one, that is an error.

    `at_once` bounds how many places are requested ahead. A stream lasts until the next is taken.
    """
    return _from_files(store, places) if is_local(store) else _from_server(store, places, at_once)


def _from_files(store: Any, places: Sequence[ByteRange]) -> Streams:
    root = str(store.root)
    for key, wanted in groupby(places, lambda place: place.key):
        try:
            file = open(f"{root}/{key}", "rb")  # noqa: PTH123, SIM115 (a Path costs as much as a small read)
        except FileNotFoundError:
            yield from (_part(None, place, 0) for place in wanted)
            continue
        with file:
            for place in wanted:
                if place.size is None:
                    yield file
                    continue
                end = file.seek(0, io.SEEK_END)
                start = file.seek(place.start if place.start >= 0 else max(0, end + place.start))
                yield _part(file.read(max(0, min(place.size, end - start))), place, 0)


def _part(content: bytes | memoryview | None, place: ByteRange, at: int) -> BinaryIO | None:
    if content is None and place.start > 0:
        raise EOFError(f"{place.key} is missing")
    if content is None or place.size is None:
        return None if content is None else io.BytesIO(content)
    if len(content) < at + place.size:
        raise EOFError(f"{place.key} is cut short")
    return io.BytesIO(content[at : at + place.size])


def _neighbours(places: Iterable[ByteRange]) -> Iterator[list[ByteRange]]:
    group: list[ByteRange] = []
    for place in places:
        if group and not _continues(group, place):
            yield group
            group = []
        group.append(place)
    if group:
        yield group


def _continues(group: list[ByteRange], place: ByteRange) -> bool:
    last = group[-1]
    if place.key != last.key or place.size is None or last.size is None or last.start < 0:
        return False
    gap = place.start - last.start - last.size
    return 0 <= gap <= _GAP_BYTES and place.start + place.size - group[0].start <= REQUEST_BYTES


async def _request(store: Store, group: list[ByteRange]) -> memoryview | None:
    first, last = group[0], group[-1]
    wanted: Any = None
    if last.size is not None:
        end = last.start + last.size
        wanted = SuffixByteRequest(last.size) if first.start < 0 else RangeByteRequest(first.start, end)
    found = await store.get(first.key, default_buffer_prototype(), wanted)
    if found is not None and last.size is not None and len(found) > end - first.start:
        raise StorageError(f"the server of {store} cannot send a part of a file; download it first")
    return None if found is None else found.as_numpy_array().data


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


def _from_server(store: Store, places: Sequence[ByteRange], at_once: int) -> Streams:
    loop, groups = sync(_running_loop()), deque(_neighbours(places))
    pending: deque[tuple[list[ByteRange], Future[memoryview | None]]] = deque()
    ahead = 0
    try:
        while groups or pending:
            while groups and ahead < at_once and len(pending) < CONNECTIONS // 2:
                group = groups.popleft()
                pending.append((group, asyncio.run_coroutine_threadsafe(_request(store, group), loop)))
                ahead += len(group)
            group, answer = pending.popleft()
            content, ahead = answer.result(), ahead - len(group)
            yield from (_part(content, place, place.start - group[0].start) for place in group)
    finally:
        for _, answer in pending:
            answer.cancel()
