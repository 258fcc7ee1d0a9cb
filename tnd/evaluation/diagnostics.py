"""Signs that a CP model has the right rank. Factors here have one column for each component."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from tnd.kernels.linalg import adjoint, squared_norm
from tnd.kernels.tucker import multiply

# Below this, differences between errors are rounding.
_LEAST_ERROR = 1e-6


def core_consistency(tensor: np.ndarray, weights: np.ndarray, factors: Sequence[np.ndarray]) -> float:
    """100 if the best Tucker core for these factors is diagonal, and far less if not. Bro and Kiers, 2003."""
    balanced = [factor * weights ** (1 / len(factors)) for factor in factors]
    core = multiply(tensor, {mode: np.linalg.pinv(factor).T for mode, factor in enumerate(balanced)})
    core[np.diag_indices(len(weights), core.ndim)] -= 1
    return 100 * (1 - squared_norm(core) / len(weights))


def factor_match(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    """The factor match score of two models, each its weights and unit factors: 1 if they are the same."""
    (ours, *left), (theirs, *right) = first, second
    larger = np.maximum.outer(ours, theirs)
    scores = np.divide(np.minimum.outer(ours, theirs), larger, out=np.ones_like(larger), where=larger > 0)
    scores = scores * np.prod([np.abs(adjoint(a) @ b) for a, b in zip(left, right, strict=True)], axis=0)
    return float(scores[linear_sum_assignment(scores, maximize=True)].mean())


def suggest(ranks: Sequence[int], errors: Sequence[float], held_out: bool) -> int:
    """The rank at which a held-out error stops falling abruptly; failing that, its last large drop.

    Real data is seldom of exactly low rank, so further components keep helping a little.
    """
    logs = np.log(np.maximum([1.0, *errors], _LEAST_ERROR))
    drops = -np.diff(np.minimum.accumulate(logs)) / np.diff([0, *ranks])
    level = int(np.argmax(logs[1:] <= logs[1:].min() + 0.005))
    if held_out and level + 1 < len(ranks):
        # A steep rise just after is a fit gone wild in the hidden cells, and no sign of a floor.
        flat = drops[level] > 3 * drops[level + 1 :].max() and logs[level + 2] - logs[level + 1] < 0.1
        if flat:
            return ranks[level]
    return ranks[int(np.flatnonzero(drops >= 0.15 * drops.max())[-1])] if drops.max() > 0 else ranks[0]
