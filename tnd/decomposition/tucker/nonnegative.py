"""Non-negative Tucker, fitted in memory to an ordinary Tucker model of higher rank.

Factors take HALS steps and the core takes accelerated projected gradient steps. Zhou, Cichocki, Zhao and
Xie, "Efficient nonnegative Tucker decompositions", 2015.
"""

from collections.abc import Callable, Mapping

import numpy as np

from tnd.decomposition.problem import remaining_gain
from tnd.decomposition.tucker.hosvd import Tucker
from tnd.kernels.least_squares import hals
from tnd.kernels.linalg import left_singular, squared_norm, unfold
from tnd.kernels.tucker import expand, multiply, without

_SWEEPS, _SWEEPS_BETWEEN_FILLINGS, _SPAN, _CORE_STEPS = 5000, 100, 10, 8
Parts = tuple[np.ndarray, dict[int, np.ndarray]]


def first_guess(data: Tucker, ranks: Mapping[int, int], rng: np.random.Generator) -> Parts:
    """Each factor starts at the positive or negative part of a singular vector, whichever is larger."""
    factors = {}
    for mode, rank in ranks.items():
        vectors = data.factors[mode] @ left_singular(unfold(data.core, (mode,)), rank)[0]
        vectors = np.maximum(vectors * np.where(np.sum(vectors * np.abs(vectors), axis=0) < 0, -1, 1), 0)
        factors[mode] = vectors + 0.01 * vectors.mean() * rng.random(vectors.shape)
    core = np.abs(multiply(data.core, {m: data.factors[m].T @ factor for m, factor in factors.items()}))
    size = np.vdot(core, multiply(core, {mode: factor.T @ factor for mode, factor in factors.items()}))
    return core * np.sqrt(squared_norm(data.core) / (size or 1)), factors


def _sweep(data: Tucker, start: Parts) -> tuple[Parts, float]:
    core, factors = start[0], dict(start[1])
    grams = {mode: factor.T @ factor for mode, factor in factors.items()}
    inside = {mode: data.factors[mode].T @ factor for mode, factor in factors.items()}
    for mode, basis in data.factors.items():
        matrix, projected = unfold(core, (mode,)), multiply(data.core, without(inside, mode))
        normal = unfold(multiply(core, without(grams, mode)), (mode,)) @ matrix.T
        factors[mode] = hals(normal, matrix @ unfold(projected, (mode,)).T @ basis.T, factors[mode].T).T
        grams[mode], inside[mode] = factors[mode].T @ factors[mode], basis.T @ factors[mode]
    target = multiply(projected, {mode: inside[mode]})
    # The Gram matrices are non-negative, so their row sums bound the curvature of each cell.
    curvature = multiply(np.ones_like(core), grams) + 1e-300
    ahead = core = np.maximum(core, 0)
    for number in range(_CORE_STEPS):
        following = np.maximum(ahead - (multiply(ahead, grams) - target) / curvature, 0)
        ahead, core = following + number / (number + 3) * (following - core), following
    return (core, factors), squared_norm(data.core) - float(np.vdot(core, 2 * target - multiply(core, grams)))


def fit_nonnegative(data: Tucker, start: Parts, enough: Callable[[float], float], refilling: bool) -> Tucker:
    current, error = _sweep(data, start)
    previous, errors, streak, converged = current, [error], 0, False
    while len(errors) < (_SWEEPS_BETWEEN_FILLINGS if refilling else _SWEEPS) and not converged:
        push = streak / (streak + 3)
        ahead = {m: np.maximum(f + push * (f - previous[1][m]), 0) for m, f in current[1].items()}
        proposed, error = _sweep(data, (np.maximum(current[0] + push * (current[0] - previous[0]), 0), ahead))
        worse = streak > 0 and error > errors[-1]
        previous, current, streak = current, current if worse else proposed, 0 if worse else streak + 1
        errors.append(errors[-1] if worse else error)
        converged = len(errors) > 2 * _SPAN and min(errors[-1], remaining_gain(errors, _SPAN)) < enough(
            errors[-1]
        )
    core, factors = current
    # Unit columns, in falling order of their slices of the core.
    lengths = {mode: np.linalg.norm(factor, axis=0) for mode, factor in factors.items()}
    core = expand(core, {mode: np.diag(length) for mode, length in lengths.items()})
    for mode, length in lengths.items():
        order = np.argsort(-np.linalg.norm(unfold(core, (mode,)), axis=1), kind="stable")
        unit = np.where(
            length > 0, factors[mode] / np.where(length > 0, length, 1), len(factors[mode]) ** -0.5
        )
        core, factors[mode] = core.take(order, mode), unit[:, order]
    return Tucker(core, factors, [data.errors[-1] + errors[-1]], "converged" if converged else "max_iter")
