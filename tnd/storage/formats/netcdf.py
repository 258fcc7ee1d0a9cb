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
from tnd.storage.formats.signatures import start_of

UNDECODED: dict[str, Any] = {"decode_cf": False, "cache": False, "create_default_indexes": False}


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
    library("netCDF4", path)
    group, _, name = (variable or "").rpartition("/")
    source, engine = source_and_engine(path)
    with as_input_error(
        f"cannot read {path} as NetCDF", OSError, ValueError, RuntimeError, LookupError, AttributeError
    ):
        raw = xr.open_dataset(source, engine=engine, group=group or None, **UNDECODED)
    with raw if isinstance(path, Path) else nullcontext():  # at a URL, the values are read through it
        if not raw.variables and find_spec("h5py") and (groups := _groups(path, group)):
            raise InputError(f"{path} holds groups ({', '.join(groups)}); name a variable as group/variable")
        name = only_variable(raw, name or None, path)
        stored = raw.variables[name]
        attrs = dict(stored.attrs)
        has_unwritten = False
        values: Readable = VariableArray(stored, str(path))
        inside = f"{group}/{name}" if group else name
        if isinstance(path, Path):
            _require_whole(path, raw)
            values = NetcdfArray(inside, values)
        if find_spec("h5py") and "chunksizes" in stored.encoding:  # only NetCDF-4 has the setting
            with opened(path) as file:
                values = direct_reader(path, file, inside, values)
                has_unwritten = is_partly_written(file, inside, stored.shape)
        mark_default_fill(stored.dtype, attrs, has_unwritten)
        return labelled(unpack(values, attrs, reading), stored.dims, name, attrs, raw)


def mark_default_fill(dtype: np.dtype, attrs: dict[Any, Any], has_unwritten: bool = False) -> None:
    """Cells that were masked or never written hold the library's default, which no attribute announces.

    It is also a reading where values use all of a small type: in bytes, and in unsigned or packed shorts.
    """
    is_short = dtype.itemsize == 2 and dtype.kind == "i"
    is_spare = dtype.itemsize >= 4 or (
        is_short and not attrs.keys() & {"scale_factor", "add_offset", "_Unsigned"}
    )
    if dtype.kind in "iuf" and (is_spare or has_unwritten):
        attrs.setdefault("_FillValue", library("netCDF4", "NetCDF").default_fillvals[dtype.str[1:]])


def _groups(path: Location, parent: str) -> list[str]:
    if start_of(path).startswith(b"CDF"):
        return []
    with opened(path) as file:
        return [item.name[1:] for item in file[parent or "/"].values() if hasattr(item, "keys")]


def _require_whole(path: Path, raw: xr.Dataset) -> None:
    """The library reads zeros past the end of a NetCDF-3 file, such as a download that broke off."""
    signature = start_of(path)[:4]
    if not signature.startswith(b"CDF"):
        return
    try:
        if signature != b"CDF\x05":  # SciPy knows where the variables lie in the two older layouts
            from scipy.io import netcdf_file

            netcdf_file(path, mmap=True).close()
        is_whole = path.stat().st_size >= sum(variable.nbytes for variable in raw.variables.values())
    except (ValueError, LookupError, TypeError):
        is_whole = False
    if not is_whole:
        raise InputError(f"{path} is damaged or cut short; copy or download it again")
