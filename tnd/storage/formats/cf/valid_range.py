"""The range that `valid_range`, `valid_min` and `valid_max` declare. Cells outside it are missing.

The CF conventions give it in the stored units. Files also give it in unpacked units, or keep one from before
a change of units, so the range is checked against the values that it rules out.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from tnd.errors import InputError
from tnd.options.data import RangeReading
from tnd.storage.formats.cf.cf_encoding import CfEncoding, holds, number_in, numbers_in

ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
#: Flags are a few codes, and outliers are rare. Values beyond both limits look like measurements.
_MAX_FLAGS, _MAX_OUTLIERS = 16, 0.01
_BY_OPTION = (
    "set valid_range to 'ignore' to keep all values, or to 'stored' or 'unpacked' to apply the range in "
    "those units"
)
_BY_ATTRIBUTE = "to keep all values, drop the attribute from the array"

log = logging.getLogger("tnd")


@dataclass(frozen=True)
class ValidRange:
    low: Any
    high: Any
    #: The attributes as the file has them.
    declared: str
    #: The user's choice. An array that is handed over has no such option.
    reading: RangeReading | None

    def unpacked(self, encoding: CfEncoding) -> "ValidRange":
        """For values that are unpacked already, and so rounded."""
        margin = 0.5 if encoding.is_packed and encoding.dtype.kind in "iu" else 0
        packed = (self.low - margin, self.high + margin)
        ends = [float(end) * encoding.scale + encoding.offset for end in packed]
        return replace(self, low=min(ends), high=max(ends))

    def mask(self, stored: np.ndarray, values: np.ndarray, where: object) -> None:
        """Put NaN in `values` where `stored` is outside."""
        outside = (stored < self.low) | (stored > self.high)
        if not outside.any():
            return
        present = ~np.isnan(values)
        ruled_out = values[outside & present]
        if ruled_out.size and self.reading in ("auto", None):
            share = ruled_out.size / np.count_nonzero(present)
            if share > _MAX_OUTLIERS and len(np.unique(ruled_out)) > _MAX_FLAGS:
                raise InputError(
                    f"{self.declared} rules out {share:.0%} of the values in a part of {where}. They run "
                    f"from {ruled_out.min():g} to {ruled_out.max():g} and look like measurements, so the "
                    f"range may be in other units; {_BY_OPTION if self.reading else _BY_ATTRIBUTE}"
                )
            _warn_once(self.declared, _keeping(self.reading))
        values[outside] = np.nan


def _keeping(reading: RangeReading | None) -> str:
    return "set valid_range to 'ignore' to keep all values" if reading else _BY_ATTRIBUTE


@lru_cache(maxsize=256)
def _warn_once(declared: str, advice: str) -> None:
    log.warning("cells outside %s count as missing; %s", declared, advice)


def declared_range(
    attrs: Mapping[str, Any], encoding: CfEncoding, units: RangeReading | None
) -> ValidRange | None:
    """In stored units; None where it rules nothing out. A ValueError means that it is no range."""
    given = {key: attrs[key] for key in ATTRIBUTES if key in attrs}
    dtype = encoding.dtype
    if not (given and encoding.scale) or units == "ignore" or dtype.kind not in "iuf":
        return None
    declared = ", ".join(f"{key} {' to '.join(map(str, np.ravel(value)))}" for key, value in given.items())
    try:
        ends = _ends(given)
        if ends[0] == ends[1] and units in ("auto", None):  # a placeholder, such as 0 to 0
            return None
        low, high = _in_stored_units(ends, encoding, units or "auto")
    except ValueError:
        raise ValueError(f"{declared} is no range; {_keeping(units)}") from None
    least, most = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return None if low <= least and high >= most else ValidRange(low, high, declared, units)


def _ends(given: Mapping[str, Any]) -> list[Any]:
    if "valid_range" in given:
        low, high = numbers_in(given["valid_range"])
    else:
        low, high = number_in(given.get("valid_min", np.nan)), number_in(given.get("valid_max", np.nan))
    return [np.float64(-np.inf) if np.isnan(low) else low, np.float64(np.inf) if np.isnan(high) else high]


def _in_stored_units(ends: list[Any], encoding: CfEncoding, units: RangeReading) -> list[Any]:
    literal = [encoding.as_stored(end) for end in ends]
    packed = np.array([(float(end) - encoding.offset) / encoding.scale for end in ends])
    is_unpacked = units == "unpacked" or (units == "auto" and _seems_unpacked(literal, packed, encoding))
    if encoding.is_packed and is_unpacked:
        # Packing has rounded a value at an end, perhaps outwards.
        rounded = packed.astype(encoding.dtype) if encoding.dtype.kind == "f" else packed.round()
        literal = rounded.tolist()[:: 1 if encoding.scale > 0 else -1]
    elif encoding.scale < 0 and np.isfinite(literal).all():
        literal.sort()
    if literal[0] > literal[1]:
        raise ValueError("its ends are reversed")
    return literal


def _seems_unpacked(literal: list[Any], packed: np.ndarray, encoding: CfEncoding) -> bool:
    """Whether the ends cannot be packed integers, or are floats that packed integers can stand for."""
    if encoding.dtype.kind == "f":
        return False
    ends = [end for end in literal if np.isfinite(end)]
    if not all(holds(encoding.dtype, end) for end in ends):
        return True
    reachable = all(holds(encoding.dtype, round(end)) for end in packed if np.isfinite(end))
    return reachable and all(isinstance(end, float) for end in ends)
