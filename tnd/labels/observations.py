"""The observed cells of a tensor, an image or a long table, with their labels taken off."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from tnd.engine.tables.passes import map_parts
from tnd.engine.tensors.cache import working_dtype
from tnd.errors import InputError
from tnd.kernels.block_statistics import BadCellError
from tnd.kernels.boxes import Modes, others
from tnd.labels.lookup import locate
from tnd.labels.tensor import Labels, take_labels
from tnd.options.base import Dims
from tnd.options.tables import OpenDataOptions, TableOptions
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.cells.long_cells import Axis, LongCells, LongRows
from tnd.storage.cells.observed import CellReader, Cells, dense_cells, is_sparse, sparse_cells
from tnd.storage.tables.base import Table
from tnd.storage.tables.frames import is_frame
from tnd.storage.tables.opening import open_table
from tnd.storage.tensor_files import files_of, format_of
from tnd.storage.tensors import open_tensor

Result = TypeVar("Result")

_MOST_CHANNELS = 4096
#: Values in a part, where each row of a table holds one channel of a cell.
_MOST_SPREAD = 2**25


@dataclass(frozen=True)
class Observations:
    labels: Labels
    #: The mode along which a cell holds a vector.
    channel: int | None
    parts: Sequence[Any]
    read: CellReader
    dtype: np.dtype
    paths: tuple[str, ...]
    #: Whether the parts are in this process, and so not worth sending to a cluster.
    in_memory: bool
    #: Reads of the source that finding the labels took.
    passes: int = 0
    #: Whether the dims are several columns of a table that the user did not name.
    guessed: bool = False

    @property
    def modes(self) -> Modes:
        return others(len(self.labels.dims), [self.channel])  # type: ignore[list-item]

    def map(self, function: Callable[[Cells], Result], label: str) -> Iterator[Result]:
        """One pass. An infinite value is an error."""
        try:
            work = partial(_on_finite, function, self.read, self.channel)
            yield from map_parts(work, self.parts, label, self.in_memory, large_results=True)
        except BadCellError as error:
            raise self.labels.explain(error) from None


def _on_finite(function: Callable[[Cells], Any], read: CellReader, mode: Any, part: Any, _: int) -> Any:
    cells = read(part)
    for row, channel in np.argwhere(np.isinf(cells.values))[:1]:
        index = cells.positions[row] if mode is None else np.insert(cells.positions[row], mode, channel)
        raise BadCellError(tuple(index.tolist()), cells.values[row, channel])
    return function(cells)


def is_table(data: Any) -> bool:
    return isinstance(data, Table) or is_frame(data)


def with_index_columns(frame: Any) -> Any:
    """A frame's index holds labels too, where it has names."""
    index = getattr(getattr(frame, "_meta", frame), "index", None)
    names = [name for name in getattr(index, "names", ()) if name is not None and name not in frame.columns]
    if not names:
        return frame
    return frame.reset_index(names) if isinstance(frame, pd.DataFrame) else frame.reset_index()


def _array(source: Any) -> Any:
    if isinstance(source, pd.Series) and source.index.nlevels > 1:
        raise InputError("a series with several levels is a long table; give its to_frame(), and variable")
    try:
        return np.asarray(source) if isinstance(source, list) else source
    except ValueError:
        raise InputError("the nested lists differ in length; fill their gaps with NaN") from None


def _opened(source: Any, options: OpenDataOptions) -> Any:
    """A tensor, or a list of tables."""
    chosen = options.model_dump(include=set(OpenDataOptions.model_fields), exclude_defaults=True)
    dialect = {name: value for name, value in chosen.items() if name in TableOptions.model_fields}
    places = source if isinstance(source, list | tuple) else [source]
    if is_table(source):
        if options.absent == "zero":
            raise InputError("absent applies only where input is a path")
        return [open_table(with_index_columns(source), **dialect)]
    if not places or not all(isinstance(place, str | os.PathLike) for place in places):
        if chosen:
            raise InputError(f"{min(chosen)} applies only where input is a path or a table")
        return _array(source)
    files = files_of(source)
    if format_of(files[0]) == "table" and options.absent == "missing" and not options.concat_dim:
        return [open_table(str(file), **dialect) for file in files]
    return open_tensor(source, **chosen)


def _channel_mode(labels: Labels, channel: Dims | None) -> int | None:
    if channel is None:
        channel = ("rgb",) if "rgb" in labels.dims else ()
    if len(channel) > 1:
        raise InputError(f"channel names one dim of a tensor, or a table's columns of values, not {channel}")
    mode = labels.modes(channel, "channel")[0] if channel else None
    if len(labels.dims) == len(channel):
        raise InputError("the data needs at least one dim to embed, besides any channel")
    if mode is not None and labels.shape[mode] > _MOST_CHANNELS:
        raise InputError(f"a cell has at most {_MOST_CHANNELS} channels, and {labels.dims[mode]!r} has more")
    return mode


def _channels(labels: Labels, channel: int | None) -> int:
    return 1 if channel is None else labels.shape[channel]


def _of_tensor(array: OpenArray, labels: Labels, channel: int | None) -> Observations:
    data: Any = array.data
    if data.dtype.kind == "c":
        raise InputError("an embedding needs real values; stack the real and imaginary parts as channels")
    parts, read = (
        sparse_cells(data, channel, _channels(labels, channel))
        if is_sparse(data)
        else dense_cells(array.values, channel)
    )
    in_memory = isinstance(parts[0], tuple)
    return Observations(labels, channel, parts, read, working_dtype(data.dtype), array.paths, in_memory)


