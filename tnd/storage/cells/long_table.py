"""Opens a long table as a tensor. It is parsed once, and its cells are sorted on disk."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xarray as xr

from tnd.budget import thread_resources
from tnd.errors import InputError
from tnd.kernels.boxes import Shape
from tnd.options.tables import OpenDataOptions
from tnd.storage.arrays.labelled import labelled, shown_label
from tnd.storage.cells.long_reader import Contents, LabelLookup, LongReader, lists_cells_only
from tnd.storage.cells.sorted_cells import KeyedValues, SortedCells
from tnd.storage.files.locations import Location
from tnd.storage.files.patterns import natural
from tnd.storage.files.scratch import Scratch
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.opening import open_tables

#: With less memory the sorted runs get too many, and with more, larger parts are no quicker.
_MEMORY_RANGE = (32 * 2**20, 256 * 2**20)
#: The tensor is read as a dense one, and no pass over more cells would end.
_MOST_CELLS = 2**40
#: Sparser than this, a column that the user did not name as a dim is unlikely to be one.
_CELLS_A_ROW = 20


def _spill(reader: LongReader, table: Table, part: Part, file: Path) -> Contents:
    """Parse a part into an Arrow file: a column for each dim, then one of values for each decimal mark."""
    labels, values, contents = reader.parse(table, part)
    columns = {str(mode): column for mode, column in enumerate(labels)}
    batch = pa.record_batch(columns | {mark: numbers for mark, (numbers,) in values.items()})
    if contents.rows:
        with pa.ipc.new_stream(str(file), batch.schema) as stream:
            stream.write(batch)
    return contents


def _spill_all(
    reader: LongReader, tables: list[Table], scratch: Scratch, threads: int, part_rows: int
) -> Iterator[Contents]:
    """Spill each part. Unlike `pool.map`, this takes no more parts into memory than it works on."""
    parts = ((table, part) for table in tables for part in table.parts)
    pieces = ((table, bit) for table, part in parts for bit in part.pieces(reader.columns(table), part_rows))
    waiting: deque[Future[Contents]] = deque()
    with ThreadPoolExecutor(threads, "tnd") as pool:
        for number, (table, part) in enumerate(pieces):
            waiting.append(pool.submit(_spill, reader, table, part, scratch / f"{number}.arrow"))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _spilled(scratch: Scratch, lookups: list[LabelLookup], mark: str, shape: Shape) -> Iterator[KeyedValues]:
    """The cells of each spilled part, whose file is then removed."""
    for file in sorted((scratch / ".").glob("*.arrow"), key=natural):
        with pa.OSFile(str(file)) as source:
            batch = pa.ipc.open_stream(source).read_next_batch()
        file.unlink()
        positions = [lookup.locate(batch[mode]) for mode, lookup in enumerate(lookups)]
        yield np.ravel_multi_index(positions, shape), batch[mark].to_numpy()


def open_long_table(files: Sequence[Location], options: OpenDataOptions, given: Any = None) -> xr.DataArray:
    """The tensor whose cells are the rows of these files."""
    if options.concat_dim is not None:
        raise InputError("concat_dim does not apply to tables, whose rows say where they belong")
    resources = thread_resources()
    memory = int(np.clip(resources.driver_memory, *_MEMORY_RANGE))
    threads = min(resources.threads, 4)
    # A part under way takes about ten times its text, and a row that is sorted about 64 bytes.
    text_bytes = memory // 64 // max(threads, 2)
    sorted_rows = memory // 256

    tables = open_tables(files, options, given, text_bytes)
    reader = LongReader(tables, options)
    scratch = Scratch(reader.name)
    contents = reader.combine(_spill_all(reader, tables, scratch, threads, part_rows=text_bytes // 16))
    pa.default_memory_pool().release_unused()
    coordinates, lookups = reader.coordinates(contents)
    shape = tuple(map(len, coordinates.values()))
    has_dates = any(labels.dtype.kind == "M" for labels in coordinates.values())
    if options.date_format not in (None, "text") and not has_dates:
        wanted = f"text in the format {options.date_format!r}"
        raise InputError(f"no column of labels in {reader.name} is {wanted}")
    is_named = bool(options.dim_names) or lists_cells_only(tables[0])
    if math.prod(shape) > (_MOST_CELLS if is_named else _CELLS_A_ROW * contents.rows):
        sizes = " × ".join(f"{len(each):,} {dim}" for dim, each in coordinates.items())
        advice = "that is more than 2^40" if is_named else "name the columns that are dims in dim_names"
        raise InputError(f"the {contents.rows:,} rows of {reader.name} would span {sizes} cells; {advice}")
    for dim in [dim for dim, each in coordinates.items() if len(each) == 1 and not is_named][:1]:
        warning = "%s has one label, and is a dim of size 1; dim_names can leave it out"
        logging.getLogger("tnd").warning(warning, reader.where(dim))

    def repeated(key: int) -> InputError:
        at = zip(coordinates.items(), np.unravel_index(key, shape), strict=True)
        cell = ", ".join(f"{dim}={shown_label(each[index])}" for (dim, each), index in at)
        source = reader.name + (" and the other files" if len(files) > 1 else "")
        advice = "keep one, or add to dim_names"
        return InputError(f"the cell ({cell}) has more than one row in {source}; {advice}")

    fill = 0.0 if options.absent == "zero" else np.nan
    cells = _spilled(scratch, lookups, contents.marks[0], shape)
    values = SortedCells(shape, contents.dtype, fill, cells, repeated, tuple(map(str, files)), sorted_rows)
    return labelled(values, reader.dims, reader.variables[0]).assign_coords(coordinates)
