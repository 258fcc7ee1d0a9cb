"""Attributes that a writer had to fill in, and that say nothing about the values."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_NUMERIC = {
    "scale_factor",
    "add_offset",
    "valid_range",
    "valid_min",
    "valid_max",
    "missing_value",
    "_FillValue",
}


def without_placeholders(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        key: value for key, value in attrs.items() if key not in _NUMERIC or not _says_nothing(key, value)
    }


def _says_nothing(key: str, value: Any) -> bool:
    items = np.ravel(value)
    if items.dtype.kind not in "biufc":  # such as "N/A"
        return not re.search(r"\d|\binf", " ".join(map(str, items.tolist())), re.IGNORECASE)
    if key == "scale_factor" and not items.any():  # packers also write 0 for a constant, which is the offset
        return True
    return not items.size or (key in ("scale_factor", "add_offset") and bool(np.isnan(items).all()))
