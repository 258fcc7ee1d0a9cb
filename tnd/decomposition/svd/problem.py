"""Truncated SVD: X ≈ U S Vᴴ, with U along the row modes and V along the others.

With A the unfolding whose rows are the shorter side, Krylov iteration finds its leading left singular vectors
Q. The longer side and the values come from the thin SVD of Qᴴ A, which a last pass gives.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from tnd.decomposition.convergence import error_after_projection
from tnd.decomposition.method import Method
from tnd.decomposition.problem import Problem, Route, Solution
from tnd.decomposition.svd.krylov import TYPICAL_RANK, Goal, leading_subspaces
from tnd.decomposition.svd.unfolding import Unfolding, apply_gram, gram_passes, gram_specs
from tnd.engine.passes import PassSpec
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Modes, cells, others
from tnd.kernels.linalg import peak_phases, thin_svd, whitening
from tnd.labels.tensor import Labels
from tnd.models.decompositions.svd import SvdModel
from tnd.options.decomposition import SvdOptions


class SvdProblem(Problem):
    model_type = SvdModel
    options: SvdOptions

    def __init__(self, labels: Labels, options: SvdOptions) -> None:
        super().__init__(labels, options)
        self.rows = tuple(sorted(labels.modes((0,) if options.rows is None else options.rows, "rows")))
        columns = others(len(labels.dims), self.rows)
        if not (self.rows and columns):
            raise InputError("rows must name at least one dim, and leave at least one for the columns")
        height, length = cells(labels.shape, self.rows), cells(labels.shape, columns)
        if options.rank is not None and options.rank > min(height, length):
            raise InputError(f"rank {options.rank} is more than a {height} × {length} matrix can have")
        self.unfolding = Unfolding(labels.shape, self.rows if height < length else columns)

    def centred(self) -> tuple[str | int, ...]:
        if self.options.center is True:
            return tuple(self.labels.dims[mode] for mode in self.rows)
        return super().centred()

    def factor_modes(self) -> list[Modes]:
        return [self.rows, others(len(self.labels.dims), self.rows)]

    @property
    def components(self) -> int:
        return self.options.rank or 1

    def with_rank(self, rank: Any) -> Problem:
        return super().with_rank(min(rank, self.unfolding.largest_rank))

    def allows_above(self, rank: int) -> bool:
        return rank < self.unfolding.largest_rank

    def routes(self, source: Source) -> Iterator[Route]:
        goal = Goal(self.options.rank, partial(self.allowed, source), values=True, both_sides=True)
        width = goal.width(self.unfolding)

        def specs() -> list[PassSpec]:
            last = self.unfolding.right_spec(goal.rank or TYPICAL_RANK)
            return [*gram_specs(source, self.unfolding, width), *([last] if source.fits(last) else [])]

        passes = 2 + gram_passes(source, self.unfolding, width)
        source.keep_if_room(specs)  # only a tensor in memory counts as small
        yield Route(
            "dense" if source.is_small else "krylov", specs, passes, partial(self._solve, source, goal)
        )

    def _solve(self, source: Source, goal: Goal) -> Solution:
        unfolding = self.unfolding
        (found,) = leading_subspaces(source, [(unfolding, goal)], self.options)
        if found.right_vectors is not None:
            short, values, long = found.basis, np.sqrt(found.energies[: found.rank]), found.right_vectors
        elif source.fits(unfolding.right_spec(found.rank)):
            (coefficients,) = source.run(unfolding.coefficients(found.basis))
            long, values, rotation = thin_svd(coefficients.reshape(-1, found.rank))
            short = found.basis @ rotation.T
        else:
            short, values, long = self._with_lazy_side(source, found.basis)
        phases = peak_phases(short)
        long = long.reshape(*(source.shape[mode] for mode in unfolding.columns), -1)
        long *= phases.astype(long.dtype)
        sides = [Aligned(unfolding.fold(short / phases), unfolding.rows), Aligned(long, unfolding.columns)]
        error = error_after_projection(source, values, found.error)
        parts = [Aligned(values), *(sides if unfolding.rows == self.rows else sides[::-1])]
        return Solution(parts, [*found.errors, error], found.stop_reason)

    def _with_lazy_side(self, source: Source, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
        """The long side is too large to hold, so its lengths come from the small inner products."""
        (products,) = apply_gram(source, [(self.unfolding, basis)])
        root = products.inner @ whitening(products.inner, 1e-14)
        rotation, values, _ = np.linalg.svd(np.pad(root, [(0, 0), (0, len(root) - root.shape[1])]))
        short = basis @ rotation
        weights = short.conj() / np.where(values > 0, values, np.inf)
        return short, values, source.contract_lazily(self.unfolding.rows, self.unfolding.fold(weights))


METHOD = Method(SvdProblem)
