"""The result of `tucker`. Its parts are the core, whole dims first, and then the factors."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from tnd.engine.residuals import Expand
from tnd.kernels.boxes import Modes
from tnd.kernels.tucker import expand, from_front
from tnd.models.decomposition import Decomposition


def _expand(whole: Modes, compressed: Modes, core: np.ndarray, *factors: np.ndarray) -> np.ndarray:
    return expand(from_front(core, whole), dict(zip(compressed, factors, strict=True)))


class TuckerModel(Decomposition):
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
