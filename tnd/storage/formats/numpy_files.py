"""NumPy's .npy files and .npz archives. Nothing is unpickled."""

import math
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xarray as xr

from tnd.errors import as_input_error
from tnd.kernels.boxes import Box
from tnd.storage.arrays.file_arrays import NpyArray, NpyHeader, read_npy_header
from tnd.storage.arrays.labelled import check_values, default_dims, labelled, only_array, require_no_variable
from tnd.storage.arrays.readable import Readable, native
from tnd.storage.files.locations import Location
from tnd.storage.files.scratch import Scratch

#: A compressed array can only be read from its start. Up to this size, it is one chunk.
_LARGEST_WHOLE = 16 * 2**20


@contextmanager
def _opened(path: Location) -> Iterator[zipfile.ZipFile]:
    errors = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError)
    with as_input_error(f"cannot read {path} as .npz", *errors), path.open("rb") as file:
        yield zipfile.ZipFile(file)


def _load(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


class _SmallMember(Readable):
    def __init__(self, path: Location, name: str, header: NpyHeader) -> None:
        self._file, self._name, self.path = path, name, str(path)
        self.shape, self.dtype, self.units = header.shape, native(header.dtype), (header.shape,)

    def read(self, box: Box) -> np.ndarray:
        with _opened(self._file) as archive:
            return np.ascontiguousarray(_load(archive, self._name)[box], self.dtype)


class _InflatedMember(NpyArray):
    def __init__(self, path: Location, archive: zipfile.ZipFile, name: str) -> None:
        self._scratch = Scratch(path)
        with archive.open(f"{name}.npy") as member, (self._scratch / "values.npy").open("wb") as copy:
            shutil.copyfileobj(member, copy, 2**20)
        super().__init__(path)

    def _file(self) -> Path:
        return self._scratch / "values.npy"


def _values(path: Location, archive: zipfile.ZipFile, name: str, header: NpyHeader) -> Readable:
    entry = archive.getinfo(f"{name}.npy")
    if entry.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            file.seek(entry.header_offset + 26)  # the lengths of the entry's name and of its extra field
            skipped = sum(struct.unpack("<HH", file.read(4)))
            return NpyArray(path, file.tell() + skipped)
    if math.prod(header.shape) * header.dtype.itemsize <= _LARGEST_WHOLE:
        return _SmallMember(path, name, header)
    return _InflatedMember(path, archive, name)


def open_npy(path: Location, variable: str | None) -> xr.DataArray:
    require_no_variable(variable, path)
    with as_input_error(f"cannot read {path} as an array of numbers", OSError, ValueError, EOFError):
        stored = NpyArray(path)
    return labelled(stored, default_dims(stored.ndim))


def open_npz(path: Location, variable: str | None, dims: Sequence[str] | None) -> xr.DataArray:
    """A 1-D array with the name of one of `dims` is its coordinate."""
    with _opened(path) as archive:
        headers = {}
        for entry in archive.namelist():
            if entry.endswith(".npy"):
                with archive.open(entry) as member:
                    headers[entry.removesuffix(".npy")] = read_npy_header(member)
        name = only_array({key: len(header.shape) for key, header in headers.items()}, variable, path)
        header = headers[name]
        names = dims if dims and len(dims) == len(header.shape) else default_dims(len(header.shape))
        check_values(header.shape, header.dtype, names, f"{name} in {path}")
        along = [dim for dim in names if dim != name and dim in headers and len(headers[dim].shape) == 1]
        raw = xr.Dataset({dim: (dim, _load(archive, dim)) for dim in along})
        return labelled(_values(path, archive, name, header), names, name, raw=raw)
