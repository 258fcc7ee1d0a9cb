"""Applies the fill values and packing of the CF conventions as values are read."""

from typing import Any

import numpy as np
import xarray as xr

from tnd.kernels.boxes import Box, extent
from tnd.storage.readable import Readable

_PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
_SMALLEST_SENTINEL = 999
_PIECE_CELLS = 2**18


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
        stored = self.stored.read(box).reshape(-1)
        in_place = stored.dtype == self.dtype and stored.flags.writeable
        out = stored if in_place else np.empty(stored.size, self.dtype)
        for start in range(0, stored.size, _PIECE_CELLS):  # so that xarray's copies stay in the cache
            out[start : start + _PIECE_CELLS] = self._unpack(stored[start : start + _PIECE_CELLS])
        return out.reshape(extent(box))

    def storage(self) -> dict[str, Any]:
        return self.stored.storage()

    def absent_chunks(self) -> int:
        return self.stored.absent_chunks()


def marks_missing(fill: Any) -> bool:
    """Whether the value of unwritten cells is a mark such as -9999, and no everyday number."""
    return bool(fill) and abs(float(fill.real)) >= _SMALLEST_SENTINEL


def unpack(stored: Readable, attrs: dict[str, Any]) -> Readable:
    """Move the packing out of `attrs`, so that no result inherits it, and apply it on reading."""
    packing = {key: attrs.pop(key) for key in _PACKING if key in attrs}
    needed = {key: value for key, value in packing.items() if np.all(value == value)}  # NaN is NaN already
    return Unpacked(stored, needed) if needed else stored
