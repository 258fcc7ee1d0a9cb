"""Frames and two-dimensional arrays, in memory or behind dask, as tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from tnd.errors import InputError
from tnd.storage.arrays.opened import paths_behind
from tnd.storage.tables.base import Part, Table, rows_per_part


@dataclass(eq=False)
class FramePart(Part):
    frame: pd.DataFrame

    def __post_init__(self) -> None:
        self.rows = len(self.frame)

    def read(self, columns: Sequence[str]) -> Iterator[pa.Array]:
        named = dict(zip(_names(self.frame.columns), self.frame.columns, strict=True))
        return (_arrow(self.frame[named[name]]) for name in columns)


def _arrow(series: pd.Series) -> pa.Array:
    labels = series.cat.categories if isinstance(series.dtype, pd.CategoricalDtype) else series
    if isinstance(labels.dtype, pd.PeriodDtype | pd.IntervalDtype):  # Arrow cannot compare these
        series = series.astype("category").cat.rename_categories(str)
    try:
        cells = pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # numbers mixed with text
        cells = pa.array(series.astype(object).map(str, na_action="ignore"), pa.string(), from_pandas=True)
    return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells


def _names(columns: Any) -> tuple[str, ...]:
    return tuple(str(name).strip() for name in columns)


def _array_frame(values: np.ndarray, columns: Sequence[str]) -> pd.DataFrame:
    if np.ma.isMaskedArray(values):
        values = np.where(np.ma.getmaskarray(values), None, values.astype(object))  # type: ignore[call-overload]
    return pd.DataFrame(values, columns=list(columns), copy=False)


def _array_part(values: np.ndarray, columns: Sequence[str]) -> FramePart:
    return FramePart(_array_frame(np.asfortranarray(values), columns))


def _array_table(array: Any) -> Table:
    if array.ndim != 2:
        raise InputError(f"a table has two dims, rows and columns, and this array has {array.ndim}")
    named = isinstance(array, xr.DataArray) and array.dims[1] in array.coords
    columns = _names(array[array.dims[1]].values) if named else tuple(f"x{i}" for i in range(array.shape[1]))
    values = array.data if isinstance(array, xr.DataArray) else array
    if not dask.is_dask_collection(values):
        return frame_table(_array_frame(values, columns))
    blocks = values.rechunk({0: rows_per_part(len(columns), values.itemsize), 1: -1}).to_delayed().ravel()
    parts = [dask.delayed(_array_part)(block, columns) for block in blocks]
    return Table(columns=columns, parts=parts, format="array", paths=paths_behind(array))


def is_frame(data: Any) -> bool:
    lazy = hasattr(type(data), "npartitions") and hasattr(data, "columns")
    return lazy or isinstance(data, pd.DataFrame | pa.Table)


def frame_table(data: Any) -> Table:
    if isinstance(data, pa.Table):
        data = data.to_pandas()
    if isinstance(data, pd.DataFrame):
        size = rows_per_part(data.shape[1])
        parts = [FramePart(data.iloc[start : start + size]) for start in range(0, max(len(data), 1), size)]
        return Table(columns=_names(data.columns), parts=parts, format="frame", index=data.index)
    if is_frame(data):
        lazy = [dask.delayed(FramePart)(partition) for partition in data.to_delayed()]
        return Table(columns=_names(data.columns), parts=lazy, format="dask frame")
    if hasattr(data, "ndim") and hasattr(data, "dtype"):
        return _array_table(data)
    kind = type(data).__name__
    raise InputError(f"a table is a path, a pandas or dask frame, or a 2-D array, not a {kind}")
