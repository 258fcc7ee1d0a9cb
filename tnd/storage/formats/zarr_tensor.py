"""Finds a tensor and its labels in a zarr store, whether xarray, plain zarr or a microscope wrote it."""

from base64 import b64decode
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr
import zarr
from zarr.abc.store import Store

from tnd.errors import InputError, as_input_error
from tnd.kernels.boxes import whole
from tnd.options.data import RangeReading
from tnd.storage.arrays.labelled import (
    coordinates_named_by,
    default_dims,
    labelled,
    only_variable,
    require_no_variable,
)
from tnd.storage.arrays.zarr_array import ZarrArray
from tnd.storage.files.locations import Location
from tnd.storage.files.url_store import zarr_store
from tnd.storage.files.urls import Url
from tnd.storage.formats.cf.packing import marks_missing, unpack
from tnd.storage.formats.ome_zarr import open_ome_image
from tnd.storage.formats.zarr_keys import with_true_separator
from tnd.storage.output import saved


def open_zarr_tensor(location: Location | Store, variable: str | None, reading: RangeReading) -> xr.DataArray:
    try:
        return _open(location, variable, reading)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:  # as zarr reports bad metadata
        if isinstance(location, Url) and not location.exists():
            raise InputError(f"{location} does not exist") from None
        raise InputError(f"cannot read {location} as a zarr store: {error}") from error


def _open(location: Location | Store, variable: str | None, reading: RangeReading) -> xr.DataArray:
    node: zarr.Array | zarr.Group
    try:
        node = zarr.open_array(zarr_store(location), mode="r")
    except (FileNotFoundError, ValueError):
        node = _open_group(location)
    if isinstance(node, zarr.Array) and isinstance(location, Location) and variable in (None, location.name):
        with suppress(FileNotFoundError):  # a group around the array may hold its coordinates
            node, location, variable = _open_group(location.parent), location.parent, location.name
    path = str(location) if isinstance(location, Location) else None
    if isinstance(node, zarr.Array):
        require_no_variable(variable, location)
        return open_zarr_array(node, path, reading)
    if saved.MARKER in node.attrs:
        return _open_own(node, location, path, variable)
    wanted = (variable or "").strip("/")
    if (image := open_ome_image(node, wanted, location, path)) is not None:
        return image
    parent, _, name = wanted.rpartition("/")
    group = node.get(parent) if parent else node
    if not isinstance(group, zarr.Group):
        raise InputError(f"{location} has no group {parent!r}")
    return _open_in_group(group, name or None, location, path, reading)


def open_zarr_array(array: zarr.Array, path: str | None, reading: RangeReading | None = None) -> xr.DataArray:
    attrs = _attributes(array)
    values = ZarrArray(with_true_separator(array), path)
    return labelled(unpack(values, attrs, reading), _dims(array), None, attrs)


def _open_group(location: Location | Store) -> zarr.Group:
    # Consolidated metadata goes stale after an append, so it serves only stores that cannot be listed.
    store = zarr_store(location)
    listable = not isinstance(store, Store) or store.supports_listing
    return zarr.open_group(store, mode="r", use_consolidated=False if listable else None)


def _open_own(
    group: zarr.Group, location: Location | Store, path: str | None, variable: str | None
) -> xr.DataArray:
    dataset, record = saved.read(location, kind=None if variable else "tensor")
    name = only_variable(dataset, variable or record["variable"], location)
    stored = dataset[name]
    values = ZarrArray(zarr.open_array(group.store_path / name, mode="r"), path, complete=True)
    x = labelled(values, stored.dims, name, stored.attrs).assign_coords(stored.coords)
    x.name = record.get("name", name)
    return x


