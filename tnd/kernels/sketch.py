"""A random matrix with a row for each cell of some modes, made where it is needed and never stored."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tnd.kernels.boxes import Box, Shape

# A prime, so that the repeats line up with no dim.
_PERIOD = 8191


@dataclass(frozen=True)
class RandomRows:
    """Gaussian rows that repeat with fresh random signs. A row depends on its cell, not on the chunking."""

    shape: Shape
    width: int
    seed: int
    #: Rows for each cell.
    depth: int = 1

    def __getitem__(self, box: Box) -> np.ndarray:
        count = math.prod(self.shape) * self.depth
        table, signs = _tables(self.seed, self.width, count)
        index = np.zeros(1, np.int64)
        for side, size in zip((*box, slice(0, self.depth)), (*self.shape, self.depth), strict=True):
            index = (index[:, None] * size + np.arange(side.start, side.stop)).ravel()
        repeat, row = np.divmod(index, _PERIOD)
        rows = table.take(row, axis=0)
        rows *= signs.take(repeat, axis=0)
        return rows


@lru_cache(maxsize=8)
def _tables(seed: int, width: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    table = rng.standard_normal((min(count, _PERIOD), width), np.float32) / np.float32(math.sqrt(width))
    return table, rng.choice(np.array([-1, 1], np.float32), (count // _PERIOD + 1, width))
