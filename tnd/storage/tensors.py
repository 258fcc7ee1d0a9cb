"""Opens a tensor in any supported format as a lazy, labelled array."""

import os
from pathlib import Path
from typing import Any

import xarray as xr
from zarr.abc.store import Store

from tnd.errors import InputError
from tnd.storage.file_arrays import NpyArray, VariableArray, unpack
from tnd.storage.labelled import default_dims, labelled, only_variable
from tnd.storage.locations import Location, locate
from tnd.storage.readable import readables_behind
from tnd.storage.replacement import whole
from tnd.storage.url_files import UrlNpyArray, netcdf_at
from tnd.storage.zarr_tensor import open_zarr_tensor


def open_tensor(path: str | os.PathLike[str] | Location | Store, variable: str | None = None) -> xr.DataArray:
    """Open a zarr store, a NetCDF file or a .npy file as a lazy `xarray.DataArray`.

    Only metadata and coordinates are read. Fill values become NaN and packed integers are unpacked.
    `variable` chooses among several variables; in nested groups it is a path such as `"model/sst"`.
    """
    if isinstance(path, Store):
        return open_zarr_tensor(path, variable)
    location = whole(locate(path))
    if location.is_dir():
        return open_zarr_tensor(location, variable)
    if not location.exists():
        raise InputError(f"{path} does not exist")
    if location.suffix.lower() == ".npy":
        return _open_npy(location, variable)
    return _open_netcdf(location, variable)


def paths_behind(x: Any) -> tuple[str, ...]:
    """The files and stores that a tensor is read from, as far as they are known."""
    paths = [readable.path for readable in readables_behind(x).values()]
    paths.append(getattr(x, "encoding", {}).get("source"))
    return tuple(dict.fromkeys(str(path) for path in paths if path))


def _open_npy(path: Location, variable: str | None) -> xr.DataArray:
    if variable is not None:
        raise InputError(f"{path} holds one unnamed array, so leave out variable")
    try:
        stored = NpyArray(str(path)) if isinstance(path, Path) else UrlNpyArray(path)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read {path} as an array of numbers: {error}") from error
    return labelled(stored, default_dims(stored.ndim))


def _open_netcdf(path: Location, variable: str | None) -> xr.DataArray:
    try:
        import netCDF4
    except ImportError:
        raise InputError(
            f"{path} is not a zarr store or a .npy file, and NetCDF needs: pip install netCDF4"
        ) from None
    group, _, name = (variable or "").rpartition("/")
    source, engine = (path, "netcdf4") if isinstance(path, Path) else netcdf_at(path)
    try:
        raw = xr.open_dataset(source, engine=engine, group=group or None, decode_cf=False, cache=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as zarr, NetCDF or .npy: {error}") from error
    name = only_variable(raw, name or None, path)
    stored, attrs = raw.variables[name], dict(raw[name].attrs)
    if stored.dtype.kind == "f":
        # Cells that were never written hold the library's default, which no attribute announces.
        attrs.setdefault("_FillValue", netCDF4.default_fillvals[stored.dtype.str[1:]])
    return labelled(unpack(VariableArray(stored, str(path)), attrs), stored.dims, name, attrs, raw)
