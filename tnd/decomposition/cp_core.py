"""CP of a compressed tensor in memory, and the search for a good start."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tnd.decomposition.als import Constraints, Objective, Result, Starts, alternate, row_gram, unit_rows
from tnd.decomposition.problem import negligible
from tnd.engine.source import Source
from tnd.kernels.cp import balanced_cut, contract_outside, expand
from tnd.kernels.linalg import gaussian, left_singular, squared_norm, unfold

CORE_SWEEPS, SPAN = 300, 5
_CHALLENGERS, _OVERFIT_SWEEPS = 2, 30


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
        return [
            factor @ self.bases[mode].conj() if mode in free else factor for mode, factor in enumerate(starts)
        ]

    def full(self, starts: Starts) -> Starts:
        free = self.bases.keys() - self.constraints.nonnegative
        return [factor @ self.bases[mode].T if mode in free else factor for mode, factor in enumerate(starts)]

    def sized(self, starts: Starts) -> Starts:
        return self.constraints.sized(starts, squared_norm(self.tensor))

    @cached_property
    def objective(self) -> Objective:
        tensor, energy, cut = self.tensor, squared_norm(self.tensor), balanced_cut(self.tensor.shape)
        bases = {mode: self.bases[mode] for mode in self.constraints.nonnegative & self.bases.keys()}

        def errors(factors: Starts, explained: np.ndarray) -> np.ndarray:
            found = energy - explained
            for start in np.flatnonzero(found < 1e-10 * energy) if not bases else ():  # it has cancelled
                columns = [factor[start].T for factor in factors]
                found[start] = squared_norm(tensor - expand(np.ones(columns[0].shape[1]), *columns))
            return found

        def enough(error: np.ndarray) -> np.ndarray:
            return negligible(self.source, self.outside + error, self.tol) + 1e-15 * energy * bool(bases)

        windows = [tuple(range(cut)), tuple(range(cut, tensor.ndim))]
        contract = partial(contract_outside, np.ascontiguousarray(tensor))
        return Objective(contract, windows, errors, enough, self.constraints, bases)


def with_singular_start(starts: Starts, core: Core) -> Starts:
    """The first start replaced by singular vectors, as far as each mode has them."""
    starts = [factor.copy() for factor in starts]
    for mode, factor in enumerate(starts):
        count = min(factor.shape[1], core.tensor.shape[mode])
        vectors = left_singular(unfold(core.tensor, (mode,)), count)[0]
        if mode in core.constraints.nonnegative:
            vectors = np.abs(core.bases[mode] @ vectors if core.bases else vectors)
        factor[0, :count] = vectors.T
    return starts


def random_starts(
    rng: np.random.Generator, shapes: Sequence[tuple[int, ...]], dtype: np.dtype, constraints: Constraints
) -> Starts:
    drawn = [gaussian(rng, shape, dtype) for shape in shapes]
    return unit_rows([np.abs(f) if mode in constraints.nonnegative else f for mode, f in enumerate(drawn)])[1]


def _pruned(rows: list[np.ndarray], rank: int) -> list[np.ndarray]:
    """The `rank` components that are left when the least useful one is dropped, again and again."""
    weights, units = unit_rows(rows)
    overlaps = np.prod([row_gram(factor) for factor in units], axis=0)
    target, kept = overlaps @ weights, np.arange(len(weights))
    while len(kept) > rank:
        inverse = np.linalg.inv(overlaps[np.ix_(kept, kept)] + 1e-6 * np.eye(len(kept)))
        kept = np.delete(kept, np.argmin(np.abs(inverse @ target[kept]) ** 2 / np.diagonal(inverse).real))
    return [factor[kept] * weights[kept, None] ** (1 / len(units)) for factor in units]


def challenged(core: Core, fit: Result, rng: np.random.Generator) -> Result:
    """Give the best start as many random components again, fit, prune, and see if that beats it.

    Where the data has more components than the rank, this finds the strongest; a random start finds any.
    """
    rank = fit.factors[0].shape[1]
    shapes = [(_CHALLENGERS, rank, size) for size in core.source.shape]
    fresh = core.sized(core.reduced(random_starts(rng, shapes, core.source.dtype, core.constraints)))
    doubled = [
        np.concatenate([np.repeat(best[:1], _CHALLENGERS, axis=0), new / 10 ** (1 / len(shapes))], axis=1)
        for best, new in zip(fit.factors, fresh, strict=True)
    ]
    overfit = alternate(core.objective, doubled, _OVERFIT_SWEEPS, _OVERFIT_SWEEPS, momentum=True).factors
    children = [_pruned([factor[number] for factor in overfit], rank) for number in range(_CHALLENGERS)]
    starts = [np.stack([factor[0], *rows]) for factor, *rows in zip(fit.factors, *children, strict=True)]
    return alternate(core.objective, starts, CORE_SWEEPS // 3, SPAN, momentum=True)
