"""Finds labels along a dim: exactly, or however a table or a user spells them."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from tnd.errors import InputError
from tnd.options.embedding import LabelOptions
from tnd.storage.arrays.labelled import shown_label
from tnd.storage.tables import spelling

#: The end of a time that names its zone.
_ZONE = r":.*(?:Z|[-+]\d\d:?\d\d)$"


def is_time(index: pd.Index) -> bool:
    return isinstance(index, pd.DatetimeIndex | xr.CFTimeIndex)


def describe_range(index: pd.Index) -> str:
    """The first and the last label, for an error."""
    return f"from {shown_label(index[0])} to {shown_label(index[-1])}"


def reordering(index: pd.Index, wanted: pd.Index, dim: str) -> np.ndarray | None:
    """The positions in the data's `index` of a model's labels, matched exactly. None if they are in order."""
    if wanted.equals(index):
        return None
    if not (wanted.is_unique and index.is_unique):
        raise InputError(f"dim {dim!r} has repeated labels, in another order than the model's")
    order = index.get_indexer(wanted)
    if (order < 0).any():
        raise InputError(f"the data lacks the model's label {wanted[order < 0][0]} along {dim!r}")
    return order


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
        return index.get_indexer(
            asked.astype(index.dtype) if index.dtype.kind == "f" == asked.dtype.kind else asked
        )
    positions = index.get_indexer(asked)
    if positions.min() < 0 and (shown := _tidy(index)).is_unique:
        return np.where(positions < 0, shown.get_indexer(_tidy(asked)), positions)
    return positions


def locate(index: pd.Index, wanted: Any, dim: str, options: LabelOptions | None = None) -> np.ndarray:
    """The position of one label, or of each in a list. Text is read as that of a long table is."""
    if not index.is_unique:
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
