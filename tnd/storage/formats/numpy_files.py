"""NumPy's .npy files and .npz archives. Nothing is unpickled."""

import math
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from tokenize import TokenError

import numpy as np
import xarray as xr

from tnd.errors import as_input_error
from tnd.storage.arrays import file_arrays
from tnd.storage.arrays.file_arrays import NpyArray, NpyHeader, UnpackedArray, WholeArray, read_npy_header
from tnd.storage.arrays.labelled import check_values, default_dims, labelled, only_array, require_no_variable
from tnd.storage.arrays.readable import Readable
from tnd.storage.files.locations import Location

#: NumPy parses a header as Python.
_BAD_HEADER = (ValueError, EOFError, TypeError, SyntaxError, TokenError)


@contextmanager
def _opened(path: Location) -> Iterator[zipfile.ZipFile]:
    errors = (zipfile.BadZipFile, zlib.error, OSError, RuntimeError, struct.error, *_BAD_HEADER)
    with as_input_error(f"cannot read {path} as .npz", *errors), path.open("rb") as file:
        yield zipfile.ZipFile(file)


def _load(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def _load_from(path: Location, name: str) -> np.ndarray:
    with _opened(path) as archive:
        return _load(archive, name)


def _values(path: Location, archive: zipfile.ZipFile, name: str, header: NpyHeader) -> Readable:
    entry = archive.getinfo(f"{name}.npy")
    if entry.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            file.seek(entry.header_offset + 26)  # the lengths of the entry's name and of its extra field
            skipped = sum(struct.unpack("<HH", file.read(4)))
            return NpyArray(path, file.tell() + skipped)
    if math.prod(header.shape) * header.dtype.itemsize <= file_arrays.LARGEST_WHOLE:
        return WholeArray(path, partial(_load_from, path, name), header.shape, header.dtype)
    with archive.open(entry) as member:
        return UnpackedArray(path, lambda copy: shutil.copyfileobj(member, copy, 2**20))


def open_npy(path: Location, variable: str | None) -> xr.DataArray:
    require_no_variable(variable, path)
    with as_input_error(f"cannot read {path} as an array of numbers", OSError, *_BAD_HEADER):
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
