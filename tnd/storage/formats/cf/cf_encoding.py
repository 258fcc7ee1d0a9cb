"""What the attributes of the CF conventions say about how values are stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

ATTRIBUTES = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")


@dataclass(frozen=True)
class CfEncoding:
    stored: np.dtype
    #: The same with the sign that the values are meant to have.
    dtype: np.dtype
    #: The type that holds the unpacked values, and NaN.
    floating: np.dtype
    scale: float = 1.0
    offset: float = 0.0

    @classmethod
    def of(cls, dtype: np.dtype, attrs: Mapping[str, Any]) -> "CfEncoding":
        """A ValueError means that an attribute is no single number."""
        given = {key: attrs[key] for key in ("scale_factor", "add_offset") if key in attrs}
        try:
            packing = {key: number_in(value) for key, value in given.items()}
        except ValueError:
            shown = " and ".join(f"{key} is {value}" for key, value in given.items())
            raise ValueError(f"{shown}, where one number belongs") from None
        floating = np.result_type(np.float32, dtype, *packing.values())
        scale, offset = float(packing.get("scale_factor", 1)), float(packing.get("add_offset", 0))
        if not ((scale or offset) and np.isfinite([scale, offset]).all()):
            raise ValueError(f"scale_factor is {scale:g} and add_offset is {offset:g}")
        stored = dtype
        unsigned = str(attrs.get("_Unsigned", "")).lower()
        if dtype.kind in "iu" and unsigned in ("true", "false"):
            dtype = np.dtype(f"{'u' if unsigned == 'true' else 'i'}{dtype.itemsize}")
        elif dtype == np.int8 and _is_range_of_unsigned_bytes(attrs.get("valid_range", ())):
            dtype = np.dtype(np.uint8)
        return cls(stored, dtype, floating, scale, offset)

    @property
    def is_packed(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def as_stored(self, number: Any) -> Any:
        """An attribute's number as a cell would hold it: rounded, or read with the other sign."""
        if self.dtype.kind in "fc":
            with np.errstate(over="ignore"):
                return self.dtype.type(number)
        if self.stored != self.dtype and number.dtype.kind in "iu" and holds(self.stored, number.item()):
            return number.astype(self.stored).view(self.dtype).item()
        return number.item()


def holds(dtype: np.dtype, number: float) -> bool:
    """Whether a type of integers has this number."""
    return np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number)


def numbers_in(value: Any) -> np.ndarray:
    """The numbers of an attribute, which some writers spell as text."""
    found = np.ravel(value)
    if found.dtype.kind in "biufc":
        return found
    words = " ".join(found.astype(str)).replace(",", " ").split()
    return np.array([int(word) if word.lstrip("+-").isdecimal() else float(word) for word in words])


def number_in(value: Any) -> Any:
    if (found := numbers_in(value)).size != 1:
        raise ValueError(f"{value} is not one number")
    return found[0]


def _is_range_of_unsigned_bytes(declared: Any) -> bool:
    """A range such as 0 to 255 is NetCDF's older way to declare unsigned bytes."""
    ends = np.ravel(declared)
    is_pair = ends.dtype.kind in "iu" and ends.size == 2
    return bool(is_pair and ends[0] >= 0 and (127 < ends[1] <= 255 or -128 <= ends[1] < 0))
