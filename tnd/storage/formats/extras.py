"""Imports the library of a format, which tnd does not install by itself."""

from importlib import import_module
from typing import Any

from tnd.errors import InputError, install_command

_EXTRAS = {"netCDF4": "netcdf", "h5py": "hdf5", "hdf5plugin": "hdf5", "tifffile": "tiff"}


def library(module: str, path: object) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{path} needs {module}: {install_command(_EXTRAS[module])}") from None
