"""Attributes that a writer had to fill in, and that say nothing about the values."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_PACKING = {"scale_factor", "add_offset"}
_NUMERIC = {*_PACKING, "valid_range", "valid_min", "valid_max", "missing_value", "_FillValue"}


def without_placeholders(attrs: Mapping[Any, Any], stored: np.dtype) -> dict[Any, Any]:
    """The attributes of values of the type `stored`."""
    kept = {key: value for key, value in attrs.items() if not _says_nothing(key, value, stored)}
    # With an offset, a scale of 0 is how a constant is packed.
    packing = kept.get("scale_factor", 1), kept.get("add_offset", 0)
    if all(np.ravel(number).tolist() == [0] for number in packing):
        del kept["scale_factor"]
    return kept


def _says_nothing(key: str, value: Any, stored: np.dtype) -> bool:
    if key not in _NUMERIC:
        return False
    items = np.ravel(value)
    if items.dtype.kind not in "biufc":  # such as "N/A"
        return not re.search(r"\d|\binf", " ".join(map(str, items.tolist())), re.IGNORECASE)
    # Among integers, NaN is left by packing that failed, and their values mean nothing.
    return not items.size or (key in _PACKING and stored.kind == "f" and bool(np.isnan(items).all()))
