"""Finds labels, and ranges of them, along a dim: exactly, or however a table or a user spells them."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from tnd.errors import InputError, unknown_name
from tnd.kernels.agreement import positions_in
from tnd.options.embedding import LabelOptions
from tnd.storage.arrays.labelled import hashed, shown_label
from tnd.storage.tables import spelling

#: The end of a time that names its zone.
_ZONE = r":.*(?:Z|[-+]\d\d:?\d\d)$"


def is_time(index: pd.Index) -> bool:
    return isinstance(index, pd.DatetimeIndex | xr.CFTimeIndex)


def describe_range(index: pd.Index) -> str:
    """The first and the last label, for an error."""
    return f"from {shown_label(index[0])} to {shown_label(index[-1])}"


def is_one_label(index: pd.Index, wanted: Any) -> bool:
    is_tuple = isinstance(index, pd.MultiIndex) and isinstance(wanted, tuple)
    return is_tuple or not pd.api.types.is_list_like(wanted) or getattr(wanted, "ndim", 1) == 0


def _as_index(index: pd.Index, wanted: Any, dim: str) -> pd.Index:
    if is_one_label(index, wanted):
        wanted = np.asarray(wanted)[None] if hasattr(wanted, "ndim") else [wanted]
    if not isinstance(wanted, Set | Mapping) and getattr(wanted, "ndim", 1) == 1:
        asked = wanted if isinstance(wanted, pd.Index) else pd.Index(wanted)
        if isinstance(asked.dtype, pd.CategoricalDtype):
            return pd.Index(np.asarray(asked))
        if asked.inferred_type != "mixed" or not any(isinstance(each, list | slice) for each in asked):
            return asked
    raise InputError(f"give one label or a flat list of labels for the dim {dim!r}")


def _tidy(labels: pd.Index) -> pd.Index:
    return pd.Index(spelling.tidy_labels(pa.array(map(shown_label, labels), pa.string())), object)


def _dates(texts: pd.Index, zone: Any, date_format: str | None, where: str) -> pd.DatetimeIndex:
    """Texts as times. One that names no zone is in `zone`."""
    times = spelling.date_labels(texts.tolist(), date_format, where)
    times = pd.to_datetime(texts if times is None else times, format="ISO8601", errors="coerce", utc=True)
    if zone is None:
        return times
    local = times.tz_localize(None).tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    return times.tz_convert(zone).where(texts.str.contains(_ZONE), local)


def _numbers(texts: pd.Index, are_whole: bool, decimal: str | None, where: str) -> pd.Index:
    """Texts as numbers. Where the dim's labels are whole numbers, 1.000 may mean a thousand."""
    marks = [decimal] if decimal else [".", ","]
    numbers = spelling.number_labels(pa.array(texts, pa.string()), marks, are_whole, where)
    return pd.Index(pd.to_numeric(texts, errors="coerce") if numbers is None else numbers)


def _positions(index: pd.Index, asked: pd.Index, dim: str, options: LabelOptions) -> np.ndarray:
    is_text = asked.inferred_type == "string"
    where = f"the dim {dim!r}"
    if isinstance(index, pd.DatetimeIndex):
        if is_text or asked.inferred_type == "date":
            asked = _dates(_tidy(asked), index.tz, options.date_format, where)
        if index.tz is None and getattr(asked, "tz", None):  # a table's times were turned to UTC too
            asked = asked.tz_convert(None)
        return index.get_indexer(asked)
    if index.dtype.kind in "iuf":
        if is_text:
            asked = _numbers(_tidy(asked), index.dtype.kind != "f", options.decimal, where)
        return positions_in(index, asked)
    positions = index.get_indexer(asked)
    if positions.min() < 0 and (shown := _tidy(index)).is_unique:
        return np.where(positions < 0, shown.get_indexer(_tidy(asked)), positions)
    return positions


def locate(index: pd.Index, wanted: Any, dim: str, options: LabelOptions | None = None) -> np.ndarray:
    """The position of one label, or of each in a list. Text is read as that of a long table is."""
    if not hashed(index).is_unique:
        raise InputError(f"dim {dim!r} has repeated labels, so a label does not name one index")
    if not len(asked := _as_index(index, wanted, dim)):
        return np.empty(0, np.intp)
    codes: Any = slice(None)
    if asked.dtype.kind == "O":  # text is slow to read, and repeats
        codes, asked = asked.factorize(use_na_sentinel=False)
    positions = np.where(asked.to_flat_index().isna(), -1, 0)
    if not positions.any():
        positions = _positions(index, asked, dim, options or LabelOptions.parse({}))
    if positions.min() < 0:
        label = shown_label(asked[int(positions.argmin())])
        raise InputError(
            f"the model has no label {label!r:.60} along {dim!r}, whose labels run {describe_range(index)}"
        )
    return positions[codes]


def by_labels(array: xr.DataArray, where: Mapping[str, Any]) -> xr.DataArray:
    """`where` gives each dim a label, a list, or a range as "A..B" or {"from": A, "to": B}."""
    for dim, wanted in where.items():
        if dim not in array.dims:
            raise unknown_name("dim", dim, array.dims)
        index = array.get_index(dim)
        try:
            positions = _selected(index, wanted)
        except (KeyError, TypeError, ValueError, OverflowError, pd.errors.InvalidIndexError):
            positions = slice(0)
        if not np.size(np.arange(len(index))[positions]):
            raise InputError(
                f"where: {wanted!r:.80} does not select labels of {dim!r}, which run {describe_range(index)}"
            )
        array = array.isel({dim: positions})
    return array


def _selected(index: pd.Index, wanted: Any) -> Any:
    if isinstance(wanted, list):
        return np.concatenate([np.arange(len(index))[_selected(index, label)].ravel() for label in wanted])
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
