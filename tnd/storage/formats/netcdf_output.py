"""Writes a lazy tensor to a NetCDF-4 file, a slab at a time."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tnd.errors import InputError, TndError, library
from tnd.kernels.boxes import Box, Shape, split, whole
from tnd.storage.files.locations import Location
from tnd.storage.formats.cf import valid_range
from tnd.storage.formats.netcdf import source_and_engine
from tnd.storage.output import encoding, saved
from tnd.storage.output.destination import Destination, is_own_output

SUFFIXES = (".nc", ".nc4", ".cdf")

# Ranges describe the input's values, often in packed units, and readers would mask cells by them.
# The others name variables that are not written.
_DROPPED = {
    *(*valid_range.ATTRIBUTES, "actual_range"),
    *("ancillary_variables", "cell_measures", "climatology", "formula_terms", "geometry", "quantization"),
}
_CONVENTIONS = "CF-1.9"  # the first with 64-bit integers, in which xarray writes times


def is_own_tensor(path: Location, kind: str) -> bool:
    """Whether `path` is a zarr store of tnd's, or a NetCDF file of tnd's to which nothing was added."""
    if not path.is_file():
        return is_own_output(path, kind)
    try:
        source, engine = source_and_engine(path)
        with xr.open_datatree(source, engine=engine, decode_cf=False) as file:
            return {*file.variables, *file.children} <= {*json.loads(file.attrs[saved.MARKER])["names"]}
    except (ImportError, OSError, ValueError, KeyError, TypeError):
        return False


def _attributes(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """NetCDF holds text and numbers; anything else becomes JSON."""

    def held(value: Any) -> Any:
        value = encoding.from_json(value)
        items = value if isinstance(value, list | np.ndarray) else [value]
        is_numbers = all(isinstance(item, int | float | np.integer | np.floating) for item in items)
        if isinstance(value, str) or (is_numbers and np.asarray(value).dtype.kind in "iuf"):
            return value
        return json.dumps(encoding.to_json(value))

    return {key: held(value) for key, value in attrs.items() if not (key in _DROPPED or key.startswith("_"))}


def _plain(x: xr.DataArray) -> xr.Dataset:
    """The tensor with labels and attributes that NetCDF can hold."""
    texts = {
        key: (coord.dims, encoding.as_text(np.ravel(coord)).reshape(coord.shape), coord.attrs)
        for key, coord in x.coords.items()
        if isinstance(coord.dtype, pd.IntervalDtype) or coord.dtype.kind == "S"
    }
    plain, _ = encoding.encode(x.assign_coords(texts).to_dataset())
    for variable in plain.variables.values():
        variable.attrs = _attributes(variable.attrs)
    return plain


def write_netcdf(
    x: xr.DataArray,
    destination: Destination,
    step: Shape,
    read: Callable[[Box], Any],
    chunk: Shape | None,
    history: str,
) -> None:
    """`read` gives the values, in boxes of the shape `step`. Without `chunk`, they are stored in one run."""
    netcdf = library("netCDF4", destination.location)
    if x.dtype.kind == "c":
        raise InputError("NetCDF has no complex numbers; write this tensor to a .zarr store")
    name = str(x.name)
    plain = _plain(x)
    labels = plain.drop_vars(name)
    others = [str(key) for key in plain.coords if key not in plain.dims]
    marker = {"format_version": saved.FIRST_VERSION, "names": list(plain.variables)}
    with destination.staged() as staging, _naming_failure(staging, destination.location):
        unfilled = {key: {"_FillValue": None} for key in labels.dims if key in labels.variables}
        labels.reset_coords().to_netcdf(staging, engine="netcdf4", encoding=unfilled)
        with netcdf.Dataset(staging, "a") as file:
            for dim in (dim for dim in x.dims if dim not in file.dimensions):
                file.createDimension(dim, x.sizes[dim])
            file.set_fill_off()  # every cell is written, so filling first would write the file twice
            values = file.createVariable(name, x.dtype, x.dims, chunksizes=chunk, fill_value=np.nan)
            values.setncatts(plain[name].attrs | ({"coordinates": " ".join(others)} if others else {}))
            values.set_auto_maskandscale(False)
            for box in split(whole(x.shape), step):
                values[box] = read(box)
            file.setncatts(
                {"Conventions": _CONVENTIONS, "history": history, saved.MARKER: json.dumps(marker)}
            )


@contextmanager
def _naming_failure(file: Path, shown: object) -> Iterator[None]:
    """The library tells no cause where the disk refuses a write, so a write of our own finds that out."""
    problem = f"cannot write {shown} as NetCDF"
    try:
        yield
    except (RuntimeError, AttributeError, OSError) as error:
        try:
            with file.open("ab") as stream:
                stream.write(os.urandom(2**20))
                os.fsync(stream.fileno())
        except OSError as cause:
            raise OSError(cause.errno, f"{problem}: {cause.strerror}") from error
        is_failure = isinstance(error, OSError) or "HDF error" in str(error)  # and otherwise a bad name
        raise (TndError if is_failure else InputError)(f"{problem}: {error}") from error
