"""Keeps the chunks of an ingest beside its output, so that one that was interrupted can go on.

They are filed under a digest of the source's state and of how it is read, so no other ingest finds them.
zarr writes each chunk under another name first, so one that is there is whole.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import cast

import numpy as np
import zarr

from tnd.errors import InputError, TndError
from tnd.kernels.boxes import Shape
from tnd.storage.arrays.chunks.array import chunk_grid
from tnd.storage.arrays.readable import Readable
from tnd.storage.files import changes
from tnd.storage.files.locations import Location, children, copy_files, files_under, remove, stamp
from tnd.storage.files.url_store import zarr_store
from tnd.storage.files.urls import Url
from tnd.storage.output import saved

_CHUNK = re.compile(r"c(/\d+)+")


def resume_key(source: object, chunk: Shape) -> str | None:
    """What an ingest's chunks are filed under, if it reads straight from files whose changes can be seen."""
    if not isinstance(source, Readable) or source.provenance is None:
        return None
    states = [stamp(place) for each in source.stamps for place in each.places]
    changes.check(source.stamps)
    if not all(state.is_known for state in states):
        return None
    described = (
        version("tnd"),
        source.provenance,
        source.paths,
        states,
        source.shape,
        source.dtype.str,
        chunk,
    )
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def _sizes(folder: Location) -> dict[str, int]:
    if isinstance(folder, Url):
        return {name: status.st_size for name, status in folder.files().items()}
    return {name: file.stat().st_size for name, file in files_under(folder).items()}


@dataclass(frozen=True)
class Unfinished:
    """The chunks that an ingest has written so far."""

    #: A zarr array.
    store: Location
    #: For each of its chunks, whether an earlier run wrote it.
    written: np.ndarray

    def hand_over(self, array: Location) -> None:
        """Give all chunks to an empty zarr array of the same layout."""
        names = [name for name in _sizes(self.store) if _CHUNK.fullmatch(name)]
        if len(names) != self.written.size:
            raise TndError(f"chunks were removed from {self.store} meanwhile; ingest again")
        if isinstance(array, Url):
            copy_files(self.store, array, names)
        else:
            (cast(Path, self.store) / "c").rename(array / "c")


@contextmanager
def unfinished(output: Location, key: str, source: Readable, chunk: Shape) -> Iterator[Unfinished]:
    """The working store of an ingest that holds the lease on `output`.

    It stays after an interruption, unless bad input is the cause.
    """
    folder = output.with_name(f"{output.name}.unfinished")
    store = folder / key
    if folder.is_file():
        advice = "move it, or choose another output"
        raise InputError(f"{folder} is in the way of ingest's working folder; {advice}")
    for other in children(folder):
        if other != store and re.fullmatch("[0-9a-f]{32}", other.name):
            remove(other)
    try:
        yield Unfinished(store, _prepare(store, source, chunk))
    except InputError:
        _discard(store)
        raise
    _discard(store)


def _discard(store: Location) -> None:
    remove(store)
    with suppress(OSError):
        store.parent.rmdir()


def _prepare(store: Location, source: Readable, chunk: Shape) -> np.ndarray:
    written = np.zeros(chunk_grid(source.shape, chunk), bool)
    for name, size in _sizes(store).items():
        if size and _CHUNK.fullmatch(name):  # a power cut can leave an empty file
            written[tuple(map(int, name.split("/")[1:]))] = True
        else:
            remove(store / name)
    zarr.create_array(
        zarr_store(store), shape=source.shape, dtype=source.dtype, chunks=chunk, compressors=saved.COMPRESSORS
    )
    return written
