"""The stored cells of a sparse tensor, sorted on disk so that any box can be read."""

from collections.abc import Callable, Iterable
from itertools import pairwise

import numpy as np

from tnd.kernels.boxes import Box, Shape, extent
from tnd.storage.arrays.readable import Readable, contiguous_unit
from tnd.storage.files.scratch import Scratch

#: The most cells that are merged at a time. As many travel with a task rather than through a file.
MERGED_CELLS = 2**20
_SAMPLES_A_MERGE = 256

Cells = tuple[np.ndarray, np.ndarray]


def _sorted(keys: np.ndarray, values: np.ndarray, stable: bool = False) -> Cells:
    if np.all(keys[:-1] < keys[1:]):
        return keys, values
    order = np.argsort(keys, stable=stable)
    return keys[order], values[order]


class SortedCells(Readable):
    """`batches` give each cell's position in C order and its value. `repeated` makes the error for one."""

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype,
        fill: float,
        batches: Iterable[Cells],
        repeated: Callable[[int], Exception],
        paths: tuple[str, ...],
        at_once: int,
    ) -> None:
        self.shape, self.dtype, self.fill, self._paths, self.path = shape, dtype, fill, paths, paths[0]
        self.units = (contiguous_unit(shape, dtype),)
        self._held: Cells | None = None
        self._scratch = Scratch(self.path)
        at_once = min(at_once, MERGED_CELLS)
        self._count = self._merge(batches, repeated, at_once)
        if self._count <= at_once:
            keys, values = self.mapped()
            self._held = np.array(keys), np.array(values)
            del self._scratch

    @property
    def paths(self) -> tuple[str, ...]:
        return self._paths

    def mapped(self, name: str = "all") -> Cells:
        # Mapped anew each time: pages of a lasting map would count as this process's memory.
        return self._held or (
            np.memmap(self._scratch / f"{name}.keys", np.int64, "r"),
            np.memmap(self._scratch / f"{name}.values", self.dtype, "r"),
        )

    def _of_runs(self, low: int, high: int) -> Cells:
        keys, values = self.mapped("runs")
        return np.array(keys[low:high]), np.array(values[low:high])

    def _append(self, name: str, keys: np.ndarray, values: np.ndarray) -> None:
        for suffix, array in (("keys", keys), ("values", values.astype(self.dtype, copy=False))):
            with (self._scratch / f"{name}.{suffix}").open("ab") as file:
                array.tofile(file)

    def _merge(self, batches: Iterable[Cells], repeated: Callable[[int], Exception], at_once: int) -> int:
        """Sort each batch into a run, then merge all runs for one range of positions at a time."""
        ends, samples = [0], []
        for batch in batches:
            keys, values = _sorted(*batch)
            self._append("runs", keys, values)
            ends.append(ends[-1] + len(keys))
            samples.append(keys[:: max(1, at_once // _SAMPLES_A_MERGE)].copy())
        limits = np.append(
            np.unique(np.sort(np.concatenate(samples))[::_SAMPLES_A_MERGE]), np.iinfo("i8").max
        )
        cuts = np.array(
            [low + self.mapped("runs")[0][low:high].searchsorted(limits) for low, high in pairwise(ends)]
        )
        for lows, highs in pairwise(cuts.T):
            keys, values = map(np.concatenate, zip(*map(self._of_runs, lows, highs), strict=True))
            keys, values = _sorted(keys, values, stable=True)  # which is quick on sorted runs
            for key in keys[1:][keys[1:] == keys[:-1]][:1]:
                raise repeated(int(key))
            self._append("all", keys, values)
        for suffix in ("keys", "values"):
            (self._scratch / f"runs.{suffix}").unlink()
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
        return {"rows": self._count, "absent_cells": int(np.prod(self.shape)) - self._count}
