"""Observed cells as training rows: the numbers of a cell's vectors, then the bits of its scaled values."""

import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnd.engine.training_rows import Rows, Source
from tnd.errors import InputError
from tnd.kernels.moments import Moments, merged, moments_of
from tnd.models.observations import Observations, is_table, observe_like
from tnd.options.embedding import EmbeddingOptions
from tnd.options.tables import OpenDataOptions
from tnd.storage.cells import CellReader, Cells

_RUNS = 5
#: The chance that all cells of an index are held out, above which that is checked.
_RISK = 1e-12


@dataclass(frozen=True)
class Survey:
    #: The observed cells of each index, mode after mode.
    counts: np.ndarray
    #: Where each mode's indices start among all, and at the end their number.
    offsets: np.ndarray
    channels: Moments

    @property
    def cells(self) -> int:
        return int(self.counts[: self.offsets[1]].sum())

    @property
    def scale(self) -> np.ndarray:
        """A constant channel gets so small a scale that the network cannot disturb it."""
        least = np.maximum(np.abs(self.channels.mean) * 1e-12, np.finfo(np.float32).tiny)
        return np.where(self.channels.spread > 0, np.maximum(self.channels.spread, 1e-300), least)


def _survey_part(cells: Cells) -> tuple[list[tuple[np.ndarray, np.ndarray]], Moments]:
    counts = (np.bincount(positions) for positions in cells.positions.T)
    seen = [(np.flatnonzero(each).astype(np.uint32), each[each > 0].astype(np.uint32)) for each in counts]
    return seen, moments_of(cells.values)


def take_survey(data: Observations) -> Survey:
    offsets = np.cumsum([0, *(data.labels.shape[mode] for mode in data.modes)])
    counts, moments = np.zeros(offsets[-1], np.int64), []
    for seen, part_moments in data.map(_survey_part, "counting cells"):
        moments.append(part_moments)
        for offset, (positions, times) in zip(offsets, seen, strict=False):
            counts[offset + positions] += times
    if not counts.any():
        raise InputError("the data has no observed cell: every value is missing")
    return Survey(counts, offsets, merged(moments))


def scrambled(positions: np.ndarray, seed: int) -> np.ndarray:
    """64 random bits for each row of integers, which depend on nothing but the row and the seed."""
    bits = np.full(len(positions), np.random.default_rng(seed).integers(2**63), np.uint64)
    for column in positions.T:
        bits += column.astype(np.uint64)
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # those of SplitMix64
            bits ^= bits >> np.uint64(29)
            bits *= np.uint64(factor)
    return bits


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
    held = observe_like(options.validation, opening, data.labels, data.channel)
    take_survey(held)  # which refuses it if it is empty or infinite
    return held


def training_sources(
    data: Observations, held: Observations | None, survey: Survey, scaling: Any, options: EmbeddingOptions
) -> list[Source]:
    """`scaling` is the mean and the scale of each channel."""
    split = _split(data, survey, options)
    load = _Load(data.read, survey.offsets, *scaling, split)  # type: ignore[call-arg]
    sources = [Source(part, load, split.share if split else 0.0) for part in data.parts]
    if held is not None:
        load = _Load(held.read, survey.offsets, *scaling, is_known=survey.counts > 0)  # type: ignore[misc]
        sources += [Source(part, load, 1.0) for part in held.parts]
    return sources
