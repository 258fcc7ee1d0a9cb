"""The result of `cp`. Its parts are the weights and then the factors."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import xarray as xr

from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Modes
from tnd.kernels.cp import expand
from tnd.kernels.preparation import Expand
from tnd.models.decompositions.base import Decomposition


class CpModel(Decomposition):
    """x ≈ Σ weight · the outer product of each dim's factor column, over `component`."""

    kind = "cp"
    has_weights = True

    @classmethod
    def expander(cls, modes: Sequence[Modes]) -> Expand:
        return expand

    def _part_names(self) -> list[tuple[str, Sequence[str]]]:
        component = self.labels.free_name("component")
        return [("weights", [component]), *((f"factor_{dim}", [dim, component]) for dim in self.dims)]

    @property
    def rank(self) -> int:
        return len(self.parts[0].array)

    @property
    def weights(self) -> xr.DataArray:
        """Real, not negative, and falling."""
        return self._labelled(0)

    @property
    def factors(self) -> dict[str, xr.DataArray]:
        """For each dim: (dim, component), with unit columns."""
        return {dim: self._labelled(number) for number, dim in enumerate(self.dims, 1)}

    def truncate(self, rank: Any = None, *, max_error: float | None = None) -> NoReturn:
        """Always an error: CP's components are not orthogonal, so the leading ones are not the best fit."""
        raise InputError("the best lower-rank fit is no part of this cp model; fit that rank instead")


def cp_parts(weights: np.ndarray, factors: Sequence[np.ndarray]) -> list[Aligned]:
    return [Aligned(weights), *(Aligned(factor, (mode,)) for mode, factor in enumerate(factors))]
