"""What a decomposition supplies: its ranks checked against the labels, and routes to a solution."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tnd.engine.passes import PassSpec
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Modes, others
from tnd.kernels.linalg import eps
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
    #: What a penalty adds to the squared error.
    penalty: float = 0.0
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


def is_named_start(init: Any) -> bool:
    return isinstance(init, str) and init in ("svd", "random")


class Problem(ABC):
    model_type: ClassVar[type[Decomposition]]
    penalised = False
    may_shorten = True

    def __init__(self, labels: Labels, options: DecompositionOptions) -> None:
        self.labels, self.options = labels, options
        self.max_error: float | None = getattr(options, "max_error", None)
        init = getattr(options, "init", None)
        #: Whether the fit may be done again from another start: not where the user has set its course.
        self.may_restart = options.max_iter is None and (init is None or is_named_start(init))
        #: Signs are fixed by the other dims, because this one's factor may be too long to look at.
        self.longest = labels.shape.index(max(labels.shape))

    def centred(self) -> tuple[str | int, ...]:
        return self.options.center or ()

    def factor_modes(self) -> list[Modes]:
        """The modes that each factor runs along."""
        return [(mode,) for mode in range(len(self.labels.dims))]

    def fibre_modes(self) -> Modes:
        """The modes that locate a fibre along the samples. A whole fibre may be missing, as on land."""
        return others(len(self.labels.dims), [self.labels.sample_mode])

    def with_rank(self, rank: Any) -> "Problem":
        """The same problem at this rank, also where this one is by error."""
        return type(self)(self.labels, self.options.model_copy(update={"rank": rank, "max_error": None}))

    def lower_ranks(self) -> Iterator["Problem"]:
        """The same problem at rank 1, and at ranks that grow from there to below its own."""
        given, cap = vars(self.options)["rank"], 1
        ranks = list(given.values()) if isinstance(given, dict) else np.atleast_1d(given).tolist()
        while cap < max(ranks):
            capped = tuple(min(rank, cap) for rank in ranks)
            yield self.with_rank(
                dict(zip(given, capped, strict=True))
                if isinstance(given, dict)
                else capped
                if isinstance(given, tuple)
                else cap
            )
            cap = next_rank(cap)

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


def next_rank(rank: int) -> int:
    return math.ceil(1.3 * rank)


def choose_route(problem: Problem, source: Source, besides: Sequence[PassSpec]) -> Route:
    """The first route that fits, with the data kept if there is room; failing that, the most frugal."""
    for route in problem.routes(source):
        source.keep_if_room(lambda route=route: [*route.specs(), *besides])  # type: ignore[misc]
        if all(map(source.fits, route.specs())):
            break
    return route


def require_real(source: Source) -> None:
    if source.dtype.kind == "c":
        raise InputError("nonnegative needs real data, and this is complex")


def in_type_of(source: Source, factors: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Double-precision copies of a given start."""
    if source.dtype.kind != "c" and any(np.iscomplexobj(factor) for factor in factors):
        raise InputError("init is complex, but the data is real")
    return [factor.astype(np.promote_types(source.dtype, np.float64)) for factor in factors]
