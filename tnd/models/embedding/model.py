"""The result of `fit_embedding`. Its parts are each dim's vectors, and then the network's layers."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from tnd.engine.tensors.residuals import Residuals
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels import network
from tnd.kernels.boxes import Aligned, Modes, others
from tnd.kernels.network import Layers
from tnd.kernels.preparation import Adjustment, Expand
from tnd.labels.lookup import index_of
from tnd.labels.observations import Observations, is_table, observe_like
from tnd.models.base import FitInfo
from tnd.models.decompositions.base import Decomposition
from tnd.models.embedding import cells as listed_cells
from tnd.models.embedding.structure import Structure
from tnd.options.embedding import Combine, LabelOptions
from tnd.options.tables import OpenDataOptions
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.cells.observed import is_sparse

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_CELLS = 2**40


class EmbeddingModel(Structure, Decomposition):
    """A cell ≈ mean + scale · network(its indices' vectors, combined)."""

    kind = "embedding"
    combine: Combine = "concat"

    @classmethod
    def assemble(
        cls,
        data: Observations,
        tables: Sequence[np.ndarray],
        trained: tuple[Combine, Layers],
        scaling: tuple[np.ndarray, np.ndarray],
        seen: Mapping[int, np.ndarray],
        info: FitInfo,
    ) -> Self:
        """`scaling` is each channel's mean and scale, and `seen` marks each mode's observed indices."""
        combine, layers = trained
        channel = () if data.channel is None else (data.channel,)
        arrays = [table * seen[mode][:, None] for mode, table in zip(data.modes, tables, strict=True)]
        arrays += [array for layer in layers for array in layer]
        modes = [*((mode,) for mode in data.modes), *[()] * (2 * len(layers) - 2), channel, channel]
        parts = [
            Aligned(array.astype(data.dtype, order="C"), at) for array, at in zip(arrays, modes, strict=True)
        ]
        mean, scale = (Aligned(v.astype(data.dtype).reshape([-1] * len(channel)), channel) for v in scaling)
        masks = [
            Adjustment("observed", Aligned(mask, (mode,))) for mode, mask in seen.items() if not mask.all()
        ]
        model = cls(data.labels, parts, [*masks, Adjustment("mean", mean), Adjustment("scale", scale)], info)
        model.combine = combine
        return model

    @classmethod
    def expander(cls, modes: Sequence[Modes], combine: Combine = "concat") -> Expand:
        order = sum(map(len, modes[:-2]))
        return partial(network.expand, combine, order, modes[-1][0] if modes[-1] else None)

    def _expand(self) -> Expand:
        return self.expander([part.modes for part in self.parts], self.combine)

    def _part_names(self) -> list[tuple[str, Sequence[str]]]:
        component, depth = self.labels.free_name("component"), (len(self.parts) - len(self.modes)) // 2
        names = [(f"embedding_{self.dims[mode]}", [self.dims[mode], component]) for mode in self.modes]
        units = [self.labels.free_name(f"units_{layer}") for layer in range(depth + 1)]
        units[-1] = self.channel or units[-1]
        for layer in range(1, depth + 1):
            names += [
                (f"weights_{layer}", [units[layer], units[layer - 1]]),
                (f"biases_{layer}", [units[layer]]),
            ]
        return [*names]

    @property
    def channel_mode(self) -> int | None:
        return self.parts[-1].modes[0] if self.parts[-1].modes else None

    @property
    def channel(self) -> str | None:
        """The dim along which a cell holds a vector, if there is one."""
        return None if self.channel_mode is None else self.dims[self.channel_mode]

    @property
    def modes(self) -> Modes:
        """Those that have vectors."""
        return others(len(self.dims), self.parts[-1].modes)

    @property
    def rank(self) -> int:
        """The size of each vector."""
        return self.parts[0].array.shape[1]

    @cached_property
    def tables(self) -> list[np.ndarray]:
        return [np.asarray(part.array) for part in self.parts[: len(self.modes)]]

    @cached_property
    def layers(self) -> Layers:
        return network.paired([np.asarray(part.array) for part in self.parts[len(self.modes) :]])

    @property
    def hidden(self) -> tuple[int, ...]:
        return tuple(len(biases) for _, biases in self.layers[:-1])

    @property
    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and scale."""
        mean, scale = (step.values.array.ravel() for step in self.preprocessing if step.kind != "observed")
        return mean, scale

    def is_observed(self, mode: int) -> np.ndarray:
        masks = (mask.array for mask in self._masks() if mask.modes == (mode,))
        return next(masks, np.broadcast_to(True, self.shape[mode]))

    @property
    def embeddings(self) -> dict[str, xr.DataArray]:
        """For each dim but the channel: (dim, component). An index with no observed cell has NaN."""
        return {self.dims[mode]: self._labelled(number) for number, mode in enumerate(self.modes)}

    @property
    def unobserved(self) -> dict[str, pd.Index]:
        """For each dim, the labels that had no observed cell. Their predictions are NaN."""
        return {
            dim: index_of(self.labels, mode)[~self.is_observed(mode)] for mode, dim in enumerate(self.dims)
        }

    def standard_values(self, positions: np.ndarray) -> np.ndarray:
        """(cells, channels) before scale and mean, at positions (cells, `modes`)."""
        values = network.at_cells(self.tables, self.layers, self.combine, positions)
        for mask in self._masks():
            if (mode := mask.modes[0]) == self.channel_mode:
                values[:, ~mask.array] = np.nan
            else:
                values[~mask.array[positions[:, self.modes.index(mode)]]] = np.nan
        return values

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

    def _source(self, data: OpenArray, preprocessing: Sequence[Adjustment]) -> Source:
        source = super()._source(data, preprocessing)
        source.show_missing()
        return source

    def measure(self, x: Any, along: Modes = ()) -> Residuals:
        """The size of the residual on the observed cells of a tensor or of a long table."""
        if is_table(x) or (isinstance(x, xr.DataArray) and x.chunks and is_sparse(OpenArray.of(x).data)):
            cells = observe_like(x, OpenDataOptions.parse({}), self.labels, self.channel_mode)
            return listed_cells.measure(self, cells, along)
        return super().measure(x, along)

    def transform(self, x: Any, dim: Any = None) -> xr.DataArray:
        raise InputError(
            "an embedding has vectors only for the labels that it was fitted to; fit all together"
        )

    def to_tensorly(self, preprocessed: bool = False) -> Any:
        raise InputError("TensorLy has no type for an embedding; use its embeddings, or reconstruct")

    def plot(self, data: Any = None, layout: str = "diffusion") -> "Figure":  # type: ignore[override]
        """Each dim's vectors in two dimensions, and the modelled tensor before and after reordering.

        `layout` is "diffusion" or "tsne". With `data`, its observed cells are shown in both orders too.
        """
        from tnd.plots.models import sheet_of

        return sheet_of(self, data=data, layout=layout).figure()

    def summary(self) -> dict[str, Any]:
        unobserved = {self.dims[mask.modes[0]]: int((~mask.array).sum()) for mask in self._masks()}
        own = {"channel": self.channel, "combine": self.combine, "hidden": list(self.hidden)}
        figures = [*super().summary().items()]
        at = [name for name, _ in figures].index("rank") + 1
        figures[at:at] = [*own.items(), ("unobserved_indices", unobserved or None)]
        return {name: value for name, value in figures if value is not None}

    def to_saved(self) -> tuple[xr.Dataset, dict[str, Any]]:
        dataset, structure = super().to_saved()
        return dataset, structure | {"combine": self.combine}

    @classmethod
    def from_saved(cls, dataset: xr.Dataset, structure: dict[str, Any], info: FitInfo) -> Self:
        model = super().from_saved(dataset, structure, info)
        model.combine = structure["combine"]
        return model


def as_embedding(model: Any) -> EmbeddingModel:
    if not isinstance(model, EmbeddingModel):
        raise InputError(f"this needs an embedding, not a {type(model).__name__}")
    return model
