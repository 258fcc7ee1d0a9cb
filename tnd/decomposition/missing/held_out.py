"""Observed cells of the sample that a fit does not see, by which fills and models are judged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tnd.decomposition.missing.pattern import MissingPattern
from tnd.decomposition.missing.sample import Indices, Sample, shortest_first
from tnd.kernels.boxes import Aligned, Box, Modes, others
from tnd.kernels.linalg import double, norm
from tnd.kernels.preparation import Adjustment
from tnd.kernels.shapes import cover, shape_modes

# A few thousand scattered cells tell an error to a few percent.
_SCATTERED_SHARE, _MOST_SCATTERED = 0.04, 3000
# A gain counts if it is this many standard errors, so that one outlier cannot decide.
_SIGNIFICANT = 1.5


@dataclass(frozen=True)
class GridCells:
    """Stands for the cells of a mask on the grid: for a box, it gives the indices of those inside."""

    mask: np.ndarray
    grid: Indices
    #: Along these modes, the cells between those of the grid go with the nearest.
    joined: Modes = ()
    size = 0  # it takes next to no memory

    def __getitem__(self, box: Box) -> tuple[np.ndarray, ...]:
        places, nearest = [], []
        for mode, (at, side) in enumerate(zip(self.grid, box, strict=True)):
            inside = np.arange(side.start, side.stop)
            inside = inside if mode in self.joined else np.intersect1d(inside, at, assume_unique=True)
            places.append(inside - side.start)
            nearest.append(np.searchsorted((at[1:] + at[:-1]) / 2, inside))
        return tuple(map(np.take, places, np.nonzero(self.mask[np.ix_(*nearest)])))


def scattered(sample: Sample, seed: int) -> GridCells:
    order = shortest_first(sample.values.shape)
    observed = np.flatnonzero(~np.isnan(sample.values).transpose(order))
    count = min(int(_SCATTERED_SHARE * len(observed)), _MOST_SCATTERED)
    mask = np.zeros_like(sample.values.transpose(order), bool, order="C")
    mask.flat[np.random.default_rng([seed, 5]).choice(observed, count, replace=False)] = True
    return GridCells(mask.transpose(np.argsort(order)), sample.grid)


def in_shapes(pattern: MissingPattern, share: float, seed: int) -> GridCells | None:
    """Covers this share of the observed cells with the shapes of those that are filled, if they form any."""
    sample, order = pattern.sample, shortest_first(pattern.sample.values.shape)
    observed = ~np.isnan(sample.values)
    filled = Sample(sample.grid, 1.0 * ~observed).adjusted(pattern.unfilled).values == 1
    if not (joined := shape_modes(filled, observed)):
        return None
    count, rng = int(share * observed.sum()), np.random.default_rng([seed, 7])
    mask = cover(filled.transpose(order), observed.transpose(order), count, rng)
    return GridCells(mask.transpose(np.argsort(order)), sample.grid, joined)


class HeldOut:
    """Fills are given as their values on the `grid`."""

    def __init__(
        self, sample: Sample, cells: GridCells, factor_modes: list[Modes], units: Sequence[Adjustment]
    ) -> None:
        """Errors count as they do after the `units`, which are the scale and the weights."""
        self.grid = sample.grid
        self._values = double(sample.values)
        self._gains = Sample(self.grid, np.ones(sample.values.shape)).adjusted(units).values
        observed, held = ~np.isnan(sample.values), cells.mask
        # Every cell that is filled has observations in its rows, so these must have some too.
        for modes in factor_modes:
            held = held & (observed & ~held).any(others(held.ndim, modes), keepdims=True)
        self._held = held & observed
        self.count = np.count_nonzero(self._held)
        #: The sample without them.
        self.rest = Sample(self.grid, np.where(held, np.nan, sample.values))
        positions = GridCells(held, self.grid, cells.joined)
        self.hiding = Adjustment("hidden", Aligned(positions, tuple(range(held.ndim))))

    def error(self, fill: np.ndarray) -> float:
        """Relative to the cells' own norm; NaN if there are none."""
        return self._error(fill, self._held)

    def other_error(self, fill: np.ndarray) -> float:
        """The same on the sample's other observed cells."""
        return self._error(fill, ~np.isnan(self.rest.values))

    def prefers(self, fill: np.ndarray, other: np.ndarray) -> bool:
        """Whether the first is closer, by more than chance would make it."""
        first, second = (self._misses(each, self._held) for each in (fill, other))
        size = second.max(initial=0) or 1
        gains = (second / size) ** 2 - (first / size) ** 2
        return bool(gains.sum() > _SIGNIFICANT * norm(gains))

    def _misses(self, fill: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.abs(self._gains[chosen] * (self._values[chosen] - fill[chosen])))

    def _error(self, fill: np.ndarray, chosen: np.ndarray) -> float:
        total = norm(self._gains[chosen] * self._values[chosen])
        return norm(self._misses(fill, chosen)) / total if total else math.nan
