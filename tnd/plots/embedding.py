"""The sheet of an embedding: each dim's indices in a plane, and the tensor before and after reordering."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tnd.errors import unknown_name
from tnd.kernels import arrangement
from tnd.labels.observations import observe_like
from tnd.options.tables import OpenDataOptions
from tnd.plots import panels
from tnd.plots.sheet import Panel, Sheet, literal
from tnd.storage.arrays.labelled import shown_label
from tnd.storage.cells.observed import Cells

_LAYOUTS = {"diffusion": "diffusion map", "tsne": "t-SNE"}
_MOST_DIMS = 8
_MOST_POINTS = 1000
_MOST_NAMED = 20
_SIDE = 512


def _map(axes: Axes, model: Any, mode: int, order: np.ndarray, layout: str) -> None:
    known, points = model.points(mode)
    shown = order[: len(known)][:: -(-len(known) // _MOST_POINTS)]
    coordinates = arrangement.plane(points[np.searchsorted(known, shown)], layout)
    x, y = coordinates.T
    axes.scatter(x, y, s=24 if len(shown) <= 100 else 6, c=np.arange(len(shown)), linewidths=0)
    if len(shown) <= _MOST_NAMED:
        for label, point in zip(model.labels.index(mode)[shown], coordinates, strict=True):
            text = literal(shown_label(label), 14)
            axes.annotate(text, point, (3, 3), textcoords="offset points", fontsize="x-small")
    part = f" ({len(shown):,} of {len(order):,})" if len(shown) < len(order) else ""
    title = f"Vectors of {literal(model.dims[mode], 24)}{part}"
    axes.set(title=title, xlabel=f"{_LAYOUTS[layout]}, coloured by learned order", xticks=[], yticks=[])


def _modelled(model: Any, orders: Sequence[np.ndarray], rest: Sequence[int]) -> np.ndarray:
    """(rows, columns, channels) at evenly spaced positions of one or two orders."""
    counts = [min(len(order), _SIDE) for order in orders]
    sides = [order[np.arange(n) * len(order) // n] for order, n in zip(orders, counts, strict=True)]
    grid = np.stack(np.meshgrid(*sides, *([index] for index in rest), indexing="ij"), axis=-1)
    values = model.standard_values(grid.reshape(-1, len(model.modes)))
    mean, scale = model.scaling
    return (mean + scale * values).reshape(len(sides[0]), -1, len(mean))


def _observed(
    model: Any, data: Any, arrangements: Sequence[Sequence[np.ndarray]], rest: Any, shown: slice
) -> np.ndarray:
    """For each arrangement, the mean of the observed cells that fall on each pixel."""
    shape = [min(len(order), _SIDE) for order in arrangements[0]]
    bins = [
        [np.argsort(order) * side // len(order) for order, side in zip(orders, shape, strict=True)]
        for orders in arrangements
    ]

    def binned(cells: Cells) -> np.ndarray:
        """(arrangement, sum or count, pixel, channel) of the cells in the slice."""
        is_shown = (cells.positions[:, len(shape) :] == rest).all(axis=1)
        positions, values = cells.positions[is_shown], cells.values[is_shown, shown]
        totals = np.zeros((len(bins), 2, np.prod(shape), values.shape[1]))
        for total, sides in zip(totals, bins, strict=True):
            pixels = np.ravel_multi_index([*map(np.take, sides, positions.T)], shape)
            np.add.at(total[0], pixels, np.nan_to_num(values))
            np.add.at(total[1], pixels, ~np.isnan(values))
        return totals

    cells = observe_like(data, OpenDataOptions.parse({}), model.labels, model.channel_mode)
    totals: Any = sum(cells.map(binned, "drawing"))
    with np.errstate(invalid="ignore"):
        return (totals[:, 0] / totals[:, 1]).reshape(len(bins), shape[0], -1, totals.shape[-1])


def _picture(axes: Axes, values: np.ndarray, limits: np.ndarray, title: str, dims: Sequence[str]) -> None:
    """Draw (rows, columns, channels). Three channels are red, green and blue. Missing cells are grey."""
    shades = np.clip((values - limits[0]) / ((limits[1] - limits[0]) or 1), 0, 1)
    if values.shape[2] == 3:
        shades = np.dstack([np.nan_to_num(shades), ~np.isnan(shades).all(axis=2)])
    is_square = 0.4 < values.shape[0] / values.shape[1] < 2.5
    shades = shades if values.shape[2] == 3 else shades[..., 0]
    axes.imshow(shades, vmin=0, vmax=1, aspect="equal" if is_square else "auto")
    across = literal(dims[1]) if len(dims) > 1 else ""
    axes.set(
        title=title, ylabel=literal(dims[0]), xlabel=across, xticks=[], yticks=[], facecolor=panels.ABSENT
    )


def _pictures(model: Any, data: Any, orders: Sequence[np.ndarray]) -> list[Panel]:
    """Pictures over the first two dims, at the first observed index of any others."""
    rest = [int(model.is_observed(mode).argmax()) for mode in model.modes[2:]]
    arrangements = [[np.arange(len(order)) for order in orders], orders]
    fixed = dict(zip(model.modes[2:], rest, strict=True))
    shown = slice(None)
    if model.channel is not None and len(model.scaling[0]) != 3:
        fixed[model.channel_mode] = first = int(model.is_observed(model.channel_mode).argmax())
        shown = slice(first, first + 1)
    pictures = {} if data is None else {"Data": [*_observed(model, data, arrangements, rest, shown)]}
    pictures["Model"] = [_modelled(model, each, rest)[..., shown] for each in arrangements]
    # Reordered, the first pixel is of observed indices, so some value is finite.
    limits = np.nanpercentile(pictures["Model"], [0.5, 99.5])
    where = ", ".join(
        f"{model.dims[m]} = {shown_label(model.labels.index(m)[at])}" for m, at in fixed.items()
    )
    below = f"\n{literal(where)}" if where else ""
    dims = [model.dims[mode] for mode in model.modes[:2]]
    return [
        partial(_picture, values=values, limits=limits, title=f"{name} {how}{below}", dims=dims)
        for name, pair in pictures.items()
        for how, values in zip(("in the given order", "reordered"), pair, strict=True)
    ]


def embedding(model: Any, data: Any = None, layout: str = "diffusion") -> Sheet:
    if layout not in _LAYOUTS:
        raise unknown_name("layout", layout, _LAYOUTS)
    orders = {mode: model.ordering(mode) for mode in model.modes[:_MOST_DIMS]}
    shown = _pictures(model, data, [*orders.values()][:2])
    shown += [
        partial(_map, model=model, mode=mode, order=order, layout=layout) for mode, order in orders.items()
    ]
    if len(model.info.history) > 1:
        measure = "scaled squared error"
        shown.append(partial(panels.convergence, info=model.info, measure=measure, along="check"))
    title = "Embedding" + (f" of {model.labels.name}" if model.labels.name is not None else "")
    error = model.info.details.get("validation_rms_error")
    return Sheet(title + (f", held-out RMS error {error:.3g}" if error is not None else ""), shown)
