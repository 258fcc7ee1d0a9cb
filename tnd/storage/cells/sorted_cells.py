"""The stored cells of a sparse tensor, sorted on disk so that any box can be read."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from tnd.kernels.boxes import Box, Shape, extent
from tnd.storage.arrays.readable import Readable, contiguous_unit
from tnd.storage.files.scratch import Scratch

#: The most cells that are merged at a time. As many travel with a task rather than through a file.
MERGED_CELLS = 2**20
#: How many sampled keys stand for the cells of one merge.
_SAMPLES_A_MERGE = 256

#: Each cell's key, which is its position in C order, and its value.
KeyedValues = tuple[np.ndarray, np.ndarray]


def _sorted(batches: Iterable[KeyedValues], stable: bool = False) -> KeyedValues:
    keys, values = map(np.concatenate, zip(*batches, strict=True))
    if np.all(keys[:-1] < keys[1:]):
        return keys, values
    order = np.argsort(keys, stable=stable)
    return keys[order], values[order]


def _sorted_runs(batches: Iterable[KeyedValues], least_cells: int) -> Iterator[KeyedValues]:
    """Neighbouring batches sorted together, since each run costs a read in every merge."""
    group = []
    cells = 0
    for batch in batches:
        group.append(batch)
        if (cells := cells + len(batch[0])) >= least_cells:
            yield _sorted(group)
            group.clear()
            cells = 0
    if group:
        yield _sorted(group)


def _append(files: list[Path], cells: KeyedValues) -> None:
    for file, array in zip(files, cells, strict=True):
        with file.open("ab") as stream:
            array.tofile(stream)


class SortedCells(Readable):
    """Sorts `batches` by an external merge sort that holds about `at_once` cells.

    Other cells read as `fill`. `repeated` makes the error for a key that occurs twice.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype,
        fill: float,
        batches: Iterable[KeyedValues],
        repeated: Callable[[int], Exception],
        paths: tuple[str, ...],
        at_once: int,
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self.fill = fill
        self.units = (contiguous_unit(shape, dtype),)
        self.path = paths[0]
        self.paths = paths
        self._in_memory: KeyedValues | None = None
        self._scratch = Scratch(self.path)
        merged_cells = min(at_once, MERGED_CELLS)
        self.count = self._merge(_sorted_runs(batches, merged_cells // 2), repeated, merged_cells)
        if self.count <= merged_cells:
            keys, values = self.mapped()
            self._in_memory = np.array(keys), np.array(values)
            del self._scratch

    def mapped(self) -> KeyedValues:
        """All the cells. They are mapped anew, since a lasting map would count as this process's memory."""
        return self._in_memory or (
            np.memmap(self._scratch / "keys", np.int64, "r"),
            np.memmap(self._scratch / "values", self.dtype, "r"),
        )

    def _merge(self, runs: Iterable[KeyedValues], repeated: Callable[[int], Exception], at_once: int) -> int:
        """Store the runs, then merge them all for one range of keys at a time. Gives the number of cells."""
        files = [self._scratch / "run-keys", self._scratch / "run-values"]
        ends = [0]
        samples = []
        for keys, values in runs:
            _append(files, (keys, values.astype(self.dtype, copy=False)))
            ends.append(ends[-1] + len(keys))
            samples.append(keys[:: max(1, at_once // _SAMPLES_A_MERGE)].copy())
        limits = [*np.unique(np.sort(np.concatenate(samples))[::_SAMPLES_A_MERGE]), math.prod(self.shape)]
        cuts = [a + np.memmap(files[0], np.int64, "r")[a:b].searchsorted(limits) for a, b in pairwise(ends)]

        def piece(low: int, high: int) -> KeyedValues:
            keys = np.fromfile(files[0], np.int64, high - low, offset=low * 8)
            return keys, np.fromfile(files[1], self.dtype, high - low, offset=low * self.dtype.itemsize)

        for lows, highs in pairwise(np.transpose(cuts)):
            keys, values = _sorted(map(piece, lows, highs), stable=True)  # which is quick on sorted runs
            for key in keys[1:][keys[1:] == keys[:-1]][:1]:
                raise repeated(int(key))
            _append([self._scratch / "keys", self._scratch / "values"], (keys, values))
        for file in files:
            file.unlink()
        return ends[-1]

    def read(self, box: Box) -> np.ndarray:
        keys, values = self.mapped()
        # The box is a list of runs in C order. The last mode that it cuts sets their length.
        sizes = extent(box)
        cut = max((mode for mode in range(self.ndim) if sizes[mode] < self.shape[mode]), default=0)
        corners = [np.arange(side.start, side.stop) for side in box[:cut]] + [[s.start] for s in box[cut:]]
        starts = np.ravel_multi_index(np.ix_(*corners), self.shape).ravel()  # type: ignore[arg-type]
        out = np.full(sizes, self.fill, self.dtype).reshape(len(starts), -1)
        lows, highs = keys.searchsorted(starts), keys.searchsorted(starts + out.shape[1])
        for first in range(0, len(starts), step := max(1, MERGED_CELLS // out.shape[1])):
            low, counts = lows[first : first + step], (highs - lows)[first : first + step]
            if len(low) == 1:
                run, at = first, slice(low[0], low[0] + counts[0])
            else:
                run = np.repeat(np.arange(first, first + len(low)), counts)  # type: ignore[assignment]
                at = np.arange(counts.sum()) + np.repeat(low - (np.cumsum(counts) - counts), counts)
            out[run, keys[at] - starts[run]] = values[at]
        return out.reshape(sizes)

    def storage(self) -> dict[str, int]:
        return {"rows": self.count, "absent_cells": math.prod(self.shape) - self.count}
