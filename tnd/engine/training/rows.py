"""Rows of numbers with optional weights, which is how training sees any data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class WeightedRows(NamedTuple):
    cells: np.ndarray  # (rows, fields)
    weights: np.ndarray | None = None  # None: each row counts once

    def take(self, index: np.ndarray) -> "WeightedRows":
        weights = None if self.weights is None else self.weights[index]
        return WeightedRows(self.cells.take(index, axis=0), weights)

    def cut(self, index: slice) -> "WeightedRows":
        return WeightedRows(self.cells[index], None if self.weights is None else self.weights[index])

    @property
    def weight(self) -> float:
        return len(self.cells) if self.weights is None else float(self.weights.sum())

    def row_weights(self) -> np.ndarray:
        return np.ones(len(self.cells)) if self.weights is None else self.weights

    def distinct(self) -> "WeightedRows":
        """Repeated rows merged, in a fixed order."""
        cells = np.ascontiguousarray(self.cells)
        records = cells.view(f"V{cells.shape[1] * cells.itemsize}").ravel()
        _, first, inverse = np.unique(records, return_index=True, return_inverse=True)
        return WeightedRows(cells[first], np.bincount(inverse, self.weights, len(first)).astype(float))


def join(groups: Sequence[WeightedRows]) -> WeightedRows:
    cells = np.concatenate([rows.cells for rows in groups])
    if all(rows.weights is None for rows in groups):
        return WeightedRows(cells)
    return WeightedRows(cells, np.concatenate([rows.row_weights() for rows in groups]))
