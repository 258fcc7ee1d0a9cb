"""The result of `tt`. Its parts are the cores, each as (size, left rank, right rank)."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import xarray as xr

from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Modes, cells
from tnd.kernels.canonical import train_form
from tnd.kernels.linalg import double
from tnd.kernels.preparation import Expand
from tnd.kernels.train import expand, rounded
from tnd.labels.tensor import Labels
from tnd.models.decompositions.base import Truncatable


def _expand(*cores: np.ndarray) -> np.ndarray:
    return expand([core.swapaxes(0, 1) for core in cores])


class TtModel(Truncatable):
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

    def _has_scores(self, number: int) -> bool:
        return True

    def _allowed_loss(self, error: float, bound: float) -> float:
        # What a train drops is not quite orthogonal to its residual, so only the triangle inequality is safe.
        return max(bound - error, 0) ** 2

    def _truncated(self, rank: Any, allowed: float) -> tuple[list[Aligned], float]:
        ranks = None if rank is None else train_ranks(self.labels, rank, self.rank)
        cores = [double(np.asarray(part.array)).swapaxes(0, 1) for part in self.parts]
        cores, lost = rounded([*cores[:-1], cores[-1] / self._norm], ranks, allowed)
        cores[-1] = cores[-1] * self._norm
        return train_parts(train_form(cores, self.shape.index(max(self.shape)))), lost

    def _csv_arrays(self) -> dict[str, xr.DataArray]:
        arrays = super()._csv_arrays()
        return {name: each.transpose(*self.dims, ..., missing_dims="ignore") for name, each in arrays.items()}

    def _tensorly_form(self, tl: ModuleType, *arrays: np.ndarray) -> Any:
        return tl.tt_tensor.TTTensor([tl.tensor(core.swapaxes(0, 1)) for core in arrays])


def train_parts(cores: list[np.ndarray]) -> list[Aligned]:
    return [Aligned(core.swapaxes(0, 1), (mode,)) for mode, core in enumerate(cores)]


def train_ranks(labels: Labels, rank: Any, limits: Sequence[int] | None = None) -> list[int]:
    """Each bond's rank. An int is clipped to what the bond allows, and a tuple is checked against it."""
    shape, dims = labels.shape, labels.dims
    if isinstance(rank, tuple) and len(rank) == len(shape) + 1 and rank[0] == rank[-1] == 1:
        rank = rank[1:-1]
    if not isinstance(rank, int) and (isinstance(rank, dict) or len(rank) != len(shape) - 1):
        raise InputError(f"rank must be one number, or one for each of the {len(shape) - 1} bonds")
    ranks = [1]
    for bond in range(len(shape) - 1):
        limit = limits[bond] if limits else cells(shape, range(bond + 1, len(shape)))
        most = min(ranks[-1] * shape[bond], limit)
        if isinstance(rank, tuple) and rank[bond] > most:
            raise InputError(
                f"rank {rank[bond]} between {dims[bond]!r} (size {shape[bond]}) and {dims[bond + 1]!r} "
                f"(size {shape[bond + 1]}) is more than the {most} that this bond allows"
            )
        ranks.append(rank[bond] if isinstance(rank, tuple) else min(rank, most))
    return ranks[1:]
