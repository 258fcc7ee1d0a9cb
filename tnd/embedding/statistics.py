"""The first pass over the observed cells: how many each index has, and the moments of each channel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tnd.embedding import guessed_dims
from tnd.errors import InputError
from tnd.labels.observations import Observations
from tnd.storage.cells.observed import Cells


class Moments(NamedTuple):
    count: np.ndarray  # type: ignore[assignment]
    mean: np.ndarray
    spread: np.ndarray


def _moments_of(values: np.ndarray) -> Moments:
    """The moments of the finite values in each column. A column without any has zeros."""
    columns = np.array(values.T, np.float64, order="C")
    is_finite = np.isfinite(columns)
    columns[~is_finite] = 0
    return _pooled(is_finite, columns, np.zeros((1, 1)))


def _merged(parts: Sequence[Moments]) -> Moments:
    return _pooled(*(np.stack(each, axis=1) for each in zip(*parts, strict=True)))


def _pooled(counts: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> Moments:
    """Pool groups along axis 1, in units of the largest value, so that no square overflows or vanishes."""
    unit = np.maximum(np.abs(means), spreads).max(axis=1, initial=np.finfo(float).tiny, keepdims=True)
    count, means = counts.sum(axis=1), means / unit
    mean = (counts * means).sum(axis=1) / np.maximum(count, 1)
    variance = (counts * ((means - mean[:, None]) ** 2 + (spreads / unit) ** 2)).sum(axis=1)
    return Moments(count, mean * unit[:, 0], np.sqrt(variance / np.maximum(count, 1)) * unit[:, 0])


@dataclass(frozen=True)
class CellStatistics:
    #: The observed cells of each index, mode after mode.
    counts: np.ndarray
    #: Where each mode's indices start among all, and at the end their number.
    offsets: np.ndarray
    channels: Moments
    dtype: np.dtype

    @property
    def cells(self) -> int:
        return int(self.counts[: self.offsets[1]].sum())

    @property
    def scale(self) -> np.ndarray:
        """Each channel's unit. A constant one gets so small a unit that the network cannot disturb it."""
        _, mean, spread = self.channels
        least = np.finfo(self.dtype).smallest_subnormal
        return np.maximum(np.where(spread > 0, spread, np.abs(mean) * 1e-12), least)


def _count_part(sketched: bool, cells: Cells) -> tuple[list[Any], Moments, guessed_dims.Sketch]:
    counts = (np.bincount(positions) for positions in cells.positions.T)
    seen = [(np.flatnonzero(each).astype(np.uint32), each[each > 0].astype(np.uint32)) for each in counts]
    return seen, _moments_of(cells.values), guessed_dims.sketch_of(cells.positions) if sketched else []


def cell_statistics(data: Observations) -> CellStatistics:
    offsets = np.cumsum([0, *(data.labels.shape[mode] for mode in data.modes)])
    counts = np.zeros(offsets[-1], np.int64)
    moments = []
    sketch: guessed_dims.Sketch = []
    for seen, own_moments, own_sketch in data.map(partial(_count_part, data.guessed), "counting cells"):
        moments.append(own_moments)
        sketch = guessed_dims.joined(sketch, own_sketch)
        for offset, (positions, times) in zip(offsets, seen, strict=False):
            counts[offset + positions] += times
    if not counts.any():
        raise InputError("the data has no observed cell: every value is missing")
    if data.guessed:
        guessed_dims.require_dims(data, sketch)
    return CellStatistics(counts, offsets, _merged(moments), data.dtype)
