"""Puts names, coordinates and attributes on stored values, whatever file they came from."""

import threading
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tnd.errors import InputError, as_input_error, unknown_name
from tnd.storage.arrays.placeholders import without_placeholders
from tnd.storage.arrays.readable import Readable, lazy_array
from tnd.storage.arrays.times import DateCoder

_HASHING = threading.Lock()


def default_dims(order: int) -> tuple[str, ...]:
    return tuple(f"dim_{mode}" for mode in range(order))


def check_values(shape: Sequence[int], dtype: Any, dims: Sequence[Hashable], what: str) -> None:
    if dtype.kind not in "biufc":
        raise InputError(f"{what} holds {dtype} values, not numbers")
    if len(set(dims)) < len(dims):
        raise InputError(f"{what} uses one name for two dims: {tuple(dims)}")
    for dim, size in zip(dims, shape, strict=True):
        if size == 0:
            raise InputError(f"{what} is empty: dim {dim!r} has size 0")


def _named_in(raw: xr.Dataset, attribute: str) -> set[str]:
    """The variables that this attribute names anywhere in the dataset."""
    texts = [attrs.get(attribute, "") for attrs in (raw.attrs, *(v.attrs for v in raw.variables.values()))]
    return {name for text in texts for name in str(text).split()}


def coordinates_named_by(attrs: Mapping[Any, Any]) -> set[str]:
    """Also the variable that describes a map's projection, which may be named as in `crs: x y`."""
    return set(f"{attrs.get('coordinates', '')} {attrs.get('grid_mapping', '')}".replace(":", " ").split())


def only_variable(raw: xr.Dataset, variable: str | None, path: object) -> str:
    """The variable that was asked for, or the only one that can be meant."""
    if variable in raw.variables:
        return str(variable)
    auxiliary = _named_in(raw, "coordinates") | _named_in(raw, "bounds")
    orders = {str(name): raw.variables[name].ndim for name in raw.data_vars if name not in auxiliary}
    return only_array(orders, variable, path)


def only_array(orders: Mapping[str, int], variable: str | None, path: object) -> str:
    """The array that was asked for, or the only one that can be meant, given each one's number of dims."""
    if variable is not None:
        if variable not in orders:
            raise unknown_name("variable", variable, orders)
        return variable
    tensors = [name for name, order in orders.items() if order >= 2] or list(orders)
    if len(tensors) != 1:
        found = f"several variables ({', '.join(sorted(tensors)[:50])}); choose one with variable"
        raise InputError(f"{path} holds {found if tensors else 'no variable'}")
    return tensors[0]


def require_no_variable(variable: str | None, path: object, what: str = "array") -> None:
    if variable is not None:
        raise InputError(f"{path} holds one unnamed {what}, so leave out variable")


def hashed(index: pd.Index) -> pd.Index:
    """The index with its hash table built. In pandas 2, other threads can read one that is half filled."""
    with _HASHING:
        index.get_indexer_for(index[:1])
    return index


def shown_label(label: Any) -> str:
    return str(pd.Timestamp(label) if isinstance(label, np.datetime64) else label).removesuffix(" 00:00:00")


def labelled(
    values: Readable,
    dims: Sequence[Hashable],
    name: str | None = None,
    attrs: dict[str, Any] | None = None,
    raw: xr.Dataset | None = None,
) -> xr.DataArray:
    """A lazy array of `values`, with its coordinates decoded from the undecoded dataset `raw`."""
    check_values(values.shape, values.dtype, dims, name or str(values.path))
    problem = f"cannot read the coordinates of {values.path or name}"
    with as_input_error(problem, ValueError, TypeError, OverflowError, OSError, RuntimeError):
        coords = None if raw is None else _coordinates(raw, set(dims), name, attrs or {})
    attrs = {key: value for key, value in (attrs or {}).items() if key != "coordinates"}
    with as_input_error(f"{name} and its coordinates do not fit together", ValueError):
        x = xr.DataArray(lazy_array(values), coords, dims, attrs=attrs)
    x.name = name
    return x


def _coordinates(
    raw: xr.Dataset, dims: set[Hashable], name: str | None, attrs: dict[str, Any]
) -> xr.Coordinates:
    named = _named_in(raw, "coordinates") | {*dims, *raw.coords, *coordinates_named_by(attrs)}
    chosen = {
        key: variable.copy(deep=False)
        for key, variable in raw.variables.items()
        if key in named and key != name and (set(variable.dims) <= dims or variable.dtype == "S1")
    }
    for variable in chosen.values():
        variable.attrs = without_placeholders(variable.attrs, variable.dtype)
    # xarray warns of such things as a NaN fill on integers.
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        decoded = xr.decode_cf(xr.Dataset(chosen), decode_times=DateCoder())
        fitting = {key: item for key, item in decoded.variables.items() if set(item.dims) <= dims}
    return xr.Dataset(coords=fitting).load().drop_encoding().coords
