"""The count, mean and spread of each column, from parts of the rows and at any magnitude."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    count: np.ndarray  # type: ignore[assignment]
    mean: np.ndarray
    spread: np.ndarray


def moments_of(values: np.ndarray) -> Moments:
    """The moments of the finite values in each column. A column without any has zeros."""
    columns = np.array(values.T, np.float64, order="C")
    is_finite = np.isfinite(columns)
    columns[~is_finite] = 0
    return _pooled(is_finite, columns, np.zeros((1, 1)))


def merged(parts: Sequence[Moments]) -> Moments:
    return _pooled(*(np.stack(each, axis=1) for each in zip(*parts, strict=True)))


def _pooled(counts: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> Moments:
    """Pool groups along axis 1, in units of the largest value, so that no square overflows or vanishes."""
    unit = np.maximum(np.abs(means), spreads).max(axis=1, initial=np.finfo(float).tiny, keepdims=True)
    count, means = counts.sum(axis=1), means / unit
    mean = (counts * means).sum(axis=1) / np.maximum(count, 1)
    variance = (counts * ((means - mean[:, None]) ** 2 + (spreads / unit) ** 2)).sum(axis=1)
    return Moments(count, mean * unit[:, 0], np.sqrt(variance / np.maximum(count, 1)) * unit[:, 0])
