"""The result of `tucker`. Its parts are the core, whole dims first, and then the factors."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import xarray as xr

from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Modes, others
from tnd.kernels.canonical import tucker_form
from tnd.kernels.linalg import double, squared_norm
from tnd.kernels.preparation import Expand
from tnd.kernels.tucker import Factors, expand, from_front, project, singular_bases, to_front, trimmed_bases
from tnd.labels.tensor import Labels
from tnd.models.decompositions.base import Truncatable


def _expand(whole: Modes, compressed: Modes, core: np.ndarray, *factors: np.ndarray) -> np.ndarray:
    return expand(from_front(core, whole), dict(zip(compressed, factors, strict=True)))


class TuckerModel(Truncatable):
    """x ≈ the core, multiplied along each compressed dim by that dim's orthonormal factor."""

    kind = "tucker"

    @classmethod
    def expander(cls, modes: Sequence[Modes]) -> Expand:
        return partial(_expand, modes[0], tuple(mode for (mode,) in modes[1:]))

    def _compressed_dims(self) -> list[str]:
        return [self.dims[part.modes[0]] for part in self.parts[1:]]

    def _part_names(self) -> list[tuple[str, Sequence[str]]]:
        inner = {dim: self.labels.free_name(f"{dim}_component") for dim in self._compressed_dims()}
        core = [inner.get(dim, dim) for dim in self.dims]
        return [("core", core), *((f"factor_{dim}", [dim, name]) for dim, name in inner.items())]

    @property
    def rank(self) -> tuple[int, ...]:
        """The core's shape; a dim that was left whole has its own size."""
        ranks = {part.modes[0]: part.array.shape[1] for part in self.parts[1:]}
        return tuple(ranks.get(mode, size) for mode, size in enumerate(self.shape))

    @property
    def core(self) -> xr.DataArray:
        """A compressed dim `time` appears as `time_component`; whole dims keep their labels."""
        return self._labelled(0)

    @property
    def factors(self) -> dict[str, xr.DataArray]:
        """For each compressed dim: (dim, dim_component)."""
        return {dim: self._labelled(number) for number, dim in enumerate(self._compressed_dims(), 1)}

    def _truncated(self, rank: Any, allowed: float) -> tuple[list[Aligned], float]:
        if self.info.options.get("nonnegative"):
            raise InputError(
                "truncating would make a non-negative model's factors negative; fit that rank instead"
            )
        core = double(from_front(np.asarray(self.parts[0].array), self.parts[0].modes)) / self._norm
        factors = {part.modes[0]: part.array for part in self.parts[1:]}
        if rank is None:
            small = trimmed_bases(core, list(factors), allowed)
        else:
            named = self.info.options.get("dims")  # a tuple follows these, as it did for the fit
            modes = self.labels.modes(named, "dims") if named else factors
            limits = {mode: core.shape[mode] for mode in modes}
            if isinstance(rank, tuple) and len(rank) == core.ndim > len(factors):  # as `self.rank` has it
                rank = tuple(rank[mode] for mode in limits)
            ranks = tucker_ranks(self.labels, rank, limits, "the model's rank for")
            small = singular_bases(core, limits | ranks)
        kept = project(core, small)
        lost = squared_norm(core - expand(kept, small))
        longest = self.shape.index(max(self.shape))
        bases = {mode: factors[mode] @ small[mode] for mode in factors}
        return tucker_parts(*tucker_form(kept * self._norm, bases, longest, rotate=True)), lost

    def _tensorly_size(self) -> int:
        return super()._tensorly_size() + sum(self.shape[mode] ** 2 for mode in self.parts[0].modes)

    def _tensorly_form(self, tl: ModuleType, *arrays: np.ndarray) -> Any:
        """A dim that was left whole gets the identity as its factor."""
        core, *factors = arrays
        whole = self.parts[0].modes
        for mode in whole:
            factors.insert(mode, np.eye(self.shape[mode], dtype=self.dtype))
        return tl.tucker_tensor.TuckerTensor((tl.tensor(from_front(core, whole)), [*map(tl.tensor, factors)]))


def tucker_parts(core: np.ndarray, factors: Factors) -> list[Aligned]:
    whole = others(core.ndim, factors)
    parts = [Aligned(factors[mode], (mode,)) for mode in sorted(factors)]
    return [Aligned(to_front(core, whole), whole), *parts]


def tucker_ranks(
    labels: Labels, rank: Any, limits: Mapping[int, int], limit: str = "the size of"
) -> dict[int, int]:
    """Each mode's rank. An int is clipped to the limits, and a tuple or a mapping is checked against them."""
    if isinstance(rank, int):
        return {mode: min(rank, most) for mode, most in limits.items()}
    if isinstance(rank, dict):
        ranks = dict(zip(labels.modes(list(rank), "rank"), rank.values(), strict=True))
    elif len(rank) == len(limits):
        ranks = dict(zip(limits, rank, strict=True))
    else:
        raise InputError(f"rank has {len(rank)} values, but there are {len(limits)} dims to compress")
    for mode, value in ranks.items():
        if mode not in limits:
            raise InputError(f"dim {labels.dims[mode]!r} was left whole, so it has no rank")
        if value > limits[mode]:
            raise InputError(
                f"rank {value} is more than {limit} dim {labels.dims[mode]!r}, which is {limits[mode]}"
            )
    return ranks
