"""Tucker decomposition: the ranks, the choice of algorithm, and one form for the result."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from tnd.decomposition.convergence import first_converged, negligible
from tnd.decomposition.method import Method
from tnd.decomposition.problem import Problem, Route, Solution, in_type_of, is_named_start, require_real
from tnd.decomposition.svd.long_mode import long_mode_routes
from tnd.decomposition.tucker import compression, hosvd
from tnd.decomposition.tucker.hooi import dense_hooi, hooi_rounds
from tnd.decomposition.tucker.hosvd import Tucker
from tnd.decomposition.tucker.nonnegative import first_guess, fit_nonnegative
from tnd.decomposition.tucker.sketched_sweeps import SketchedSweeps
from tnd.decomposition.tucker.start import starting_bases
from tnd.decomposition.tucker.sweeps import hooi_sweeps, random_factors, window_choices, window_spec
from tnd.engine.passes import PassSpec
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Modes
from tnd.kernels.canonical import tucker_form
from tnd.kernels.linalg import orthonormal
from tnd.kernels.tucker import Factors, from_front, singular_bases
from tnd.labels.tensor import Labels
from tnd.models.decompositions.tucker import TuckerModel, tucker_parts, tucker_ranks
from tnd.options.decomposition import TuckerOptions


def _checked_ranks(labels: Labels, options: TuckerOptions) -> dict[int, int | None]:
    """The rank of each compressed mode, in the order of visiting."""
    modes = tuple(range(len(labels.dims))) if options.dims is None else labels.modes(options.dims, "dims")
    ranks: Mapping[int, int | None] = dict.fromkeys(modes)
    if options.rank is not None:
        ranks = tucker_ranks(labels, options.rank, {mode: labels.shape[mode] for mode in modes})
    if not ranks:
        raise InputError("name at least one dim to compress")
    order = sorted(ranks) if options.mode_order is None else labels.modes(options.mode_order, "mode_order")
    if set(order) != set(ranks):
        names = ", ".join(labels.dims[mode] for mode in ranks)
        raise InputError(f"mode_order must list the compressed dims: {names}")
    return {mode: ranks[mode] for mode in order}


class TuckerProblem(Problem):
    model_type = TuckerModel
    options: TuckerOptions

    def __init__(self, labels: Labels, options: TuckerOptions) -> None:
        super().__init__(labels, options)
        self.ranks = _checked_ranks(labels, options)
        self.given = None
        if options.init is not None and not is_named_start(options.init):
            if options.max_error is not None:
                raise InputError("a given init fixes the ranks, so give rank and not max_error")
            modes = tuple(sorted(self.ranks))
            self.given = self.given_factors(options.init, modes, [self.ranks[mode] or 0 for mode in modes])

    @property
    def components(self) -> int:
        return max(rank or 1 for rank in self.ranks.values())

    def unknowns(self) -> int:
        sides = [self.ranks.get(mode) or size for mode, size in enumerate(self.labels.shape)]
        return math.prod(sides) + sum(sides[mode] * self.labels.shape[mode] for mode in self.ranks)

    def can_shorten(self, length: int) -> bool:
        return self.given is None and self.longest in self.ranks and (self.ranks[self.longest] or 0) <= length

    def routes(self, source: Source) -> Iterator[Route]:
        if self.options.nonnegative:
            return self._nonnegative_routes(source)
        return long_mode_routes(self, source, self._routes)

    def _start(self, source: Source) -> Factors | None:
        if self.given is not None:
            factors = map(orthonormal, in_type_of(source, self.given))
            return dict(zip(sorted(self.ranks), factors, strict=True))
        is_random = isinstance(self.options.init, str) and self.options.init == "random"
        return self._random(source) if is_random and self.max_error is None else None

    def _random(self, source: Source) -> Factors:
        rng = np.random.default_rng(self.options.seed)
        return random_factors(source.shape, hosvd.planned(source.shape, self.ranks), source.dtype, rng)

    def _routes(self, source: Source) -> Iterator[Route]:
        ranks, options = self.ranks, self.options
        allowed = partial(self.allowed, source)
        sizes = hosvd.planned(source.shape, ranks)
        start = self._start(source)
        narrow = compression.narrow(source, sizes)

        def singular(name: str) -> Route:
            solve = partial(getattr(hosvd, name), source, ranks, allowed, options)
            specs = partial(hosvd.specs, source, ranks, name == "sthosvd")
            return Route(name, specs, 4, partial(self._canonical, solve))

        def hooi() -> Tucker:
            if source.is_small:
                return dense_hooi(source, ranks, allowed, start, options)
            return first_converged(hooi_rounds(source, ranks, allowed, start, options), options.rounds)

        def hooi_specs() -> list[PassSpec]:
            return [source.dense_spec() if source.is_small else compression.spec(source.order, narrow)]

        def sweeps(windows: list[Modes]) -> Iterator[Tucker]:
            factors = start
            rng = np.random.default_rng(options.seed)
            if factors is None and source.is_small:
                factors = singular_bases(source.dense(), sizes)
            if factors is None and options.method == "hooi":
                if (opening := SketchedSweeps.if_room(source, sizes, rng)) and opening.finds_clean_gaps():
                    yield from opening.rounds(options.tol)
                bases = starting_bases(source, sizes, opening, options)
                factors = {mode: bases[mode][:, :rank] for mode, rank in sizes.items()}
            yield from hooi_sweeps(source, factors or self._random(source), windows, options.tol)

        if options.method in ("hosvd", "sthosvd") or len(ranks) == 1:
            # With one mode to compress, its singular vectors are the best factor there is.
            yield singular("sthosvd" if options.method == "sthosvd" else "hosvd")
            return
        if options.method == "hooi" and compression.is_cheap(source, narrow):
            yield Route("hooi", hooi_specs, 3, partial(self._canonical, hooi))
        if self.max_error is not None:
            yield singular("sthosvd")
            return
        needs = partial(window_spec, source.order, sizes)
        for windows in window_choices(tuple(ranks), lambda w: needs(w).nbytes(source.shape, source.dtype)):
            solve = partial(self._canonical, partial(first_converged, sweeps(windows), options.sweeps))
            specs = [needs(window) for window in windows]
            yield Route("hooi-sweeps", partial(list, specs), len(windows) * min(options.sweeps, 4), solve)

    def _nonnegative_routes(self, source: Source) -> Iterator[Route]:
        require_real(source)
        sizes, options = hosvd.planned(source.shape, self.ranks), self.options
        higher = {self.labels.dims[m]: min(2 * rank + 4, source.shape[m]) for m, rank in sizes.items()}
        changes = {"rank": higher, "dims": None, "nonnegative": False, "tol": max(options.tol, 1e-3)}

        def solve(compress: Route) -> Solution:
            found = compress.solve()
            core, *factors = found.parts
            bases = {factor.modes[0]: factor.array for factor in factors}
            data = Tucker(from_front(core.array, core.modes), bases, found.errors, found.stop_reason)
            start = first_guess(data, sizes, np.random.default_rng(options.seed))

            def enough(error: float) -> float:
                return negligible(source, data.errors[-1] + error, options.tol) + 1e-14 * source.energy

            fit = fit_nonnegative(data, start, enough)
            return Solution(tucker_parts(fit.core, fit.factors), fit.errors, fit.stop_reason, exact=False)

        for compress in TuckerProblem(self.labels, options.model_copy(update=changes))._routes(source):
            yield Route("nonnegative", compress.specs, compress.passes + 1, partial(solve, compress))

    def _canonical(self, solve: Callable[[], Tucker]) -> Solution:
        fit = solve()
        # HOSVD's factors are the unfoldings' singular vectors, and stay so.
        core, factors = tucker_form(fit.core, fit.factors, self.longest, self.options.method != "hosvd")
        return Solution(tucker_parts(core, factors), fit.errors, fit.stop_reason)


METHOD = Method(TuckerProblem)
