"""CP of a compressed tensor in memory, and the search for a good start.

For orthonormal bases Qₙ and the core G = X ×ₙ Qₙᴴ, a CP model of G with factors bₙ is one of X with factors
Qₙ bₙ, and its squared error there is larger by ‖X‖² − ‖G‖². Bro and Andersson, 1998.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tnd.decomposition.convergence import negligible
from tnd.decomposition.cp.als import Constraints, CpFit, Objective, Starts, alternate
from tnd.decomposition.tucker.compression import CLEAN_GAP, gap
from tnd.engine.tensors.source import Source
from tnd.kernels.cp import balanced_cut, contract_outside, expand, normal_matrix, row_gram, unit_rows
from tnd.kernels.linalg import cancellation_floor, gaussian, left_singular, squared_norm, unfold
from tnd.kernels.tucker import Factors, project, singular_bases

#: The most sweeps over a core, and how many of them progress is judged by.
CORE_SWEEPS, SPAN = 300, 5
# Extra components need only to show which are the strongest, so they get few sweeps.
_OVERFIT_SWEEPS, _MOST_EXTRA = 20, 16
# Two components whose product of cosines is below this work against each other.
_PARTLY_CANCELLING = -0.25
# Growing and pruning is done again while it lowers the error by this share.
_WORTHWHILE, _MOST_PRUNINGS = 1e-3, 4
# An error below this share of the energy is lost in ‖G‖² − ‖model‖², and is measured directly.
_CANCELLED = 1e-10


@dataclass(frozen=True)
class Core:
    """Factors are held in the bases' coordinates, except non-negative ones, which stay at full size."""

    source: Source
    tensor: np.ndarray
    bases: dict[int, np.ndarray]
    #: The energy that the core lacks.
    outside: float
    constraints: Constraints
    tol: float

    def reduced(self, starts: Starts) -> Starts:
        free = self.bases.keys() - self.constraints.nonnegative
        return [f @ self.bases[mode].conj() if mode in free else f for mode, f in enumerate(starts)]

    def full(self, starts: Starts) -> Starts:
        free = self.bases.keys() - self.constraints.nonnegative
        return [factor @ self.bases[mode].T if mode in free else factor for mode, factor in enumerate(starts)]

    def sized(self, starts: Starts) -> Starts:
        return self.constraints.sized(starts, squared_norm(self.tensor))

    def with_singular_start(self, starts: Starts) -> Starts:
        counts = {mode: min(starts[0].shape[1], size) for mode, size in enumerate(self.tensor.shape)}
        vectors = singular_bases(self.tensor, counts)
        nonnegative = self.constraints.nonnegative
        at_full_size = {mode: self.bases[mode] @ vectors[mode] for mode in nonnegative & self.bases.keys()}
        return led_by(starts, vectors | at_full_size, nonnegative)

    @cached_property
    def objective(self) -> Objective:
        tensor = self.tensor
        energy = squared_norm(tensor)
        bases = {mode: self.bases[mode] for mode in self.constraints.nonnegative & self.bases.keys()}

        def errors(factors: Starts, explained: np.ndarray) -> np.ndarray:
            found = energy - explained
            for start in np.flatnonzero(found < _CANCELLED * energy) if not bases else ():
                columns = [factor[start].T for factor in factors]
                found[start] = squared_norm(tensor - expand(np.ones(columns[0].shape[1]), *columns))
            return found

        def enough(error: np.ndarray) -> np.ndarray:
            return negligible(self.source, self.outside + error, self.tol) + 1e-15 * energy * bool(bases)

        cut = balanced_cut(tensor.shape)
        windows = [tuple(range(cut)), tuple(range(cut, tensor.ndim))]
        contract = partial(contract_outside, np.ascontiguousarray(tensor))
        return Objective(contract, windows, errors, enough, self.constraints, bases, self.outside)


def _best_possible_error(core: Core, rank: int) -> float | None:
    """An error that no other start would better, where each mode has a clean spectral gap after the rank.

    No CP model beats the Tucker model of its rank, which fits the noise in its core besides.
    """
    tensor = core.tensor
    if sum(size > rank for size in tensor.shape) < 2:
        return None
    for mode, size in enumerate(core.source.shape):
        vectors, energies = left_singular(unfold(tensor, (mode,)), min(rank, size))
        if gap(energies, rank, size) > CLEAN_GAP:
            return None
        tensor = project(tensor, {mode: vectors})
    energy = squared_norm(core.tensor)
    lost = max(energy - squared_norm(tensor) - cancellation_floor(float) * energy, 0.0)
    variance = (core.outside + lost) / (core.source.size - tensor.size)
    return lost + 2 * variance * tensor.size + negligible(core.source, core.outside + lost, core.tol)


