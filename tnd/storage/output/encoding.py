"""Turns labels that zarr cannot hold into plain arrays and JSON, and back. Nothing is pickled."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tnd.errors import InputError

# xarray decodes times to nanoseconds, which reach about this far from 1970.
_CF_YEARS = np.timedelta64(290, "Y")
# Attributes that xarray would act on when it opens the store.
_CF_ATTRIBUTES = {
    *("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"),
    *("coordinates", "calendar", "dtype", "bounds", "_ARRAY_DIMENSIONS"),
}
_MISSING = {type(pd.NA): "NA", type(pd.NaT): "NaT"}


def to_json(value: Any) -> Any:
    """`value` as strict JSON; what JSON lacks becomes `{"$": type, ...}`."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufcU":
        value = value.item()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value)):
        return value
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, Mapping):
        if "$" not in value and all(isinstance(key, str) for key in value):
            return {key: to_json(item) for key, item in value.items()}
        return {"$": "mapping", "value": to_json(list(value.items()))}
    if isinstance(value, float | complex):
        return {"$": "complex" if isinstance(value, complex) else "float", "value": repr(value)}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": value.hex()}
    if isinstance(value, np.ndarray | np.datetime64 | np.timedelta64) and value.dtype.kind in "biufcUSMm":
        items = np.asarray(value).astype(np.int64) if value.dtype.kind in "Mm" else value
        return {"$": "array", "dtype": value.dtype.str, "value": to_json(items.tolist())}
    return str(value)


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: from_json(item) for key, item in value.items()}
    inner = from_json(value["value"])
    if value["$"] == "array":
        return np.array(inner, value["dtype"])[()]
    if value["$"] == "mapping":
        return {tuple(key) if isinstance(key, list) else key: item for key, item in inner}
    return {"float": float, "complex": complex, "bytes": bytes.fromhex}[value["$"]](inner)  # type: ignore[operator]


def encode(dataset: xr.Dataset) -> tuple[xr.Dataset, dict[str, Any]]:
    """A dataset that zarr can hold, and the notes that `decode` needs to restore the original."""
    check_names([*dataset.dims, *dataset.variables])
    indexes = ((name, index) for name, index in dataset.indexes.items() if name in dataset.dims)
    stacked = {name: list(index.names) for name, index in indexes if isinstance(index, pd.MultiIndex)}
    flat = dataset.reset_index(list(stacked)) if stacked else dataset
    plain: dict[Hashable, xr.Variable] = {}
    notes: dict[Hashable, Any] = {}
    for name, variable in flat.variables.items():
        values, note = _encode_values(variable, name)
        attrs = to_json({str(key): value for key, value in variable.attrs.items()})
        notes[name] = {**note, "attrs": attrs}
        plain[name] = xr.Variable(variable.dims, values, _inert_attributes(attrs, values))
    coords = {name: plain.pop(name) for name in flat.coords}
    return xr.Dataset(plain, coords), {"variables": notes, "stacked": stacked, "coords": list(coords)}


def decode(stored: xr.Dataset, notes: dict[str, Any]) -> xr.Dataset:
    variables = {}
    for name, note in notes["variables"].items():
        variable = stored.variables[name]
        values = _decode_values(variable.values, note) if "type" in note else variable.data
        variables[name] = xr.Variable(variable.dims, values, from_json(note["attrs"]))
    coords = {name: variables.pop(name).load() for name in notes["coords"]}
    dataset = xr.Dataset(variables, coords)
    return dataset.set_index(notes["stacked"]) if notes["stacked"] else dataset


def check_names(names: Iterable[Hashable]) -> None:
    for name in names:
        usable = isinstance(name, str) and name.strip(". ") and not set(name) & set("/\\\0")
        if not usable or name == "zarr.json" or str(name).startswith("__"):
            raise InputError(f"zarr cannot store the name {name!r}; rename that dim or coordinate")


def _inert_attributes(attrs: dict[str, Any], values: Any) -> dict[str, Any]:
    """The attributes that plain xarray may see without changing the values it reads."""
    timed = values.dtype.kind in "MmO" or "since" in str(attrs.get("units"))
    return {k: v for k, v in attrs.items() if k not in _CF_ATTRIBUTES and not (timed and k == "units")}


