"""Finds labels along a dim, however a table or a user spells them."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tnd.errors import InputError
from tnd.labels.tensor import Labels
from tnd.options.embedding import LabelOptions
from tnd.storage.arrays.labelled import shown_label
from tnd.storage.tables import spelling

_PLAIN = LabelOptions.parse({})
_ZONE = r":.*(?:Z|[-+]\d\d:?\d\d)$"


def index_of(labels: Labels, mode: int) -> pd.Index:
    """A dim's labels. Without any, they are its positions."""
    dim = labels.dims[mode]
    return labels.coords.indexes[dim] if dim in labels.coords.xindexes else pd.RangeIndex(labels.shape[mode])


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
    """A time that names no zone is in `zone`."""
    times = spelling.date_labels(texts.tolist(), date_format, where)
    times = pd.to_datetime(texts if times is None else times, format="ISO8601", errors="coerce", utc=True)
    if zone is None:
        return times
    local = times.tz_localize(None).tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    return times.tz_convert(zone).where(texts.str.contains(_ZONE), local)


def _numbers(texts: pd.Index, are_whole: bool, decimal: str | None, where: str) -> pd.Index:
    """Among whole numbers, 1.000 may be a thousand."""
    marks = [decimal] if decimal else [".", ","]
    numbers = spelling.number_labels(pa.array(texts, pa.string()), marks, are_whole, where)
    return pd.Index(pd.to_numeric(texts, errors="coerce") if numbers is None else numbers)


def _positions(index: pd.Index, asked: pd.Index, dim: str, options: LabelOptions) -> np.ndarray:
    is_text, where = asked.inferred_type == "string", f"the dim {dim!r}"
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


def locate(index: pd.Index, wanted: Any, dim: str, options: LabelOptions = _PLAIN) -> np.ndarray:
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
        positions = _positions(index, asked, dim, options)
    if positions.min() < 0:
        label = shown_label(asked[int(positions.argmin())])
        ends = (shown_label(index[0]), shown_label(index[-1]))
        raise InputError(
            f"the model has no label {label!r:.60} along {dim!r}; its first is {ends[0]}, its last {ends[1]}"
        )
    return positions[codes]
