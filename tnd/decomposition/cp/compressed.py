"""CP in few passes: run ALS on a small core in memory, and read the data only to improve its bases.

A round takes one `Compression` pass, fits the core, and gets each mode's exact full-size MTTKRP from the
projections. Each new basis holds the factor and that MTTKRP, so a fixed point is a stationary point of the
full problem. Factors here have shape (rank, size), or (starts, rank, size).
"""

from collections.abc import Iterator

import numpy as np

from tnd.decomposition.convergence import negligible, report_error
from tnd.decomposition.cp.als import Constraints, CpFit, Starts, alternate, component_energies
from tnd.decomposition.cp.core import CORE_SWEEPS, SPAN, Core, opening_starts, search
from tnd.decomposition.tucker import compression
from tnd.decomposition.tucker.compression import Compression
from tnd.kernels.cp import contract_outside, normal_matrix, row_gram, unit_rows
from tnd.kernels.linalg import orthonormal, widen

# The bases follow the best start, so few others can catch up, and none after so many rounds.
_FINALISTS, _RACING_ROUNDS = 3, 10


def _mttkrps(compressed: Compression, factors: list[np.ndarray]) -> list[np.ndarray]:
    """At full size; exact for factors that lie within the bases."""
    small = [factor @ compressed.bases[mode].conj() for mode, factor in enumerate(factors)]
    return [
        contract_outside(projection, (mode,), small[:mode] + small[mode + 1 :])
        for mode, projection in compressed.projections.items()
    ]


def _improved(
    factors: list[np.ndarray], mttkrps: list[np.ndarray], constraints: Constraints, error: float
) -> tuple[list[np.ndarray], float, float]:
    """The factors after the best full-size update of one mode, their error, and all modes' gains in sum."""
    damping = constraints.damping(factors, error)
    grams = [row_gram(factor) for factor in factors]
    updates, gains = [], []
    for mode, (factor, mttkrp) in enumerate(zip(factors, mttkrps, strict=True)):
        normal = constraints.penalised(normal_matrix(grams, mode), damping)
        updates.append(constraints.update(mode, normal, mttkrp, factor))
        step = updates[-1] - factor
        gains.append(float(np.vdot(step, 2 * (mttkrp - normal @ factor) - normal @ step).real))
        if gains[-1] > 2 * abs(error):  # only rounding, blown up by components that duplicate each other
            updates[-1], gains[-1] = factor, 0.0
    best = int(np.argmax(gains))
    improved = [*factors[:best], updates[best], *factors[best + 1 :]]
    shrinkage = damping @ (component_energies(factors) - component_energies(improved))
    return improved, error - gains[best] + float(shrinkage), sum(gains)


def _uncertainty(compressed: Compression, factors: list[np.ndarray], outside: float) -> float:
    """A bound on the model's overlap with the data beyond two or more bases, which no pass has seen."""
    weights, units = unit_rows(factors)
    beyond = np.array([np.linalg.norm(compressed.beyond(m, unit.T), axis=0) for m, unit in enumerate(units)])
    pairs = np.prod(1 + beyond, axis=0) - 1 - beyond.sum(axis=0)
    return 2 * float(np.sqrt(max(outside, 0)) * (weights @ pairs))


def cp_rounds(
    starts: Starts,
    compressed: Compression | None,
    init: str,
    constraints: Constraints,
    rng: np.random.Generator,
    tol: float,
) -> Iterator[CpFit]:
    """The fit after each pass. Without a first `compressed` tensor, bases are built on the first start."""
    source = constraints.source
    ranks = {mode: factor.shape[1] for mode, factor in enumerate(starts)}
    if compressed is None:
        init, widths = "given", compression.wide(source, ranks)
        bases = {mode: widen(orthonormal(starts[mode][0].T), widths[mode], rng) for mode in ranks}
        compressed = Compression.take(source, bases)
    widths = {mode: basis.shape[1] for mode, basis in compressed.bases.items()}
    errors: list[float] = []
    while True:
        core = Core(source, compressed.core, compressed.bases, compressed.outside(), constraints, tol / 4)
        small = core.reduced(starts) if errors else opening_starts(starts, core, init)
        if len(starts[0]) > 1 and not errors:
            fit = search(core, small, rng)
        else:
            fit = alternate(core.objective, small, CORE_SWEEPS, SPAN, momentum=True)
        finalists = _FINALISTS if len(errors) < _RACING_ROUNDS else 1
        starts = core.full([factor[:finalists] for factor in fit.factors])
        factors = [factor[0] for factor in starts]
        mttkrps = _mttkrps(compressed, factors)
        # A non-negative factor may have left its basis, where the core saw no data.
        unseen = sum(
            2 * np.vdot(factors[m], compressed.beyond(m, mttkrps[m].T).T).real
            for m in constraints.nonnegative
        )
        outside = compressed.outside(fit.errors[-1] - unseen)
        improved, error, gain = _improved(factors, mttkrps, constraints, outside + fit.errors[-1] - unseen)
        errors.append(error)
        report_error(source, errors[-1])
        is_level = len(errors) > 1 and abs(errors[-2] - errors[-1]) <= negligible(source, errors[-1], 5 * tol)
        converged = (fit.converged or is_level) and gain <= negligible(source, errors[-1], tol / 4)
        uncertainty = _uncertainty(compressed, improved, outside) if constraints.nonnegative else 0.0
        yield CpFit([f[None] for f in improved], list(errors), converged, fit.final_errors, uncertainty)
        source.promote_if_close(errors[-1])
        if len(errors) > 1 or constraints.nonnegative:
            widths = compression.wide(source, ranks)
        new, old = unit_rows(mttkrps)[1], unit_rows(factors)[1]
        bases = {m: compressed.next_basis(m, [new[m].T, old[m].T], widths[m], rng) for m in ranks}
        compressed = Compression.take(source, bases)
