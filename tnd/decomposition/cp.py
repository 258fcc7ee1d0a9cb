"""CP decomposition: the starts, the choice of algorithm, and one form for the result."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tnd.decomposition import compression
from tnd.decomposition.als import Result, Starts, unit_rows
from tnd.decomposition.cp_compressed import cp_compressed, with_singular_start
from tnd.decomposition.cp_sweeps import cp_sweeps, window_demand
from tnd.decomposition.hooi_sweeps import window_choices
from tnd.decomposition.long_mode import long_mode_routes
from tnd.decomposition.method import Method
from tnd.decomposition.problem import Problem, Route, Solution, in_type_of
from tnd.engine.passes import Demand
from tnd.engine.source import Source
from tnd.kernels.boxes import Aligned, Modes, cells
from tnd.kernels.linalg import gaussian, peak_phases
from tnd.models.cp import CpModel
from tnd.models.labels import Labels
from tnd.options.decomposition import CpOptions

_STARTS, _ROUNDS, _SWEEPS = 8, 50, 500
# ALS holds each start's factors as they are, were, will be, and ended.
_FACTOR_COPIES = 6


class CpProblem(Problem):
    model_type = CpModel
    options: CpOptions

    def __init__(self, labels: Labels, options: CpOptions) -> None:
        super().__init__(labels, options)
        modes = tuple(range(len(labels.dims)))
        named = isinstance(options.init, str) and options.init in ("svd", "random")
        self.init = options.init if named else "given"
        self.given = None if named else self.given_factors(options.init, modes, [options.rank] * len(modes))
        self.starts = options.starts or (_STARTS if named and options.method == "auto" else 1)

    def can_shorten(self, length: int) -> bool:
        return self.given is None

    def routes(self, source: Source) -> Iterator[Route]:
        return long_mode_routes(self, source, self._routes)

    def _routes(self, source: Source) -> Iterator[Route]:
        options, modes = self.options, tuple(range(source.order))
        components = self.starts * options.rank
        held = Demand(
            held=_FACTOR_COPIES * 8 * components * (sum(source.shape) + source.order * options.rank)
        )
        narrow = compression.narrow(source, dict.fromkeys(modes, options.rank))
        if options.method == "auto" and compression.is_cheap(source, narrow):
            demand = Demand.join([compression.demand(source.order, narrow), held])
            yield Route("compressed-als", partial(list, [demand]), 3, partial(self._compressed, source))
        for windows in window_choices(modes, partial(cells, source.shape)):
            demands = [Demand.join([window_demand(components, window), held]) for window in windows]
            passes = len(windows) * min(options.max_iter or _SWEEPS, 20)
            yield Route("als", partial(list, demands), passes, partial(self._sweeps, source, windows))

    def _starts(self, source: Source, rng: np.random.Generator) -> Starts:
        shapes = [(self.starts, self.options.rank, size) for size in source.shape]
        _, starts = unit_rows([gaussian(rng, shape, source.dtype) for shape in shapes])
        for start, factor in zip(starts, in_type_of(source, self.given or []), strict=False):
            start[0] = unit_rows([factor.T])[1][0]
        return starts

    def _compressed(self, source: Source) -> Solution:
        rng, options = np.random.default_rng(self.options.seed), self.options
        starts = self._starts(source, rng)
        return self._canonical(
            cp_compressed(source, starts, self.init, rng, options.max_iter or _ROUNDS, options.tol)
        )

    def _sweeps(self, source: Source, windows: list[Modes]) -> Solution:
        options = self.options
        starts = self._starts(source, np.random.default_rng(options.seed))
        if self.init == "svd":
            starts = self._singular_start(source, starts)
        momentum = options.method == "auto"
        return self._canonical(
            cp_sweeps(source, starts, windows, options.max_iter or _SWEEPS, options.tol, momentum)
        )

    def _singular_start(self, source: Source, starts: Starts) -> Starts:
        return with_singular_start(starts, source.dense()) if source.is_small else starts

    def _canonical(self, result: Result) -> Solution:
        """Unit columns in falling order of weight, with signs fixed."""
        weights, rows = unit_rows([factor[0] for factor in result.factors])
        order = np.argsort(-weights, kind="stable")
        factors = [factor[order].T for factor in rows]
        for mode in range(len(factors)):
            if mode != self.longest:
                phases = peak_phases(factors[mode])
                factors[mode], factors[self.longest] = factors[mode] / phases, factors[self.longest] * phases
        parts = [Aligned(weights[order]), *(Aligned(factor, (mode,)) for mode, factor in enumerate(factors))]
        return Solution(parts, result.errors, "converged" if result.converged else "max_iter")


METHOD = Method(CpProblem)
