"""Reads boxes of arrays that have no chunks of their own: raw values in a file, and xarray's variables."""

import io
import math
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import xarray as xr

from tnd.errors import InputError, TndError, as_input_error
from tnd.kernels.boxes import Box, Shape, extent, split, whole, within
from tnd.storage.arrays import readable
from tnd.storage.arrays.chunks.fetching import REQUEST_BYTES, ByteRange, fetch
from tnd.storage.arrays.readable import FillingReadable, Readable, contiguous_unit, copy_into, native
from tnd.storage.files.locations import Location, locate
from tnd.storage.files.scratch import Scratch
from tnd.storage.files.url_store import UrlStore
from tnd.storage.files.urls import Url

#: An array that can only be read from its start is one chunk up to this size, and otherwise unpacked to disk.
LARGEST_WHOLE = 16 * 2**20


class NpyHeader(NamedTuple):
    shape: Shape
    fortran: bool
    dtype: np.dtype


def read_npy_header(file: IO[bytes]) -> NpyHeader:
    first = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    return NpyHeader(*read(file))


class RawArray(FillingReadable):
    """Values that lie one after the other in a file, from the byte `start` on."""

    def __init__(self, file: Location, start: int, header: NpyHeader) -> None:
        self._location, self.path = file, str(file)
        self._start = start
        self._header = header
        self.shape, self.dtype = header.shape, native(header.dtype)
        self.units = (contiguous_unit(self.shape, self.dtype, header.fortran),)
        if isinstance(file, Url):  # each run costs a request
            self.units = (contiguous_unit(self.shape, self.dtype, header.fortran, REQUEST_BYTES), *self.units)

    def _file(self) -> Location:
        return self._location

    def read_into(self, box: Box, out: np.ndarray) -> None:
        file = self._file()
        shape, fortran, dtype = self._header
        if fortran:
            box, out, shape = box[::-1], out.T, shape[::-1]
        problem = f"cannot read {self.path}, which may have changed meanwhile"
        with as_input_error(problem, OSError, ValueError, EOFError):
            if isinstance(file, Path):
                # Mapped anew for each read: pages of a lasting map would count as the worker's memory.
                copy_into(out, np.asarray(np.memmap(file, dtype, "r", self._start, shape))[box])
            else:
                self._request(file, box, out, shape)

    def _request(self, url: Url, box: Box, out: np.ndarray, shape: Shape) -> None:
        """Read from a server, in runs that span the last modes, where those are short or wanted whole."""
        dtype = self._header.dtype
        sizes = [math.prod(shape[mode + 1 :]) * dtype.itemsize for mode in range(self.ndim)]
        mode = next(mode for mode, size in enumerate(sizes) if size <= readable.RUN_BYTES)
        step = (*[1] * mode, 4 * readable.RUN_BYTES // sizes[mode], *shape[mode + 1 :])
        parts = list(split(box, step))
        ranges = []
        for part in parts:
            offset = sum(part[m].start * sizes[m] for m in range(mode + 1))
            ranges.append(ByteRange(url.name, self._start + offset, extent(part)[mode] * sizes[mode]))
        with closing(fetch(UrlStore(url.parent, read_only=True), ranges, len(ranges))) as streams:
            for part, stream in zip(parts, streams, strict=True):
                if stream is None:
                    raise EOFError("it is gone")
                leading = extent(part)[: mode + 1]
                rows = np.frombuffer(stream.read(), dtype).reshape(leading + shape[mode + 1 :])
                copy_into(out[within(part, box)], rows[whole(leading) + box[mode + 1 :]])


class NpyArray(RawArray):
    """A .npy file, or one that begins at `start` in an archive."""

    def __init__(self, path: Location | str, start: int = 0) -> None:
        self._location = locate(path)
        with self._file().open("rb") as file:
            file.seek(start)
            header = read_npy_header(file)
            start = file.tell()
            if header.dtype.hasobject:
                raise ValueError("it holds pickled objects")
            if file.seek(0, io.SEEK_END) < start + math.prod(header.shape) * header.dtype.itemsize:
                raise ValueError("it is cut short")
        super().__init__(self._location, start, header)


class WholeArray(Readable):
    """A small array that is loaded anew for each read, so that many of them take no memory."""

    def __init__(self, path: Location, load: Callable[[], np.ndarray], shape: Shape, dtype: np.dtype) -> None:
        self.path, self._load = str(path), load
        self.shape, self.dtype, self.units = shape, native(dtype), (shape,)

    def read(self, box: Box) -> np.ndarray:
        return np.ascontiguousarray(self._load()[box], self.dtype)


class UnpackedArray(NpyArray):
    """The temporary .npy file that `write` makes of an array in `path`."""

    def __init__(self, path: Location, write: Callable[[IO[bytes]], object]) -> None:
        self._scratch = Scratch(path)
        with self._file().open("wb") as copy:
            write(copy)
        super().__init__(path)

    def _file(self) -> Path:
        return self._scratch / "values.npy"


def loaded_whole(path: Location, load: Callable[[], np.ndarray]) -> Readable:
    """An array that its library can only load whole. It is not kept in memory."""
    values = load()
    if values.nbytes <= LARGEST_WHOLE:
        return WholeArray(path, load, values.shape, values.dtype)
    return UnpackedArray(path, lambda copy: np.save(copy, values, allow_pickle=False))


class VariableArray(Readable):
    """A variable that xarray indexes lazily, as it does for NetCDF files."""

    def __init__(self, variable: xr.Variable, path: str | None) -> None:
        self.variable, self.path = variable, path
        self.shape, self.dtype = variable.shape, native(variable.dtype)
        if chunks := variable.encoding.get("preferred_chunks"):
            self.units = (tuple(int(np.max(chunks.get(dim, 1))) for dim in variable.dims),)
        else:
            self.units = (contiguous_unit(self.shape, self.dtype),)

    def read(self, box: Box) -> np.ndarray:
        try:
            return np.asarray(self.variable[box].values, self.dtype)
        except (TndError, MemoryError):
            raise
        except Exception as error:  # each engine has its own
            raise InputError(f"cannot read {self.path or 'the tensor'}: {error}") from error
