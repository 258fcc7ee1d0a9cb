"""A frame of numbers as a labelled matrix, whichever library holds it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from tnd.budget import memory_budget
from tnd.errors import InputError, as_input_error
from tnd.storage.arrays.labelled import default_dims
from tnd.storage.tables.frames import arrow_table, is_dask_frame

_NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")


def _number_type(column: pd.Series) -> np.dtype | None:
    """A type that holds the column, with NaN for its nulls; None if it holds other things than numbers."""
    kind = column.dtype
    if isinstance(kind, np.dtype) and kind.kind in "biufc":
        return kind
    if kind.kind in "biuf":
        return np.promote_types(getattr(kind, "numpy_dtype", np.float64), np.float32)
    cells = column.cat.categories if isinstance(kind, pd.CategoricalDtype) else column
    if isinstance(kind, pd.ArrowDtype):
        is_number = pa.types.is_decimal(kind.pyarrow_dtype) or pa.types.is_null(kind.pyarrow_dtype)
    else:
        is_number = pd.api.types.infer_dtype(cells) in _NUMBERS
    return np.dtype(np.float64) if is_number else None


def _values(frame: pd.DataFrame, dtype: np.dtype, first: int) -> np.ndarray:
    """The columns from the `first` on."""
    out = np.empty((len(frame), frame.shape[1] - first), dtype, "F")
    for at, (name, column) in enumerate(frame.iloc[:, first:].items()):
        with as_input_error(f"column {name!r} of the frame holds more than numbers", TypeError, ValueError):
            if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
                out[:, at] = column
            elif column.dtype.kind in "biuf":
                out[:, at] = column.to_numpy(dtype, na_value=np.nan)
            else:
                out[:, at] = column.astype(object).to_numpy(na_value=np.nan)
    return out


def _row_labels(frame: pd.DataFrame, first: int) -> pd.Index:
    return pd.Index(frame.iloc[:, 0]) if first else frame.index


def _plain(index: pd.Index) -> pd.Index:
    """Labels that Arrow backs, in NumPy's types."""
    if isinstance(index.dtype, pd.StringDtype):
        return index.astype(object)
    if not isinstance(index.dtype, pd.ArrowDtype):
        return index
    return pd.Index(pa.array(index).to_pandas(date_as_object=False), name=index.name)


def _layout(frame: pd.DataFrame) -> tuple[np.dtype, int]:
    """The values' type and their first column. Without an index, a first column of text or dates is one."""
    types = [_number_type(column) for _, column in frame.items()]
    has_index = any(frame.index.names) or frame.index.dtype.kind not in "iu"
    first = int(len(types) > 1 and types[0] is None and not has_index)
    for at in (at for at in range(first, len(types)) if types[at] is None):
        raise InputError(
            f"column {frame.columns[at]!r} of the frame holds {frame.dtypes.iloc[at]} values, not numbers; "
            "drop it, or put it into the index"
        )
    return np.result_type(*set(types[first:]) or [np.float64]), first  # type: ignore[arg-type]


def _matrix(values: Any, rows: pd.Index, frame: pd.DataFrame, first: int) -> xr.DataArray:
    if first and not rows.is_unique:
        raise InputError(
            f"column {rows.name!r} of the frame holds no numbers, and repeats its labels; drop it, or put it "
            "into the index"
        )
    indexes = _plain(rows), frame.columns[first:]
    dims = [
        index.name if isinstance(index.name, str) else default
        for index, default in zip(indexes, default_dims(2), strict=True)
    ]
    return xr.DataArray(values, list(zip(dims, indexes, strict=True))).rename(None)


def _lazy(
    parts: Sequence[Any], lengths: Sequence[int], frame: pd.DataFrame, dtype: np.dtype, first: int
) -> Any:
    convert = dask.delayed(partial(_values, dtype=dtype, first=first), pure=False)
    shapes = [(length, frame.shape[1] - first) for length in lengths]
    blocks = [da.from_delayed(convert(part), shape, dtype) for part, shape in zip(parts, shapes, strict=True)]
    return da.concatenate([block for block in blocks if len(block)] or blocks)


def _of_dask(frame: Any) -> xr.DataArray:
    """Its partitions stay where they are. One pass finds their lengths and their labels."""
    dtype, first = _layout(frame._meta)
    parts = frame.to_delayed()
    indexes = dask.compute(*(dask.delayed(_row_labels)(part, first) for part in parts))
    rows = indexes[0].append(list(indexes[1:]))
    if rows.name is None and rows.dtype.kind in "iu" and not rows.is_unique:  # each partition counts anew
        rows = pd.RangeIndex(len(rows))
    return _matrix(_lazy(parts, list(map(len, indexes)), frame._meta, dtype, first), rows, frame._meta, first)


def frame_tensor(frame: Any) -> xr.DataArray:
    if is_dask_frame(frame):
        return _of_dask(frame)
    if not isinstance(frame, pd.DataFrame):
        frame = arrow_table(frame).to_pandas(types_mapper=pd.ArrowDtype)  # which copies nothing
    types = set(frame.dtypes)
    if len(types) == 1 and all(isinstance(kind, np.dtype) and kind.kind in "biufc" for kind in types):
        return _matrix(frame.to_numpy(), frame.index, frame, 0)
    dtype, first = _layout(frame)
    row_bytes, budget = max(1, frame.shape[1]) * dtype.itemsize, memory_budget()
    if len(frame) * row_bytes <= budget // 4:
        values = _values(frame, dtype, first)
    else:  # a copy of it all would take the budget
        step = max(1, min(budget // 32, 2**25) // row_bytes)
        runs = [frame.iloc[start : start + step] for start in range(0, len(frame), step)]
        parts = [dask.delayed(run, traverse=False) for run in runs]
        values = _lazy(parts, list(map(len, runs)), frame, dtype, first)
    return _matrix(values, _row_labels(frame, first), frame, first)
