"""Centring, scaling and weighting: checked against the labels first, then learned from the data."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.block_statistics import zero_missing
from tnd.kernels.boxes import Aligned, Modes, cells, others
from tnd.kernels.linalg import double, eps, unfold
from tnd.kernels.preparation import Adjustment, Grouped
from tnd.labels.tensor import Labels
from tnd.options.decomposition import DecompositionOptions

_LATITUDES = ("lat", "latitude", "lats", "nav_lat")


class _Grouping(NamedTuple):
    name: str
    mode: int
    codes: np.ndarray
    groups: np.ndarray


class Preprocessor:
    def __init__(self, labels: Labels, options: DecompositionOptions, center: tuple[str | int, ...]) -> None:
        self.labels = labels
        names = [name for name in center if labels.is_grouping(name)]
        if len(names) > 1:
            raise InputError(f"center takes one grouping, not {' and '.join(map(str, names))}")
        self.averaged = labels.modes([name for name in center if name not in names], "center")
        self.grouping = _Grouping(str(names[0]), *labels.groups(str(names[0]))) if names else None
        if self.grouping and self.grouping.mode in self.averaged:
            raise InputError(f"center names both {self.grouping.name} and its dim")
        self.is_centring = bool(self.averaged or self.grouping)
        self.scaled = labels.modes(options.scale or (), "scale")
        self.weights = _weights(labels, options.dim_weights)

    def specs(self) -> list[PassSpec]:
        """One for each pass that learning takes."""
        centring = [self._mean_spec()] if self.is_centring else []
        return centring + ([_average_spec(len(self.labels.dims), self.scaled)] if self.scaled else [])

    def varies_along(self, mode: int) -> bool:
        """Whether each position along the mode gets values of its own."""
        grouped = self.grouping is not None and self.grouping.mode == mode
        means = self.is_centring and mode not in self.averaged and not grouped
        return (
            means
            or (bool(self.scaled) and mode not in self.scaled)
            or any(mode in w.modes for w in self.weights)
        )

    def _mean_spec(self) -> PassSpec:
        if self.grouping is None:
            return _average_spec(len(self.labels.dims), self.averaged)
        kept = others(len(self.labels.dims), (*self.averaged, self.grouping.mode))
        return PassSpec([Total(kept, (len(self.grouping.groups),))] * 2, scratch=2)

    def learn(self, source: Source) -> list[Adjustment]:
        """The mean, the scale and the weights, each learned from the cells that those before it leave."""
        steps = [Adjustment("mean", self._mean(source))] if self.is_centring else []
        real = np.finfo(source.result_dtype)
        if self.scaled:
            centred = source.adjusted(*steps)
            kernel = partial(_sums, self.scaled, source.has_missing, True)
            sums, counts = centred.run(Pass(kernel, [], _average_spec(source.order, self.scaled)))
            rms = centred.rescale.undo(np.sqrt(sums / np.maximum(counts, 1)))
            # What is constant stays zero after centring, and its rounding must not be blown up.
            summed = cells(source.shape, {*self.averaged, *([self.grouping.mode] if self.grouping else [])})
            noise = (4 * float(real.eps) + summed * eps(float)) * (self._mean_size(*steps) if steps else 0)
            # It takes the others' scale, since a model's error there comes back multiplied by it.
            varies = rms > noise
            usual = np.median(rms[varies]) if varies.any() else 1
            scale = np.where(varies, rms, np.maximum(usual, noise)).astype(real.dtype)
            steps.append(Adjustment("scale", Aligned(scale, others(source.order, self.scaled))))
        weights = (Aligned(each.array.astype(real.dtype), each.modes) for each in self.weights)
        return [*steps, *(Adjustment("weights", each) for each in weights)]

    def corrections(self, source: Source) -> list[Adjustment]:
        """What is left of the mean in a centred source, if a mean is asked for."""
        if not self.is_centring:
            return []
        mean = Adjustment("mean", self._mean(source))
        return [with_table(mean, np.nan_to_num(table_of(mean)))]

    def _mean_size(self, mean: Adjustment) -> np.ndarray:
        """The largest mean that was subtracted from the cells of each scale."""
        sizes = np.abs(np.nan_to_num(table_of(mean)))
        sizes = np.expand_dims(sizes, others(len(self.labels.dims), mean.values.modes))
        if self.grouping:
            sizes = sizes.max(self.grouping.mode, keepdims=True)
        return sizes.max(self.scaled)

    def _mean(self, source: Source) -> Aligned:
        kept = others(source.order, self.averaged)
        if self.grouping is None:
            work = Pass(partial(_sums, self.averaged, source.has_missing, False), [], self._mean_spec())
        else:
            kernel = partial(_group_sums, self.averaged, self.grouping.mode, len(self.grouping.groups))
            work = Pass(kernel, [Aligned(self.grouping.codes, (self.grouping.mode,))], self._mean_spec())
        sums, counts = source.run(work)
        with np.errstate(invalid="ignore"):
            mean = np.asarray(source.rescale.undo(sums / counts), source.result_dtype)
        if self.grouping is None:
            return Aligned(mean, kept)
        axis = kept.index(self.grouping.mode)
        return Aligned(
            Grouped(
                np.moveaxis(mean, -1, axis),
                axis,
                self.grouping.codes,
                self.grouping.name,
                self.grouping.groups,
            ),
            kept,
        )


def table_of(mean: Adjustment) -> np.ndarray:
    """A mean's numbers: one for each group, where it has groups."""
    return getattr(mean.values.array, "table", mean.values.array)


