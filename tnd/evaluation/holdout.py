"""Chooses the cells that a fit may see. The choice depends on the seed, and not on the chunking."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tnd.engine.training.splits import run_length
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Box, Shape, extent
from tnd.kernels.preparation import Adjustment
from tnd.labels.tensor import Labels

# The mask repeats one random pattern, shifted at random each time. Primes line up with no dim.
_PERIOD, _SHIFTS = 262_139, 65_521


@dataclass(frozen=True)
class ScatteredCells:
    """A mask that is false for a random `fraction` of the cells, or with `flipped` for the others."""

    shape: Shape
    fraction: float
    seed: int
    flipped: bool = False
    size = 0  # it takes no memory

    def __getitem__(self, box: Box) -> np.ndarray:
        starts = np.zeros(1, np.int64)
        for side, size in zip((*box[:-1], slice(box[-1].start, box[-1].start + 1)), self.shape, strict=True):
            starts = (starts[:, None] * size + np.arange(side.start, side.stop)).ravel()
        # Without the shifts, some dim's stride would keep meeting the same cells.
        repeats = (starts - box[-1].start) // _PERIOD
        starts += _shifts(self.seed)[repeats % _SHIFTS] * (repeats > 0)
        width = extent(box)[-1]
        pattern = np.resize(_pattern(self.seed, self.fraction) ^ self.flipped, _PERIOD + width)
        return sliding_window_view(pattern, width)[starts % _PERIOD].reshape(extent(box))

    @property
    def kept(self) -> Adjustment:
        return Adjustment("observed", Aligned(self, tuple(range(len(self.shape)))))

    @property
    def held(self) -> Adjustment:
        return replace(self, flipped=True).kept


@lru_cache(maxsize=4)
def _pattern(seed: int, fraction: float) -> np.ndarray:
    return np.random.default_rng([seed, 2]).random(_PERIOD) >= fraction


@lru_cache(maxsize=4)
def _shifts(seed: int) -> np.ndarray:
    return np.random.default_rng([seed, 3]).integers(_PERIOD, size=_SHIFTS)


def kept_slices(labels: Labels, split_by: str, fraction: float, seed: int) -> Aligned:
    """False along one dim for whole groups, or a few contiguous runs, that make up about `fraction` of it."""
    if labels.is_grouping(split_by):
        mode, codes, _ = labels.groups(split_by)
    else:
        (mode,) = labels.modes([split_by], "split_by")
        size = labels.shape[mode]
        codes = np.arange(size) // run_length(size, fraction)
    count = int(codes.max()) + 1
    if count < 2:
        raise InputError(f"split_by {split_by!r} has only one group, so nothing can be held out")
    order = np.random.default_rng([seed, 2]).permutation(count)
    return Aligned(~np.isin(codes, order[: min(count - 1, max(1, round(fraction * count)))]), (mode,))
