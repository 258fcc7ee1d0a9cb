"""A random grid of a tensor's cells that is held in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from tnd.engine.passes import Pass, PassSpec, Sums, Total, position
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Box, Modes, cells, grow
from tnd.kernels.linalg import double, norm
from tnd.kernels.preparation import Adjustment, adjust

#: For each mode, the sorted indices that the sample has. It stands in for a box.
Indices = Any
_SAMPLE_CELLS = 2**19
# The sample, what is computed from it, and each thread's part of it take this much for each cell.
_BYTES_A_CELL = 256


def shortest_first(sizes: Sequence[int]) -> list[int]:
    """Random numbers are drawn in this order, so that transposing a tensor changes none of them."""
    return sorted(range(len(sizes)), key=sizes.__getitem__)


def sample_grid(source: Source, factor_modes: list[Modes], seed: int) -> Indices:
    """About equally many rows of each factor, or all of a short one."""
    limit = min(_SAMPLE_CELLS, source.resources.driver_memory // _BYTES_A_CELL)
    groups = [factor_modes[n] for n in shortest_first([cells(source.shape, m) for m in factor_modes])]
    lengths = grow([1] * len(groups), [cells(source.shape, modes) for modes in groups], limit)
    sides: dict[int, int] = {}
    for modes, length in zip(groups, lengths, strict=True):
        sides.update(
            zip(modes, grow([1] * len(modes), [source.shape[m] for m in modes], length), strict=True)
        )
    rng = np.random.default_rng([seed, 4])
    drawn = {m: rng.choice(source.shape[m], sides[m], replace=False) for m in shortest_first(source.shape)}
    return tuple(np.sort(drawn[mode]) for mode in range(source.order))


def _gather(grid: Indices, block: np.ndarray, box: Box) -> Sums:
    inside = tuple(
        slice(*np.searchsorted(at, [side.start, side.stop])) for at, side in zip(grid, box, strict=True)
    )
    values = np.zeros([len(at) for at in grid], block.dtype)
    values[inside] = block[
        np.ix_(*(at[part] - side.start for at, part, side in zip(grid, inside, box, strict=True)))
    ]
    return [values]


def gathering(grid: Indices) -> Pass:
    total = Total((), tuple(map(len, grid)), wide=False)
    return Pass(partial(_gather, grid), [position(len(grid))], PassSpec([total]))


@dataclass(frozen=True)
class Sample:
    grid: Indices
    #: NaN where a cell is missing.
    values: np.ndarray

    @cached_property
    def kurtosis(self) -> float:
        """3 for Gaussian values, and infinite if none was observed."""
        if not (seen := double(self.values[~np.isnan(self.values)])).size:
            return math.inf
        seen = seen / (np.abs(seen).max() or 1)
        squares = np.abs(seen - seen.mean()) ** 2
        return float(np.mean(squares**2) / (np.mean(squares) ** 2 or 1))

    @property
    def crest(self) -> float:
        """The largest magnitude, as a multiple of the RMS."""
        sizes = np.abs(self.values[~np.isnan(self.values)])
        return float(sizes.max(initial=0)) * math.sqrt(sizes.size) / (norm(sizes) or 1)

    def adjusted(self, adjustments: Sequence[Adjustment]) -> "Sample":
        values = double(self.values)
        for step in adjustments:
            values = adjust(values, step.kind, step.values.modes, step.values.take(self.grid))
        return Sample(self.grid, values)
