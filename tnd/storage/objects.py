"""Opens a tensor that is given as an object: any library's array, or a frame."""

import math
import threading
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr
from dask.array.utils import meta_from_array

from tnd.budget import memory_budget
from tnd.errors import InputError, type_of
from tnd.kernels.boxes import Box
from tnd.storage.arrays.file_arrays import VariableArray
from tnd.storage.arrays.labelled import check_values, default_dims
from tnd.storage.arrays.readable import Readable, contiguous_unit, lazy_array, native
from tnd.storage.formats.cf.packing import within_valid_range
from tnd.storage.formats.zarr_tensor import open_zarr_array

#: Not every library can read from two threads at once.
_READING = threading.Lock()


class _Sliced(Readable):
    """Another library's array that reads only the slice that it is asked for, as h5py's and netCDF4's do."""

    def __init__(self, x: Any) -> None:
        self._x, self.shape = x, tuple(x.shape)
        self.dtype = native(_values(x[(slice(1),) * self.ndim]).dtype)
        chunks = getattr(x, "chunks", None)
        is_chunked = isinstance(chunks, tuple) and all(isinstance(size, int) for size in chunks)
        self.units = (chunks if is_chunked else contiguous_unit(self.shape, self.dtype),)  # type: ignore[assignment]

    def read(self, box: Box) -> np.ndarray:
        with _READING:
            return np.asarray(_values(self._x[box]), self.dtype)


def _values(x: Any) -> np.ndarray | da.Array:
    if isinstance(meta_from_array(x) if isinstance(x, da.Array) else x, np.ma.MaskedArray):
        module: Any = da if isinstance(x, da.Array) else np
        return module.ma.filled(x.astype(np.promote_types(x.dtype, np.float32)), np.nan)
    if isinstance(x, da.Array):
        if np.isnan(x.shape).any():
            raise InputError("the dask array has unknown chunk sizes; call compute_chunk_sizes() first")
        return x
    remedies = ("collect", "to_table", "toarray", "todense", "to_tensor", "full")
    advice = next((f"; call its {name}() first" for name in remedies if hasattr(type(x), name)), None)
    problem = f"cannot use a {type_of(x)} as a dense tensor"
    try:
        values = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(problem + (advice or f": {error}")) from error
    if values.dtype == object and not isinstance(x, np.ndarray):
        raise InputError(problem + (advice or ": it gives no array of numbers"))
    return values.astype(np.float32) if values.dtype.name == "bfloat16" else values


def _other_values(x: Any) -> np.ndarray | da.Array:
    """The values of any library's array."""
    is_sparse = hasattr(x, "dtype") and hasattr(type(x), "nnz")  # pyttb counts a dense tensor's nonzeros too
    if isinstance(x, np.ndarray | np.generic | da.Array) or not hasattr(x, "shape") or is_sparse:
        return _values(x)
    if hasattr(type(x), "to_dask_array"):  # a series
        return x.to_dask_array(lengths=True)
    if hasattr(type(x), "detach"):  # PyTorch's, which may track gradients or lie on a GPU
        x = x.detach().cpu()
        return _values(x.float() if "bfloat16" in str(x.dtype) else x)
    if isinstance(getattr(x, "dtype", None), np.dtype) and hasattr(type(x), "__getitem__") and x.shape:
        is_large = math.prod(x.shape) * x.dtype.itemsize > memory_budget() // 4
        return lazy_array(_Sliced(x)) if is_large else _values(x[...])
    inner = getattr(x, "data", None)  # as in pyttb's and hottbox's tensors
    return _values(inner if isinstance(inner, np.ndarray) and inner.shape == tuple(x.shape) else x)


def _other_dims(x: Any, order: int) -> tuple[str, ...]:
    """The names of its dims, where netCDF4 or PyTorch has them."""
    for names in (getattr(x, "dimensions", None), getattr(x, "names", None)):
        if isinstance(names, tuple) and len(names) == order and all(isinstance(n, str) for n in names):
            return names
    return default_dims(order)


def _of_frame(x: Any) -> xr.DataArray | None:
    if not (hasattr(type(x), "columns") or hasattr(type(x), "schema")):
        return None
    from tnd.storage.tables.frame_tensors import frame_tensor
    from tnd.storage.tables.frames import is_frame

    return frame_tensor(x) if is_frame(x) else None


def _is_loaded(variable: xr.Variable) -> bool:
    """Whether its values are in memory, where two empty selections are views of one array. None is read."""
    try:
        one, other = (variable[(slice(0),) * variable.ndim].data for _ in range(2))
    except Exception:  # a file's backend, each in its own way
        return False
    return not isinstance(one, np.ndarray) or (one.base is not None and one.base is other.base)


def as_labelled(x: Any) -> xr.DataArray:
    """Any tensor as a DataArray that holds a NumPy or a dask array. Lazy data stays lazy."""
    if isinstance(x, xr.Dataset):
        raise InputError(f"choose one variable of the dataset: {', '.join(map(str, x.data_vars))}")
    if isinstance(x, zarr.Array):
        return open_zarr_array(x, None)
    if isinstance(x, xr.Variable):
        x = xr.DataArray(x)
    if not isinstance(x, xr.DataArray):
        if (matrix := _of_frame(x)) is None:
            values = _other_values(x)
            matrix = xr.DataArray(values, dims=_other_dims(x, values.ndim)).rename(None)
        x = matrix
    check_values(x.shape, x.dtype, x.dims, "the tensor")
    if x.chunks is None and not _is_loaded(x.variable):
        x = x.copy(deep=False, data=lazy_array(VariableArray(x.variable, x.encoding.get("source"))))
    elif (values := _values(x.data)) is not x.data:
        x = x.copy(deep=False, data=values)
    return within_valid_range(x)