def _axes(rows: LongRows, named: bool) -> list[Axis]:
    in_memory = rows.tables[0].index is not None
    found = map_parts(rows.portable().find, rows.parts(), "finding labels", in_memory, large_results=True)
    return rows.axes(found, named)


def _of_table(rows: LongRows, axes: Sequence[Axis], labels: Labels, channel: int | None) -> Observations:
    spread = (channel if len(rows.variables) == 1 else None, _channels(labels, channel))
    if spread[0] is not None and min(rows.rows, 2**20) * spread[1] > _MOST_SPREAD:
        raise InputError(
            f"each row of {rows.name} would become a cell of {spread[1]} channels, which is too many for "
            "so long a table; ingest it as a tensor first, or leave out channel"
        )
    read = LongCells(rows.portable(), [(axis.spelled, axis.positions) for axis in axes], spread)
    paths = tuple(path for table in rows.tables for path in table.paths)
    in_memory = rows.tables[0].index is not None
    return Observations(labels, channel, rows.parts(), read, rows.dtype, paths, in_memory, passes=1)


def _long_rows(tables: list[Table], options: OpenDataOptions, channel: Dims | None) -> LongRows:
    variables = [str(name) for name in channel or ()] if len(channel or ()) > 1 else []
    if variables and options.variable:
        raise InputError("channel names the columns of values, so leave out variable")
    rows = LongRows(tables, options, variables)
    if channel and not variables:
        Labels(tuple(rows.dims), ()).modes(channel, "channel")  # a misspelling should not wait for a pass
    return rows


def outline(source: Any, options: OpenDataOptions, channel: Dims | None) -> dict[str, Any]:
    """What can be checked and told without reading a cell."""
    x = _opened(source, options)
    if isinstance(x, list):
        rows = _long_rows(x, options, channel)
        return {"dims": rows.dims, "values": rows.variables, "expected_passes": 3}
    _, labels = take_labels(x)
    mode = _channel_mode(labels, channel)
    figures = {"dims": dict(zip(labels.dims, labels.shape, strict=True)), "expected_passes": 2}
    return figures if mode is None else figures | {"channel": labels.dims[mode]}


def observe(source: Any, options: OpenDataOptions, channel: Dims | None) -> Observations:
    """Opens paths. A table is read once, for its labels."""
    x = _opened(source, options)
    if not isinstance(x, list):
        data, labels = take_labels(x)
        return _of_tensor(data, labels, _channel_mode(labels, channel))
    rows = _long_rows(x, options, channel)
    guessed = options.dim_names is None and len(set(rows.dims) - set(channel or ())) > 1
    axes, is_wide = _axes(rows, named=not guessed), len(rows.variables) > 1
    coords: dict[str, Any] = {dim: axis.labels for dim, axis in zip(rows.dims, axes, strict=True)}
    if is_wide:
        channel = (Labels(tuple(rows.dims), ()).free_name("channel"),)
        coords[str(channel[0])] = rows.variables
    name = None if is_wide else rows.variable
    labels = Labels(tuple(coords), tuple(map(len, coords.values())), xr.Coordinates(coords), name)
    return replace(_of_table(rows, axes, labels, _channel_mode(labels, channel)), guessed=guessed)


def observe_like(source: Any, options: OpenDataOptions, labels: Labels, channel: int | None) -> Observations:
    """Further cells with a model's labels. A tensor has all of them, and a table may have only some."""
    x = _opened(source, options)
    if isinstance(x, list):
        return _table_like(x, options, labels, channel)
    array, own = take_labels(x)
    stored: Any = array.data
    if not is_sparse(stored):
        return _of_tensor(labels.match(x), labels, channel)
    if set(own.dims) != set(labels.dims):
        raise InputError(f"the data has dims {own.dims}, but the model has {labels.dims}")
    order, channels = own.modes(labels.dims, "dims"), _channels(labels, channel)
    parts, read = sparse_cells(stored, None, channels)
    places = [locate(labels.index(n), own.index(m), own.dims[m]) for n, m in enumerate(order)]
    moved = _Moved(read, order, places, (channel, channels))
    return Observations(labels, channel, parts, moved, stored.dtype, array.paths, in_memory=False)


@dataclass(frozen=True, eq=False)
class _Moved(CellReader):
    """Cells whose mode `order[n]` becomes mode n, where each position has its entry in `places[n]`."""

    read: CellReader
    order: Modes
    places: Sequence[np.ndarray]
    channel: tuple[int | None, int]

    def __call__(self, part: Any) -> Cells:
        positions, values = self.read(part)
        moved = [place[positions[:, mode]] for mode, place in zip(self.order, self.places, strict=True)]
        return Cells(np.stack(moved, axis=1), values).with_channel(*self.channel)


def _table_like(tables: list[Table], options: OpenDataOptions, labels: Labels, channel: Any) -> Observations:
    dims, variables, columns = labels.dims, [], tables[0].columns
    if channel == len(dims) - 1 and dims[channel] not in columns and labels.shape[channel] > 1:
        dims, variables = dims[:-1], [str(name) for name in labels.index(channel)]
    variable = options.variable or (labels.name if labels.name in columns else None)
    rows = LongRows(tables, options.model_copy(update={"dim_names": dims, "variable": variable}), variables)
    axes = []
    for mode, axis in enumerate(_axes(rows, named=True)):
        index = labels.index(mode)
        if index.inferred_type == "string" == axis.spelled.inferred_type:  # 12 may be a name here too
            positions = locate(index, axis.spelled, dims[mode])
        else:
            positions = locate(index, axis.labels, dims[mode])[axis.positions]
        axes.append(axis._replace(positions=positions))
    return _of_table(rows, axes, labels, channel)
