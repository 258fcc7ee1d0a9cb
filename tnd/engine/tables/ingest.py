"""Writes a table as integer codes in zarr."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
import zarr

from tnd.cluster.resources import current_resources
from tnd.engine.tables.categories import as_named_in, find_categories
from tnd.engine.tables.passes import map_parts
from tnd.engine.tables.results import outline_table
from tnd.errors import InputError
from tnd.options.tables import IngestOptions
from tnd.storage.files.locations import Location
from tnd.storage.files.url_store import zarr_store
from tnd.storage.output import saved
from tnd.storage.output.destination import Destination
from tnd.storage.tables.base import Part, Table, rows_per_part
from tnd.storage.tables.coded import categories_record, format_version
from tnd.storage.tables.labels import Encoder, as_text, code_type, plain
from tnd.storage.tables.opening import open_table


@dataclass(frozen=True)
class _Run:
    """Whole chunks of the store, from row `start` to `stop`, and the parts that hold those rows."""

    start: int
    stop: int
    first_row: int
    parts: list[Part]


def _write_run(encoder: Encoder, keep: Sequence[str], path: Location, run: _Run, position: int) -> None:
    """Encode the run's parts in turn, and write each chunk as soon as its rows are there."""
    arrays = dict(zarr.open_group(zarr_store(path), mode="r+").arrays())
    size = arrays["codes"].chunks[1]
    written = run.start
    read = run.first_row
    waiting: dict[str, list[np.ndarray]] = {}
    for part in run.parts:
        encoded = encoder(part, keep)
        fresh: dict[str, Any] = {"codes": encoded.codes, "counts": encoded.counts}
        if keep:
            texts = [as_text(plain(cells), name) for name, cells in zip(keep, encoded.extra, strict=True)]
            fresh["kept"] = np.stack([cells.fill_null("").to_numpy(zero_copy_only=False) for cells in texts])
        for name, values in fresh.items():
            if values is not None:
                waiting.setdefault(name, []).append(values[..., max(0, run.start - read) : run.stop - read])
        read += encoded.codes.shape[1]
        ready = run.stop if read >= run.stop else max(written, read - read % size)
        for name, pieces in waiting.items() if ready > written else ():
            values = np.concatenate(pieces, axis=-1)
            array = arrays[name].with_config({"write_empty_chunks": True})
            array[..., written:ready] = values[..., : ready - written]
            pieces[:] = [values[..., ready - written :]]
        written = ready
    if written != run.stop:
        raise InputError("the table changed while it was being read")


def _runs(table: Table, lengths: Sequence[int], size: int) -> list[Any]:
    starts = np.cumsum([0, *lengths])
    rows = int(starts[-1])
    # A part on the border of two runs is read twice, so runs are long where parts need not be held at once.
    is_lazy = table.rows is None and not table.is_text
    step = size if is_lazy else size * math.ceil(rows / (size * 4 * current_resources().threads))
    runs = []
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        first, last = np.searchsorted(starts, start, "right") - 1, np.searchsorted(starts, stop, "left")
        parts = list(table.parts[int(first) : int(last)])
        make = _Run if isinstance(parts[0], Part) else dask.delayed(_Run)
        runs.append(make(start, stop, int(starts[first]), parts))
    return runs


def ingest_table(table: Table, destination: Destination, options: IngestOptions) -> Table:
    """Store the table in two passes: one finds the categories, and one writes the codes."""
    options = as_named_in(table, options)
    found = find_categories(table, options, aside=options.keep, uncounted=True)
    modelled = [column.column for column in found.categories]
    keep = [name for name in dict.fromkeys(options.keep) if name not in (*modelled, found.counts)]
    kept = outline_table(table, keep).types if keep else {}
    rows = sum(found.lengths)
    size = min(rows, rows_per_part(len(modelled)))

    def unwritten(dims: tuple[str, ...], lines: tuple[int, ...], dtype: Any) -> xr.Variable:
        return xr.Variable((*dims, "row"), da.empty((*lines, rows), dtype=dtype, chunks=-1))

    variables = {"codes": unwritten(("column",), (len(modelled),), code_type(found.categories))}
    if found.counts:
        variables["counts"] = unwritten((), (), np.float64)
    if keep:
        variables["kept"] = unwritten(("kept_column",), (len(keep),), np.uint8)  # made text in `fill`
    chunks = {name: (*variable.shape[:-1], size) for name, variable in variables.items()}
    categories = categories_record(found.categories)
    record: dict[str, Any] = {"categories": categories, "counts": found.counts, "kept": list(kept.items())}
    record["format_version"] = format_version(found.categories)
    encoder = Encoder(found.categories, table.missing, found.counts)

    with destination.staged_store() as staging:

        def fill(group: zarr.Group) -> None:
            if keep:
                group.create_array(
                    "kept",
                    shape=(len(keep), rows),
                    dtype=str,
                    chunks=(1, size),
                    compressors=saved.COMPRESSORS,
                    dimension_names=("kept_column", "row"),
                    overwrite=True,
                )
            write = partial(_write_run, encoder, keep, staging)
            list(map_parts(write, _runs(table, found.lengths, size), "writing codes", table.in_memory))

        coords = {"column": modelled, **({"kept_column": keep} if keep else {})}
        saved.write(staging, xr.Dataset(variables, coords), "table", record, chunks, fill)
    return open_table(destination.path)
