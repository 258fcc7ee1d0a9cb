"""Chooses the cells that a fit may see. The choice depends on the seed, and not on the chunking."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tnd.decomposition.missing.held_out import in_shapes
from tnd.decomposition.missing.pattern import MissingPattern
from tnd.engine.passes import PassSpec, Total
from tnd.engine.tensors.residuals import measure_each
from tnd.engine.tensors.source import Source
from tnd.engine.training.splits import run_length
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Box, Modes, Shape, extent
from tnd.kernels.preparation import Adjustment
from tnd.labels.tensor import Labels
from tnd.models.decompositions.base import Decomposition
from tnd.models.tensor.preprocessing import for_new_samples
from tnd.storage.arrays.opened import OpenArray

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


@dataclass(frozen=True)
class _Enlarged:
    """Stands for a mask on a grid of the tensor, whose cells each cover a box of it."""

    mask: np.ndarray
    shape: Shape

    def __getitem__(self, box: Box) -> np.ndarray:
        mask = self.mask
        for mode, (side, size) in enumerate(zip(box, self.shape, strict=True)):
            mask = mask.take(np.arange(side.start, side.stop) * mask.shape[mode] // size, mode)
        return mask

    @property
    def size(self) -> int:
        return self.mask.size


class Split(NamedTuple):
    """Masks along some modes, of the training cells and of the held-out ones."""

    modes: Modes
    training: Any
    held_out: Any

    def training_of(self, source: Source) -> Source:
        return source.adjusted(Adjustment("observed", Aligned(self.training, self.modes)))

    def held_out_of(self, source: Source) -> Source:
        return source.adjusted(Adjustment("observed", Aligned(self.held_out, self.modes)))


def scattered(shape: Shape, fraction: float, seed: int) -> Split:
    cells = ScatteredCells(shape, fraction, seed)
    return Split(tuple(range(len(shape))), cells, replace(cells, flipped=True))


def like_missing(pattern: MissingPattern, shape: Shape, fraction: float, seed: int) -> Split | None:
    """Holds out cells in the shapes of those that a fit fills, if they have any."""
    if (held := in_shapes(pattern, fraction, seed)) is None:
        return None
    return Split(tuple(range(len(shape))), _Enlarged(~held.mask, shape), _Enlarged(held.mask, shape))


@lru_cache(maxsize=4)
def _pattern(seed: int, fraction: float) -> np.ndarray:
    return np.random.default_rng([seed, 2]).random(_PERIOD) >= fraction


@lru_cache(maxsize=4)
def _shifts(seed: int) -> np.ndarray:
    return np.random.default_rng([seed, 3]).integers(_PERIOD, size=_SHIFTS)


def slices(labels: Labels, split_by: str, fraction: float, seed: int) -> Split:
    """Holds out whole groups, or a few contiguous runs, that make up about `fraction` of one dim."""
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
    held = np.isin(codes, order[: min(count - 1, max(1, round(fraction * count)))])
    return Split((mode,), ~held, held)


def slice_errors(x: Any, split: Split, models: list[Decomposition], seed: int) -> list[float]:
    """Held-out slices get their scores from half of their cells, and are judged on the other half."""
    (mode,), largest = split.modes, models[-1]
    samples = largest.labels.aligned(x).isel({largest.dims[mode]: np.flatnonzero(split.held_out)})
    labels = Labels.of(samples)
    steps = for_new_samples(largest.preprocessing, labels, split.modes)
    source, halves = (
        Source.of(OpenArray.of(samples)).masked().adjusted(*steps),
        scattered(labels.shape, 0.5, seed),
    )
    slot, part = next((slot, part) for slot, part in enumerate(largest.parts) if mode in part.modes)
    count = math.prod(part.array.shape[len(part.modes) :])
    source.keep_if_room(lambda: [PassSpec([Total(part.modes, (count**2,))])])
    fitted = []
    for model in models:
        parts = list(model.parts)
        parts[slot] = Aligned(np.nan_to_num(model.scores_of(halves.training_of(source), slot)), part.modes)
        if model.has_weights:
            parts[0] = Aligned(np.ones_like(parts[0].array))
        fitted.append(parts)
    expand = largest.expander([part.modes for part in largest.parts])
    return [float(each.relative) for each in measure_each(halves.held_out_of(source), expand, fitted)]
