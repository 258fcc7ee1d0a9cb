"""Tucker decomposition: the ranks, the choice of algorithm, and one form for the result."""

from collections.abc import Callable, Iterator
from functools import partial

from tnd.decomposition import compression, hosvd
from tnd.decomposition.hooi import dense_hooi, hooi
from tnd.decomposition.hooi_sweeps import hooi_sweeps, random_factors, window_choices, window_demand
from tnd.decomposition.hosvd import Tucker
from tnd.decomposition.long_mode import long_mode_routes
from tnd.decomposition.method import Method
from tnd.decomposition.problem import Problem, Route, Solution, in_type_of
from tnd.engine.passes import Demand
from tnd.engine.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Modes, others
from tnd.kernels.linalg import left_singular, orthonormal, peak_phases, unfold
from tnd.kernels.tucker import Factors, mode_product, to_front
from tnd.models.labels import Labels
from tnd.models.tucker import TuckerModel
from tnd.options.decomposition import TuckerOptions


def _checked_ranks(labels: Labels, options: TuckerOptions) -> dict[int, int | None]:
    """The rank of each compressed mode, in the order of visiting."""
    rank, shape = options.rank, labels.shape
    chosen = list(rank) if isinstance(rank, dict) else options.dims
    modes = (
        tuple(range(len(shape)))
        if chosen is None
        else labels.modes(chosen, "rank" if options.dims is None else "dims")
    )
    if not modes:
        raise InputError("name at least one dim to compress")
    ranks: dict[int, int | None]
    if rank is None or isinstance(rank, int):
        ranks = {mode: rank and min(rank, shape[mode]) for mode in modes}
    elif len(rank) != len(modes):
        raise InputError(f"rank has {len(rank)} values, but there are {len(modes)} dims to compress")
    else:
        ranks = dict(zip(modes, rank.values() if isinstance(rank, dict) else rank, strict=True))
    for mode, value in ranks.items():
        if value and value > shape[mode]:
            raise InputError(
                f"rank {value} is more than the size of dim {labels.dims[mode]!r}, which is {shape[mode]}"
            )
    order = sorted(modes) if options.mode_order is None else labels.modes(options.mode_order, "mode_order")
    if set(order) != set(modes):
        raise InputError(
            f"mode_order must list the compressed dims: {', '.join(labels.dims[m] for m in modes)}"
        )
    return {mode: ranks[mode] for mode in order}


class TuckerProblem(Problem):
    model_type = TuckerModel
    options: TuckerOptions

    def __init__(self, labels: Labels, options: TuckerOptions) -> None:
        super().__init__(labels, options)
        self.ranks = _checked_ranks(labels, options)
        self.given = None
        if options.init is not None and not (
            isinstance(options.init, str) and options.init in ("svd", "random")
        ):
            if options.max_error is not None:
                raise InputError("a given init fixes the ranks, so give rank and not max_error")
            modes = tuple(sorted(self.ranks))
            self.given = self.given_factors(options.init, modes, [self.ranks[mode] or 0 for mode in modes])

    def can_shorten(self, length: int) -> bool:
        return self.given is None and self.longest in self.ranks and (self.ranks[self.longest] or 0) <= length

    def routes(self, source: Source) -> Iterator[Route]:
        return long_mode_routes(self, source, self._routes)

    def _start(self, source: Source) -> Factors | None:
        if self.given is not None:
            return dict(
                zip(sorted(self.ranks), map(orthonormal, in_type_of(source, self.given)), strict=True)
            )
        if isinstance(self.options.init, str) and self.options.init == "random" and self.max_error is None:
            return random_factors(source, hosvd.planned(source.shape, self.ranks), self.options.seed)
        return None

    def _routes(self, source: Source) -> Iterator[Route]:
        ranks, options, allowed = self.ranks, self.options, partial(self.allowed, source)
        sizes, start = hosvd.planned(source.shape, ranks), self._start(source)

        def route(
            name: str, demands: Callable[[], list[Demand]], passes: int, solve: Callable[[], Tucker]
        ) -> Route:
            return Route(name, demands, passes, lambda: self._canonical(solve()))

        def singular(name: str) -> Route:
            solve = partial(getattr(hosvd, name), source, ranks, allowed, options)
            return route(name, partial(hosvd.demands, source, ranks, name == "sthosvd"), 4, solve)

        if options.method in ("hosvd", "sthosvd") or len(ranks) == 1:
            # With one mode to compress, its singular vectors are the best factor there is.
            yield singular("sthosvd" if options.method == "sthosvd" else "hosvd")
            return
        if options.method == "hooi":

            def solve_hooi() -> Tucker:
                return (dense_hooi if source.is_small else hooi)(source, ranks, allowed, start, options)

            def demands() -> list[Demand]:
                return [
                    source.dense_demand() if source.is_small else compression.demand(source.order, narrow)
                ]

            narrow = compression.narrow(source, sizes)
            if compression.is_cheap(source, narrow):
                yield route("hooi", demands, 3, solve_hooi)
        if self.max_error is not None:
            yield singular("sthosvd")
            return

        def solve_sweeps(windows: list[Modes]) -> Tucker:
            factors = start or random_factors(source, sizes, options.seed)
            if start is None and source.is_small:
                factors = hosvd.hosvd(source, ranks, allowed, options).factors
            return hooi_sweeps(source, factors, windows, options.max_iter, options.tol)

        needs = partial(window_demand, source.order, sizes)
        for windows in window_choices(
            tuple(ranks), lambda window: needs(window).nbytes(source.shape, source.dtype)
        ):
            passes = len(windows) * min(options.max_iter, 4)
            yield route(
                "hooi-sweeps",
                partial(list, [needs(w) for w in windows]),
                passes,
                partial(solve_sweeps, windows),
            )

    def _canonical(self, fit: Tucker) -> Solution:
        """Components in falling order of their slices of the core, with signs fixed."""
        core, factors = fit.core, dict(sorted(fit.factors.items()))
        for mode in sorted(factors, key=lambda mode: mode == self.longest):
            if self.options.method != "hosvd":  # whose factors are the unfoldings' singular vectors already
                rotation, _ = left_singular(unfold(core, (mode,)), core.shape[mode])
                core, factors[mode] = mode_product(core, rotation.conj(), mode), factors[mode] @ rotation
            if mode == self.longest:
                phases = peak_phases(unfold(core, (mode,)).T).conj()
            else:
                phases = peak_phases(factors[mode])
            factors[mode] = factors[mode] / phases
            core = core * phases.reshape(-1, *[1] * (core.ndim - 1 - mode))
        whole = others(core.ndim, list(factors))
        parts = [Aligned(to_front(core, whole), whole), *(Aligned(f, (mode,)) for mode, f in factors.items())]
        return Solution(parts, fit.errors, fit.stop_reason)


METHOD = Method(TuckerProblem)
