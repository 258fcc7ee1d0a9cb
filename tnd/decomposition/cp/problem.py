"""CP decomposition: the starts, the choice of algorithm, and one form for the result."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from tnd.decomposition.convergence import first_converged
from tnd.decomposition.cp.als import Constraints, CpFit, Starts
from tnd.decomposition.cp.compressed import cp_rounds
from tnd.decomposition.cp.core import Core, degeneracy, led_by, opening_starts, random_starts, search
from tnd.decomposition.cp.sweeps import cp_sweeps, window_spec
from tnd.decomposition.method import Method
from tnd.decomposition.problem import Problem, Route, Solution, in_type_of, is_named_start, require_real
from tnd.decomposition.svd.long_mode import long_mode_routes
from tnd.decomposition.tucker import compression
from tnd.decomposition.tucker.compression import Compression, Widths
from tnd.decomposition.tucker.hosvd import project_source
from tnd.decomposition.tucker.sketched_sweeps import SketchedSweeps
from tnd.decomposition.tucker.start import starting_bases
from tnd.decomposition.tucker.sweeps import window_choices
from tnd.engine.passes import PassSpec
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Modes, Shape, cells, others
from tnd.kernels.canonical import cp_form
from tnd.kernels.cp import unit_rows
from tnd.kernels.linalg import double, leading_subspace, squared_norm
from tnd.kernels.tucker import Factors
from tnd.labels.tensor import Labels
from tnd.models.decompositions.cp import CpModel, cp_parts
from tnd.options.decomposition import CpOptions

_MOST_STARTS, _FEWEST_STARTS = 8, 2
# All starts together get about this many multiplications for each product with the core.
_STARTS_WORK = 4e8
# ALS holds each start's factors as they are, were, will be, and ended.
_FACTOR_COPIES = 6
# A squared error that is known to within this share needs no pass to measure it.
_TRUSTED_UNCERTAINTY = 1e-3
# For each cell of a core: it and its working copies, in double precision.
_CORE_BYTES = 48
# A pair that diverges stops where a quarter of this share of the error is left to gain.
_RESTRAINT = 2.4e-3


def _affordable_starts(shape: Shape, rank: int) -> int:
    work = rank * math.prod(min(size, 2 * rank) for size in shape)
    return int(np.clip(_STARTS_WORK / work, _FEWEST_STARTS, _MOST_STARTS))


def _core_fits(source: Source, widths: Widths) -> bool:
    return source.fits(PassSpec(held=_CORE_BYTES * math.prod(widths.values())))


class CpProblem(Problem):
    model_type = CpModel
    options: CpOptions

    def __init__(self, labels: Labels, options: CpOptions) -> None:
        super().__init__(labels, options)
        modes = tuple(range(len(labels.dims)))
        named = is_named_start(options.init)
        self.init = options.init if named else "given"
        self.given = None if named else self.given_factors(options.init, modes, [options.rank] * len(modes))
        self.starts = options.starts or (
            _affordable_starts(labels.shape, options.rank) if named and options.method == "auto" else 1
        )
        chosen = options.nonnegative
        self.nonnegative = frozenset(modes if chosen is True else labels.modes(chosen or (), "nonnegative"))
        self.penalised = options.ridge > 0
        if self.given and any(np.any(self.given[mode].real < 0) for mode in self.nonnegative):
            raise InputError("init has negative entries in a factor that is to be non-negative")

    def starting_at(self, solution: Solution) -> Problem:
        start = {"init": [part.array for part in solution.parts[1:]], "starts": 1}
        return CpProblem(self.labels, self.options.model_copy(update=start))

    @property
    def components(self) -> int:
        return self.options.rank

    def can_shorten(self, length: int) -> bool:
        return self.may_shorten and self.given is None and self.longest not in self.nonnegative

    def routes(self, source: Source) -> Iterator[Route]:
        if self.nonnegative:
            require_real(source)
        return long_mode_routes(self, source, self._routes)

    def _routes(self, source: Source) -> Iterator[Route]:
        options, modes = self.options, tuple(range(source.order))
        components = self.starts * options.rank
        numbers = components * (sum(source.shape) + source.order * options.rank)
        held = PassSpec(held=_FACTOR_COPIES * 8 * numbers)
        narrow = compression.narrow(source, dict.fromkeys(modes, options.rank))
        if options.method == "auto" and compression.is_cheap(source, narrow):
            spec = PassSpec.join([compression.spec(source.order, narrow), held])
            yield Route("compressed-als", partial(list, [spec]), 3, partial(self._compressed, source))
        for windows in window_choices(modes, partial(cells, source.shape)):
            specs = [PassSpec.join([window_spec(components, window), held]) for window in windows]
            passes = len(windows) * min(options.sweeps, 20)
            yield Route("als", partial(list, specs), passes, partial(self._sweeps, source, windows))

    def constraints(self, source: Source) -> Constraints:
        restraint = _RESTRAINT if self.options.method == "auto" and not self.penalised else 0.0
        return Constraints(self.nonnegative, self.options.ridge, restraint, source)

    def first_starts(self, source: Source, rng: np.random.Generator) -> Starts:
        shapes = [(self.starts, self.options.rank, size) for size in source.shape]
        starts = random_starts(rng, shapes, source.dtype, self.constraints(source))
        for start, factor in zip(starts, in_type_of(source, self.given or []), strict=False):
            start[0] = unit_rows([factor.T])[1][0]
        return starts

    def _compressed(self, source: Source) -> Solution:
        rng = np.random.default_rng(self.options.seed)
        ranks = dict.fromkeys(range(source.order), self.options.rank)
        starts = self.first_starts(source, rng)
        first = None
        if self.given is None:
            sketch = Compression.sketch(source, compression.narrow(source, ranks), rng)
            first = Compression.take(source, sketch.first_bases(ranks, rng))
            bases = starting_bases(source, ranks, first, self.options)
            if bases is not first.bases:
                has_room = compression.wide(source, ranks) == compression.ample(source, ranks)
                first = Compression.take(source, bases) if has_room else None
                starts = starts if has_room else self._searched_starts(source, bases, starts, rng)
            elif first.core.shape != sketch.core.shape:
                # Without a clean gap these bases are rough, and a poor start may win in them.
                bases = {m: leading_subspace(first.matrix(m), first.core.shape[m], rng)[0] for m in ranks}
                first = Compression.take(source, bases)
        rounds = cp_rounds(starts, first, self.init, self.constraints(source), rng, self.options.tol)
        return self.canonical(source, first_converged(rounds, self.options.rounds))

    def _best_within(
        self, source: Source, bases: Factors, tensor: np.ndarray, starts: Starts, rng: np.random.Generator
    ) -> Starts:
        """The best start in these bases, whose core is `tensor`."""
        outside = max(source.energy - squared_norm(tensor), 0.0)
        core = Core(source, tensor, dict(bases), outside, self.constraints(source), self.options.tol / 4)
        fit = search(core, opening_starts(starts, core, self.init), rng)
        return core.full([factor[:1] for factor in fit.factors])

    def _searched_starts(
        self, source: Source, bases: Factors, starts: Starts, rng: np.random.Generator
    ) -> Starts:
        """The best start in the bases. Where memory cuts their core down, the others go on beside it."""
        wanted = {mode: basis.shape[1] for mode, basis in bases.items()}
        least = {mode: min(width, self.options.rank) for mode, width in wanted.items()}
        widths = compression.shrunk(source, wanted, least, partial(_core_fits, source))
        bases = {mode: bases[mode][:, :width] for mode, width in widths.items()}
        if _core_fits(source, widths):
            best = self._best_within(source, bases, double(project_source(source, bases)), starts, rng)
            if widths == wanted:
                return best
            bases = {mode: factor[0].T for mode, factor in enumerate(best)}
        return self.constraints(source).sized(led_by(starts, bases, self.nonnegative), source.energy)

    def _sweeps(self, source: Source, windows: list[Modes]) -> Solution:
        options = self.options
        constraints = self.constraints(source)
        rng = np.random.default_rng(options.seed)
        span = 2
        starts = self.first_starts(source, rng)
        if options.method == "auto" and self.given is None:
            ranks = {mode: min(options.rank, size) for mode, size in enumerate(source.shape)}
            has_room = _core_fits(source, compression.narrow(source, ranks))
            sketch = SketchedSweeps.if_room(source, ranks, rng) if has_room else None
            span = 1 if sketch and sketch.finds_clean_gaps() else span
            bases = starting_bases(source, ranks, sketch, options)
            if sketch and bases is sketch.bases:
                starts = self._best_within(source, bases, sketch.core, starts, rng)
            else:
                starts = self._searched_starts(source, bases, starts, rng)
        else:
            if self.init == "svd" and source.is_small:
                starts = Core(source, source.dense(), {}, 0, constraints, 0).with_singular_start(starts)
            if self.nonnegative or self.penalised:
                starts = constraints.sized(starts, source.energy)
        return self.canonical(source, cp_sweeps(starts, windows, constraints, span, options))

    def canonical(self, source: Source, result: CpFit, start: int = 0) -> Solution:
        """Unit columns in falling order of weight, with signs fixed."""
        fitted = [factor[start] for factor in result.factors]
        unbounded = others(source.order, self.nonnegative)
        signed = sorted(unbounded, key=lambda mode: (-self.labels.shape[mode], mode))
        weights, factors = cp_form(np.ones(len(fitted[0])), [factor.T for factor in fitted], signed)
        return Solution(
            cp_parts(weights, factors),
            result.errors,
            "converged" if result.converged else "max_iter",
            exact=not self.penalised and result.uncertainty <= _TRUSTED_UNCERTAINTY * abs(result.errors[-1]),
            warnings=degeneracy([factor.T[None] for factor in factors]),
        )


METHOD = Method(CpProblem)
