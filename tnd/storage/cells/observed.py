"""The observed cells of a tensor or a long table, as parts that any worker can read by itself."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed

from tnd.kernels.boxes import Shape, slab, split, whole
from tnd.storage.cells.long_reader import LabelLookup, LongReader
from tnd.storage.cells.sorted_cells import SortedCells
from tnd.storage.tables.base import Part, Table

_PART_VALUES = 2**21
#: A lazy tensor this small is read whole, so that its parts do not depend on its chunks.
_GATHERED_VALUES = 2**22


class Cells(NamedTuple):
    """Some cells of a tensor, as coordinate lists."""

    #: (cells, modes), without the mode of the channels.
    positions: np.ndarray
    #: (cells, channels). NaN is a channel that was not observed.
    values: np.ndarray

    def observed(self) -> "Cells":
        """Those that have a value in any channel."""
        is_empty = np.isnan(self.values).all(axis=1)
        return Cells(self.positions[~is_empty], self.values[~is_empty]) if is_empty.any() else self


#: Gives the observed cells of one part.
CellReader = Callable[[Any], Cells]


def _pair(first: Any, second: Any) -> tuple[Any, Any]:
    return first, second


def _tagged(tag: Any, part: Any) -> Any:
    """The pair, which is lazy if the part is."""
    return dask.delayed(partial(_pair, tag))(part) if isinstance(part, Delayed) else (tag, part)


def dense_parts(data: Any, channel: int | None) -> list[Any]:
    """The blocks of a NumPy or a dask array, each with its corner, for `read_dense`."""
    spanning = [] if channel is None else [channel]
    if isinstance(data, np.ndarray) or data.size <= _GATHERED_VALUES:
        data = np.asarray(data)
        boxes = split(whole(data.shape), slab(data.shape, _PART_VALUES, spanning))
        return [(tuple(side.start for side in box), data[box]) for box in boxes]
    data = data.rechunk(dict.fromkeys(spanning, -1))
    if not _PART_VALUES / 16 <= math.prod(data.chunksize) <= 4 * _PART_VALUES:
        sides = {mode: "auto" for mode in range(data.ndim) if mode != channel}
        data = data.rechunk(sides, block_size_limit=2 * _PART_VALUES * data.itemsize)
    edges = [np.cumsum([0, *sizes]).tolist() for sizes in data.chunks]
    blocks = np.ndenumerate(data.to_delayed())
    return [_tagged(tuple(map(list.__getitem__, edges, index)), block) for index, block in blocks]


def read_dense(channel: int | None, part: tuple[Shape, np.ndarray]) -> Cells:
    corner, block = part
    block = block[..., None] if channel is None else np.moveaxis(block, channel, -1)
    at = np.nonzero(~np.isnan(block).all(axis=-1))
    positions = np.empty((len(at[0]), len(at)), np.uint32)
    for mode, start in enumerate(start for mode, start in enumerate(corner) if mode != channel):
        positions[:, mode] = at[mode] + start
    return Cells(positions, block[at].astype(np.promote_types(block.dtype, np.float32), copy=False))


def is_sparse(data: Any) -> bool:
    """Whether it is the tensor of a long table, whose cells without a row are missing."""
    return isinstance(data, SortedCells) and math.isnan(data.fill)


def sorted_parts(stored: SortedCells, channels: int) -> list[slice]:
    """Runs of the cells, for `read_sorted`. `channels` is how many values each will come to hold."""
    rows = _PART_VALUES // max(channels, 2)
    return [slice(at, at + rows) for at in range(0, stored.count, rows)]


def read_sorted(stored: SortedCells, part: slice) -> Cells:
    keys, values = (np.array(array[part]) for array in stored.mapped())
    return Cells(np.stack(np.unravel_index(keys, stored.shape), axis=1), values[:, None]).observed()


def table_parts(tables: list[Table]) -> list[Any]:
    """Each part with its table, which leaves its other parts behind, for `read_rows`."""
    parts = []
    for table in tables:
        bare = replace(table, parts=(), index=None)
        parts += [_tagged(bare, part) for part in table.parts]
    return parts


def read_rows(reader: LongReader, lookups: list[LabelLookup], mark: str, part: tuple[Table, Part]) -> Cells:
    labels, values, _ = reader.parse(*part)
    positions = [lookup.locate(column) for lookup, column in zip(lookups, labels, strict=True)]
    return Cells(np.stack(positions, axis=1), np.stack(values[mark], axis=1)).observed()
