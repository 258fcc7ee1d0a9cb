"""What an embedding says of a dim's indices: their order, their groups and their neighbours.

Two indices are as far apart as the slices that the model predicts for them, in units of each channel's scale.
"""

from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from tnd.budget import thread_resources
from tnd.errors import InputError
from tnd.labels.lookup import index_of, is_one_label, locate
from tnd.options.embedding import GroupOptions

_MOST_NEIGHBOURS, _MOST_PAIRS = 10**8, 10**11


class Structure:
    """Methods of `EmbeddingModel`. Each imports scikit-learn when it is first called."""

    @cached_property
    def _points(self) -> dict[int, np.ndarray]:
        return {}

    def embedded_mode(self: Any, dim: str | int) -> int:
        (mode,) = self.labels.modes([dim], "dim")
        if mode == self.channel_mode:
            raise InputError(f"{self.channel!r} is the channel, whose indices have no vectors")
        return mode

    def points(self: Any, mode: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions of a mode's observed indices, and a point for each."""
        from tnd.kernels.profiles import profiles

        known, at = [np.flatnonzero(self.is_observed(each)) for each in self.modes], self.modes.index(mode)
        if mode not in self._points:
            vectors, channels = self.tables[at][known[at]], len(self.scaling[0])

            def predict(cells: np.ndarray) -> np.ndarray:
                return np.nan_to_num(self.standard_values(cells), copy=False)

            self._points[mode] = profiles(predict, known, at, vectors, channels)
        return known[at], self._points[mode]

    def ordering(self: Any, dim: str | int) -> np.ndarray:
        """The positions along `dim` in an order that puts alike indices side by side, for use with `isel`.

        The data cannot tell an order from its reverse. Indices with no observed cell come last.
        """
        from tnd.kernels.arrangement import ordering

        known, points = self.points(mode := self.embedded_mode(dim))
        return np.concatenate([known[ordering(points)], np.flatnonzero(~self.is_observed(mode))])

    def clusters(self: Any, dim: str | int, count: int, seed: int = 0) -> xr.DataArray:
        """A number below `count` for each index of `dim`, and -1 for one with no observed cell."""
        from tnd.kernels.arrangement import clusters

        options = GroupOptions.parse({"count": count, "seed": seed})
        known, points = self.points(mode := self.embedded_mode(dim))
        if options.count > len(known):
            raise InputError(
                f"{self.dims[mode]!r} has {len(known)} observed indices, too few for {count} clusters"
            )
        groups = np.full(self.shape[mode], -1)
        groups[known] = clusters(points, options.count, options.seed)
        return self.labels.put_on(xr.Variable(self.dims[mode], groups), "cluster")

    def neighbours(self: Any, dim: str | int, count: int = 10, of: Any = None) -> xr.Dataset:
        """The `label`, `position` and `distance` of each observed index's nearest others, nearest first.

        `of` is a label or a list of them, to search only for those.
        """
        from tnd.kernels.arrangement import MOST_FOR_A_TREE, nearest

        count, mode = GroupOptions.parse({"count": count}).count, self.embedded_mode(dim)
        name, index = self.dims[mode], index_of(self.labels, mode)
        known, points = self.points(mode)
        asked = known if of is None else locate(index, of, name)
        for position in asked[~self.is_observed(mode)[asked]][:1]:
            raise InputError(f"{name} = {index[position]} has no observed cell, and so no neighbours")
        if count >= len(known):
            raise InputError(f"{name!r} has {len(known)} observed indices, too few for {count} neighbours")
        if not 0 < count * len(asked) <= _MOST_NEIGHBOURS:
            raise InputError(
                f"ask for 1 to 10^8 neighbours in all, not {count} each of {len(asked):,} labels"
            )
        if self.rank > MOST_FOR_A_TREE and len(asked) * len(known) > _MOST_PAIRS:
            raise InputError(
                f"above rank {MOST_FOR_A_TREE} every pair is compared, and at most 10^11; ask for up to "
                f"{_MOST_PAIRS // len(known):,} labels at a time with of, or fit a lower rank"
            )
        distances, found = nearest(points, np.searchsorted(known, asked), count, thread_resources().threads)
        dims, positions = (name, self.labels.free_name("neighbour")), known[found]
        arrays = {"label": index.to_numpy()[positions], "position": positions, "distance": distances}
        variables = {self.labels.free_name(key): (dims, values) for key, values in arrays.items()}
        result = xr.Dataset(variables, {name: index[asked].to_flat_index()})
        return result.isel({name: 0}) if of is not None and is_one_label(index, of) else result
