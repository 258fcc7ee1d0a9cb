"""The result of `svd`. Its parts are s, u and vh."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Modes
from tnd.kernels.linalg import rank_within
from tnd.kernels.preparation import Expand
from tnd.models.decompositions.base import Truncatable


def _expand(modes: Modes, s: np.ndarray, u: np.ndarray, vh: np.ndarray) -> np.ndarray:
    product = (u.reshape(-1, len(s)) * s) @ vh.reshape(-1, len(s)).T
    return product.reshape(*u.shape[:-1], *vh.shape[:-1]).transpose(np.argsort(modes))


class SvdModel(Truncatable):
    """x ≈ mean + Σ u·s·vh over `component`, with `s` falling."""

    kind = "svd"
    has_weights = True

    @classmethod
    def expander(cls, modes: Sequence[Modes]) -> Expand:
        return partial(_expand, modes[1] + modes[2])

    def _part_names(self) -> list[tuple[str, Sequence[str]]]:
        component = self.labels.free_name("component")
        rows, columns = ([self.dims[mode] for mode in part.modes] for part in self.parts[1:])
        return [("s", [component]), ("u", [*rows, component]), ("vh", [component, *columns])]

    @property
    def rank(self) -> int:
        return len(self.parts[0].array)

    @property
    def s(self) -> xr.DataArray:
        """The singular values."""
        return self._labelled(0)

    @property
    def u(self) -> xr.DataArray:
        """The left singular vectors: (*row dims, component)."""
        return self._labelled(1)

    @property
    def vh(self) -> xr.DataArray:
        """The conjugated right singular vectors, which are the patterns or EOFs: (component, *other dims)."""
        return self._labelled(2)

    @property
    def scores(self) -> xr.DataArray:
        """u·s: the principal components."""
        return (self.u * self.s).rename("scores")

    @property
    def explained_variance_ratio(self) -> xr.DataArray:
        """Each component's share of the data's squared norm; after centring, that is of its variance."""
        shares = (self.s.astype(np.float64) / self._norm) ** 2
        if self.was_filled and self.info.relative_error is None:
            shares = shares * np.nan  # truncated since, so only the data can tell
        elif self.was_filled:
            # The values are those of the completed matrix, and the norm that of the observed cells.
            shares = shares / (float(shares.sum()) or 1) * (1 - (self.info.relative_error or 0) ** 2)
        return shares.rename("explained_variance_ratio")

    def _sample_modes(self) -> Modes:
        return self.parts[1].modes

    def _truncated(self, rank: Any, allowed: float) -> tuple[list[Aligned], float]:
        shares = (self.parts[0].array.astype(np.float64) / self._norm) ** 2
        rank = rank or rank_within(shares, allowed)
        if not isinstance(rank, int) or rank > self.rank:
            raise InputError(f"rank must be one number, and at most the model's {self.rank}")
        parts = [Aligned(part.array[..., :rank], part.modes) for part in self.parts]
        return parts, float(shares[rank:].sum())

    def _csv_arrays(self) -> dict[str, xr.DataArray]:
        derived = {"scores": self.scores, "explained_variance_ratio": self.explained_variance_ratio}
        return super()._csv_arrays() | derived

    def summary(self) -> dict[str, Any]:
        shares = self.explained_variance_ratio.values.tolist()
        values = self.s.values.tolist()
        return super().summary() | {"singular_values": values, "explained_variance_ratio": shares}
