"""What a decomposition supplies: its ranks checked against the labels, and routes to a solution."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from tnd.engine.passes import PassSpec
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Modes, cells
from tnd.kernels.linalg import eps
from tnd.kernels.preparation import Adjustment
from tnd.labels.tensor import Labels
from tnd.models.decompositions.base import Decomposition
from tnd.options.decomposition import DecompositionOptions


@dataclass(frozen=True)
class Solution:
    #: In the order of the model's type, and in the source's units.
    parts: list[Aligned]
    #: The squared error after each iteration; the last is that of `parts`.
    errors: list[float]
    stop_reason: str
    #: Whether the last error is known to rounding; if not, it is measured.
    exact: bool = True
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Route:
    """One way to solve a problem."""

    name: str
    #: Its largest passes. They can depend on whether the data is kept, so they are asked for anew.
    specs: Callable[[], Sequence[PassSpec]]
    #: The reads to expect when the data is streamed.
    passes: int
    solve: Callable[[], Solution]


@dataclass(frozen=True)
class Solved:
    """A solution, with what it takes to make a model of it."""

    #: The view that was solved, and that of the observed cells after the same preprocessing.
    source: Source
    observed: Source
    route: str
    solution: Solution
    preprocessing: Sequence[Adjustment] = ()
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def observed_cells(self) -> int:
        return self.source.size - self.details.get("missing_cells", 0)


def is_named_start(init: Any) -> bool:
    return isinstance(init, str) and init in ("svd", "random")


class Problem(ABC):
    model_type: ClassVar[type[Decomposition]]
    may_shorten = True

    def __init__(self, labels: Labels, options: DecompositionOptions) -> None:
        self.labels, self.options = labels, options
        self.max_error: float | None = getattr(options, "max_error", None)
        times = () if labels.time_mode is None else (labels.time_mode,)
        #: What is missing all along these modes is no part of the tensor, as land is none of the sea.
        self.land = times if options.land is True else labels.modes(options.land or (), "land")
        #: Signs are fixed by the other dims, because this one's factor may be too long to look at.
        self.longest = labels.shape.index(max(labels.shape))

    def centred(self) -> tuple[str | int, ...]:
        return self.options.center or ()

    def factor_modes(self) -> list[Modes]:
        """The modes that each factor runs along."""
        return [(mode,) for mode in range(len(self.labels.dims))]

    @property
    def components(self) -> int:
        """The largest of the model's ranks."""
        return 1

    def unknowns(self) -> int:
        """The number of the model's parameters."""
        return self.components * sum(cells(self.labels.shape, modes) for modes in self.factor_modes())

    def starting_at(self, solution: Solution) -> "Problem":
        """The same problem for slightly changed data, whose solver may go on from the solution."""
        return self

    def with_rank(self, rank: Any) -> "Problem":
        """The same problem at this rank, also where this one is by error."""
        return type(self)(self.labels, self.options.model_copy(update={"rank": rank, "max_error": None}))

    def allows_above(self, rank: int) -> bool:
        return rank**2 < math.prod(self.labels.shape) or rank < max(self.labels.shape)

    @abstractmethod
    def routes(self, source: Source) -> Iterator[Route]:
        """From best to most frugal; the first that fits in memory is taken."""

    def can_shorten(self, length: int) -> bool:
        """Whether the longest mode may be swapped for an orthonormal basis of this many vectors."""
        return self.may_shorten

    def allowed(self, source: Source) -> float:
        """The squared error that `max_error` allows, less room for rounding."""
        assert self.max_error is not None
        share = self.max_error**2
        source.promote_if_close(share * source.energy)
        measuring = min(30 * eps(source.dtype), 0.2 * share)
        storing = min((4 * eps(source.result_dtype)) ** 2, 0.5 * share)
        return (share - measuring - storing) * source.energy

    def given_factors(self, init: Any, modes: Modes, ranks: Sequence[int]) -> list[np.ndarray]:
        """The factors of `init`, which is a model, its path, a list of factors, or a mapping from dims."""
        if isinstance(init, str | os.PathLike):
            init = self.model_type.load(init)
        factors = getattr(init, "factors", init)
        if isinstance(factors, dict):
            factors = dict(zip(self.labels.modes(list(factors), "init"), factors.values(), strict=True))
            factors = [factors[mode] for mode in modes if mode in factors]
        if not isinstance(factors, list | tuple) or len(factors) != len(modes):
            raise InputError(f"init must be a {self.model_type.kind} model, or {len(modes)} factor matrices")
        return [self._given_factor(*each) for each in zip(factors, modes, ranks, strict=True)]

    def _given_factor(self, factor: Any, mode: int, rank: int) -> np.ndarray:
        dim, expected = self.labels.dims[mode], (self.labels.shape[mode], rank)
        if dim in getattr(factor, "dims", ()):
            factor = self.labels.reorder(factor.transpose(dim, ...), dim)
        # A model has NaN where an index was never observed.
        factor = np.asarray(factor.fillna(0) if hasattr(factor, "fillna") else factor)
        if factor.shape != expected or factor.dtype.kind not in "iufc" or not np.isfinite(factor).all():
            raise InputError(
                f"init's factor for {dim!r} must be finite and of shape {expected}, not {factor.shape}"
            )
        return factor


def choose_route(problem: Problem, source: Source, besides: Sequence[PassSpec]) -> Route:
    """The first route that fits, with the data kept if there is room; failing that, the most frugal."""
    for route in problem.routes(source):
        source.keep_if_room(lambda route=route: [*route.specs(), *besides])  # type: ignore[misc]
        if all(map(source.fits, route.specs())):
            break
    return route


def solve(problem: Problem, source: Source, route: Route | None = None) -> Solved:
    route = route or choose_route(problem, source, [])
    return Solved(source, source, route.name, route.solve())


def as_result(problem: Problem, source: Source, solution: Solution) -> list[Aligned]:
    """The solution's parts in the adjusted data's own units and type."""
    arrays = [part.array for part in solution.parts]
    scaled = problem.model_type.scale_part
    arrays[scaled] = source.rescale.undo(arrays[scaled]) if source.energy else 0 * arrays[scaled]
    real = np.finfo(source.result_dtype).dtype
    with np.errstate(over="ignore"):
        arrays = [a.astype(source.result_dtype if a.dtype.kind == "c" else real, copy=False) for a in arrays]
    if isinstance(arrays[scaled], np.ndarray) and not np.isfinite(arrays[scaled]).all():
        raise InputError(
            f"the tensor's norm overflows {source.result_dtype}; scale it down, or use a wider type"
        )
    return [Aligned(array, part.modes) for array, part in zip(arrays, solution.parts, strict=True)]


def require_real(source: Source) -> None:
    if source.dtype.kind == "c":
        raise InputError("nonnegative needs real data, and this is complex")


def in_type_of(source: Source, factors: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Double-precision copies of a given start."""
    if source.dtype.kind != "c" and any(np.iscomplexobj(factor) for factor in factors):
        raise InputError("init is complex, but the data is real")
    return [factor.astype(np.promote_types(source.dtype, np.float64)) for factor in factors]
