"""The observed cells of a tensor, an image or a long table, with their labels taken off."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tnd.cluster.resources import current_resources
from tnd.engine.tables.passes import Mapped, map_parts
from tnd.engine.tensors.cache import ready_to_read, working_dtype
from tnd.errors import InputError
from tnd.kernels.block_statistics import BadCellError
from tnd.kernels.boxes import Modes, others
from tnd.labels.lookup import locate
from tnd.labels.tensor import Labels, take_labels
from tnd.options.base import Dims
from tnd.options.tables import OpenDataOptions
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.arrays.readable import Readable
from tnd.storage.cells import observed
from tnd.storage.cells.long_reader import Contents, LabelLookup, LongReader
from tnd.storage.cells.observed import CellReader, Cells
from tnd.storage.cells.opening import is_long
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.frames import as_pandas, is_frame
from tnd.storage.tables.opening import open_tables
from tnd.storage.tables.rule import MARKS
from tnd.storage.tensor_files import format_of
from tnd.storage.tensors import files_of, open_tensor

_MOST_CHANNELS = 4096
#: Values in a part, where each row of a table holds one channel of a cell.
_MOST_PART_VALUES = 2**25
#: In fewer rows, a dim may well have another label in each.
_LEAST_ID_ROWS = 20


@dataclass(frozen=True)
class Observations:
    """Observed cells in parts, which `read` turns into `Cells`, and the labels of their tensor."""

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

    def map(self, function: Callable[[Cells], Mapped], label: str) -> Iterator[Mapped]:
        """The function's result for each part, in one pass. An infinite value is an error."""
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
    """The frame with the named levels of its index as columns."""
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
        raise InputError("the nested lists differ in length; fill the missing cells with NaN") from None


def _opened(source: Any, options: OpenDataOptions, is_listed: bool) -> Any:
    """The source as a tensor, or as a list of tables. With `is_listed`, a table is known to be a long one."""
    chosen = options.model_dump(include=set(OpenDataOptions.model_fields), exclude_defaults=True)
    paths = source if isinstance(source, list | tuple) else [source]
    if is_table(source):
        if options.absent == "zero":
            raise InputError("absent applies only where input is a path")
        return open_tables([with_index_columns(as_pandas(source))], options)
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        if chosen:
            raise InputError(f"{min(chosen)} applies only where input is a path or a table")
        return _array(source)
    files = files_of(source)
    is_sparse = format_of(files[0]) == "table" and options.absent == "missing" and not options.concat_dim
    if is_sparse and (is_listed or is_long(files, options, source)):
        return open_tables(files, options, source)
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


def _read_channels(read: CellReader, mode: int, size: int, part: Any) -> Cells:
    """Cells that hold one value and have a position along `mode`, with that mode as their channels."""
    positions, single = read(part)
    values = np.full((len(single), size), np.nan, single.dtype)
    values[np.arange(len(values)), positions[:, mode]] = single[:, 0]
    return Cells(np.delete(positions, mode, axis=1), values)


def _read_relabelled(read: CellReader, order: Modes, positions: Sequence[np.ndarray], part: Any) -> Cells:
    """Mode `order[n]` becomes mode n, and position i along it becomes `positions[n][i]`."""
    cells = read(part)
    moved = [new[cells.positions[:, mode]] for mode, new in zip(order, positions, strict=True)]
    return Cells(np.stack(moved, axis=1), cells.values)


def _of_tensor(x: OpenArray, labels: Labels, channel: int | None, own: Labels | None = None) -> Observations:
    """`own` are the labels of a sparse tensor, where they differ from `labels`."""
    data: Any = x.data
    if data.dtype.kind == "c":
        raise InputError("an embedding needs real values; stack the real and imaginary parts as channels")
    if observed.is_sparse(data):
        channels = 1 if channel is None else labels.shape[channel]
        parts: list[Any] = observed.sorted_parts(data, channels)
        read = partial(observed.read_sorted, data)
        if own is not None:
            order = own.modes(labels.dims, "dims")
            positions = [locate(labels.index(n), own.index(m), own.dims[m]) for n, m in enumerate(order)]
            read = partial(_read_relabelled, read, order, positions)
        if channel is not None:
            read = partial(_read_channels, read, channel, channels)
    else:
        data = ready_to_read(data, current_resources())
        parts = observed.dense_parts(x.values if isinstance(data, Readable) else data, channel)
        read = partial(observed.read_dense, channel)
    in_memory = isinstance(parts[0], tuple)
    return Observations(labels, channel, parts, read, working_dtype(data.dtype), x.paths, in_memory)


def _contents(tables: list[Table], reader: LongReader) -> Contents:
    """What the tables hold, from one pass over them."""

    def find(part: tuple[Table, Part], _: int) -> Contents:
        return reader.parse(*part).contents

    parts = observed.table_parts(tables)
    return reader.combine(map_parts(find, parts, "finding labels", tables[0].in_memory, large_results=True))


def _of_table(
    tables: list[Table],
    reader: LongReader,
    contents: Contents,
    lookups: list[LabelLookup],
    labels: Labels,
    channel: int | None,
) -> Observations:
    read = partial(observed.read_rows, reader, lookups, contents.marks[0])
    if channel is not None and len(reader.variables) == 1:
        channels = labels.shape[channel]
        if min(contents.rows, 2**20) * channels > _MOST_PART_VALUES:
            raise InputError(
                f"each row of {reader.name} would become a cell of {channels} channels, which is too many "
                "for so long a table; ingest it as a tensor first, or leave out channel"
            )
        read = partial(_read_channels, read, channel, channels)
    paths = tuple(path for table in tables for path in table.paths)
    parts = observed.table_parts(tables)
    return Observations(labels, channel, parts, read, contents.dtype, paths, tables[0].in_memory, passes=1)


