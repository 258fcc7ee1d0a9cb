"""Datasets in HDF5 files, with their dimension scales as coordinates."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from tnd.errors import InputError, library
from tnd.kernels.boxes import Box, extent
from tnd.options.data import RangeReading
from tnd.storage.arrays.labelled import default_dims, labelled, only_array
from tnd.storage.arrays.readable import Readable, contiguous_unit, native
from tnd.storage.files.locations import Location
from tnd.storage.formats.cf.packing import marks_missing, unpack
from tnd.storage.formats.hdf5_file import direct_reader, filters_of, opened, unwritten_chunks

_FIRST_PLUGIN = 256  # filters with lower numbers are HDF5's own
_LZF = 32000  # the one further filter that h5py brings along
_BOOKKEEPING = {"CLASS", "NAME", "REFERENCE_LIST", "DIMENSION_LIST", "DIMENSION_LABELS"}


def is_netcdf(path: Location) -> bool:
    with opened(path) as file:
        return "_NCProperties" in file.attrs


class Hdf5Array(Readable):
    """A dataset that h5py reads."""

    def __init__(self, path: Location, name: str, dataset: Any) -> None:
        self._file, self._name, self.path = path, name, str(path)
        self.shape, self.dtype, self._chunks = dataset.shape, native(dataset.dtype), dataset.chunks
        self.units = (self._chunks or contiguous_unit(self.shape, self.dtype),)
        linked = _linked_files(dataset) if isinstance(path, Path) else []
        self.paths = tuple(dict.fromkeys([str(path), *linked]))
        self._needs_plugin = any(code >= _FIRST_PLUGIN and code != _LZF for code in filters_of(dataset))
        if self._needs_plugin:
            library("hdf5plugin", path)

    def read(self, box: Box) -> np.ndarray:
        if self._needs_plugin:
            library("hdf5plugin", self.path)
        out = np.empty(extent(box), self.dtype)
        # Without room for one chunk, HDF5 reads an uncompressed one row by row.
        with opened(self._file, math.prod(self.units[0]) * self.dtype.itemsize) as file:
            file[self._name].read_direct(out, box)
        return out

    def storage(self) -> dict[str, Any]:
        if not self._chunks:
            return {}
        with opened(self._file) as file:
            return {"chunks": self._chunks, "absent_chunks": unwritten_chunks(file[self._name])}


def _linked_files(dataset: Any) -> list[str]:
    """The files that hold the values. HDF5 would read a virtual dataset's lost ones as its fill value."""
    home = Path(dataset.file.filename)
    names = {source.file_name for source in dataset.virtual_sources()} if dataset.is_virtual else set()
    files = [home.parent / name for name in sorted(names - {"."})]
    for file in files:
        if not file.exists():
            raise InputError(f"{dataset.name} in {home} takes values from {file}, which does not exist")
    return [str(file) for file in (home, *files)]


def _attributes(dataset: Any) -> dict[str, Any]:
    attrs = {}
    for key in dataset.attrs.keys() - _BOOKKEEPING:
        with suppress(OSError, TypeError):  # a type that NumPy has no match for
            value = np.asarray(dataset.attrs[key])
            if value.dtype.kind in "biufcSU":
                value = np.char.decode(value, errors="replace") if value.dtype.kind == "S" else value
                attrs[key] = value.reshape(())[()] if value.size == 1 else value
    return dict(sorted(attrs.items()))


def _labels(dataset: Any) -> tuple[list[str], xr.Dataset]:
    dims, coordinates = [], {}
    for axis, size, default in zip(dataset.dims, dataset.shape, default_dims(dataset.ndim), strict=True):
        scale = next((scale for scale in axis.values() if scale.shape == (size,)), None)
        dims.append(axis.label or (default if scale is None else scale.name.rpartition("/")[2]))
        # NetCDF leaves such a stand-in for a dim without a coordinate.
        if scale is not None and "not a netCDF variable" not in str(scale.attrs.get("NAME")):
            values = scale.asstr(errors="replace")[()] if scale.dtype.kind in "OS" else scale[()]
            coordinates[dims[-1]] = xr.Variable(dims[-1], values, _attributes(scale))
    return dims, xr.Dataset(coordinates)


def open_hdf5(path: Location, variable: str | None, reading: RangeReading) -> xr.DataArray:
    dataset_type = library("h5py", path).Dataset
    orders: dict[str, int] = {}

    def visit(name: str, item: Any) -> None:
        if isinstance(item, dataset_type) and item.dtype.kind in "biufc":
            orders[name] = item.ndim

    with opened(path) as file:
        name = variable and variable.strip("/")
        if not (name and isinstance(file.get(name), dataset_type)):
            file.visititems(visit)
            name = only_array(orders, name, path)
        dataset = file[name]
        if not dataset.shape:
            raise InputError(f"{name} in {path} has no dims")
        attrs = _attributes(dataset)
        if dataset.dtype.kind in "iuf" and marks_missing(dataset.fillvalue):
            attrs.setdefault("_FillValue", dataset.fillvalue)
        dims, raw = _labels(dataset)
        values = unpack(direct_reader(path, file, name, Hdf5Array(path, name, dataset)), attrs, reading)
    return labelled(values, dims, name.rpartition("/")[2], attrs, raw)
