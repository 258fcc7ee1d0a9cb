"""Which files a tensor's path stands for, and what format each has."""

from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tnd.errors import InputError
from tnd.storage.files.locations import Location, children, locate, resolved
from tnd.storage.files.patterns import matches, natural
from tnd.storage.formats import hdf5, images
from tnd.storage.output.replacement import latest_complete
from tnd.storage.tables.formats import has_table_suffix, holds_table, is_zarr

_SUFFIXES = {
    "NetCDF": (".nc", ".nc3", ".nc4", ".cdf", ".netcdf"),
    "HDF5": (".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".mat"),
    "TIFF": (".tif", ".tiff", ".btf", ".tf8"),
    ".npy": (".npy",),
    ".npz": (".npz",),
    "image": images.SUFFIXES,
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
_SIGNATURES = {
    "NetCDF": (b"CDF\x01", b"CDF\x02", b"CDF\x05"),
    "HDF5": (b"\x89HDF",),
    "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    ".npy": (b"\x93NUM",),
}


def files_of(path: Any) -> list[Location]:
    """A list keeps its order. Patterns and folders give their files in natural order."""
    files: list[Location] = []
    for given in path if isinstance(path, list | tuple) else [path]:
        if not (found := matches(latest_complete(locate(given)))):
            raise InputError(f"{given} matches no file")
        for location in found:
            if not (_is_remote_store(location) or location.exists()):
                raise InputError(f"{given if len(found) == 1 else location} does not exist")
            files += arrays_in(location) or [location]
    if not files:
        raise InputError("the list of files is empty")
    for file, times in Counter(map(resolved, files)).most_common(1):
        if times > 1:
            raise InputError(f"{file} is given twice")
    return files


def _is_remote_store(location: Location) -> bool:
    """Whether it is a URL that ends in .zarr. The suffix is trusted, to save a request."""
    return not isinstance(location, Path) and location.suffix == ".zarr"


def _holds_files(location: Location) -> bool:
    """Whether it is a folder that can be listed, and no zarr store."""
    is_listable = isinstance(location, Path) or location.is_listable
    return is_listable and location.is_dir() and not is_zarr(location)


def arrays_in(folder: Location) -> list[Location]:
    """The array files right in a folder. Notes, and pictures beside other data, are passed over."""
    if _is_remote_store(folder) or not _holds_files(folder):
        return []
    entries = children(folder)
    files = [file for file in entries if file.suffix.lower() in _FORMATS and file.name[0] != "."]
    others = [file for file in files if file.suffix.lower() not in images.SUFFIXES]
    if others or any(map(has_table_suffix, entries)):
        files = others
    if len(kinds := sorted({_FORMATS[file.suffix.lower()] for file in files})) > 1:
        raise InputError(
            f"{folder} holds both {kinds[0]} and {kinds[1]} files; choose with a pattern, such as "
            f"'{folder / ('*' + files[0].suffix)}'"
        )
    return sorted(files, key=natural)


def format_of(file: Location) -> str:
    """The name of a file's format, by its suffix, or else by its first bytes."""
    if _is_remote_store(file):
        return "zarr"
    is_dir = file.is_dir()
    kind = None if is_dir else _FORMATS.get(file.suffix.lower())
    if kind is None and not is_dir:
        with file.open("rb") as stream:
            start = stream.read(4)
        kind = next((name for name, signatures in _SIGNATURES.items() if start in signatures), None)
        if kind == "HDF5" and not find_spec("h5py"):
            return "NetCDF"
    if kind == "HDF5" and find_spec("netCDF4") and hdf5.is_netcdf(file):
        return "NetCDF"
    if kind:
        return kind
    if (_holds_files(file) or not is_dir) and holds_table(str(file)):
        return "table"
    if is_dir:
        return "zarr"
    raise InputError(f"cannot read {file} as zarr, NetCDF, HDF5, TIFF, .npy, .npz, CSV or Parquet")
