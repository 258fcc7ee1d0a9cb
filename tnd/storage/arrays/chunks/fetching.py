"""Gets the stored bytes of chunks. Requests to a server overlap, and neighbouring ranges share one."""

import asyncio
import io
import os
from collections import deque
from collections.abc import Coroutine, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any, BinaryIO, NamedTuple

import zarr
from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.storage import LocalStore, MemoryStore, WrapperStore

from tnd.storage.files.retries import StorageError
from tnd.storage.files.urls import CONNECTIONS

#: Ranges this close share a request, since the bytes between them cost less than a round trip.
_MERGE_DISTANCE = 2**16
#: Larger requests gain little, and leave too few to overlap.
REQUEST_BYTES = 2**22

Streams = Generator[BinaryIO | None, None, None]


class ByteRange(NamedTuple):
    """A whole file of a store, or a range of one. A negative `start` counts from the end."""

    key: str
    start: int = 0
    size: int | None = None


def is_local(store: Store) -> bool:
    return type(store) is LocalStore


def fetch(store: Store, ranges: Sequence[ByteRange], at_once: int = CONNECTIONS) -> Streams:
    """The bytes of each range. An absent file gives None, or an error where a range starts inside it.

    `at_once` bounds how many ranges are requested ahead. A stream lasts until the next is taken.
    """
    return _from_files(store, ranges) if is_local(store) else _from_server(store, ranges, at_once)


def _from_files(store: Any, ranges: Sequence[ByteRange]) -> Streams:
    root = str(store.root)
    for key, wanted in groupby(ranges, lambda span: span.key):
        try:
            file = open(f"{root}/{key}", "rb")  # noqa: PTH123, SIM115 (a Path costs as much as a small read)
        except FileNotFoundError:
            yield from (_part(None, span, 0) for span in wanted)
            continue
        with file:
            for span in wanted:
                if span.size is None:
                    yield file
                    continue
                end = file.seek(0, io.SEEK_END)
                start = file.seek(span.start if span.start >= 0 else max(0, end + span.start))
                yield _part(file.read(max(0, min(span.size, end - start))), span, 0)


def _part(content: bytes | memoryview | None, span: ByteRange, at: int) -> BinaryIO | None:
    if content is None and span.start > 0:
        raise EOFError(f"{span.key} is missing")
    if content is None or span.size is None:
        return None if content is None else io.BytesIO(content)
    if len(content) < at + span.size:
        raise EOFError(f"{span.key} is cut short")
    return io.BytesIO(content[at : at + span.size])


def _continues(group: list[ByteRange], span: ByteRange) -> bool:
    last = group[-1]
    if span.key != last.key or span.size is None or last.size is None or last.start < 0:
        return False
    distance = span.start - last.start - last.size
    return 0 <= distance <= _MERGE_DISTANCE and span.start + span.size - group[0].start <= REQUEST_BYTES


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


@cache
def _zarr_loop(pid: int) -> asyncio.AbstractEventLoop:
    """zarr has one event loop in each process, and shows it only to the stores that it calls."""
    loops = []

    class Probe(WrapperStore[MemoryStore]):
        async def get(self, *arguments: Any, **options: Any) -> None:
            loops.append(asyncio.get_running_loop())

    with suppress(FileNotFoundError):
        zarr.open_array(Probe(MemoryStore(read_only=True)), mode="r", zarr_format=3)
    return loops[0]


def submit(request: Coroutine[Any, Any, Any]) -> Future[Any]:
    """Start a request to a store. It runs on zarr's loop, to which the store's connections are tied."""
    return asyncio.run_coroutine_threadsafe(request, _zarr_loop(os.getpid()))


def _from_server(store: Store, ranges: Sequence[ByteRange], at_once: int) -> Streams:
    groups: deque[list[ByteRange]] = deque()  # neighbouring ranges, which share a request
    for span in ranges:
        if not (groups and _continues(groups[-1], span)):
            groups.append([])
        groups[-1].append(span)
    pending: deque[tuple[list[ByteRange], Future[memoryview | None]]] = deque()
    ahead = 0
    try:
        while groups or pending:
            while groups and ahead < at_once and len(pending) < CONNECTIONS // 2:
                group = groups.popleft()
                pending.append((group, submit(_request(store, group))))
                ahead += len(group)
            group, answer = pending.popleft()
            content = answer.result()
            ahead -= len(group)
            yield from (_part(content, span, span.start - group[0].start) for span in group)
    finally:
        for _, answer in pending:
            answer.cancel()
