"""Non-negative Tucker, fitted in memory to an ordinary Tucker model X̃ of higher rank.

It minimises ‖X̃ − G ×ₙ Uₙ‖² over G ≥ 0 and factors Uₙ ≥ 0 of shape (size, rank), and never forms X̃. Factors
take HALS steps and the core takes accelerated projected gradient steps. Zhou, Cichocki, Zhao and Xie,
"Efficient nonnegative Tucker decompositions", 2015.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from tnd.decomposition.convergence import Momentum, momentum_weight, remaining_gain
from tnd.decomposition.tucker.hosvd import Tucker
from tnd.kernels.cp import unit_rows
from tnd.kernels.least_squares import hals
from tnd.kernels.linalg import left_singular, squared_norm, unfold
from tnd.kernels.tucker import expand, multiply, without

# Sweeps read no data, so they can be many.
_SWEEPS = 5000
# Progress is judged by this many sweeps, since restarts make it uneven.
_SPAN = 10
_CORE_STEPS = 8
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


def _sweep(data: Tucker, modes: Sequence[int], start: list[np.ndarray]) -> tuple[list[np.ndarray], float]:
    """The core and the factors of `modes` after one sweep, and their squared error."""
    core, *arrays = (np.maximum(array, 0) for array in start)  # momentum may have left the orthant
    factors = dict(zip(modes, arrays, strict=True))
    grams = {mode: factor.T @ factor for mode, factor in factors.items()}
    inside = {mode: data.factors[mode].T @ factor for mode, factor in factors.items()}
    for mode, basis in data.factors.items():
        matrix = unfold(core, (mode,))
        projected = multiply(data.core, without(inside, mode))
        normal = unfold(multiply(core, without(grams, mode)), (mode,)) @ matrix.T
        factors[mode] = hals(normal, matrix @ unfold(projected, (mode,)).T @ basis.T, factors[mode].T).T
        grams[mode] = factors[mode].T @ factors[mode]
        inside[mode] = basis.T @ factors[mode]
    target = multiply(projected, {mode: inside[mode]})
    # The Gram matrices are non-negative, so their row sums bound the curvature of each cell.
    curvature = multiply(np.ones_like(core), grams) + 1e-300
    ahead = core
    for number in range(_CORE_STEPS):
        following = np.maximum(ahead - (multiply(ahead, grams) - target) / curvature, 0)
        ahead = following + momentum_weight(number) * (following - core)
        core = following
    explained = float(np.vdot(core, 2 * target - multiply(core, grams)))
    return [core, *factors.values()], squared_norm(data.core) - explained


def fit_nonnegative(data: Tucker, start: Parts, enough: Callable[[float], float]) -> Tucker:
    core, factors = start
    fit = Momentum([core, *factors.values()])
    errors: list[float] = []
    converged = False
    while len(errors) < _SWEEPS and not converged:
        fit.step(partial(_sweep, data, list(factors)))
        errors.append(error := float(fit.error))
        converged = len(errors) > 2 * _SPAN and min(error, remaining_gain(errors, _SPAN)) < enough(error)
    core, *arrays = fit.arrays
    # Unit columns, in falling order of their slices of the core.
    units = {mode: unit_rows([factor.T]) for mode, factor in zip(factors, arrays, strict=True)}
    core = expand(core, {mode: np.diag(lengths) for mode, (lengths, _) in units.items()})
    ordered = {}
    for mode, (_, (rows,)) in units.items():
        order = np.argsort(-np.linalg.norm(unfold(core, (mode,)), axis=1), kind="stable")
        core = core.take(order, mode)
        ordered[mode] = rows[order].T
    return Tucker(core, ordered, [data.errors[-1] + errors[-1]], "converged" if converged else "max_iter")
