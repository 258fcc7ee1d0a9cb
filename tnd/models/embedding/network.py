"""An embedding's parameters. Its parts are each dim's vectors, and then the network's layers."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import xarray as xr

from tnd.kernels import network
from tnd.kernels.boxes import Aligned, Modes, others
from tnd.kernels.network import Layers
from tnd.kernels.preparation import Adjustment, Expand
from tnd.labels.observations import Observations
from tnd.models.base import FitInfo
from tnd.models.tensor.base import TensorModel
from tnd.options.embedding import Combine


class EmbeddingNetwork(TensorModel):
    kind = "embedding"
    description = "an embedding"
    combine: Combine = "concat"
    _expects_missing = True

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

    def _expand(self) -> Expand:
        return partial(network.expand, self.combine, len(self.modes), self.channel_mode)

    def _part_names(self) -> list[tuple[str, Sequence[str]]]:
        component = self.labels.free_name("component")
        depth = (len(self.parts) - len(self.modes)) // 2
        names = [(f"embedding_{self.dims[mode]}", [self.dims[mode], component]) for mode in self.modes]
        units = [self.labels.free_name(f"units_{layer}") for layer in range(depth + 1)]
        units[-1] = self.channel or units[-1]
        for layer in range(1, depth + 1):
            names.append((f"weights_{layer}", [units[layer], units[layer - 1]]))
            names.append((f"biases_{layer}", [units[layer]]))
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
        """The modes that have vectors."""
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

    def standard_values(self, positions: np.ndarray) -> np.ndarray:
        """(cells, channels) before scale and mean, at positions (cells, `modes`)."""
        values = network.at_cells(self.tables, self.layers, self.combine, positions)
        for mask in self._masks():
            if (mode := mask.modes[0]) == self.channel_mode:
                values[:, ~mask.array] = np.nan
            else:
                values[~mask.array[positions[:, self.modes.index(mode)]]] = np.nan
        return values

    def to_saved(self) -> tuple[xr.Dataset, dict[str, Any]]:
        dataset, structure = super().to_saved()
        return dataset, structure | {"combine": self.combine}

    @classmethod
    def from_saved(cls, dataset: xr.Dataset, structure: dict[str, Any], info: FitInfo) -> Self:
        model = super().from_saved(dataset, structure, info)
        model.combine = structure["combine"]
        return model
