"""Formats that one of xarray's installed engines opens, such as GRIB."""

import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import xarray as xr

from tnd.errors import InputError, as_input_error, library
from tnd.options.data import RangeReading
from tnd.storage.arrays.file_arrays import VariableArray
from tnd.storage.arrays.labelled import labelled, only_array, only_variable
from tnd.storage.files.locations import Location
from tnd.storage.files.scratch import Scratch
from tnd.storage.formats.cf.packing import unpack
from tnd.storage.formats.netcdf import UNDECODED, mark_default_fill


def engine_for(path: Location) -> str | None:
    """The name of the first engine that claims a local file."""
    for name, engine in xr.backends.list_engines().items() if isinstance(path, Path) else ():
        with suppress(Exception):  # another package's guess, at a file that it was not made for
            if engine.guess_can_open(str(path)):
                return name
    return None


def open_by_engine(path: Location, variable: str | None, reading: RangeReading) -> xr.DataArray:
    engine = engine_for(path)
    with as_input_error(f"cannot read {path} with xarray's engine {engine}", Exception):
        raw = xr.open_dataset(str(path), engine=engine, **UNDECODED)
    name = only_variable(raw, variable, path)
    if engine == "scipy":  # NetCDF-3 in gzip
        mark_default_fill(raw.variables[name].dtype, raw.variables[name].attrs)
    return _tensor(path, raw, name, reading)


def open_grib(path: Location, variable: str | None, reading: RangeReading) -> xr.DataArray:
    """A name that occurs on several kinds of level is told apart as `isobaricInhPa/t` and `surface/t`."""
    cfgrib = library("cfgrib", f"{path} is GRIB, and")
    if not isinstance(path, Path):
        raise InputError(f"{path} is GRIB, which is read only from a file system; download it first")
    # Left alone, cfgrib writes an index beside the file, and passes over damaged messages.
    scratch = Scratch(path)
    settings = {"indexpath": str(scratch / "{short_hash}.idx"), "errors": "raise"}
    with (
        as_input_error(f"cannot read {path} as GRIB", Exception),
        warnings.catch_warnings(action="ignore", category=FutureWarning),  # xarray's, meant for cfgrib
    ):
        cubes = cfgrib.open_datasets(str(path), backend_kwargs=settings, cache=False)
    found = [(str(name), cube) for cube in cubes for name in cube.data_vars]
    keys = [name for name, _ in found]
    for fact in ("GRIB_typeOfLevel", "GRIB_stepType", "GRIB_dataType", "GRIB_gridType", None):
        repeated = {key for key, times in Counter(keys).items() if times > 1}
        for number, (name, cube) in enumerate(found):
            if keys[number] in repeated:
                keys[number] = f"{cube[name].attrs.get(fact, number)}/{keys[number]}"
    name, cube = found[keys.index(only_array(dict.fromkeys(keys, 2), variable, path))]
    return _tensor(path, cube, name, reading)


def _tensor(path: Location, raw: xr.Dataset, name: str, reading: RangeReading) -> xr.DataArray:
    stored = raw.variables[name]
    attrs: dict[str, Any] = dict(stored.attrs)
    return labelled(unpack(VariableArray(stored, str(path)), attrs, reading), stored.dims, name, attrs, raw)
