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
# Two components whose product of cosines is below this mostly cancel (Krijnen, Dijkstra and Stegeman, 2008).
_DEGENERATE = -0.85
# Where two are further than this from orthogonal, either way, there are many optima.
_ENTANGLED = 0.25
# With fewer components drawn anew, a start falls back to its optimum; with more it keeps too little of it.
_REDRAWN = 4
# Such starts together get about this many multiplications for each product with the core.
_REDRAWING_WORK = 1e6
# Extra components need only to show which are the strongest, so they get few sweeps.
_OVERFIT_SWEEPS, _MOST_EXTRA = 20, 16
# The best start is challenged again while that lowers the error by this share, or it is degenerate.
_WORTHWHILE, _MOST_CHALLENGES = 1e-3, 4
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

    def drawn(self, count: int, rank: int, rng: np.random.Generator) -> Starts:
        nonnegative, shape = self.constraints.nonnegative, self.source.shape
        shapes = [(count, rank, shape[m] if m in nonnegative else n) for m, n in enumerate(self.tensor.shape)]
        return self.sized(random_starts(rng, shapes, self.source.dtype, self.constraints))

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


def _congruences(factors: Starts) -> np.ndarray:
    """Above the diagonal, the product of cosines of each pair of the first start's components."""
    return np.triu(np.prod([row_gram(unit[0]) for unit in unit_rows(factors)[1]], axis=0).real, 1)


def degeneracy(factors: Starts) -> list[str]:
    congruences = _congruences(factors)
    first, second = np.unravel_index(np.argmin(congruences), congruences.shape)
    if len(factors) < 3 or congruences.min() > _DEGENERATE:
        return []
    return [
        f"components {first} and {second} are degenerate: they mostly cancel (congruence "
        f"{congruences.min():.2f}) and mean nothing alone; try a lower rank, ridge or nonnegative"
    ]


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


def _grown_and_pruned(core: Core, best: Starts, count: int, rng: np.random.Generator) -> Starts:
    """Copies of a start that were given further random components, fitted, and pruned.

    Where the data has more components than the rank, this finds the strongest; a random start finds any.
    """
    rank = best[0].shape[1]
    extra, sweeps = min(rank, _MOST_EXTRA), _OVERFIT_SWEEPS
    pairs = zip(best, core.drawn(count, extra, rng), strict=True)
    children = [np.hstack([old.repeat(count, axis=0), new / 10 ** (1 / len(best))]) for old, new in pairs]
    # By halves, so that a component that many of the extra ones share can gather in those that are left.
    while extra:
        overfit = alternate(core.objective, children, sweeps, sweeps, momentum=True).factors
        extra, sweeps = extra // 2, SPAN
        pruned = (_pruned(list(rows), rank + extra) for rows in zip(*overfit, strict=True))
        children = [np.stack(rows) for rows in zip(*pruned, strict=True)]
    return children


def _challenged(core: Core, best: Starts, count: int, rng: np.random.Generator) -> CpFit:
    """The best of a start and its variations. No pruning parts entangled components, so some are redrawn."""
    grown = _grown_and_pruned(core, best, 2 if count > 2 else 1, rng)
    starts = list(map(np.vstack, zip(best, grown, strict=True)))
    congruences, rank = _congruences(best), best[0].shape[1]
    if np.abs(congruences).max() < _ENTANGLED:
        return alternate(core.objective, starts, CORE_SWEEPS // 3, SPAN, momentum=True)
    count = int(np.clip(_REDRAWING_WORK / (rank * core.tensor.size), count // 2, 2 * count))
    is_new = rng.random((count, rank, 1)).argsort(axis=1) < _REDRAWN
    redrawn = map(partial(np.where, is_new), core.drawn(count, rank, rng), best)
    starts = list(map(np.vstack, zip(starts, redrawn, strict=True)))
    # Starts whose components cancel gain slowly for long, and often win in the end.
    race = bool(congruences.min() > -_ENTANGLED)
    return alternate(core.objective, starts, CORE_SWEEPS, SPAN if race else 2 * SPAN, True, race)


def search(core: Core, starts: Starts, rng: np.random.Generator) -> CpFit:
    """The best fit from these starts, challenged until no fit could be better, or none is found."""
    bound = _best_possible_error(core, starts[0].shape[1])
    if bound is not None:
        first = alternate(core.objective, [factor[:1] for factor in starts], CORE_SWEEPS, SPAN, momentum=True)
        if first.errors[-1] <= bound:
            return first
        starts = [np.concatenate([new, old[1:]]) for new, old in zip(first.factors, starts, strict=True)]
    fit = alternate(core.objective, starts, CORE_SWEEPS // 3, SPAN, momentum=True)
    for _ in range(_MOST_CHALLENGES):
        if bound is not None and fit.errors[-1] <= bound:
            break
        level = fit.errors[-1] - negligible(core.source, core.outside + fit.errors[-1], _WORTHWHILE)
        fit = _challenged(core, [factor[:1] for factor in fit.factors], len(starts[0]), rng)
        if fit.errors[-1] >= level and not degeneracy(fit.factors):
            break
    return fit
