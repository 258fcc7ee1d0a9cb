"""The result of `tt`. Its parts are the cores, each as (size, left rank, right rank)."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from tnd.engine.residuals import Expand
from tnd.kernels.boxes import Modes
from tnd.kernels.train import expand
from tnd.models.decomposition import Decomposition


def _expand(*cores: np.ndarray) -> np.ndarray:
    return expand([core.swapaxes(0, 1) for core in cores])


class TtModel(Decomposition):
    """x[i, j, …] ≈ the matrix product of `cores[0][:, i]`, `cores[1][:, j]`, …"""

    kind = "tt"
    scale_part = -1

    @classmethod
    def expander(cls, modes: Sequence[Modes]) -> Expand:
        return _expand

    def _part_names(self) -> list[tuple[str, Sequence[str]]]:
        bonds = [self.labels.free_name(f"bond_{number}") for number in range(len(self.dims) + 1)]
        return [(f"core_{dim}", [bonds[mode], dim, bonds[mode + 1]]) for mode, dim in enumerate(self.dims)]

    @property
    def rank(self) -> tuple[int, ...]:
        """The ranks between neighbouring dims."""
        return tuple(part.array.shape[2] for part in self.parts[:-1])

    @property
    def cores(self) -> list[xr.DataArray]:
        """Each is (bond_k, dim, bond_k+1); the outer bonds have size 1. All but the last are orthonormal."""
        return [self._labelled(number) for number in range(len(self.parts))]