def _open_in_group(
    group: zarr.Group, name: str | None, location: object, path: str | None, reading: RangeReading
) -> xr.DataArray:
    is_listed = group.store.supports_listing or group.metadata.consolidated_metadata is not None
    arrays = dict(group.arrays()) if is_listed else _arrays_around(group, name, location)
    if not arrays and (subgroups := sorted(group.group_keys())):
        raise InputError(f"{location} holds groups ({', '.join(subgroups)}); name a variable as group/array")
    # Zeros stand in for the values until it is known which arrays are the tensor's coordinates.
    variables = {
        key: xr.Variable(_dims(array), np.broadcast_to(np.int8(0), array.shape), _attributes(array))
        for key, array in arrays.items()
    }
    coordinates = {dim for variable in variables.values() for dim in variable.dims}
    for found in (group.attrs, *(variable.attrs for variable in variables.values())):
        coordinates.update(coordinates_named_by(found))
    for key in variables.keys() - coordinates:
        # Such as the levels of a pyramid, which may use the same names for dims of other sizes.
        variables[key].dims = [f"{key}/{dim}" for dim in variables[key].dims]
    with as_input_error(f"the arrays in {location} do not fit together", ValueError):
        raw = xr.Dataset(variables, attrs=dict(group.attrs))
    name = only_variable(raw, name, location)
    array, attrs = arrays[name], _attributes(arrays[name])
    for key in (arrays.keys() & map(str, coordinates)) - {name}:
        if set(variables[key].dims) <= set(_dims(array)) or arrays[key].dtype == "S1":
            raw[key] = variables[key].copy(data=_load(arrays[key]))
    values = ZarrArray(with_true_separator(array), path)
    return labelled(unpack(values, attrs, reading), _dims(array), name, attrs, raw)


def _arrays_around(group: zarr.Group, name: str | None, location: object) -> dict[str, zarr.Array]:
    """Where a group cannot be listed: the array `name`, and those that it names as coordinates."""
    if name is None:
        raise InputError(f"{location} has neither consolidated metadata nor a listing; name a variable")
    if not isinstance(array := group.get(name), zarr.Array):
        raise InputError(f"{location} has no array {name!r}")
    named = {*_dims(array), *coordinates_named_by(array.attrs), *coordinates_named_by(group.attrs)}
    found = {key: group.get(key) for key in sorted(named)}
    return {name: array} | {key: each for key, each in found.items() if isinstance(each, zarr.Array)}


def _load(array: zarr.Array) -> np.ndarray:
    values = ZarrArray(with_true_separator(array), f"{array.store}{array.name}").read(whole(array.shape))
    return values.astype(object if array.dtype.kind == "T" else array.dtype, copy=False)


def _dims(array: zarr.Array) -> tuple[str, ...]:
    names: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    defaults = default_dims(array.ndim)
    return tuple(name or default for name, default in zip(names or defaults, defaults, strict=False))


def _attributes(array: zarr.Array) -> dict[str, Any]:
    attrs: dict[str, Any] = dict(array.attrs)
    unwritten = array.fill_value
    written_for_xarray = attrs.pop("_ARRAY_DIMENSIONS", None) is not None
    if array.dtype.kind not in "iufc":
        attrs.pop("_FillValue", None)
    elif isinstance(fill := attrs.get("_FillValue"), str | list) and array.dtype.kind in "fc":
        attrs["_FillValue"] = float(fill) if fill == "NaN" else _decoded_fill(fill)
    # Format 2 has one field for xarray's mark of missing cells and for plain zarr's unwritten ones.
    # Zero is always data, and without xarray so is any everyday number.
    elif array.metadata.zarr_format == 2 and unwritten and (written_for_xarray or marks_missing(unwritten)):
        attrs.setdefault("_FillValue", unwritten)
    return attrs


def _decoded_fill(fill: str | list[str]) -> float | complex:
    """In format 3, xarray writes a float64 in base 64, and a complex number as a list of two."""
    parts = np.frombuffer(b"".join(map(b64decode, np.ravel(fill))), "<f8").tolist()
    return parts[0] if isinstance(fill, str) else complex(*parts)
