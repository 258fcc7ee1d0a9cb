"""An embedding at listed cells: its predictions there, and its errors."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from tnd.engine.tables.results import RowResult, outline_table
from tnd.engine.tensors.residuals import Residuals
from tnd.errors import InputError
from tnd.kernels.boxes import Modes
from tnd.labels.lookup import locate
from tnd.labels.observations import Observations, with_index_columns
from tnd.models.embedding.network import EmbeddingNetwork
from tnd.options.embedding import LabelOptions, PredictOptions
from tnd.storage.cells.observed import Cells
from tnd.storage.tables.base import Part
from tnd.storage.tables.frames import as_pandas
from tnd.storage.tables.opening import open_table

_MOST_POSITIONS = 10**8


def _values(model: EmbeddingNetwork, positions: Mapping[int, np.ndarray]) -> np.ndarray:
    """(cells, channels), or (cells) where there is no channel or `positions` has it too."""
    mean, scale = model.scaling
    values = mean + scale * model.standard_values(np.stack([positions[mode] for mode in model.modes], axis=1))
    if model.channel_mode is not None and model.channel_mode in positions:
        return values[np.arange(len(values)), positions[model.channel_mode]]
    return values[:, 0] if model.channel_mode is None else values


def _located(model: EmbeddingNetwork, mode: int, labels: Any, options: LabelOptions) -> np.ndarray:
    date_format = options.date_format or model.info.options.get("date_format")
    spelled = options.model_copy(update={"date_format": date_format})
    return locate(model.labels.index(mode), labels, model.dims[mode], spelled)


def _columns(model: EmbeddingNetwork, cells: Any, options: LabelOptions) -> dict[int, np.ndarray]:
    dims = [model.dims[mode] for mode in model.modes]
    cells = as_pandas(cells)
    cells = with_index_columns(cells) if isinstance(cells, pd.DataFrame) else cells
    if not isinstance(cells, Mapping | pd.DataFrame):
        rows = cells if isinstance(cells, np.ndarray) else np.array(cells, object)
        if rows.ndim != 2 or rows.shape[1] != len(dims):
            raise InputError(f"cells are a frame, a mapping or an array with a column for each of {dims}")
        cells = {
            dim: column.tolist() if rows.dtype == object else column
            for dim, column in zip(dims, rows.T, strict=True)
        }
    if lacking := [dim for dim in dims if dim not in cells]:
        raise InputError(f"the cells lack labels for the dim {lacking[0]!r}")
    given = {mode: cells[dim] for mode, dim in enumerate(model.dims) if dim in cells}
    found = [_located(model, mode, labels, options) for mode, labels in given.items()]
    if len({len(positions) for positions in found} - {1}) > 1:
        raise InputError(f"the dims' lists of labels differ in length: {[*map(len, found)]}")
    return dict(zip(given, np.broadcast_arrays(*found), strict=True))


def predict(model: EmbeddingNetwork, cells: Any, options: LabelOptions) -> xr.DataArray:
    positions = _columns(model, cells, options)
    cell = model.labels.free_name("cell")
    values = _values(model, positions)
    variable = xr.Variable([cell, model.channel][: values.ndim], values, dict(model.labels.attrs))
    labels = {model.dims[m]: (cell, model.labels.index(m).to_numpy()[at]) for m, at in positions.items()}
    return model.labels.put_on(variable, model.labels.name).assign_coords(labels)


def predicting(model: EmbeddingNetwork, source: Any, options: PredictOptions) -> RowResult:
    """The columns of labels and those in `keep`, then `predicted`, or `predicted_CHANNEL` for each."""
    table = open_table(source)
    modes = [mode for mode, dim in enumerate(model.dims) if mode in model.modes or table.spelling(dim)]
    columns = {mode: table.find(model.dims[mode]) for mode in modes}
    names = ["predicted"]
    if model.channel_mode is not None and model.channel_mode not in columns:
        names = [f"predicted_{label}" for label in model.labels.index(model.channel_mode)]
    if taken := set(names) & {*options.keep, *columns.values()}:
        raise InputError(f"the column {min(taken)!r} is also one of the result; rename it or leave it out")
    found = outline_table(table, [*columns.values(), *options.keep])
    schema = pa.schema([(name, pa.from_numpy_dtype(model.dtype)) for name in names])

    def predict_part(part: Part, _: int) -> tuple[pa.Table, Counter[str]]:
        cells = dict(zip(found.types, part.read(list(found.types)), strict=True))
        positions = {}
        for mode, column in columns.items():
            coded = cells[column].dictionary_encode()
            used, codes = np.unique(coded.indices.fill_null(0).to_numpy(), return_inverse=True)
            if coded.null_count or (labels := coded.dictionary.take(used)).null_count:
                raise InputError(f"a row has no {column}; fill it in or remove the row")
            positions[mode] = _located(model, mode, labels.to_pandas(), options)[codes]
        values = _values(model, positions).reshape(-1, len(names))
        predicted = {name: pa.array(values[:, at], from_pandas=True) for at, name in enumerate(names)}
        unobserved = int(np.isnan(values).all(axis=1).sum())
        return pa.table(found.typed([*cells.values()]) | predicted), Counter(unobserved_rows=unobserved)

    return RowResult.of_table(table, predict_part, found, schema)


def _measure_part(model: EmbeddingNetwork, along: Modes, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """The positions along `along` that occur, and for each the totals of `Residuals.from_totals`."""
    mean, scale = model.scaling
    data = cells.values / scale - mean / scale
    errors = data - model.standard_values(cells.positions)
    rows, channels = np.nonzero(~np.isnan(errors))
    at = [channels if m == model.channel_mode else cells.positions[rows, model.modes.index(m)] for m in along]
    keys = np.ravel_multi_index(at, [model.shape[mode] for mode in along]) if along else np.zeros_like(rows)
    keys, groups = np.unique(keys, return_inverse=True)
    data, errors = data[rows, channels].astype(float), np.abs(errors[rows, channels]).astype(float)
    plain = errors * (scale / scale.max())[channels]
    largest = np.zeros(len(keys))
    np.maximum.at(largest, groups, plain)
    sums = [np.bincount(groups, terms) for terms in (errors**2, data**2, plain**2, None)]
    return keys, np.array([*sums, largest])


def measure(model: EmbeddingNetwork, cells: Observations, along: Modes) -> Residuals:
    shape = [model.shape[mode] for mode in along]
    if math.prod(shape) > _MOST_POSITIONS:
        raise InputError(f"along spans {math.prod(shape):,} positions, and the most is 10^8; name fewer dims")
    totals = np.zeros((5, math.prod(shape)))
    for keys, figures in cells.map(partial(_measure_part, model, along), "measuring"):
        totals[:4, keys] += figures[:4]
        totals[4, keys] = np.maximum(totals[4, keys], figures[4])
    unit = float(model.scaling[1].max())
    return Residuals.from_totals(list(totals.reshape(5, *shape)), lambda errors: unit * errors)
