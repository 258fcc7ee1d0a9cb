"""Opens a tensor that is given as an object: an array of NumPy, dask, zarr or xarray, or a frame."""

from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from dask.array.utils import meta_from_array

from tnd.errors import InputError, as_input_error
from tnd.storage.arrays.file_arrays import VariableArray
from tnd.storage.arrays.labelled import check_values, default_dims
from tnd.storage.arrays.readable import lazy_array
from tnd.storage.formats.cf.packing import within_valid_range
from tnd.storage.formats.zarr_tensor import open_zarr_array


def _values(x: Any) -> np.ndarray | da.Array:
    if isinstance(meta_from_array(x) if isinstance(x, da.Array) else x, np.ma.MaskedArray):
        module: Any = da if isinstance(x, da.Array) else np
        return module.ma.filled(x.astype(np.promote_types(x.dtype, np.float32)), np.nan)
    if isinstance(x, da.Array):
        if np.isnan(x.shape).any():
            raise InputError("the dask array has unknown chunk sizes; call compute_chunk_sizes() first")
        return x
    problem = f"cannot use a {type(x).__name__} as a dense tensor"
    with as_input_error(problem, TypeError, ValueError, RuntimeError):
        return np.asarray(x)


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
    if isinstance(x, pd.DataFrame):
        x = xr.DataArray(x)
    if not isinstance(x, xr.DataArray):
        values = _values(x)
        x = xr.DataArray(values, dims=default_dims(values.ndim)).rename(None)
    check_values(x.shape, x.dtype, x.dims, "the tensor")
    if x.chunks is None and not _is_loaded(x.variable):
        x = x.copy(deep=False, data=lazy_array(VariableArray(x.variable, x.encoding.get("source"))))
    elif (values := _values(x.data)) is not x.data:
        x = x.copy(deep=False, data=values)
    return within_valid_range(x)
