"""Reads plain HDF5 datasets past the library, which decodes and requests one chunk at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from zarr.storage import LocalStore

from tnd.errors import as_input_error, library
from tnd.kernels.boxes import Box, Shape
from tnd.storage.arrays.chunks.array import ChunkedArray, chunk_grid
from tnd.storage.arrays.chunks.decoding import Coding
from tnd.storage.arrays.chunks.fetching import ByteRange
from tnd.storage.arrays.file_arrays import NpyHeader, RawArray
from tnd.storage.arrays.readable import Readable
from tnd.storage.files.locations import Location
from tnd.storage.files.url_store import UrlStore

_DEFLATE, _SHUFFLE = 1, 2
_DAMAGE = (OSError, RuntimeError, LookupError, ValueError, TypeError, OverflowError)


@contextmanager
def opened(path: Location, cache_bytes: int = 0) -> Iterator[Any]:
    h5py = library("h5py", path)
    with as_input_error(f"cannot read {path} as HDF5", *_DAMAGE), ExitStack() as stack:
        source = path if isinstance(path, Path) else stack.enter_context(path.open("rb"))
        yield stack.enter_context(h5py.File(source, "r", rdcc_nbytes=cache_bytes))


def filters_of(dataset: Any) -> list[int]:
    settings = dataset.id.get_create_plist()
    return [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]


def unwritten_chunks(dataset: Any) -> int:
    return math.prod(chunk_grid(dataset.shape, dataset.chunks)) - dataset.id.get_num_chunks()


def is_partly_written(file: Any, name: str, shape: Shape) -> bool:
    dataset = file.get(name)
    return bool(getattr(dataset, "chunks", None) and (dataset.shape != shape or unwritten_chunks(dataset)))


def direct_reader(path: Location, file: Any, name: str, by_library: Readable) -> Readable:
    """What reads the dataset `name` directly, or `by_library` if only that can."""
    h5py = library("h5py", path)
    dataset = file.get(name)
    is_plain = (
        isinstance(dataset, h5py.Dataset)
        and dataset.id.fileno == file.id.fileno  # no link to another file
        and not file.userblock_size  # versions of HDF5 differ on whether offsets count it
        and dataset.shape == by_library.shape  # in NetCDF, a variable can be shorter than its dims
        and dataset.dtype.kind in "iuf"
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    )
    if not is_plain:
        return by_library
    if dataset.chunks:
        coding = _coding(dataset)
        return Hdf5Chunks(path, name, coding, dataset.fillvalue, by_library) if coding else by_library
    if dataset.id.get_storage_size() and not dataset.external and (start := dataset.id.get_offset()):
        return RawArray(path, start, NpyHeader(dataset.shape, False, dataset.dtype))
    return by_library


def _coding(dataset: Any) -> Coding | None:
    filters = filters_of(dataset)
    if not dataset.chunks or filters not in ([], [_DEFLATE], [_SHUFFLE, _DEFLATE]):
        return None
    # The newer index for one unlimited dim moves that dim to the front, and HDF5 lists chunks in that order.
    if dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None:
        return None
    codecs = {_SHUFFLE: {"id": "shuffle", "elementsize": dataset.dtype.itemsize}, _DEFLATE: {"id": "zlib"}}
    return Coding(dataset.chunks, dataset.dtype, tuple(range(dataset.ndim)), [codecs[f] for f in filters])


@lru_cache(maxsize=16)
def _listing(path: Location, name: str, version: object) -> tuple[Coding | None, np.ndarray]:
    """The coding, if all chunks share it, and each chunk's offset and size. An absent one has no size."""
    with opened(path) as file:
        dataset = file[name]
        if (coding := _coding(dataset)) is None:
            return None, np.zeros(0)
        listed = np.zeros((*chunk_grid(dataset.shape, coding.shape), 2), np.int64)
        nbytes = math.prod(coding.shape) * coding.dtype.itemsize

        def is_at_edge(index: Shape) -> bool:
            return bool(np.any(np.add(index, 1) * coding.shape > dataset.shape))

        def visit(chunk: Any) -> bool | None:
            index = tuple(start // size for start, size in zip(chunk.chunk_offset, coding.shape, strict=True))
            listed[index] = chunk.byte_offset, chunk.size
            # A writer may leave the chunks at the edges unfiltered, which only their size shows.
            is_raw = chunk.filter_mask or (coding.codecs and chunk.size == nbytes and is_at_edge(index))
            return True if is_raw else None  # a result ends the walk

        return None if dataset.id.chunk_iter(visit) else coding, listed


class Hdf5Chunks(ChunkedArray):
    """A dataset whose chunks are fetched by their offsets in the file."""

    def __init__(self, path: Location, name: str, coding: Coding, fill: Any, by_library: Readable) -> None:
        self._file, self._name, self.path = path, name, str(path)
        self._fill = fill
        self._by_library = by_library
        self.shape, self.dtype, self.units = by_library.shape, by_library.dtype, (coding.shape,)
        self.coding = coding
        folder: Any = path.parent
        self.store = (LocalStore if isinstance(path, Path) else UrlStore)(folder, read_only=True)

    def ranges(self, indices: Sequence[Shape]) -> Sequence[ByteRange | None] | None:
        status: Any = self._file.stat()
        version = status.st_size, status.st_ctime_ns if isinstance(self._file, Path) else status.version
        coding, listed = _listing(self._file, self._name, version)
        if coding != self.coding:
            return None
        found = listed[tuple(np.transpose(indices))].tolist()
        return [ByteRange(self._file.name, start, size) if size else None for start, size in found]

    def fill_value(self, index: Shape) -> Any:
        return self._fill

    def read_by_library(self, box: Box) -> np.ndarray:
        return self._by_library.read(box)

    def storage(self) -> dict[str, Any]:
        return self._by_library.storage()
