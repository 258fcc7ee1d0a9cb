"""Observed cells as training rows: the numbers of a cell's vectors, then the bits of its scaled values."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tnd.embedding.statistics import CellStatistics, Moments, cell_statistics
from tnd.engine.training.rows import WeightedRows
from tnd.engine.training.splits import DataPart, run_length, validation_data, validation_fraction
from tnd.errors import InputError
from tnd.kernels.hashing import scrambled
from tnd.labels.observations import Observations, is_table, observe_like
from tnd.options.embedding import EmbeddingOptions
from tnd.options.tables import OpenDataOptions
from tnd.storage.cells.observed import CellReader

_MOST_SPREADS = 10**6  # validation data further off says nothing of the fit, and its loss may overflow
_RISK = 1e-12  # the chance that all cells of an index are held out, above which that is checked


class _CellHoldout:
    """Holds out cells by their position, so that the choice does not depend on how the data is stored."""

    def __init__(self, data: Observations, counts: np.ndarray, options: EmbeddingOptions) -> None:
        self.fraction = validation_fraction(options)
        self.seed = options.seed
        #: Along each mode, the length of the runs that are held out whole.
        self.runs = np.ones(len(data.modes), np.uint32)
        if options.split_by:
            (mode,) = data.labels.modes([options.split_by], "split_by")
            self.runs[data.modes.index(mode)] = run_length(data.labels.shape[mode], self.fraction)
        #: The indices with so few cells that chance might take them all.
        self.is_rare = counts < int(self.runs.max()) * math.log(_RISK, self.fraction)

    def draws(self, positions: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """A draw from [0, 1] for each cell. It is 1 where all cells of an index would be held out."""
        draws = scrambled(positions // self.runs if self.runs.max() > 1 else positions, self.seed) / 2**64
        if self.is_rare.any():
            all_held = self.is_rare.copy()
            all_held[numbers[draws >= self.fraction]] = False
            draws[all_held[numbers].any(axis=1)] = 1
        return draws


@dataclass(frozen=True, eq=False)
class _CellLoader:
    read: CellReader
    offsets: np.ndarray
    mean: np.ndarray
    scale: np.ndarray
    holdout: _CellHoldout | None = None
    #: For held-out data: the indices that have a vector. Cells of others tell nothing about when to stop.
    is_known: np.ndarray | None = None

    def __call__(self, part: Any) -> tuple[WeightedRows, np.ndarray | None]:
        positions, values = self.read(part)
        order = positions.shape[1]
        cells = np.empty((len(values), order + values.shape[1]), np.uint32)
        cells[:, :order] = positions + self.offsets[:-1].astype(np.uint32)
        cells.view(np.float32)[:, order:] = values / self.scale - self.mean / self.scale
        if self.is_known is not None:
            cells = cells[self.is_known[cells[:, :order]].all(axis=1)]
        return WeightedRows(cells), self.holdout.draws(positions, cells[:, :order]) if self.holdout else None


def validation_cells(data: Observations, options: EmbeddingOptions) -> Observations | None:
    """The data that `validation` names. A file is read as the training data was."""
    held = validation_data(options)
    if options.split_by and data.labels.modes([options.split_by], "split_by") == (data.channel,):
        raise InputError("split_by cannot be the channel, since a cell is held out whole")
    if held is None:
        return None
    opening: OpenDataOptions = options
    if not isinstance(held, str | os.PathLike):
        opening = OpenDataOptions.parse({"variable": options.variable if is_table(held) else None})
    return observe_like(held, opening, data.labels, data.channel)


def _require_same_units(held: Moments, statistics: CellStatistics) -> None:
    distance = np.maximum(np.abs(held.mean / 2 - statistics.channels.mean / 2), held.spread)
    if (distance / _MOST_SPREADS > statistics.scale)[held.count > 0].any():
        raise InputError(
            "the values in validation lie far outside those of the data; give both the same units"
        )


def data_parts(
    data: Observations, held: Observations | None, statistics: CellStatistics, options: EmbeddingOptions
) -> list[DataPart]:
    fraction = validation_fraction(options)
    holdout = _CellHoldout(data, statistics.counts, options) if fraction else None
    load = _CellLoader(data.read, statistics.offsets, statistics.channels.mean, statistics.scale, holdout)
    parts = [DataPart(part, load, fraction) for part in data.parts]
    if held is None:
        return parts
    _require_same_units(cell_statistics(held).channels, statistics)
    load = replace(load, read=held.read, is_known=statistics.counts > 0)
    return parts + [DataPart(part, load, 1.0) for part in held.parts]
