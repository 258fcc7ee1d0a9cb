"""Selects part of a tensor by its labels, lazily."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tnd.errors import InputError, unknown_name
from tnd.labels.lookup import describe_range, is_time


def by_labels(array: xr.DataArray, where: Mapping[str, Any]) -> xr.DataArray:
    """`where` gives each dim a label, a list, or a range as "A..B" or {"from": A, "to": B}."""
    for dim, wanted in where.items():
        if dim not in array.dims:
            raise unknown_name("dim", dim, array.dims)
        index = array.get_index(dim)
        try:
            positions = _positions(index, wanted)
        except (KeyError, TypeError, ValueError, OverflowError, pd.errors.InvalidIndexError):
            positions = slice(0)
        if not np.size(np.arange(len(index))[positions]):
            raise InputError(
                f"where: {wanted!r:.80} does not select labels of {dim!r}, which run {describe_range(index)}"
            )
        array = array.isel({dim: positions})
    return array


def _positions(index: pd.Index, wanted: Any) -> Any:
    if isinstance(wanted, list):
        return np.concatenate([np.arange(len(index))[_positions(index, label)].ravel() for label in wanted])
    if isinstance(wanted, str) and ".." in wanted and not (index.dtype.kind == "O" and wanted in index):
        wanted = {end: label for end, label in zip(("from", "to"), wanted.split(".."), strict=True) if label}
    if not isinstance(wanted, dict):
        return index.get_loc(_as_label(index, wanted))
    ends = [_as_label(index, wanted.get(end)) for end in ("from", "to")]
    if index.dtype.kind in "iuf":  # by value, so the order of the labels does not matter
        low, high = sorted(ends) if None not in ends else ends
        inside = index >= (index.min() if low is None else low)
        inside &= index <= (index.max() if high is None else high)
        found = np.flatnonzero(inside)
        return slice(found[0], found[-1] + 1) if len(found) and inside[found[0] : found[-1]].all() else found
    if index.is_monotonic_decreasing and is_time(index):
        reverse = index[::-1].slice_indexer(*ends)
        return slice(len(index) - reverse.stop, len(index) - reverse.start)
    if is_time(index) and not index.is_monotonic_increasing:
        raise ValueError("a range needs sorted times")
    return index.slice_indexer(*ends)


def _as_label(index: pd.Index, label: Any) -> Any:
    """In the index's own type: the year 2020 as a date, and 0.1 as the nearest float32."""
    if label is None:
        return None
    if index.dtype.kind == "f":
        return index.dtype.type(label)
    if index.dtype.kind in "iu":
        return int(label) if isinstance(label, str) else label
    return str(label) if is_time(index) or pd.api.types.is_string_dtype(index) else label
