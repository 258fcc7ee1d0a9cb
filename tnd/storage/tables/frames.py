"""Frames and two-dimensional arrays, in memory or behind dask, as tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from tnd.budget import memory_budget
from tnd.errors import InputError, MemoryBudgetError, as_input_error, type_of
from tnd.storage.arrays.opened import paths_behind, stamps_behind
from tnd.storage.tables.base import Part, Table, rows_per_part
from tnd.storage.tables.labels import ordinary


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
        cells = pa.array(
            series.astype(object).map(_as_text, na_action="ignore"), pa.string(), from_pandas=True
        )
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    return cells.cast(ordinary(cells.type))


def _as_text(cell: Any) -> str:
    """A number has no spelling, so 1.0 is the same label as 1."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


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
    return Table(
        columns=columns, parts=parts, format="array", paths=paths_behind(array), stamps=stamps_behind(array)
    )


def is_dask_frame(data: Any) -> bool:
    return hasattr(type(data), "npartitions") and hasattr(data, "columns") and data.ndim == 2


def is_arrow_frame(data: Any) -> bool:
    """Whether it hands over its columns by Arrow's interface, as polars and DuckDB do."""
    has_columns = hasattr(type(data), "columns") or hasattr(type(data), "schema")
    return has_columns and hasattr(type(data), "__arrow_c_stream__") and not isinstance(data, pd.DataFrame)


def is_frame(data: Any) -> bool:
    return isinstance(data, pd.DataFrame) or is_dask_frame(data) or is_arrow_frame(data)


def arrow_table(data: Any) -> pa.Table:
    """A frame's own buffers, or as much of a stream as the budget holds."""
    is_stream = not any(hasattr(type(data), size) for size in ("nbytes", "estimated_size"))
    with as_input_error(f"cannot read the {type_of(data)}", pa.ArrowException):
        stream = pa.RecordBatchReader.from_stream(data)
        batches, room = [], memory_budget()
        for batch in stream:
            batches.append(batch)
            if is_stream and (room := room - batch.get_total_buffer_size()) < 0:
                advice = "write it as Parquet, and give that path or a dask frame of it"
                raise MemoryBudgetError(f"the {type_of(data)} does not fit in the memory budget; {advice}")
        table = pa.Table.from_batches(batches, stream.schema)
        fields = [field.with_type(ordinary(field.type)) for field in table.schema]
        return table.cast(pa.schema(fields, table.schema.metadata))


def as_pandas(data: Any) -> Any:
    """A frame of Arrow's interface as one of pandas. As floats, long ids beside a null would change."""
    return arrow_table(data).to_pandas(integer_object_nulls=True) if is_arrow_frame(data) else data


def frame_table(data: Any) -> Table:
    data = as_pandas(data)
    if isinstance(data, pd.DataFrame):
        size = rows_per_part(data.shape[1])
        parts = [FramePart(data.iloc[start : start + size]) for start in range(0, max(len(data), 1), size)]
        return Table(columns=_names(data.columns), parts=parts, format="frame", index=data.index)
    if is_dask_frame(data):
        lazy = [dask.delayed(FramePart)(partition) for partition in data.to_delayed()]
        return Table(columns=_names(data.columns), parts=lazy, format="dask frame")
    if hasattr(data, "ndim") and hasattr(data, "dtype"):
        return _array_table(data)
    advice = "; call its collect() first" if hasattr(type(data), "collect") else ""
    raise InputError(f"a table is a path, a frame or a 2-D array, not a {type_of(data)}{advice}")
