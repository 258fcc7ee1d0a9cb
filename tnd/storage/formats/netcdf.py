"""NetCDF files."""

import math
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

from tnd.errors import InputError, as_input_error, install_command, library
from tnd.kernels.boxes import Box
from tnd.options.data import RangeReading
from tnd.storage.arrays.file_arrays import VariableArray
from tnd.storage.arrays.labelled import labelled, only_variable
from tnd.storage.arrays.readable import Readable
from tnd.storage.files.locations import Location
from tnd.storage.formats.cf.packing import unpack
from tnd.storage.formats.hdf5_file import direct_reader, is_partly_written, opened

_UNDECODED: dict[str, Any] = {"decode_cf": False, "cache": False, "create_default_indexes": False}


class NetcdfArray(Readable):
    """A variable that netCDF4 reads. The file is opened for each read, since an open one caches chunks."""

    def __init__(self, name: str, like: Readable) -> None:
        self.shape, self.dtype, self.units, self.path = like.shape, like.dtype, like.units, like.path
        self._name = name

    def read(self, box: Box) -> np.ndarray:
        import netCDF4

        with (
            as_input_error(f"cannot read {self._name} from {self.path}", OSError, RuntimeError, IndexError),
            NETCDF4_PYTHON_LOCK,  # the C library is not thread-safe, and xarray takes this lock too
            netCDF4.Dataset(self.path) as file,  # type: ignore[arg-type]
        ):
            variable = file[self._name]
            variable.set_auto_maskandscale(False)
            if isinstance(variable.chunking(), list):
                variable.set_var_chunk_cache(size=math.prod(self.units[0]) * self.dtype.itemsize)
            return np.asarray(variable[box], self.dtype)


def source_and_engine(path: Location) -> tuple[Any, str]:
    """What xarray opens a file from, and with which engine. The netCDF4 library reads only file systems."""
    if isinstance(path, Path):
        return path, "netcdf4"
    if not (find_spec("h5netcdf") and find_spec("h5py")):
        raise InputError(f"{path} is NetCDF at a URL, which needs: {install_command('netcdf')}")
    file = path.open("rb")
    if file.peek(3)[:3] == b"CDF":
        raise InputError(f"{path} is NetCDF-3, which is read only from a file system; download it first")
    return file, "h5netcdf"


def open_netcdf(path: Location, variable: str | None, reading: RangeReading) -> xr.DataArray:
    default_fills = library("netCDF4", path).default_fillvals
    group, _, name = (variable or "").rpartition("/")
    source, engine = source_and_engine(path)
    with as_input_error(f"cannot read {path} as NetCDF", OSError, ValueError):
        raw = xr.open_dataset(source, engine=engine, group=group or None, **_UNDECODED)
    with raw if isinstance(path, Path) else nullcontext():  # at a URL, the values are read through it
        name = only_variable(raw, name or None, path)
        stored = raw.variables[name]
        attrs = dict(stored.attrs)
        may_have_missing = stored.dtype.kind == "f"
        values: Readable = VariableArray(stored, str(path))
        inside = f"{group}/{name}" if group else name
        if isinstance(path, Path):
            _require_whole(path, raw)
            values = NetcdfArray(inside, values)
        if find_spec("h5py") and "chunksizes" in stored.encoding:  # only NetCDF-4 has the setting
            with opened(path) as file:
                values = direct_reader(path, file, inside, values)
                # Among integers the default can be a reading, so it counts only where cells surely hold it.
                may_have_missing = may_have_missing or is_partly_written(file, inside, stored.shape)
        if may_have_missing and stored.dtype.kind in "iuf":
            # Cells that were never written hold the library's default, which no attribute announces.
            attrs.setdefault("_FillValue", default_fills[stored.dtype.str[1:]])
        return labelled(unpack(values, attrs, reading), stored.dims, name, attrs, raw)


def _require_whole(path: Path, raw: xr.Dataset) -> None:
    """The library reads zeros past the end of a NetCDF-3 file, such as a download that broke off."""
    with path.open("rb") as file:
        signature = file.read(4)
    if not signature.startswith(b"CDF"):
        return
    try:
        if signature != b"CDF\x05":  # SciPy knows where the variables lie in the two older layouts
            from scipy.io import netcdf_file

            netcdf_file(path, mmap=True).close()
        is_whole = path.stat().st_size >= sum(variable.nbytes for variable in raw.variables.values())
    except ValueError:
        is_whole = False
    if not is_whole:
        raise InputError(f"{path} is cut short; copy or download it again")
