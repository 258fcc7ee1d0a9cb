"""Opens a tensor in any supported format, from one file or many, as a lazy, labelled array."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xarray as xr
from zarr.abc.store import Store

from tnd.errors import InputError, as_input_error
from tnd.options.tables import OpenDataOptions
from tnd.storage.arrays.readable import Provenance, readable_of
from tnd.storage.files.changes import InputStamp
from tnd.storage.files.listing import require_readable
from tnd.storage.files.locations import Location, locate, resolved
from tnd.storage.files.patterns import matches
from tnd.storage.files.urls import cached_lookups
from tnd.storage.formats.zarr_tensor import open_zarr_tensor
from tnd.storage.output.replacement import latest_complete
from tnd.storage.tensor_files import arrays_in, is_remote_store, named, open_files

PathOrUrl = str | os.PathLike[str] | Location


def open_tensor(
    path: PathOrUrl | Sequence[PathOrUrl] | Store, variable: str | None = None, **options: Any
) -> xr.DataArray:
    """Open zarr, NetCDF, HDF5, TIFF, .npy, .npz, a picture or a long table as a lazy `xarray.DataArray`.

    Packed integers are unpacked. Fill values become NaN, and so do cells outside a declared range unless
    `valid_range="ignore"`. `variable` chooses among several variables; in nested groups it is a path such as
    `"model/sst"`. `dim_names` names the dims of a file that does not.

    A pattern such as `"archive/*.nc"`, a folder or a list is joined along `concat_dim`: by default the dim
    whose labels differ between the files, or else a new one.

    In a long table, `variable` is the column of values and `dim_names` are the columns of labels. Cells
    without a row are NaN unless `absent="zero"`. `date_format`, `decimal` and `open_table`'s options apply.
    Without `variable`, text or a spreadsheet is a matrix, and a folder of them a 3-way tensor.
    """
    parsed = OpenDataOptions.parse({"variable": variable, **options})
    if isinstance(path, Store):
        return named(open_zarr_tensor(path, parsed.variable, parsed.valid_range), parsed.dim_names, path)
    with cached_lookups():
        files = files_of(path)
        # Before anything is read, so that what was learned from a file never passes for a newer one's.
        stamp = InputStamp(file for file in files if not (is_remote_store(file) or file.is_dir()))
        x = open_files(files, parsed, path)
        readable = readable_of(x)
        stamp.add(readable.paths)
    readable.provenance, readable.stamps = Provenance(parsed.record(), tuple(map(str, files))), (stamp,)
    return x


def files_of(path: Any) -> list[Location]:
    """A list keeps its order. Patterns and folders give their files in natural order."""
    files: list[Location] = []
    for given in path if isinstance(path, list | tuple) else [path]:
        with as_input_error(f"cannot read {given}", PermissionError):
            files += _files_at(given)
    if not files:
        raise InputError("the list of files is empty")
    for file, times in Counter(map(resolved, files)).most_common(1):
        if times > 1:
            raise InputError(f"{file} is given twice")
    return files


def _files_at(given: Any) -> list[Location]:
    if not (found := matches(latest_complete(locate(given)))):
        raise InputError(f"{given} matches no file")
    files: list[Location] = []
    for location in found:
        is_link = isinstance(location, Path) and location.is_symlink()
        if not (is_remote_store(location) or is_link or location.exists()):
            raise InputError(f"{given if len(found) == 1 else location} does not exist")
        files += arrays_in(location) or [location]
    for file in files:
        if isinstance(file, Path):
            require_readable(file)
    return files
