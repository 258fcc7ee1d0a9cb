"""TT-SVD: split cores off from the left, each by a truncated SVD. Oseledets, 2011.

The model is X[i₁, …, i_N] = G₁[i₁] ⋯ G_N[i_N], with cores of shape (left rank, size, right rank). A split
takes the leading left singular vectors U of the remainder R as a core, and goes on with Uᴴ R, so the squared
errors add up. Only the first split reads the data. It takes as many modes as leave a remainder that fits in
memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np

from tnd.decomposition.convergence import error_after_projection, worst
from tnd.decomposition.method import Method
from tnd.decomposition.problem import Problem, Route, Solution
from tnd.decomposition.svd.krylov import TYPICAL_RANK, Goal, from_the_short_side, leading_subspaces
from tnd.decomposition.svd.long_mode import long_mode_routes
from tnd.decomposition.svd.unfolding import Unfolding, gram_passes, gram_specs
from tnd.engine.passes import PassSpec
from tnd.engine.tensors.source import Source
from tnd.kernels.canonical import train_form
from tnd.kernels.linalg import double
from tnd.kernels.train import chain
from tnd.labels.tensor import Labels
from tnd.models.decompositions.tt import TtModel, train_parts, train_ranks
from tnd.options.decomposition import TtOptions


@dataclass
class _Train:
    """The cores split off so far, and the squared error that they cost."""

    whole: Source
    ranks: Sequence[int | None]
    allowed: Callable[[], float]
    options: TtOptions
    cores: list[np.ndarray] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)

    def goal(self, count: int, spent: float) -> Goal:
        """For the bond after the next `count` modes. Splitting these in turn takes spare vectors."""
        rank = self.ranks[len(self.cores) + count - 1]
        spare = 0 if count == 1 else rank or 0
        return Goal(rank, self.allowed, 1 / (len(self.ranks) - len(self.cores)), spent, spare=spare)

    def counts(self, source: Source, most: int) -> list[int]:
        """How many modes to split off at once, from best to most frugal."""

        def load(count: int) -> int:
            unfolding = Unfolding(source.shape, tuple(range(count)))
            rank = self.goal(count, 0).rank or min(TYPICAL_RANK, unfolding.largest_rank)
            return rank * (source.size // unfolding.height + 8 * unfolding.height * (2 if count > 1 else 1))

        frugal = min(range(1, most + 1), key=load)
        return [1, frugal] if frugal > 1 and (source.is_small or load(1) <= source.size / 2) else [frugal]

    def specs(self, source: Source, count: int) -> list[PassSpec]:
        unfolding, goal = Unfolding(source.shape, tuple(range(count))), self.goal(count, 0)
        rank = goal.rank or min(TYPICAL_RANK, unfolding.largest_rank)
        return [*gram_specs(source, unfolding, goal.width(unfolding)), unfolding.right_spec(rank)]

    def split(self, source: Source, spent: float, most: int) -> np.ndarray:
        """Split off all modes but the last, up to `most` at once. What remains is (rank, last mode)."""
        while True:
            *preferred, frugal = self.counts(source, min(most, source.order - 1))
            fitting = [count for count in preferred if all(map(source.fits, self.specs(source, count)))]
            for count in [*fitting, frugal]:
                if (rest := self._split_off(source, count, spent, must=count == frugal)) is not None:
                    break
            assert rest is not None
            spent = self.errors[-1]
            if rest.ndim == 2:
                return double(rest)
            source = source.derived(rest.reshape(-1, *rest.shape[2:]))

    def _split_off(self, source: Source, count: int, spent: float, must: bool) -> np.ndarray | None:
        unfolding, first = Unfolding(source.shape, tuple(range(count))), len(self.cores)
        goal = self.goal(count, spent)
        if first and unfolding.height > 2 * unfolding.largest_rank and not source.is_small:
            found = from_the_short_side(source, unfolding, goal, self.options)
        else:
            (found,) = leading_subspaces(source, [(unfolding, goal)], self.options)
        if count == 1:
            if not (must or source.fits(unfolding.right_spec(found.rank))):
                return None  # the error bound chose a higher rank than was planned for
            left = self.cores[-1].shape[2] if self.cores else 1
            self.cores.append(found.basis.reshape(left, -1, found.rank))
            estimate = found.error
        else:
            weighted = np.zeros((unfolding.height, max(found.rank, len(found.energies))), found.vectors.dtype)
            weighted[:, : len(found.energies)] = found.vectors * np.sqrt(found.energies)
            # These vectors are in memory already, so taking several modes at once would save nothing.
            self.split(source.derived(unfolding.fold(weighted)), found.outside, most=1)
            estimate = self.errors[-1]
            del self.errors[first:]
        basis = chain(self.cores[first:]).reshape(unfolding.height, -1)
        rest = np.moveaxis(source.run(unfolding.coefficients(basis))[0], -1, 0)
        self.errors += [error_after_projection(self.whole, rest, estimate)] * count
        self.reasons.append(found.stop_reason)
        return rest


class TtProblem(Problem):
    model_type = TtModel
    options: TtOptions

    def __init__(self, labels: Labels, options: TtOptions) -> None:
        super().__init__(labels, options)
        self.ranks: Sequence[int | None] = [None] * (len(labels.dims) - 1)
        if options.rank is not None:
            self.ranks = train_ranks(labels, options.rank)

    @property
    def components(self) -> int:
        return max(rank or 1 for rank in self.ranks)

    def unknowns(self) -> int:
        bonds = pairwise([1, *(rank or 1 for rank in self.ranks), 1])
        return sum(left * size * right for (left, right), size in zip(bonds, self.labels.shape, strict=True))

    def routes(self, source: Source) -> Iterator[Route]:
        return long_mode_routes(self, source, self._routes)

    def _routes(self, source: Source) -> Iterator[Route]:
        train = _Train(source, self.ranks, partial(self.allowed, source), self.options)
        for count in train.counts(source, source.order - 1):
            unfolding = Unfolding(source.shape, tuple(range(count)))
            passes = 2 + gram_passes(source, unfolding, train.goal(count, 0).width(unfolding))
            yield Route("tt-svd", partial(train.specs, source, count), passes, partial(self._solve, source))

    def _solve(self, source: Source) -> Solution:
        train = _Train(source, self.ranks, partial(self.allowed, source), self.options)
        last = train.split(source, 0.0, most=source.order - 1)
        parts = train_parts(train_form([*train.cores, last[:, :, None]], self.longest))
        return Solution(parts, train.errors, worst(train.reasons))


METHOD = Method(TtProblem)