def _long_reader(tables: list[Table], options: OpenDataOptions, channel: Dims | None) -> LongReader:
    """A `channel` of several names is the columns of values, and one of a single name is a dim."""
    variables = [str(name) for name in channel or ()] if len(channel or ()) > 1 else []
    if variables and options.variable:
        raise InputError("channel names the columns of values, so leave out variable")
    reader = LongReader(tables, options, variables)
    if channel and not variables:
        Labels(tuple(reader.dims), ()).modes(channel, "channel")  # a misspelling should not wait for a pass
    return reader


def outline(source: Any, options: OpenDataOptions, channel: Dims | None) -> dict[str, Any]:
    """What can be checked and told without reading a cell."""
    x = _opened(source, options, len(channel or ()) > 1)
    if isinstance(x, list):
        reader = _long_reader(x, options, channel)
        return {"dims": reader.dims, "values": reader.variables, "expected_passes": 3}
    _, labels = take_labels(x)
    mode = _channel_mode(labels, channel)
    figures = {"dims": dict(zip(labels.dims, labels.shape, strict=True)), "expected_passes": 2}
    return figures if mode is None else figures | {"channel": labels.dims[mode]}


def observe(source: Any, options: OpenDataOptions, channel: Dims | None) -> Observations:
    """The observed cells of a path, a tensor or a table. A table is read once, for its labels."""
    x = _opened(source, options, len(channel or ()) > 1)
    if not isinstance(x, list):
        data, labels = take_labels(x)
        return _of_tensor(data, labels, _channel_mode(labels, channel))
    reader = _long_reader(x, options, channel)
    contents = _contents(x, reader)
    guessed = options.dim_names is None and len(set(reader.dims) - set(channel or ())) > 1
    for dim, seen in zip(reader.dims, contents.labels, strict=True):
        if guessed and _LEAST_ID_ROWS <= contents.rows == len(seen):
            raise InputError(
                f"{reader.where(dim)} has another value in every row, like an id; "
                "name the columns that are dims in dim_names"
            )
    coords, lookups = reader.coordinates(contents)
    if is_wide := len(reader.variables) > 1:
        channel = (Labels(tuple(coords), ()).free_name("channel"),)
        coords[str(channel[0])] = reader.variables
    name = None if is_wide else reader.variables[0]
    labels = Labels(tuple(coords), tuple(map(len, coords.values())), xr.Coordinates(coords), name)
    cells = _of_table(x, reader, contents, lookups, labels, _channel_mode(labels, channel))
    return replace(cells, guessed=guessed)


def _has_columns(source: Any, options: OpenDataOptions, dims: Sequence[str]) -> bool:
    """Whether it is the path of a long table with these dims, rather than of a matrix."""
    if not isinstance(source, str | os.PathLike) or format_of((files := files_of(source))[0]) != "table":
        return False
    return is_long(files, options.model_copy(update={"dim_names": options.dim_names or dims}), source)


def observe_like(source: Any, options: OpenDataOptions, labels: Labels, channel: int | None) -> Observations:
    """Further cells with a model's labels. A tensor has all of them, and a table may have only some."""
    x = _opened(source, options, channel is not None or _has_columns(source, options, labels.dims))
    if isinstance(x, list):
        return _table_like(x, options, labels, channel)
    array, own = take_labels(x)
    if not observed.is_sparse(array.data):
        return _of_tensor(labels.match(x), labels, channel)
    if set(own.dims) != set(labels.dims):
        raise InputError(f"the data has dims {own.dims}, but the model has {labels.dims}")
    return _of_tensor(array, labels, channel, own)


def _table_like(tables: list[Table], options: OpenDataOptions, labels: Labels, channel: Any) -> Observations:
    """The rows' cells at their positions among `labels`. A last dim without a column is columns of values."""
    dims = labels.dims
    find = tables[0].spelling
    variables = []
    if channel == len(dims) - 1 and not find(dims[channel]) and labels.shape[channel] > 1:
        dims = dims[:-1]
        variables = [str(name) for name in labels.index(channel)]
    variable = options.variable or (labels.name if labels.name and find(str(labels.name)) else None)
    texts = [index for index in map(labels.index, range(len(dims))) if index.inferred_type == "string"]
    known = (*options.not_missing, *(mark for mark in MARKS if any(mark in index for index in texts)))
    options = options.model_copy(update={"dim_names": dims, "variable": variable, "not_missing": known})
    reader = LongReader(tables, options, variables)
    contents = _contents(tables, reader)
    coords, lookups = reader.coordinates(contents)
    for mode, (dim, lookup) in enumerate(zip(dims, lookups, strict=True)):
        index = labels.index(mode)
        if index.inferred_type == "string" == lookup.spelled.inferred_type:  # 12 may be a name here too
            positions = locate(index, lookup.spelled, dim)
        else:
            positions = locate(index, coords[dim], dim)[lookup.positions]
        lookups[mode] = lookup._replace(positions=positions.astype(np.uint32))
    return _of_table(tables, reader, contents, lookups, labels, channel)
