"""Keeps the chunks of an ingest beside its output, so that one that was interrupted can go on.

They are filed under a digest of the source's state and of how it is read, so no other ingest finds them.
zarr writes each chunk under another name first, so one that is there is whole.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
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
from tnd.storage.files.locations import Location, children, copy_files, files_under, locate, remove, stamp
from tnd.storage.files.url_store import zarr_store
from tnd.storage.files.urls import Url
from tnd.storage.output import leases, saved

_CHUNK = re.compile(r"c(/\d+)+")


def _state(source: Readable, before: Mapping[str, str | None]) -> dict[str, str | None]:
    state = {path: stamp(locate(path)).digest for path in source.paths}
    for path, now in state.items():
        if before.get(path) not in (None, now):
            raise InputError(f"{path} has changed since it was opened; ingest it again once it is complete")
    return state


def is_resumable(source: object) -> bool:
    """Whether it is read straight from files whose changes can be seen."""
    if not isinstance(source, Readable) or source.provenance is None:
        return False
    first = locate(source.paths[0])
    return isinstance(first, Path) or stamp(first) == stamp(first)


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
    source: Readable
    state: dict[str, str | None]

    def hand_over(self, array: Location) -> None:
        """Give all chunks to an empty zarr array of the same layout."""
        _state(self.source, self.state)
        names = [name for name in _sizes(self.store) if _CHUNK.fullmatch(name)]
        if len(names) != self.written.size:
            raise TndError(f"chunks were removed from {self.store} meanwhile; ingest again")
        if isinstance(array, Url):
            copy_files(self.store, array, names)
        else:
            (cast(Path, self.store) / "c").rename(array / "c")


@contextmanager
def unfinished(output: Location, source: Readable, chunk: Shape) -> Iterator[Unfinished]:
    """The working store of an ingest. It stays after an interruption, unless bad input is the cause."""
    assert source.provenance is not None
    state = _state(source, source.provenance.files)
    described = (version("tnd"), source.provenance, state, source.shape, source.dtype.str, chunk)
    folder = output.with_name(f"{output.name}.unfinished")
    store = folder / hashlib.sha256(repr(described).encode()).hexdigest()[:32]
    if folder.is_file():
        advice = "move it, or choose another output"
        raise InputError(f"{folder} is in the way of ingest's working folder; {advice}")
    with leases.hold(output.with_name(f".{folder.name}.claims"), output):
        for other in children(folder):
            if other != store and re.fullmatch("[0-9a-f]{32}", other.name):
                remove(other)
        try:
            yield Unfinished(store, _prepare(store, source, chunk), source, state)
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
