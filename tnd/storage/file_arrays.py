"""Reads boxes of .npy and NetCDF files, and unpacks CF-encoded values."""

from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xarray as xr

from tnd.kernels.boxes import Box, Shape
from tnd.storage.readable import Readable, contiguous_unit, native

PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
_SMALLEST_SENTINEL = 999


class NpyHeader(NamedTuple):
    shape: Shape
    fortran: bool
    dtype: np.dtype


def read_npy_header(file: IO[bytes]) -> NpyHeader:
    first = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
    return NpyHeader(*read(file))


class NpyArray(Readable):
    """A .npy file, or one that begins at `start` in an archive."""

    path: str

    def __init__(self, path: str, start: int = 0) -> None:
        self.path = path
        with self._file().open("rb") as file:
            file.seek(start)
            self._header, self._start = read_npy_header(file), file.tell()
        if self._header.dtype.hasobject:
            raise ValueError("it holds pickled objects")
        self.shape, self.dtype = self._header.shape, native(self._header.dtype)
        self._map()  # it notices a file that is cut short

    @property
    def units(self) -> tuple[tuple[int, ...], ...]:  # type: ignore[override]
        return (contiguous_unit(self.shape, self.dtype, self._header.fortran),)

    def _file(self) -> Path:
        return Path(self.path)

    def _map(self) -> np.ndarray:
        # Mapped anew for each read: pages of a lasting map would count as the worker's memory.
        shape, fortran, dtype = self._header
        return np.memmap(self._file(), dtype, "r", self._start, shape, "F" if fortran else "C")

    def read(self, box: Box) -> np.ndarray:
        return np.array(self._map()[box], self.dtype, order="C")


class VariableArray(Readable):
    """A variable that xarray indexes lazily, as it does for NetCDF files."""

    def __init__(self, variable: xr.Variable, path: str | None) -> None:
        self.variable, self.path = variable, path
        self.shape, self.dtype = variable.shape, native(variable.dtype)

    @property
    def units(self) -> tuple[tuple[int, ...], ...]:  # type: ignore[override]
        if chunks := self.variable.encoding.get("preferred_chunks"):
            return (tuple(int(np.max(chunks.get(dim, 1))) for dim in self.variable.dims),)
        return (contiguous_unit(self.shape, self.dtype),)

    def read(self, box: Box) -> np.ndarray:
        return np.asarray(self.variable[box].values, self.dtype)


class Unpacked(Readable):
    """Fill values become NaN, and packed integers become what they stand for."""

    def __init__(self, stored: Readable, packing: dict[str, Any]) -> None:
        self.stored, self.packing = stored, packing
        self.shape, self.units, self.path = stored.shape, stored.units, stored.path
        self.dtype = self._unpack(np.zeros(1, stored.dtype)).dtype

    @property
    def paths(self) -> tuple[str, ...]:
        return self.stored.paths

    def _unpack(self, values: np.ndarray) -> np.ndarray:
        flat = xr.Variable("cell", values.reshape(-1), dict(self.packing))
        return xr.conventions.decode_cf_variable("values", flat).values.reshape(values.shape)

    def read(self, box: Box) -> np.ndarray:
        return self._unpack(self.stored.read(box))

    def storage(self) -> dict[str, Any]:
        return self.stored.storage()

    def absent_chunks(self) -> int:
        return self.stored.absent_chunks()


def marks_missing(fill: Any) -> bool:
    """Whether the value of unwritten cells is a mark such as -9999, and no everyday number."""
    return bool(fill) and abs(float(fill.real)) >= _SMALLEST_SENTINEL


def unpack(stored: Readable, attrs: dict[str, Any]) -> Readable:
    """Move the packing out of `attrs`, so that no result inherits it, and apply it on reading."""
    packing = {key: attrs.pop(key) for key in PACKING if key in attrs}
    needed = {key: value for key, value in packing.items() if np.all(value == value)}  # NaN is NaN already
    return Unpacked(stored, needed) if needed else stored
