"""The leading left singular vectors of unfoldings, by randomized block Krylov iteration.

A sketch A Ω gives a first basis Q of shape (rows of A, rank + spare columns).
Each step multiplies by A Aᴴ, and takes the singular vectors of A V, where V is an orthonormal basis of all
Aᴴ Q so far (the Nyström approximation). Only arrays as long as a column of A are kept.
Musco and Musco, "Randomized block Krylov methods", NeurIPS 2015.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tnd.decomposition.convergence import negligible, report_error
from tnd.decomposition.svd.unfolding import Products, Unfolding, apply_gram
from tnd.engine.passes import Pass
from tnd.engine.tensors.source import Source
from tnd.kernels.linalg import (
    adjoint,
    double,
    eps,
    left_singular,
    orthonormal,
    rank_within,
    thin_svd,
    whitening,
    widen,
)
from tnd.options.decomposition import DecompositionOptions

# A sketch this wide tells which rank an error bound needs, for most data.
_SIZING_WIDTH = 64
# Beyond this many blocks the iteration restarts from its best vectors, which bounds its memory.
_MOST_BLOCKS = 5
# Where the spectrum is flat, values are taken to converge at this rate.
_SLOWEST_RATE = 0.85
# With an error bound, values that lack less than this share of it would not lower the rank.
_SHORTFALL_WITHIN_BOUND = 0.1
#: The rank that plans assume when an error bound chooses it.
TYPICAL_RANK = 16


@dataclass(frozen=True)
class Goal:
    """A `rank`, or the smallest rank that leaves out `share` of what remains of `allowed()`."""

    rank: int | None
    allowed: Callable[[], float]
    share: float = 1.0
    #: The squared error that earlier truncations made.
    spent: float = 0.0
    #: Whether each singular value must be accurate, and not only the error.
    values: bool = False
    #: Vectors beyond the rank that the caller has a use for.
    spare: int = 0
    #: Whether the caller wants the right singular vectors too, should the last step happen to give them.
    both_sides: bool = False

    def width(self, unfolding: Unfolding, rank: int | None = None) -> int:
        rank = rank or self.rank or TYPICAL_RANK
        return min(rank + self.spare + max(8, rank // 4), unfolding.largest_rank)


@dataclass
class Subspace:
    #: Orthonormal columns: the first `rank`, and then any others that were found along the way.
    vectors: np.ndarray
    #: Their squared singular values.
    energies: np.ndarray
    rank: int
    #: The goal's `spent`, and the energy that lies in none of the vectors.
    outside: float
    stop_reason: str
    errors: list[float] = field(default_factory=list)
    #: The conjugated right singular vectors, where the goal asked for them and one step has given them.
    right_vectors: np.ndarray | None = None

    @property
    def basis(self) -> np.ndarray:
        return widen(self.vectors, self.rank, np.random.default_rng(0))

    @property
    def error(self) -> float:
        return self.outside + float(self.energies[self.rank :].sum())


def leading_subspaces(
    source: Source, jobs: Sequence[tuple[Unfolding, Goal]], options: DecompositionOptions
) -> list[Subspace]:
    """One subspace for each job. The jobs share their reads."""
    if source.is_small:
        tensor = source.dense()
        return [_exact(unfolding.dense(tensor), goal) for unfolding, goal in jobs]
    searches = [_Search(source, unfolding, goal, options) for unfolding, goal in jobs]
    sums = source.run(Pass.join([search.sketch() for search in searches]))
    for search, sketch, energy in zip(searches, sums[::2], sums[1::2], strict=True):
        search.start(sketch.reshape(-1, sketch.shape[-1]), float(energy))
    while active := [search for search in searches if search.found is None]:
        keep = any(search.goal.both_sides and not search.basis.size for search in active)
        blocks = [(search.unfolding, search.block) for search in active]
        for search, products in zip(active, apply_gram(source, blocks, keep), strict=True):
            search.step(products)
    return [search.found for search in searches if search.found is not None]


def from_the_short_side(
    source: Source, unfolding: Unfolding, goal: Goal, options: DecompositionOptions
) -> Subspace:
    """For a tall unfolding in memory: iterating on its transpose is far cheaper, and costs one more pass."""
    flipped = Unfolding(source.shape, unfolding.columns)
    (found,) = leading_subspaces(source, [(flipped, goal)], options)
    (coefficients,) = source.run(flipped.coefficients(found.vectors))
    vectors, values, _ = thin_svd(double(coefficients).reshape(unfolding.height, -1))
    gained = float(np.sum(values**2) - found.energies.sum())
    outside = found.outside
    if outside > goal.spent + source.floor:
        outside = max(goal.spent, outside - gained)
    return replace(found, vectors=vectors, energies=values**2, outside=outside)


def _exact(matrix: np.ndarray, goal: Goal) -> Subspace:
    wanted = min(goal.rank + goal.spare, *matrix.shape) if goal.rank else None
    vectors, energies = left_singular(matrix, wanted)
    rank = goal.rank or rank_within(energies, goal.share * (goal.allowed() - goal.spent))
    count = vectors.shape[1]
    return Subspace(vectors, energies[:count], rank, goal.spent + float(energies[count:].sum()), "exact")


class _Search:
    def __init__(
        self, source: Source, unfolding: Unfolding, goal: Goal, options: DecompositionOptions
    ) -> None:
        self.source, self.unfolding, self.goal, self.options = source, unfolding, goal, options
        self.rng = np.random.default_rng([options.seed, *unfolding.rows])
        self.found: Subspace | None = None
        self.errors: list[float] = []

    def sketch(self) -> Pass:
        width = self.goal.width(self.unfolding)
        if self.goal.rank is None:
            wider = min(_SIZING_WIDTH, self.unfolding.largest_rank)
            width = max(width, wider) if self.source.fits(self.unfolding.left_spec(wider)) else width
        return self.unfolding.sketch(width, int(self.rng.integers(2**62)))

    @property
    def energy(self) -> float:
        return self._reduced_energy if self.unfolding.reduced else self.source.energy

    @property
    def allowed(self) -> float:
        return self.goal.share * (self.goal.allowed() - self.goal.spent)

    def start(self, sketch: np.ndarray, reduced_energy: float) -> None:
        self._reduced_energy = reduced_energy
        vectors, energies = left_singular(sketch)
        # A sketch of k columns sees about (k − r) / k of what lies beyond rank r.
        count = len(energies)
        tails = np.cumsum(energies[::-1])[::-1] * count / (count - np.arange(count))
        rank = self.goal.rank or max(1, int(np.count_nonzero(tails > self.allowed)))
        if not self.unfolding.reduced:
            self.source.promote_if_close(self.goal.spent + (tails[rank] if rank < count else 0))
        self._restart(vectors, self.goal.width(self.unfolding, rank))

    def _restart(self, vectors: np.ndarray, width: int) -> None:
        self.block = widen(vectors, width, self.rng)
        self.basis = self.images = self.block[:, :0]
        self.inner = np.zeros((0, 0))

    def step(self, products: Products) -> None:
        image, inner = products.image, products.inner
        cross = adjoint(self.basis) @ image
        self.inner = np.block([[self.inner, cross], [adjoint(cross), inner]])
        self.basis = np.hstack([self.basis, self.block])
        self.images = np.hstack([self.images, image])
        to_basis = whitening(self.inner, 100 * eps(self.source.dtype))
        whitened = self.images @ (to_basis if to_basis.size else np.zeros((len(to_basis), 1)))
        vectors, energies = left_singular(whitened)
        width = self.block.shape[1]
        complete = self.basis.shape[1] >= self.unfolding.largest_rank
        outside = self._outside(energies, complete)
        rank = self.goal.rank or rank_within(energies, self.allowed - outside)
        self.errors.append(self.goal.spent + outside + float(energies[rank:].sum()))
        report_error(self.source, self.errors[-1])
        if self.goal.rank is None and not complete and (outside > self.allowed or rank + 2 > width):
            # The bound needs a higher rank than the block can find. Growing counts as no iteration.
            self.errors.pop()
            self._restart(vectors, self.goal.width(self.unfolding, 2 * max(rank, width)))
            return
        shortfall, rate = self._shortfall(energies, rank, adjoint(to_basis) @ self.inner, complete)
        converged = self._is_small(shortfall * rate, energies)
        if converged or len(self.errors) >= self.options.rounds:
            reason = "converged" if converged else "max_iter"
            outside += self.goal.spent
            self.found = Subspace(vectors, energies, rank, outside, reason, self.errors[:-1])
            usable = self.goal.both_sides and self.basis.shape[1] == width == to_basis.shape[1] >= rank
            if usable and self.errors[-1] > self.source.floor and self._is_small(shortfall, energies):
                self.found.right_vectors = self._right_vectors(products, to_basis, vectors[:, :rank])
            return
        # Products between blocks are only as exact as the largest value allows.
        resolved = energies[min(rank, len(energies) - 1)] > 300 * eps(self.source.dtype) * energies[0]
        room = min(_MOST_BLOCKS * width, self.unfolding.largest_rank) - self.basis.shape[1]
        if resolved and room >= width:
            self.block = orthonormal(np.hstack([self.basis, image]))[:, self.basis.shape[1] :]
        else:
            if not resolved:
                self.source.promote()
            most = self.unfolding.largest_rank
            self._restart(vectors, most if most < 2 * width else width)

    def _right_vectors(
        self, products: Products, to_basis: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray | None:
        """V = Z̄ T is orthonormal and A V = U S Wᴴ, so the right singular vectors are V W."""
        coefficients = products.coefficients
        if coefficients is None:
            # The long side takes a pass anyway, and this one gives the same result as keeping Z does.
            work = self.unfolding.coefficients(self.block)
            if not self.source.fits(work.spec):
                return None
            (coefficients,) = self.source.run(work)
        rotation = orthonormal(adjoint(products.image @ to_basis) @ vectors)
        rotation *= np.sign(np.diagonal(adjoint(vectors) @ products.image @ to_basis @ rotation)).conj()
        coefficients = coefficients.reshape(-1, len(to_basis))
        return (adjoint(to_basis @ rotation).astype(coefficients.dtype) @ coefficients.T).T

    def _outside(self, energies: np.ndarray, complete: bool) -> float:
        """The energy that no vector has caught."""
        difference = self.energy - float(energies.sum())
        inside = float(energies[self.goal.rank :].sum()) if self.goal.rank else self.allowed
        if difference + (0.0 if complete else self.goal.spent + inside) > self.source.floor:
            return max(difference, 0.0)
        if complete or len(energies) < self.basis.shape[1]:
            return 0.0  # the matrix has no more directions than these
        # The whole error is lost in rounding, but no value outside is much above the last one inside.
        return min(self.source.floor, float(energies[-1]) * math.sqrt(self.unfolding.largest_rank))

    def _shortfall(
        self, energies: np.ndarray, rank: int, coefficients: np.ndarray, complete: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """How far each value still lies below the true one, judging by how far this step moved it.

        Each product with A or Aᴴ shrinks that by a rate: the ratio of the unwanted values to this one.
        """
        after = energies[:rank]
        noise = 10 * eps(self.source.dtype) * np.sqrt(energies[0] * after)  # each value's, by Weyl's bound
        if complete or len(energies) <= rank or energies[rank] <= 0:
            return np.zeros_like(after), np.zeros_like(after)
        before = np.clip(np.linalg.svdvals(coefficients)[:rank] ** 2, 1e-6 * after, after)
        moved = np.maximum(after - before - noise * (self.errors[-1] > self.source.floor), 0) * after / before
        unwanted = energies[min((rank + self.block.shape[1]) // 2, len(energies) - 1)]
        rate = np.minimum(unwanted / after, _SLOWEST_RATE)
        return moved * rate / (1 - rate), rate

    def _is_small(self, shortfall: np.ndarray, energies: np.ndarray) -> bool:
        tol, values = self.options.tol, energies[: len(shortfall)]
        if self.goal.rank is None and not self.goal.values:
            return bool(shortfall.sum() <= _SHORTFALL_WITHIN_BOUND * self.allowed)
        tolerated = min(10 * tol, 1e-3) * values + negligible(self.source, 0, tol)
        if self.goal.values and np.any(shortfall > tolerated):
            return False
        return bool(shortfall.sum() <= negligible(self.source, self.errors[-1], tol))
