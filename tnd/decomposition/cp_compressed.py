"""CP in few passes: run ALS on a small core in memory, and read the data only to improve its bases.

Each new basis holds the factor and its exact full-size update, so a fixed point is a stationary point of
the full problem.
"""

from functools import partial

import numpy as np

from tnd.decomposition import compression
from tnd.decomposition.als import (
    Objective,
    Result,
    Starts,
    alternate,
    damped_solve,
    normal_matrix,
    row_gram,
    unit_rows,
)
from tnd.decomposition.compression import Compression
from tnd.decomposition.problem import negligible, report_error
from tnd.engine.source import Source
from tnd.kernels.cp import balanced_cut, contract_outside, expand
from tnd.kernels.linalg import gaussian, left_singular, orthonormal, squared_norm, unfold, widen

_CORE_SWEEPS, _PRUNING_SWEEPS = 300, 30
# The bases follow the best start, so few others can catch up.
_FINALISTS = 3
_CHALLENGERS, _CHALLENGED_ROUNDS = 2, 3


def with_singular_start(starts: Starts, tensor: np.ndarray) -> Starts:
    """The first start replaced by singular vectors, as far as each mode has them."""
    starts = [factor.copy() for factor in starts]
    for mode, factor in enumerate(starts):
        count = min(factor.shape[1:])
        factor[0, :count] = left_singular(unfold(tensor, (mode,)), count)[0].T
    return starts


def _objective(source: Source, core: np.ndarray, outside: float, tol: float) -> Objective:
    """For ALS in memory, on a core that lacks the energy `outside`."""
    energy, cut = squared_norm(core), balanced_cut(core.shape)

    def errors(factors: Starts, explained: np.ndarray) -> np.ndarray:
        found = energy - explained
        for start in np.flatnonzero(found < 1e-10 * energy):  # where the difference has cancelled
            columns = [factor[start].T for factor in factors]
            found[start] = squared_norm(core - expand(np.ones(columns[0].shape[1]), *columns))
        return found

    windows = [tuple(range(cut)), tuple(range(cut, core.ndim))]
    contract = partial(contract_outside, np.ascontiguousarray(core))
    return Objective(contract, windows, errors, lambda error: negligible(source, outside + error, tol))


def _pruned(rows: list[np.ndarray], rank: int) -> list[np.ndarray]:
    """The `rank` components that are left when the least useful one is dropped, again and again."""
    weights, rows = unit_rows(rows)
    overlaps = np.prod([row_gram(factor) for factor in rows], axis=0)
    target, kept = overlaps @ weights, np.arange(len(weights))
    while len(kept) > rank:
        inverse = np.linalg.inv(overlaps[np.ix_(kept, kept)] + 1e-6 * np.eye(len(kept)))
        kept = np.delete(kept, np.argmin(np.abs(inverse @ target[kept]) ** 2 / np.diagonal(inverse).real))
    return [factor[kept] for factor in rows]


def _challenged(objective: Objective, fit: Result, rng: np.random.Generator) -> Result:
    """Give the best start as many random components again, fit, prune, and see if that beats it.

    Where the data has more components than the rank, this finds the strongest; a random start finds any.
    """
    rank = fit.factors[0].shape[1]
    _, best = unit_rows([np.repeat(factor[:1], _CHALLENGERS, axis=0) for factor in fit.factors])
    _, fresh = unit_rows([gaussian(rng, factor.shape, factor.dtype) for factor in best])
    doubled = [np.concatenate(pair, axis=1) for pair in zip(best, fresh, strict=True)]
    overfit = alternate(objective, doubled, _PRUNING_SWEEPS, _PRUNING_SWEEPS, momentum=True).factors
    children = [_pruned([factor[number] for factor in overfit], rank) for number in range(_CHALLENGERS)]
    starts = [np.stack([factor[0], *rows]) for factor, *rows in zip(fit.factors, *children, strict=True)]
    return alternate(objective, starts, _CORE_SWEEPS // 3, 5, momentum=True)


def _steps(compressed: Compression, small: list[np.ndarray]) -> tuple[list[np.ndarray], list[float]]:
    """For each mode, the least-squares step of its factor out of its basis, and what that step gains."""
    grams, steps, gains = [row_gram(factor) for factor in small], [], []
    for mode, projection in compressed.projections.items():
        mttkrp = contract_outside(projection, (mode,), [f for other, f in enumerate(small) if other != mode])
        gradient, normal = compressed.beyond(mode, mttkrp.T).T, normal_matrix(grams, mode)
        steps.append(damped_solve(normal, gradient))
        gains.append(float(np.vdot(steps[-1], 2 * gradient - normal @ steps[-1]).real))
    return steps, gains


def cp_compressed(
    source: Source, starts: Starts, init: str, rng: np.random.Generator, max_iter: int, tol: float
) -> Result:
    """`init` is "svd", "random", or "given" to keep the first of `starts` as it is."""
    ranks = {mode: factor.shape[1] for mode, factor in enumerate(starts)}
    narrow = compression.narrow(source, ranks)
    if init == "given":
        widths = compression.wide(source, ranks)
        bases = {mode: widen(orthonormal(starts[mode][0].T), widths[mode], rng) for mode in ranks}
    else:
        bases, widths = Compression.sketch(source, narrow, rng).first_bases(ranks, rng)
    errors: list[float] = []
    searching = len(starts[0]) > 1
    while True:
        compressed = Compression.take(source, bases)
        outside = compressed.outside()
        small = [factor @ bases[mode].conj() for mode, factor in enumerate(starts)]
        objective = _objective(source, compressed.core, outside, tol / 10)
        if not errors and init == "svd":
            small = with_singular_start(small, compressed.core)
        fit = alternate(objective, small, _CORE_SWEEPS, 5, momentum=True)
        if searching and len(errors) < _CHALLENGED_ROUNDS and widths != narrow:
            fit = _challenged(objective, fit, rng)
        starts = [factor[:_FINALISTS] @ bases[mode].T for mode, factor in enumerate(fit.factors)]
        steps, gains = _steps(compressed, [factor[0] for factor in fit.factors])
        best = int(np.argmax(gains))
        errors.append(outside + fit.errors[-1] - gains[best])
        report_error(source, errors[-1])
        stalled = len(errors) > 1 and errors[-2] - errors[-1] <= negligible(source, errors[-1], 5 * tol)
        converged = (fit.converged or stalled) and sum(gains) <= negligible(source, errors[-1], tol / 4)
        if converged or len(errors) >= max_iter:
            starts[best][0] += steps[best]
            return Result(starts, errors, converged)
        source.promote_if_close(errors[-1])
        widths = widths if len(errors) == 1 else compression.wide(source, ranks)
        _, current = unit_rows([factor[0] for factor in starts])
        _, updated = unit_rows([factor[0] + step for factor, step in zip(starts, steps, strict=True)])
        bases = {m: compressed.next_basis(m, [updated[m].T, current[m].T], widths[m], rng) for m in ranks}
