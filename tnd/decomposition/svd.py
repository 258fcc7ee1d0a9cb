"""Truncated SVD: iterate on the shorter side of the unfolding, and get the longer one from a last pass."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tnd.decomposition.krylov import TYPICAL_RANK, Goal, error_after_projection, leading_subspaces
from tnd.decomposition.method import Method
from tnd.decomposition.problem import Problem, Route, Solution
from tnd.decomposition.unfolding import Unfolding, apply_gram, gram_demands, gram_passes
from tnd.engine.passes import Demand
from tnd.engine.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Modes, cells, others
from tnd.kernels.linalg import peak_phases, thin_svd, whitening, widen
from tnd.models.labels import Labels
from tnd.models.svd import SvdModel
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

    def centred(self) -> Modes:
        return self.rows if self.options.center is True else super().centred()

    def routes(self, source: Source) -> Iterator[Route]:
        goal = Goal(self.options.rank, partial(self.allowed, source), values=True)
        width = goal.width(self.unfolding)

        def demands() -> list[Demand]:
            last = self.unfolding.right_demand(goal.rank or TYPICAL_RANK)
            return [*gram_demands(source, self.unfolding, width), *([last] if source.fits(last) else [])]

        yield Route(
            "krylov",
            demands,
            2 + gram_passes(source, self.unfolding, width),
            partial(self._solve, source, goal),
        )

    def _solve(self, source: Source, goal: Goal) -> Solution:
        unfolding = self.unfolding
        (found,) = leading_subspaces(source, [(unfolding, goal)], self.options)
        basis, last = found.basis, unfolding.coefficients(found.basis)
        if source.fits(last.demand):
            (coefficients,) = source.run(last)
            long, values, rotation = thin_svd(coefficients.reshape(-1, found.rank))
            short = basis @ rotation.T
            phases = peak_phases(short)
            long *= phases.astype(long.dtype)
            long, short = long.reshape(coefficients.shape), short / phases
        else:
            # The long side stays lazy, so its lengths come from the small inner products.
            ((_, inner),) = apply_gram(source, [(unfolding, basis)])
            rotation, values, _ = np.linalg.svd(inner @ whitening(inner, 1e-14), full_matrices=False)
            values = np.pad(values, (0, found.rank - len(values)))
            short = basis @ widen(rotation, found.rank, np.random.default_rng(0))
            short /= peak_phases(short)
            weights = short.conj() / np.where(values > 0, values, np.inf)
            long = source.contract_lazily(unfolding.rows, unfolding.fold(weights))
        sides = [Aligned(unfolding.fold(short), unfolding.rows), Aligned(long, unfolding.columns)]
        error = error_after_projection(source, values, 0.0, found.error)
        parts = [Aligned(values), *(sides if unfolding.rows == self.rows else sides[::-1])]
        return Solution(parts, [*found.errors, error], found.stop_reason)


METHOD = Method(SvdProblem)
