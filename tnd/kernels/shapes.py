"""Copies the shapes that missing cells form, such as clouds, fibres or blocks, onto observed cells."""

import math

import numpy as np

from tnd.kernels.boxes import Modes


def shape_modes(missing: np.ndarray, observed: np.ndarray) -> Modes:
    """The modes along which neighbours go missing together: their correlation is above a half.

    A cell that is in neither mask, as land is, does not count.
    """
    rate = missing.sum() / max(missing.sum() + observed.sum(), 1)

    def is_joined(mode: int) -> bool:
        absent, present = np.moveaxis(missing, mode, 0), np.moveaxis(observed, mode, 0)
        alike, unlike = np.sum(absent[:-1] & absent[1:]), np.sum(absent[:-1] & present[1:])
        return bool(alike > (1 + rate) / 2 * (alike + unlike))

    return tuple(filter(is_joined, range(missing.ndim)))


def cover(missing: np.ndarray, observed: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Shapes in random order, each shifted cyclically by itself, until they hide `count` observed cells.

    The last shape is cut short. There must be a missing cell, and that many observed ones.
    """
    from scipy import ndimage

    neighbours = np.zeros((3,) * missing.ndim, bool)
    for mode in shape_modes(missing, observed):
        np.moveaxis(neighbours, mode, -1)[(1,) * (missing.ndim - 1)] = True
    numbers, shapes = ndimage.label(missing, neighbours)
    cells, owners = np.argwhere(missing), numbers[missing] - 1
    copies = math.ceil(count / max(observed.sum(), 1) * missing.size / len(cells))
    covered = np.zeros(missing.shape, bool)
    while lacking := count - np.count_nonzero(covered & observed):
        turns = rng.permutation(copies * shapes).reshape(copies, shapes)[:, owners]
        shifts = rng.integers(missing.shape, size=(copies * shapes, missing.ndim))
        places = np.ravel_multi_index(tuple((cells + shifts[turns]).T), missing.shape, mode="wrap").T
        in_turn = places.ravel()[np.argsort(turns, axis=None, kind="stable")]
        hits = np.cumsum((observed & ~covered).flat[in_turn])
        covered.flat[in_turn[: np.searchsorted(hits, lacking) + 1]] = True
    return covered
