"""The result of `fit_embedding`: its predictions, and its indices' order, clusters and neighbours.

Two indices are as far apart as the slices that the model predicts for them, in units of each channel's scale.
The methods that compare indices import scikit-learn when they are first called.
"""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from tnd.budget import thread_resources
from tnd.engine.tensors.residuals import Residuals
from tnd.errors import InputError
from tnd.kernels.boxes import Modes
from tnd.labels.lookup import is_one_label, locate
from tnd.labels.observations import is_table, observe_like
from tnd.models.embedding import cells as listed_cells
from tnd.models.embedding.network import EmbeddingNetwork
from tnd.options.embedding import GroupOptions, LabelOptions
from tnd.options.tables import OpenDataOptions
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.cells.observed import is_sparse

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CELLS = 2**40
#: The first bounds the memory of a search's result, and the second its time without a tree.
_MOST_NEIGHBOURS = 10**8
_MOST_PAIRS = 10**11


class EmbeddingModel(EmbeddingNetwork):
    """A cell ≈ mean + scale · network(its indices' vectors, combined)."""

    @property
    def embeddings(self) -> dict[str, xr.DataArray]:
        """For each dim but the channel: (dim, component). An index with no observed cell has NaN."""
        return {self.dims[mode]: self._labelled(number) for number, mode in enumerate(self.modes)}

    @property
    def unobserved(self) -> dict[str, pd.Index]:
        """For each dim, the labels that had no observed cell. Their predictions are NaN."""
        return {dim: self.labels.index(mode)[~self.is_observed(mode)] for mode, dim in enumerate(self.dims)}

    def predict(self, cells: Any, **options: Any) -> xr.DataArray:
        """The values of some cells, along `cell` and any channel. An unknown label is an error.

        `cells` is a frame or a mapping with each dim's labels, or an array with a column for each dim but
        the channel. A dim without labels is indexed by position. Naming the channel too picks one a cell.
        Text is read as in a long table, with the options `date_format` and `decimal`.
        """
        return listed_cells.predict(self, cells, LabelOptions.parse(options))

    def _modelled(self, like: Any = None) -> Any:
        # Even one slice of a dask array with millions of chunks would exhaust the memory.
        if (cells := math.prod(self.shape)) > _MOST_CELLS:
            raise InputError(f"the tensor has {cells:.3g} cells, and a lazy one at most 2^40; use predict")
        return super()._modelled(like)

    def measure(self, x: Any, along: Modes = ()) -> Residuals:
        """The size of the residual on the observed cells of a tensor or of a long table."""
        if is_table(x) or (isinstance(x, xr.DataArray) and x.chunks and is_sparse(OpenArray.of(x).data)):
            cells = observe_like(x, OpenDataOptions.parse({}), self.labels, self.channel_mode)
            return listed_cells.measure(self, cells, along)
        return super().measure(x, along)

    @cached_property
    def _points(self) -> dict[int, np.ndarray]:
        return {}

    def embedded_mode(self, dim: str | int) -> int:
        (mode,) = self.labels.modes([dim], "dim")
        if mode == self.channel_mode:
            raise InputError(f"{self.channel!r} is the channel, whose indices have no vectors")
        return mode

    def points(self, mode: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions of a mode's observed indices, and a point for each."""
        from tnd.kernels.profiles import profiles

        known = [np.flatnonzero(self.is_observed(each)) for each in self.modes]
        at = self.modes.index(mode)
        if mode not in self._points:
            vectors = self.tables[at][known[at]]
            self._points[mode] = profiles(self.standard_values, known, at, vectors, len(self.scaling[0]))
        return known[at], self._points[mode]

    def ordering(self, dim: str | int) -> np.ndarray:
        """The positions along `dim` in an order that puts alike indices side by side, for use with `isel`.

        The data cannot tell an order from its reverse. Indices with no observed cell come last.
        """
        from tnd.kernels.arrangement import ordering

        known, points = self.points(mode := self.embedded_mode(dim))
        return np.concatenate([known[ordering(points)], np.flatnonzero(~self.is_observed(mode))])

    def clusters(self, dim: str | int, count: int, seed: int = 0) -> xr.DataArray:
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

    def neighbours(self, dim: str | int, count: int = 10, of: Any = None) -> xr.Dataset:
        """The `label`, `position` and `distance` of each observed index's nearest others, nearest first.

        `of` is a label or a list of them, to search only for those.
        """
        from tnd.kernels.arrangement import MOST_FOR_A_TREE, nearest

        count = GroupOptions.parse({"count": count}).count
        mode = self.embedded_mode(dim)
        name = self.dims[mode]
        index = self.labels.index(mode)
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
        dims = (name, self.labels.free_name("neighbour"))
        positions = known[found]
        arrays = {"label": index.to_numpy()[positions], "position": positions, "distance": distances}
        variables = {self.labels.free_name(key): (dims, values) for key, values in arrays.items()}
        result = xr.Dataset(variables, {name: index[asked].to_flat_index()})
        return result.isel({name: 0}) if of is not None and is_one_label(index, of) else result

    def plot(self, data: Any = None, layout: str = "diffusion") -> "Figure":
        """Each dim's vectors in two dimensions, and the modelled tensor before and after reordering.

        `layout` is "diffusion" or "tsne". With `data`, its observed cells are shown in both orders too.
        """
        return self.sheet(data=data, layout=layout).figure()

    def summary(self) -> dict[str, Any]:
        unobserved = {self.dims[mask.modes[0]]: int((~mask.array).sum()) for mask in self._masks()}
        own = {"channel": self.channel, "combine": self.combine, "hidden": list(self.hidden)}
        figures = [*super().summary().items()]
        at = [name for name, _ in figures].index("rank") + 1
        figures[at:at] = [*own.items(), ("unobserved_indices", unobserved or None)]
        return {name: value for name, value in figures if value is not None}