def with_table(mean: Adjustment, table: np.ndarray) -> Adjustment:
    array = mean.values.array
    array = replace(array, table=table) if isinstance(array, Grouped) else np.asarray(table)
    return Adjustment("mean", Aligned(array, mean.values.modes))


def _average_spec(order: int, modes: Modes) -> PassSpec:
    return PassSpec([Total(others(order, modes))] * 2, scratch=2)


def _sums(modes: Modes, has_missing: bool, squared: bool, block: np.ndarray) -> Sums:
    counts = np.full([block.shape[mode] for mode in others(block.ndim, modes)], cells(block.shape, modes))
    if has_missing:
        counts, block = counts - np.count_nonzero(np.isnan(block), axis=modes), zero_missing(block.copy())
    values = np.square(np.abs(block), dtype=np.float64) if squared else block
    return [
        np.asarray(values.sum(axis=modes, dtype=np.promote_types(values.dtype, np.float64))),
        np.asarray(counts),
    ]


def _group_sums(modes: Modes, mode: int, groups: int, block: np.ndarray, codes: np.ndarray) -> Sums:
    order = np.argsort(codes, kind="stable")
    present, starts = np.unique(codes[order], return_index=True)
    sums = []
    for values in (double(zero_missing(block.copy())), ~np.isnan(block)):
        rows = unfold(values.sum(modes, keepdims=True), (mode,))[order]
        totals = np.zeros((groups, rows.shape[1]), rows.dtype)
        totals[present] = np.add.reduceat(rows, starts)
        sums.append(totals.T)
    return sums


def _weights(labels: Labels, given: Any) -> list[Aligned]:
    if given == "coslat":
        return [_area(labels, None)]
    weights = []
    for dim, value in (given or {}).items():
        (mode,) = labels.modes([dim], "dim_weights")
        if isinstance(value, str) and value == "coslat":
            weights.append(_area(labels, labels.dims[mode]))
            continue
        if isinstance(value, str) and value not in labels.coords:
            raise InputError(f"dim_weights: {value!r} is neither coslat nor a coordinate")
        value = labels.coords[value] if isinstance(value, str) else value
        if isinstance(value, pd.Series) and not isinstance(value.index, pd.RangeIndex):
            value = value.rename_axis(labels.dims[mode]).to_xarray()
        if set(getattr(value, "dims", ())) & set(labels.dims) - {labels.dims[mode]}:
            raise InputError(f"dim_weights for {dim!r} run along another dim: {value.dims}")
        array = np.asarray(labels.reorder(value, labels.dims[mode]) if hasattr(value, "xindexes") else value)
        usable = array.shape == (labels.shape[mode],) and array.dtype.kind in "biuf"
        if not (usable and np.all(np.isfinite(array) & (array >= 0)) and array.any()):
            raise InputError(
                f"dim_weights for {dim!r} must be {labels.shape[mode]} numbers, none negative, not all 0"
            )
        weights.append(Aligned(array, (mode,)))
    return weights


def _area(labels: Labels, name: Any) -> Aligned:
    """The cosine of latitude. A pole gets that of its cap's middle, so that it can still be reconstructed."""
    if name is None:
        described = (key for key, c in labels.coords.items() if c.attrs.get("standard_name") == "latitude")
        name = next((key for key in labels.coords if str(key).lower() in _LATITUDES), next(described, None))
    if (
        name not in labels.coords
        or labels.coords[name].ndim == 0
        or labels.coords[name].dtype.kind not in "iuf"
    ):
        raise InputError("coslat needs a coordinate called lat or latitude, or dim_weights that name its dim")
    latitude = labels.coords[name].transpose(*(dim for dim in labels.dims if dim in labels.coords[name].dims))
    degrees = np.abs(latitude.values.astype(float))
    if not np.all(degrees <= 90.001) or "rad" in str(latitude.attrs.get("units")):
        raise InputError(f"coslat needs {name!r} in degrees, from -90 to 90")
    below = degrees[degrees < 89.999]
    cap = 90 - (90 - below.max(initial=0)) / 4
    return Aligned(np.cos(np.radians(np.minimum(degrees, cap))), labels.modes(latitude.dims, "dim_weights"))  # type: ignore[arg-type]