def led_by(starts: Starts, vectors: Factors, nonnegative: frozenset[int]) -> Starts:
    """The first start replaced by these columns, as far as each mode has them."""
    starts = [factor.copy() for factor in starts]
    for mode, columns in vectors.items():
        starts[mode][0, : columns.shape[1]] = np.abs(columns.T) if mode in nonnegative else columns.T
    return starts


def opening_starts(starts: Starts, core: Core, init: str) -> Starts:
    """Full-size starts, as a first search in the core takes them."""
    small = core.reduced(starts)
    return core.sized(core.with_singular_start(small) if init == "svd" else small)


def random_starts(
    rng: np.random.Generator, shapes: Sequence[tuple[int, ...]], dtype: np.dtype, constraints: Constraints
) -> Starts:
    drawn = [gaussian(rng, shape, dtype) for shape in shapes]
    return unit_rows([np.abs(f) if mode in constraints.nonnegative else f for mode, f in enumerate(drawn)])[1]


def most_cancelling(units: list[np.ndarray]) -> tuple[list[int], float]:
    """The pair of unit components with the lowest product of cosines, and that product."""
    cosines = np.prod([row_gram(factor) for factor in units], axis=0).real
    return sorted(map(int, np.unravel_index(np.argmin(cosines), cosines.shape))), float(cosines.min())


def _pruned(rows: list[np.ndarray], rank: int) -> list[np.ndarray]:
    """The `rank` components that are left when the least useful one is dropped, again and again.

    One factor is refitted each time, so a component that was split in two along a mode is joined again.
    """
    weights, units = unit_rows(rows)
    while len(weights) > rank:
        grams = [row_gram(factor) for factor in units]
        damping = 1e-6 * np.eye(len(weights))
        inverses = np.linalg.inv([normal_matrix(grams, mode) + damping for mode in range(len(units))])
        losses = weights**2 / np.einsum("mii->mi", inverses).real
        mode, least = np.unravel_index(np.argmin(losses), losses.shape)
        refitted = units[mode] * weights[:, None]
        shares = inverses[mode, :, least]
        units[mode] = refitted - np.outer(shares / shares[least], refitted[least])
        weights, units = unit_rows([np.delete(factor, least, axis=0) for factor in units])
    return [factor * weights[:, None] ** (1 / len(units)) for factor in units]


def _grown_and_pruned(core: Core, fit: CpFit, count: int, rng: np.random.Generator) -> CpFit:
    """Give the best start further random components, fit, prune, and see if that beats it.

    Where the data has more components than the rank, this finds the strongest; a random start finds any.
    """
    rank, order = fit.factors[0].shape[1], len(fit.factors)
    extra, sweeps = min(rank, _MOST_EXTRA), _OVERFIT_SWEEPS
    shapes = [(count, extra + 1, size) for size in core.source.shape]
    fresh = core.sized(core.reduced(random_starts(rng, shapes, core.source.dtype, core.constraints)))
    # Three components that partly cancel may be doing the work of two, and no pruning would part them.
    (cancelling, _), congruence = most_cancelling(unit_rows([factor[0] for factor in fit.factors])[1])
    children = []
    for best, new in zip(fit.factors, (factor / 10 ** (1 / order) for factor in fresh), strict=True):
        children.append(np.concatenate([np.repeat(best[:1], count, axis=0), new[:, 1:]], axis=1))
        if congruence < _PARTLY_CANCELLING:
            children[-1][-1, cancelling] = new[-1, 0]
    # By halves, so that a component that many of the extra ones share can gather in those that are left.
    while extra:
        overfit = alternate(core.objective, children, sweeps, sweeps, momentum=True).factors
        extra, sweeps = extra // 2, SPAN
        pruned = (_pruned(list(rows), rank + extra) for rows in zip(*overfit, strict=True))
        children = [np.stack(rows) for rows in zip(*pruned, strict=True)]
    starts = [np.concatenate([best[:1], new]) for best, new in zip(fit.factors, children, strict=True)]
    return alternate(core.objective, starts, CORE_SWEEPS // 3, SPAN, momentum=True)


def search(core: Core, starts: Starts, rng: np.random.Generator) -> CpFit:
    """The best fit from these starts, improved by growing and pruning until no fit could be better."""
    fit_from = partial(alternate, core.objective, max_sweeps=CORE_SWEEPS, span=SPAN, momentum=True)
    bound = _best_possible_error(core, starts[0].shape[1])
    if bound is not None:
        first = fit_from([factor[:1] for factor in starts])
        if first.errors[-1] <= bound:
            return first
        starts = [np.concatenate([new, old[1:]]) for new, old in zip(first.factors, starts, strict=True)]
    fit = fit_from(starts)
    for _ in range(_MOST_PRUNINGS):
        if bound is not None and fit.errors[-1] <= bound:
            break
        before = fit.errors[-1]
        fit = _grown_and_pruned(core, fit, 2 if len(starts[0]) > 2 else 1, rng)
        if before - fit.errors[-1] <= negligible(core.source, core.outside + before, _WORTHWHILE):
            break
    return fit
