"""Observed cells as training rows: the numbers of a cell's vectors, then the bits of its scaled values."""

import math
import os
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tnd.embedding import guessed_dims
from tnd.engine.training.shards import Rows, Source
from tnd.errors import InputError
from tnd.kernels.hashing import scrambled
from tnd.kernels.moments import Moments, merged, moments_of
from tnd.labels.observations import Observations, is_table, observe_like
from tnd.options.embedding import EmbeddingOptions
from tnd.options.tables import OpenDataOptions
from tnd.storage.cells.observed import CellReader, Cells

_RUNS = 5
_MOST_SPREADS = 10**6
#: The chance that all cells of an index are held out, above which that is checked.
_RISK = 1e-12


@dataclass(frozen=True)
class Survey:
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
        """A constant channel gets so small a scale that the network cannot disturb it."""
        _, mean, spread = self.channels
        least = np.finfo(self.dtype).smallest_subnormal
        return np.maximum(np.where(spread > 0, spread, np.abs(mean) * 1e-12), least)


def _survey_part(sketched: bool, cells: Cells) -> tuple[list[Any], Moments, guessed_dims.Sketch]:
    counts = (np.bincount(positions) for positions in cells.positions.T)
    seen = [(np.flatnonzero(each).astype(np.uint32), each[each > 0].astype(np.uint32)) for each in counts]
    return seen, moments_of(cells.values), guessed_dims.sketch_of(cells.positions) if sketched else []


def take_survey(data: Observations) -> Survey:
    offsets = np.cumsum([0, *(data.labels.shape[mode] for mode in data.modes)])
    counts, moments = np.zeros(offsets[-1], np.int64), []
    sketch: guessed_dims.Sketch = []
    for seen, own_moments, own_sketch in data.map(partial(_survey_part, data.guessed), "counting cells"):
        moments.append(own_moments)
        sketch = guessed_dims.joined(sketch, own_sketch)
        for offset, (positions, times) in zip(offsets, seen, strict=False):
            counts[offset + positions] += times
    if not counts.any():
        raise InputError("the data has no observed cell: every value is missing")
    if data.guessed:
        guessed_dims.require_dims(data, sketch)
    return Survey(counts, offsets, merged(moments), data.dtype)


@dataclass(frozen=True, eq=False)
class _Split:
    """Holds out cells by their place, so that the choice does not depend on how the data is stored."""

    share: float
    seed: int
    #: Along each mode, the length of the runs that are held out whole.
    runs: np.ndarray
    #: The indices with so few cells that chance might take them all.
    is_rare: np.ndarray

    def draws(self, positions: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        draws = scrambled(positions // self.runs if self.runs.max() > 1 else positions, self.seed) / 2**64
        if self.is_rare.any():
            is_bare = self.is_rare.copy()
            is_bare[numbers[draws >= self.share]] = False
            draws[is_bare[numbers].any(axis=1)] = 1
        return draws


@dataclass(frozen=True, eq=False)
class _Load:
    read: CellReader
    offsets: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    split: _Split | None = None
    #: For held-out data: the indices that have a vector. Cells of others tell nothing about when to stop.
    is_known: np.ndarray | None = None

    def __call__(self, part: Any) -> tuple[Rows, np.ndarray | None]:
        positions, values = self.read(part)
        order = positions.shape[1]
        cells = np.empty((len(values), order + values.shape[1]), np.uint32)
        cells[:, :order] = positions + self.offsets[:-1].astype(np.uint32)
        cells.view(np.float32)[:, order:] = values / self.scale - self.mean / self.scale
        if self.is_known is not None:
            cells = cells[self.is_known[cells[:, :order]].all(axis=1)]
        return Rows(cells), self.split.draws(positions, cells[:, :order]) if self.split else None


def _split(data: Observations, survey: Survey, options: EmbeddingOptions) -> _Split | None:
    share, runs = options.validation, np.ones(len(data.modes), np.uint32)
    if not isinstance(share, float):
        return None
    if options.split_by:
        (mode,) = data.labels.modes([options.split_by], "split_by")
        runs[data.modes.index(mode)] = max(1, round(share * data.labels.shape[mode] / _RUNS))
    return _Split(share, options.seed, runs, survey.counts < int(runs.max()) * math.log(_RISK, share))


def held_out_cells(data: Observations, options: EmbeddingOptions) -> Observations | None:
    """The data that `validation` names, if it is no share. A file is read as the training data was."""
    if options.split_by:
        if not isinstance(options.validation, float):
            raise InputError("split_by needs validation to be a share")
        if data.labels.modes([options.split_by], "split_by") == (data.channel,):
            raise InputError("split_by cannot be the channel, since a cell is held out whole")
    if options.validation is None or isinstance(options.validation, float):
        return None
    variable = options.variable if is_table(options.validation) else None
    opening = (
        options
        if isinstance(options.validation, str | os.PathLike)
        else OpenDataOptions.parse({"variable": variable})
    )
    return observe_like(options.validation, opening, data.labels, data.channel)


def _require_alike(held: Moments, survey: Survey) -> None:
    """Otherwise the watched loss says nothing of the fit, and may overflow."""
    reach = np.maximum(np.abs(held.mean / 2 - survey.channels.mean / 2), held.spread)
    if (reach / _MOST_SPREADS > survey.scale)[held.count > 0].any():
        raise InputError(
            "the values in validation lie far outside those of the data; give both the same units"
        )


def training_sources(
    data: Observations, held: Observations | None, survey: Survey, options: EmbeddingOptions
) -> list[Source]:
    split = _split(data, survey, options)
    load = _Load(data.read, survey.offsets, survey.channels.mean, survey.scale, split)
    sources = [Source(part, load, split.share if split else 0.0) for part in data.parts]
    if held is not None:
        _require_alike(take_survey(held).channels, survey)
        load = replace(load, read=held.read, split=None, is_known=survey.counts > 0)
        sources += [Source(part, load, 1.0) for part in held.parts]
    return sources
