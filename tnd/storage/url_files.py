"""Single files at a URL, read by ranges of bytes and never as a whole."""

import io
import math
from importlib.util import find_spec
from typing import Any

import numpy as np

from tnd.errors import InputError
from tnd.kernels.boxes import Box, extent
from tnd.storage.file_arrays import read_npy_header
from tnd.storage.readable import BLOCK_BYTES, RUN_BYTES, Readable, contiguous_unit
from tnd.storage.urls import Url


class _Ranges(io.RawIOBase):
    def __init__(self, url: Url) -> None:
        self._url, self._size, self._position = url, url.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        content = self._url.read_bytes(self._position, stop) if stop > self._position else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


class UrlFile(io.BufferedReader):
    """Unlike fsspec's own files, it retries each request, and is pickled as its URL alone."""

    def __init__(self, url: Url) -> None:
        super().__init__(_Ranges(url), RUN_BYTES)
        self.url = url

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.url,)


def netcdf_at(url: Url) -> tuple[Any, str]:
    """What xarray opens it from, and with which engine. The netCDF4 library reads only file systems."""
    if not (find_spec("h5netcdf") and find_spec("h5py")):
        raise InputError(f"{url} is no zarr store, and NetCDF at a URL needs: pip install 'tnd[netcdf]'")
    file = UrlFile(url)
    if file.peek(3)[:3] == b"CDF":
        raise InputError(f"{url} is NetCDF-3, which is read only from a file system; download it first")
    return file, "h5netcdf"


class UrlNpyArray(Readable):
    def __init__(self, url: Url) -> None:
        with UrlFile(url) as file:
            self.shape, fortran, self._stored = read_npy_header(file)
            self._start = file.tell()
            if file.seek(0, io.SEEK_END) < self._start + math.prod(self.shape) * self._stored.itemsize:
                raise ValueError("the file is cut short")
        self._url, self.path, self.dtype = url, str(url), self._stored.newbyteorder("=")
        self._flip = slice(None, None, -1 if fortran else 1)
        self.units = (contiguous_unit(self.shape, self.dtype, fortran),)

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(extent(box), self.dtype)
        self._fill(
            out.transpose(range(self.ndim)[self._flip]), box[self._flip], self.shape[self._flip], self._start
        )
        return out

    def _fill(self, out: np.ndarray, box: Box, shape: tuple[int, ...], start: int) -> None:
        """Whole rows in a request where they are short; otherwise the wanted part of each."""
        row = math.prod(shape[1:]) * self._stored.itemsize
        if row > RUN_BYTES and extent(box[1:]) != shape[1:]:
            for number, index in enumerate(range(box[0].start, box[0].stop)):
                self._fill(out[number], box[1:], shape[1:], start + index * row)
            return
        step = max(1, BLOCK_BYTES // 4 // row)
        for number, index in enumerate(range(box[0].start, box[0].stop, step)):
            content = self._url.read_bytes(start + index * row, start + min(index + step, box[0].stop) * row)
            rows = np.frombuffer(content, self._stored).reshape(-1, *shape[1:])
            out[number * step : (number + 1) * step] = rows[(slice(None), *box[1:])]
