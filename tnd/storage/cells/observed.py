"""The observed cells of a tensor, as parts that any worker can read by itself. Nothing is made dense."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed

from tnd.kernels.boxes import Shape, slab, split, whole
from tnd.storage.cells.sorted_cells import SortedCells

_PART_VALUES = 2**21
#: A lazy tensor this small is read whole, so that its parts do not depend on its chunks.
_GATHERED_VALUES = 2**22


class Cells(NamedTuple):
    #: (cells, modes), without the mode of the channels.
    positions: np.ndarray
    #: (cells, channels). NaN is a channel that was not observed.
    values: np.ndarray

    def observed(self) -> "Cells":
        is_empty = np.isnan(self.values).all(axis=1)
        return Cells(self.positions[~is_empty], self.values[~is_empty]) if is_empty.any() else self

    def with_channel(self, mode: int | None, size: int) -> "Cells":
        """Cells that hold one value and have a position along `mode`, with that mode as their channels."""
        if mode is None:
            return self
        values = np.full((len(self.values), size), np.nan, self.values.dtype)
        values[np.arange(len(values)), self.positions[:, mode]] = self.values[:, 0]
        return Cells(np.delete(self.positions, mode, axis=1), values)


class CellReader(ABC):
    @abstractmethod
    def __call__(self, part: Any) -> Cells: ...


@dataclass(frozen=True)
class _Blocks(CellReader):
    channel: int | None

    def __call__(self, part: tuple[Shape, np.ndarray]) -> Cells:
        corner, block = part
        if self.channel is None:
            block = block[..., None]
        else:
            block, corner = np.moveaxis(block, self.channel, -1), np.delete(corner, self.channel)  # type: ignore[assignment]
        at = np.nonzero(~np.isnan(block).all(axis=-1))
        positions = np.empty((len(at[0]), len(at)), np.uint32)
        for mode, (offsets, start) in enumerate(zip(at, corner, strict=True)):
            positions[:, mode] = offsets + start
        return Cells(positions, block[at].astype(np.promote_types(block.dtype, np.float32), copy=False))


def _pair(first: Any, second: Any) -> tuple[Any, Any]:
    return first, second


def tagged(tag: Any, part: Any) -> Any:
    """The pair, which is lazy if the part is."""
    return dask.delayed(partial(_pair, tag))(part) if isinstance(part, Delayed) else (tag, part)


def dense_cells(data: Any, channel: int | None) -> tuple[list[Any], CellReader]:
    """The parts of a NumPy or a dask array, and what reads them."""
    spanning = [] if channel is None else [channel]
    if isinstance(data, np.ndarray) or data.size <= _GATHERED_VALUES:
        data = np.asarray(data)
        boxes = split(whole(data.shape), slab(data.shape, _PART_VALUES, spanning))
        return [(tuple(side.start for side in box), data[box]) for box in boxes], _Blocks(channel)
    data = data.rechunk(dict.fromkeys(spanning, -1))
    if not _PART_VALUES / 16 <= math.prod(data.chunksize) <= 4 * _PART_VALUES:
        sides = {mode: "auto" for mode in range(data.ndim) if mode != channel}
        data = data.rechunk(sides, block_size_limit=2 * _PART_VALUES * data.itemsize)
    edges = [np.cumsum([0, *sizes]).tolist() for sizes in data.chunks]
    parts = [
        tagged(tuple(map(list.__getitem__, edges, index)), block)
        for index, block in np.ndenumerate(data.to_delayed())
    ]
    return parts, _Blocks(channel)


@dataclass(frozen=True)
class _Runs(CellReader):
    stored: SortedCells
    channel: int | None

    def __call__(self, part: slice) -> Cells:
        keys, values = (np.array(array[part]) for array in self.stored.mapped())
        cells = Cells(np.stack(np.unravel_index(keys, self.stored.shape), axis=1), values[:, None]).observed()
        return cells.with_channel(self.channel, self.stored.shape[self.channel or 0])


def is_sparse(data: Any) -> bool:
    """Whether it is the tensor of a long table, whose cells without a row are missing."""
    return isinstance(data, SortedCells) and math.isnan(data.fill)


def sparse_cells(stored: SortedCells, channel: int | None, channels: int) -> tuple[list[Any], CellReader]:
    """`channels` is how many values each row will come to hold."""
    rows = _PART_VALUES // max(channels, 2)
    return [slice(at, at + rows) for at in range(0, stored.storage()["rows"], rows)], _Runs(stored, channel)
