"""Signs that a model has the right rank. CP's factors here have one column for each component."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from tnd.kernels.linalg import adjoint, squared_norm
from tnd.kernels.tucker import multiply

# Below this, differences between errors tell only where the solvers stopped.
_LEAST_ERROR = 1e-4
# Real data is seldom of exactly low rank, so a component must lower the error by this share.
_PRICE = 0.01
# With this core consistency, a CP model's components need next to no interactions.
_CONSISTENT = 95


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


def suggest(errors: pd.Series, consistency: pd.Series | None) -> int:
    """The rank of the lowest error, where each component has a price. CP's components must also be real.

    No rank is measured against the lowest one tried, so leaving that out changes nothing.
    """
    errors = (errors**2 + _LEAST_ERROR**2) ** 0.5
    costs = errors * (1 + _PRICE) ** errors.index.to_numpy()
    best = costs.idxmin()
    is_floor = best < errors.index[-1] and errors[best] <= (1 + _PRICE) * errors.min()
    if consistency is None or (is_floor and consistency[best] >= 0):
        return int(best)
    # The error shows no end to the components, so only the core can.
    return int(costs[consistency >= min(_CONSISTENT, consistency.max())].idxmin())
