"""CP in few passes: run ALS on a small core in memory, and read the data only to improve its bases.

Each new basis holds the factor and its exact full-size update, so a fixed point is a stationary point of
the full problem.
"""

from collections.abc import Callable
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
from tnd.kernels.linalg import left_singular, orthonormal, squared_norm, unfold, widen

_CORE_SWEEPS = 500


def with_singular_start(starts: Starts, tensor: np.ndarray) -> Starts:
    """The first start replaced by singular vectors, as far as each mode has them."""
    starts = [factor.copy() for factor in starts]
    for mode, factor in enumerate(starts):
        count = min(factor.shape[1:])
        factor[0, :count] = left_singular(unfold(tensor, (mode,)), count)[0].T
    return starts


def _fit_core(core: np.ndarray, starts: Starts, enough: Callable[[np.ndarray], np.ndarray]) -> Result:
    energy, cut = squared_norm(core), balanced_cut(core.shape)

    def errors(factors: Starts, explained: np.ndarray) -> np.ndarray:
        found = energy - explained
        for start in np.flatnonzero(found < 1e-10 * energy):  # where the difference has cancelled
            columns = [factor[start].T for factor in factors]
            found[start] = squared_norm(core - expand(np.ones(columns[0].shape[1]), *columns))
        return found

    windows = [tuple(range(cut)), tuple(range(cut, core.ndim))]
    objective = Objective(partial(contract_outside, np.ascontiguousarray(core)), windows, errors, enough)
    return alternate(objective, starts, _CORE_SWEEPS, 5, momentum=True)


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
    ranks: dict[int, int] = dict.fromkeys(range(source.order), starts[0].shape[1])
    if init == "given":
        widths = compression.wide(source, ranks)
        bases = {mode: widen(orthonormal(starts[mode][0].T), widths[mode], rng) for mode in ranks}
    else:
        bases, widths = Compression.sketch(source, compression.narrow(source, ranks), rng).first_bases(
            ranks, rng
        )
    errors: list[float] = []
    while True:
        compressed = Compression.take(source, bases)
        outside = compressed.outside()
        small = [factor @ bases[mode].conj() for mode, factor in enumerate(starts)]
        if init == "svd" and not errors:
            small = with_singular_start(small, compressed.core)
        fit = _fit_core(compressed.core, small, lambda error: negligible(source, outside + error, tol / 10))  # noqa: B023
        starts = [factor @ bases[mode].T for mode, factor in enumerate(fit.factors)]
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
