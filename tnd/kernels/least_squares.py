"""Solves the normal equations `normal @ rows = target`, for any leading axes.

`normal` is (..., rank, rank) and positive semidefinite; `rows` and `target` are (..., rank, size).
"""

import numpy as np

# Keeps a component that the others duplicate where it is, and changes no fixed point.
_DAMPING = 1e-13
# A component with nothing to fit shrinks each sweep, and must stop before its squares underflow.
_VANISHED = 1e-250
# The other factors change each sweep, so one factor is not worth solving to the end.
_HALS_CYCLES = 2


def damped_solve(normal: np.ndarray, target: np.ndarray) -> np.ndarray:
    damped = normal.copy()
    diagonal = np.einsum("...ii->...i", damped)
    diagonal += np.where(diagonal.real < _VANISHED, 1, _DAMPING * diagonal)
    return np.linalg.solve(damped, target)


def hals(normal: np.ndarray, target: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Steps towards the non-negative solution, one row at a time (Cichocki and Phan, 2009).

    rows[k] ← max(0, rows[k] + (target[k] − normal[k] @ rows) / normal[k, k])
    """
    diagonal = np.einsum("...ii->...i", normal)[..., None]
    inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal > _VANISHED)
    rows = start.copy()
    arrays = rows, target * inverse, np.eye(normal.shape[-1]) - normal * inverse
    by_row = zip(*(np.moveaxis(array[..., None, :], -3, 0) for array in arrays), strict=True)
    for row, wanted, mixing in list(by_row) * _HALS_CYCLES:
        np.maximum(wanted + mixing @ rows, 0, out=row)
    return rows


def nonnegative_solve(normal: np.ndarray, targets: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Exactly, for one `normal` and targets of shape (count, rank), given the solutions without bounds."""
    from scipy.optimize import nnls

    energies, vectors = np.linalg.eigh(normal)
    kept = energies > _DAMPING * energies[-1]
    roots, vectors = np.sqrt(energies[kept]), vectors[:, kept]
    solutions = free.copy()
    for row in np.flatnonzero((free < 0).any(axis=1)):
        solutions[row] = nnls((vectors * roots).T, targets[row] @ vectors / roots)[0]
    return solutions