def _encode_values(variable: xr.Variable, name: Hashable) -> tuple[Any, dict[str, Any]]:
    dtype = variable.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufc":
        return variable.data, {}
    if isinstance(dtype, np.dtype) and dtype.kind in "MmUS":
        values = variable.values
        if dtype.kind == "M" and np.any(np.abs(values.astype("M8[Y]") - np.datetime64("1970")) > _CF_YEARS):
            values = values.astype(np.int64)
        if dtype.kind == "S":
            values = np.char.decode(values, "latin-1")
        return values.astype(object) if dtype.kind in "US" else values, {"type": "numpy", "dtype": dtype.str}
    if isinstance(dtype, np.dtype):
        values = variable.values.astype(object)
        labels = values.ravel().tolist()
        # pandas would put its own mark in place of each missing label.
        index = pd.Index(labels, object if pd.isna(values).any() else None, tupleize_cols=False)
    else:
        index = pd.Index(variable.data if variable.ndim == 1 else [variable.values.item()])
    values, note = _encode_index(index, name)
    return values.reshape(variable.shape), note


def as_text(labels: Iterable[Any]) -> np.ndarray:
    """Labels for readers of text. A missing one is empty, and bytes are UTF-8 where they can be."""

    def text(label: Any) -> str:
        if not isinstance(label, bytes):
            return "" if pd.isna(label) is True else str(label)
        try:
            return label.decode()
        except UnicodeDecodeError:
            return label.decode("latin-1")

    return np.array([*map(text, labels)], object)


def _encode_index(index: pd.Index, name: Hashable) -> tuple[np.ndarray, dict[str, Any]]:
    if isinstance(index, pd.CategoricalIndex):
        categories, note = _encode_index(index.categories, name)
        listed = to_json(categories.tolist() if categories.dtype == object else categories)
        note = {"type": "categorical", "categories": {"values": listed, **note}}
        return as_text(index), {**note, "codes": index.codes.tolist(), "ordered": index.ordered}
    if isinstance(index, pd.IntervalIndex):
        (left, note), (right, _) = _encode_index(index.left, name), _encode_index(index.right, name)
        return left, {"type": "interval", "right": to_json(right), "closed": index.closed, "ends": note}
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp().to_numpy(), {"type": "period", "frequency": index.freqstr}
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        return index.tz_convert(None).to_numpy(), {"type": "zoned", "zone": str(index.tz), "unit": index.unit}
    # NumPy's types have no place for pandas' NA.
    has_na = getattr(index.dtype, "na_value", None) is pd.NA and index.hasnans
    values = index.to_numpy(object if has_na else None)
    is_plain = values.dtype != object or all(isinstance(label, str) for label in values)
    if is_plain or all(type(label).__module__.startswith("cftime") for label in values):
        return values, {"type": "plain"}
    marks = [_MISSING.get(type(label)) for label in values]
    labels = [None if mark else label for label, mark in zip(values, marks, strict=True)]
    if all(label is None or isinstance(label, str | bytes | int | float | np.number) for label in labels):
        note = {"type": "mixed", "labels": to_json(labels)}
        note |= {"missing": marks} if any(marks) else {}
        return as_text(values), note | ({"dtype": str(index.dtype)} if has_na else {})
    kinds = ", ".join(sorted({type(label).__name__ for label in values}))
    raise InputError(f"coordinate {name!r} holds {kinds} labels, which cannot be saved; convert them to text")


def _decode_values(values: np.ndarray, note: dict[str, Any]) -> Any:
    kind = note["type"]
    if kind == "numpy":
        dtype = np.dtype(note["dtype"])
        if dtype.kind in "US":
            values = np.array(values.tolist(), str)
        return (np.char.encode(values, "latin-1") if dtype.kind == "S" else values).astype(dtype)
    if kind == "plain":
        return values.astype(object) if values.dtype.kind in "TU" else values
    if kind == "mixed":
        labels = np.array(from_json(note["labels"]), object)
        for position, mark in enumerate(note.get("missing", ())):
            labels[position] = {"NA": pd.NA, "NaT": pd.NaT}.get(mark, labels[position])
        if "missing" in note and values.ndim == 1:  # from an array, xarray would take them for NaN
            return pd.Index(labels, note.get("dtype", object))
        return labels.reshape(values.shape)
    flat = values.ravel()
    index: Any
    if kind == "categorical":
        categories = _decode_values(np.asarray(from_json(note["categories"]["values"])), note["categories"])
        index = pd.Categorical.from_codes(note["codes"], categories, note["ordered"])
    elif kind == "interval":
        right = np.asarray(from_json(note["right"]))
        ends = (_decode_values(end, note["ends"]) for end in (flat.astype(right.dtype), right))
        index = pd.IntervalIndex.from_arrays(*ends, closed=note["closed"])
    elif kind == "period":
        index = pd.DatetimeIndex(flat).to_period(note["frequency"])
    else:
        index = pd.DatetimeIndex(flat).as_unit(note["unit"]).tz_localize("UTC").tz_convert(note["zone"])
    return index if values.ndim == 1 else np.asarray(index, object).reshape(values.shape)
