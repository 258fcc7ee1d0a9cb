"""Knows a file's format, and opens files of it as one tensor."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import xarray as xr

from tnd.errors import InputError, as_input_error
from tnd.options.tables import OpenDataOptions
from tnd.storage.arrays.joined import FileTensor, join
from tnd.storage.arrays.readable import readable_of
from tnd.storage.files.locations import Location, children
from tnd.storage.files.patterns import natural
from tnd.storage.formats import signatures
from tnd.storage.formats.engines import engine_for, open_by_engine, open_grib
from tnd.storage.formats.hdf5 import is_netcdf, open_hdf5
from tnd.storage.formats.images import open_image
from tnd.storage.formats.matlab import open_mat
from tnd.storage.formats.netcdf import open_netcdf
from tnd.storage.formats.numpy_files import open_npy, open_npz
from tnd.storage.formats.signatures import BY_SUFFIX, SUFFIXES
from tnd.storage.formats.tiff import open_tiff
from tnd.storage.formats.zarr_tensor import open_zarr_tensor
from tnd.storage.tables.formats import has_table_suffix, holds_table, is_zarr

_FOR_ARRAYS = {"variable", "dim_names", "concat_dim", "valid_range"}


def open_files(files: list[Location], options: OpenDataOptions, given: object = None) -> xr.DataArray:
    """`given` is the path, the pattern or the list that the files were found by."""
    if format_of(files[0]) == "table":
        from tnd.storage.cells.opening import open_table_tensor

        return open_table_tensor(files, options, given)
    if unused := options.model_dump(exclude_defaults=True).keys() - _FOR_ARRAYS:
        raise InputError(
            f"{min(unused)} applies only to tables (text, sheets and Parquet), and {files[0]} is none"
        )
    pieces: list[FileTensor] = []
    covered: set[str] = set()
    listed = set(files)
    for file in files:
        if str(file) not in covered:  # each file of an OME-TIFF set opens the whole set
            try:
                x = named(_open_by_format(file, options, listed), options.dim_names, file)
            except InputError as error:
                if len(files) > 1 and str(file) not in str(error):
                    raise InputError(f"{file}: {error}") from error
                raise
            pieces.append(FileTensor(str(file), x))
            covered.update(readable_of(x).paths)
    if len(pieces) == 1 and options.concat_dim is None:
        return pieces[0].x
    return join(pieces, options.concat_dim)


def _open_by_format(file: Location, options: OpenDataOptions, listed: set[Location]) -> xr.DataArray:
    kind, variable = format_of(file), options.variable
    if kind == "table":
        raise InputError(f"{file} is a table, and the files before it are not")
    if kind == "TIFF":
        # Positions count from each file's own start, so they cannot label the dim that joins files.
        restarting = {"t", "z", "y", "x"} & {options.concat_dim}
        return open_tiff(file, variable, listed).drop_vars(restarting, errors="ignore")
    if kind in (".npz", "MATLAB"):
        return (open_npz if kind == ".npz" else open_mat)(file, variable, options.dim_names)
    if kind == "HDF5":
        return open_hdf5(file, variable, options.valid_range, options.dim_names)
    if kind in (".npy", "image"):
        return open_npy(file, variable) if kind == ".npy" else open_image(file, variable)
    opener = {"zarr": open_zarr_tensor, "NetCDF": open_netcdf, "GRIB": open_grib, "xarray": open_by_engine}[
        kind
    ]
    return opener(file, variable, options.valid_range)


def named(x: xr.DataArray, dims: Sequence[str] | None, file: object) -> xr.DataArray:
    if dims is None or tuple(dims) == x.dims:
        return x
    if len(dims) != x.ndim or len(set(dims)) < len(dims):
        raise InputError(f"dim_names needs {x.ndim} different names for {file}, whose shape is {x.shape}")
    # Names go by position, so a known name in another place would mislabel the data.
    renamed = {old: new for old, new in zip(x.dims, dims, strict=True) if old != new}
    if moved := [new for new in renamed.values() if new in (*x.dims, *x.coords)]:
        advice = f"dim_names renames them, and cannot move {moved[0]!r}"
        raise InputError(f"{file} has the dims {x.dims}; {advice}")
    return x.rename(renamed)


def is_remote_store(location: Location) -> bool:
    """Whether it is a URL that ends in .zarr. The suffix is trusted, to save a request."""
    return not isinstance(location, Path) and location.suffix == ".zarr"


def _holds_files(location: Location) -> bool:
    """Whether it is a folder that can be listed, and no zarr store."""
    is_listable = isinstance(location, Path) or location.is_listable
    return is_listable and location.is_dir() and not is_zarr(location)


def arrays_in(folder: Location) -> list[Location]:
    """The array files right in a folder. Notes, and pictures beside other data, are passed over."""
    if is_remote_store(folder) or not _holds_files(folder):
        return []
    entries = children(folder)
    files = [file for file in entries if file.suffix.lower() in BY_SUFFIX and file.name[0] != "."]
    others = [file for file in files if file.suffix.lower() not in SUFFIXES["image"]]
    if others or any(map(has_table_suffix, entries)):
        files = others
    if len(kinds := sorted({BY_SUFFIX[file.suffix.lower()] for file in files})) > 1:
        raise InputError(
            f"{folder} holds both {kinds[0]} and {kinds[1]} files; choose with a pattern, such as "
            f"'{folder / ('*' + files[0].suffix)}'"
        )
    return sorted(files, key=natural)


def format_of(file: Location) -> str:
    """The name of a file's format, by its first bytes, or else by its suffix."""
    if is_remote_store(file):
        return "zarr"
    if file.is_dir():
        return "table" if _holds_files(file) and holds_table(str(file)) else "zarr"
    with as_input_error(f"cannot read {file}", OSError):
        start = signatures.start_of(file)
    by_suffix, kind = BY_SUFFIX.get(file.suffix.lower()), signatures.array_format(start)
    if kind == "HDF5":  # which NetCDF-4 is too
        if by_suffix == "NetCDF" or (by_suffix is None and not find_spec("h5py")):
            return "NetCDF"
        return "NetCDF" if find_spec("netCDF4") and is_netcdf(file) else kind
    if kind:
        return kind
    other = signatures.other_format(start)
    if by_suffix and (other is None or (by_suffix == ".npz" and start.startswith(b"PK"))):
        return by_suffix  # its library knows more beginnings, and says what is wrong with others
    if not by_suffix and holds_table(str(file)):
        return "table"
    if not by_suffix and engine_for(file):
        return "xarray"
    raise InputError(
        f"cannot read {file}: it is {other or signatures.type_by_suffix(file)}. tnd reads zarr, NetCDF, "
        "HDF5, MATLAB, GRIB, TIFF, NumPy's files, pictures, tables, and what an installed xarray engine opens"
    )
