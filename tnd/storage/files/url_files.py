"""Single files at a URL, read by ranges of bytes and never as a whole."""

import io
from importlib.util import find_spec
from typing import Any

from tnd.errors import InputError, install_command
from tnd.storage.arrays.readable import RUN_BYTES
from tnd.storage.files.urls import Url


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
        if stop <= self._position:
            return 0
        if self._position < RUN_BYTES and len(buffer) <= RUN_BYTES:
            content = self._url.beginning(min(RUN_BYTES, self._size))[self._position : stop]
        else:
            content = self._url.read_bytes(self._position, stop)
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
        raise InputError(f"{url} is NetCDF at a URL, which needs: {install_command('netcdf')}")
    file = UrlFile(url)
    if file.peek(3)[:3] == b"CDF":
        raise InputError(f"{url} is NetCDF-3, which is read only from a file system; download it first")
    return file, "h5netcdf"
