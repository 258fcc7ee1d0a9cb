"""Applies the fill values, valid range and packing of the CF conventions as values are read."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from tnd.errors import as_input_error
from tnd.kernels.boxes import Box, extent
from tnd.options.data import RangeReading
from tnd.storage.arrays.placeholders import without_placeholders
from tnd.storage.arrays.readable import Readable
from tnd.storage.formats.cf import cf_encoding, valid_range
from tnd.storage.formats.cf.cf_encoding import CfEncoding, numbers_in
from tnd.storage.formats.cf.valid_range import ValidRange, declared_range

#: Customary marks such as -999 and 9999 start here; a smaller fill value may well be data.
_SMALLEST_SENTINEL = 999
#: So few that each step of unpacking finds them in the cache.
_PIECE_CELLS = 2**18


class Unpacked(Readable):
    """Marked and invalid cells become NaN, and packed integers become what they stand for."""

    def __init__(
        self, stored: Readable, encoding: CfEncoding, marks: list[Any], valid: ValidRange | None
    ) -> None:
        self.stored, self._encoding, self._marks, self._valid = stored, encoding, marks, valid
        self.shape, self.units, self.path = stored.shape, stored.units, stored.path
        self.paths = stored.paths
        self.dtype = encoding.floating if encoding.is_packed or marks or valid else encoding.dtype

    def read(self, box: Box) -> np.ndarray:
        stored = self.stored.read(box).reshape(-1).view(self._encoding.dtype)
        in_place = stored.dtype == self.dtype and stored.flags.writeable
        out = stored if in_place else np.empty(stored.size, self.dtype)
        for start in range(0, stored.size, _PIECE_CELLS):
            out[start : start + _PIECE_CELLS] = self._unpack(stored[start : start + _PIECE_CELLS])
        return out.reshape(extent(box))

    def _unpack(self, stored: np.ndarray) -> np.ndarray:
        values = stored.astype(self.dtype)
        for mark in self._marks:
            values[stored == mark] = np.nan
        if self._encoding.is_packed:
            values *= self._encoding.scale
            values += self._encoding.offset
        if self._valid:
            self._valid.mask(stored, values, self.path or "the store")
        return values

    def storage(self) -> dict[str, Any]:
        return self.stored.storage()


def marks_missing(fill: Any) -> bool:
    """Whether the value of unwritten cells is a mark such as -9999, and no everyday number."""
    return bool(fill) and abs(float(fill.real)) >= _SMALLEST_SENTINEL


def _marks(attrs: Mapping[str, Any], encoding: CfEncoding) -> list[Any]:
    marks = set()
    for key in attrs.keys() & {"_FillValue", "missing_value"}:
        with suppress(ValueError):  # a word such as "none", which no cell can hold
            marks |= {encoding.as_stored(mark) for mark in numbers_in(attrs[key]) if not np.isnan(mark)}
    return list(marks)


def unpack(stored: Readable, attrs: dict[str, Any], reading: RangeReading | None = None) -> Readable:
    """Move the encoding out of `attrs`, so that no result inherits it, and apply it on reading."""
    keys = (*cf_encoding.ATTRIBUTES, *valid_range.ATTRIBUTES)
    found = without_placeholders({key: attrs.pop(key) for key in keys if key in attrs}, stored.dtype)
    if not found or stored.dtype.kind not in "iufc":
        return stored
    with as_input_error(f"cannot use the attributes of {stored.path or 'the store'}", ValueError):
        encoding = CfEncoding.of(stored.dtype, found)
        marks, valid = _marks(found, encoding), declared_range(found, encoding, reading)
    is_needed = encoding.is_packed or marks or valid or encoding.dtype != stored.dtype
    return Unpacked(stored, encoding, marks, valid) if is_needed else stored


def within_valid_range(x: xr.DataArray) -> xr.DataArray:
    """Mask the cells outside the valid range, which xarray leaves as an attribute of what it unpacks.

    Arithmetic keeps that attribute too, and drops the encoding, so only an array with one is still as stored.
    """
    is_as_stored = "dtype" in x.encoding and not x.attrs.keys() & {"scale_factor", "add_offset", "_Unsigned"}
    if not (is_as_stored and x.attrs.keys() & valid_range.ATTRIBUTES):
        return x
    where = x.encoding.get("source") or x.name or "the tensor"
    with as_input_error(f"cannot use the attributes of {where}", ValueError):
        encoding = CfEncoding.of(np.dtype(x.encoding["dtype"]), x.encoding)
        if (valid := declared_range(without_placeholders(x.attrs, encoding.stored), encoding, None)) is None:
            return x
    dtype = np.promote_types(x.dtype, np.float32)
    mask = partial(_masked, valid.unpacked(encoding), dtype, where)
    x = x.copy(deep=False, data=mask(x.data) if x.chunks is None else x.data.map_blocks(mask, dtype=dtype))
    x.attrs = {key: value for key, value in x.attrs.items() if key not in valid_range.ATTRIBUTES}
    return x


def _masked(valid: ValidRange, dtype: np.dtype, where: object, block: np.ndarray) -> np.ndarray:
    values = block.astype(dtype)
    valid.mask(block, values, where)
    return values
