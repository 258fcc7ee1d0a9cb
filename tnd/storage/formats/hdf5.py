"""Datasets in HDF5 files, with their dimension scales as coordinates."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr

from tnd.errors import InputError, library, unknown_name
from tnd.kernels.boxes import Box, extent
from tnd.options.data import RangeReading
from tnd.storage.arrays.labelled import default_dims, labelled, only_array
from tnd.storage.arrays.readable import Readable, contiguous_unit, native
from tnd.storage.files.locations import Location
from tnd.storage.formats import matlab
from tnd.storage.formats.cf.packing import marks_missing, unpack
from tnd.storage.formats.hdf5_file import direct_reader, opened, unwritten_chunks
from tnd.storage.formats.hdf5_links import follow, sources_of

_FIRST_PLUGIN = 256  # filters with lower numbers are HDF5's own
_LZF = 32000  # the one further filter that h5py brings along
_BOOKKEEPING = {"CLASS", "NAME", "REFERENCE_LIST", "DIMENSION_LIST", "DIMENSION_LABELS"}
_BOOKKEEPING |= {"MATLAB_class", "MATLAB_int_decode", "H5PATH"}


def is_netcdf(path: Location) -> bool:
    with opened(path) as file:
        return "_NCProperties" in file.attrs


class Hdf5Array(Readable):
    """A dataset that h5py reads."""

    def __init__(self, path: Location, name: str, dataset: Any) -> None:
        self._file, self._name, self.path = path, name, str(path)
        self.shape, self._chunks, self._parts = dataset.shape, dataset.chunks, dataset.dtype.names
        self.dtype = native(_type_of(dataset))
        self.units = (self._chunks or contiguous_unit(self.shape, self.dtype),)
        sources = sources_of(path, dataset)
        self.paths = tuple(dict.fromkeys(map(str, sources.files)))
        self._needs_plugin = any(code >= _FIRST_PLUGIN and code != _LZF for code in sources.filters)
        if self._needs_plugin:
            library("hdf5plugin", path)

    def read(self, box: Box) -> np.ndarray:
        if self._needs_plugin:
            library("hdf5plugin", self.path)
        out = np.zeros(extent(box), self.dtype)  # a writer may tell HDF5 to leave unwritten cells alone
        target = out.view([(part, out.real.dtype) for part in self._parts]) if self._parts else out
        # Without room for one chunk, HDF5 reads an uncompressed one row by row.
        with opened(self._file, math.prod(self.units[0]) * self.dtype.itemsize) as file:
            file[self._name].read_direct(target, box)
        return out

    def storage(self) -> dict[str, Any]:
        if not self._chunks:
            return {}
        with opened(self._file) as file:
            return {"chunks": self._chunks, "absent_chunks": unwritten_chunks(file[self._name])}


def _type_of(dataset: Any) -> np.dtype:
    """MATLAB's complex numbers are records."""
    is_complex = dataset.dtype.names == ("real", "imag")
    return np.promote_types(dataset.dtype["real"], np.complex64) if is_complex else dataset.dtype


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


def _order(path: Location, item: Any) -> int | None:
    """The number of dims of a dataset of numbers."""
    if not isinstance(item, library("h5py", path).Dataset) or _type_of(item).kind not in "biufc":
        return None
    if (kind := matlab.class_of(item)) is None:
        return item.ndim
    return matlab.order_of(item.shape) if kind in matlab.NUMBERS else None


def _orders(path: Location) -> dict[str, int]:
    """The datasets to choose from. A link within the file is only another name for one."""
    h5py = library("h5py", path)
    orders: dict[str, int | None] = {}
    links: list[str] = []

    def visit(name: str, item: Any) -> None:
        if name.startswith(("#refs#", "#subsystem#")):  # the insides of MATLAB's cells and objects
            return
        orders[name] = _order(path, item)
        if isinstance(item, h5py.Group):
            outward = (key for key in item if isinstance(item.get(key, getlink=True), h5py.ExternalLink))
            links.extend(f"{name}/{key}".lstrip("/") for key in outward)
        if matlab.class_of(item.parent) == "sparse":
            orders[name], orders[name.rpartition("/")[0]] = None, 2

    with opened(path) as file:
        visit("", file)
        file.visititems(visit)
    for name in links:
        orders[name] = 2  # a broken link stays a choice, so that nothing else is read in its place
        with suppress(InputError), opened((target := follow(path, name)).file) as file:
            orders[name] = _order(path, file[target.name])
    return {name: order for name, order in orders.items() if order is not None}


def _vectors(path: Location, file: Any, dims: Sequence[str]) -> xr.Dataset:
    found = {dim: file[dim][()].ravel() for dim in dims if _order(path, file.get(dim)) == 1}
    return xr.Dataset({dim: (dim, labels) for dim, labels in found.items()})


def open_hdf5(
    path: Location, variable: str | None, reading: RangeReading, dim_names: Sequence[str] | None
) -> xr.DataArray:
    """In a file of MATLAB's, a vector with one of the `dim_names` is that dim's coordinate."""
    name = (variable or "").strip("/") or only_array(_orders(path), None, path)
    target = follow(path, name)
    with opened(target.file) as file:
        dataset = file.get(target.name or "/")
        kind = None if dataset is None else matlab.class_of(dataset)
        if kind not in (None, "struct", *matlab.NUMBERS):
            raise InputError(f"{name} in {path} is MATLAB's {kind} array, and no full array of numbers")
        if not isinstance(dataset, library("h5py", path).Dataset):
            if target.through:
                raise InputError(f"{name} in {path} links to {target.file}, which has no such dataset")
            raise unknown_name("variable", name, _orders(path))
        if not dataset.shape:
            raise InputError(f"{name} in {path} has no dims")
        attrs = _attributes(dataset)
        if dataset.dtype.kind in "iuf" and marks_missing(dataset.fillvalue):
            attrs.setdefault("_FillValue", dataset.fillvalue)
        by_library = Hdf5Array(target.file, target.name, dataset)
        values = direct_reader(target.file, file, target.name, by_library)
        values.paths = tuple(dict.fromkeys([*map(str, target.through), *by_library.paths]))
        if kind:
            values = matlab.Reversed(values)
            dims = list(
                dim_names if dim_names and len(dim_names) == values.ndim else default_dims(values.ndim)
            )
            raw = _vectors(path, file, dims)
        else:
            dims, raw = _labels(dataset)
    return labelled(unpack(values, attrs, reading), dims, name.rpartition("/")[2], attrs, raw)
