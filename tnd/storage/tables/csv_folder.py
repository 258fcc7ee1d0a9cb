"""Writes labelled arrays as a folder of CSV files, a few rows at a time."""

import hashlib
import math
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from tnd.kernels.boxes import Box, slab, split, whole
from tnd.storage.files.listing import is_litter
from tnd.storage.files.locations import Location, read_json, write_json
from tnd.storage.output import saved
from tnd.storage.output.destination import Destination
from tnd.storage.output.encoding import as_text
from tnd.storage.tables.output import gather, write_part

_RECEIPT = f".{saved.MARKER}"
_PART_CELLS = 2**19


def _digest(file: Location) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()  # type: ignore[call-overload]


def is_own_folder(path: Location, kind: str) -> bool:
    """Whether tnd wrote every file in the folder, and nobody has changed one."""
    if not (path.is_dir() and (digests := read_json(path / _RECEIPT))):
        return False
    files = (file for file in path.iterdir() if not (file.name == _RECEIPT or is_litter(file.name)))
    return all(file.name in digests and _digest(file) == digests[file.name] for file in files)


def _cells(labels: xr.Variable) -> pa.Array:
    """Labels in a flat array, as a spreadsheet reads them."""
    index = pd.Index(labels.data if labels.ndim == 1 else labels.values.ravel(), tupleize_cols=False)
    if index.dtype.kind in "biuf":
        return pa.array(index, from_pandas=True)
    is_naive_time = isinstance(index, pd.DatetimeIndex) and index.tz is None
    if is_naive_time and not (index.microsecond | index.nanosecond).any():
        return pa.array(index.as_unit("s"))
    texts = as_text(index.tolist())
    return pa.array(texts, pa.string(), mask=np.asarray(index.isna()))


def _table(piece: xr.DataArray, corner: Mapping[str, int], across: str | None) -> pa.Table:
    """A row for each cell of the dims in `corner`, and a column of values for each index of `across`."""
    sizes = {dim: piece.sizes[dim] for dim in corner}
    labels = {dim: xr.Variable(dim, np.arange(size) + corner[dim]) for dim, size in sizes.items()}
    labels |= {str(key): coord.variable for key, coord in piece.coords.items() if coord.ndim}
    columns = []
    for name, label in labels.items():
        if not isinstance(piece.indexes.get(name), pd.MultiIndex) or name not in corner:  # its levels follow
            positions = xr.Variable(label.dims, np.arange(label.size).reshape(label.shape))
            columns.append((name, _cells(label).take(positions.set_dims(sizes).values.ravel())))
    names = [f"{across}_{number}" for number in range(piece.sizes[across])] if across else [str(piece.name)]
    for name, values in zip(names, piece.values.reshape(math.prod(sizes.values()), -1).T, strict=True):
        sides = {"_real": values.real, "_imag": values.imag} if values.dtype.kind == "c" else {"": values}
        columns += [(name + side, pa.array(cells, from_pandas=True)) for side, cells in sides.items()]
    return pa.table([cells for _, cells in columns], [name for name, _ in columns])


def _write_file(array: xr.DataArray, file: Path, data_dims: Collection[str], threads: int) -> None:
    inner = [str(dim) for dim in array.dims if dim not in data_dims and dim not in array.coords]
    across = inner[0] if len(inner) == 1 < array.ndim else None
    array = array.transpose(..., across) if across else array
    rows = [str(dim) for dim in array.dims if dim != across]
    positions = count()

    def write(run: xr.DataArray, start: int, box: Box, position: int) -> None:
        corner = {dim: side.start for dim, side in zip(rows, box, strict=False)}
        write_part(_table(run[box], corner | {rows[0]: start + box[0].start}, across), file, position, ".csv")

    file.mkdir()
    # Runs of a lazy array's rows are whole chunks, so each is computed once.
    starts = np.cumsum([0, *(array.chunks[0][:-1] if array.chunks else ())]).tolist()
    with ThreadPoolExecutor(threads) as pool:
        for start, stop in pairwise([*starts[::threads], len(array)]):
            run = array[start:stop].compute()
            boxes = split(whole(run.shape), slab(run.shape, _PART_CELLS, [len(rows)] if across else []))
            list(pool.map(partial(write, run, start), boxes, positions))
    gather(file, next(positions), ".csv")


def write_folder(
    arrays: Mapping[str, xr.DataArray], data_dims: Collection[str], destination: Destination, threads: int
) -> None:
    """A file for each array. Where it has one dim besides `data_dims`, as a factor has, that runs across."""
    with destination.staged() as staging:
        staging.mkdir()
        for name, array in arrays.items():
            cells = array if array.ndim else array.expand_dims("row")
            _write_file(cells.rename(name), staging / f"{name}.csv", data_dims, threads)
        write_json(staging / _RECEIPT, {file.name: _digest(file) for file in staging.iterdir()})
