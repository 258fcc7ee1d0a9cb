"""The kinds of panel: curves along a dim, a map over two, a spectrum, and a fit's convergence."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
from matplotlib import colormaps, ticker
from matplotlib.axes import Axes

from tnd.plots.coordinates import Ruler, ruler_of
from tnd.plots.sheet import Panel, literal

MOST_POINTS = 4000
_BINS = 600
_MAP_SIDE = 400
_EASTWARD = {"x", "lon", "longitude"}
ABSENT = "0.8"


def as_real(array: xr.DataArray, title: str) -> tuple[xr.DataArray, str]:
    return (abs(array), f"{title} (modulus)") if array.dtype.kind == "c" else (array, title)


def _extremes(block: np.ndarray, starts: np.ndarray) -> np.ndarray:
    columns = np.ascontiguousarray(block.T)
    return np.stack([extreme.reduceat(columns, starts, axis=1).T for extreme in (np.fmin, np.fmax)])


def envelope(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each run of rows, and each run's (least, greatest) values, so no spike is lost."""
    run = math.ceil(len(values) / _BINS)
    if isinstance(values, np.ndarray):
        values = da.from_array(values, (2**18, -1), name=False)
    values = values.rechunk({1: -1})
    edges = np.cumsum([0, *values.chunks[0]])
    starts = [np.arange(0, size, run) for size in values.chunks[0]]
    blocks = zip(values.to_delayed().ravel(), starts, strict=True)
    found = dask.compute(*(dask.delayed(_extremes)(*block) for block in blocks))
    return np.concatenate([*map(np.add, edges, starts)]), np.concatenate(found, axis=1)


def curves(axes: Axes, array: xr.DataArray, title: str, numbers: Sequence[int], ranges: Any = None) -> None:
    """`array` is (dim, curve), and `ranges` its envelope if known. `numbers` name and colour the curves."""
    array, title = as_real(array, title)
    is_long = len(array) > MOST_POINTS
    ruler = ruler_of(array, array.dims[0], in_order=is_long)
    styles: list[dict[str, Any]] = [{"color": f"C{number % 10}", "label": str(number)} for number in numbers]
    if is_long:
        starts, (least, greatest) = ranges or envelope(array.data)
        for low, high, style in zip(least.T, greatest.T, styles, strict=True):
            colours = {"facecolor": (style["color"], 0.15), "edgecolor": style["color"]}
            axes.fill_between(ruler.at(starts), low, high, lw=0.8, label=style["label"], **colours)
        title += f"\nrange in runs of up to {np.diff(starts).max():,} rows"
    else:
        coordinates = ruler.at(np.arange(len(array)))
        order = np.argsort(coordinates, kind="stable")
        line = "-" if ruler.names is None else ""
        marker = "o" if len(array) <= 30 or not line else ""
        size = 4 if len(array) <= 100 else 1.5
        for values, style in zip(array.values[order].T, styles, strict=True):
            axes.plot(coordinates[order], values, ls=line, lw=1.2, marker=marker, ms=size, **style)
    ruler.mark(axes.xaxis)
    axes.set_title(title)
    if len(numbers) > 1:
        _legend(axes, len(numbers))


def _legend(axes: Axes, entries: int) -> None:
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "borderaxespad": 0.2}
    axes.legend(ncols=-(-entries // 10), frameon=False, fontsize="small", handlelength=1, **place)


def _map_steps(array: xr.DataArray) -> list[int]:
    return [math.ceil(size / _MAP_SIDE) for size in array.shape[:2]]


def _thinned(array: xr.DataArray) -> np.ndarray:
    return array.variable[tuple(slice(None, None, step) for step in _map_steps(array))].values


def field(axes: Axes, array: xr.DataArray, title: str, thinned: np.ndarray | None = None) -> None:
    """A map of a two-dimensional array. Missing cells, such as land, are grey."""
    array, title = as_real(array, title)
    values = _thinned(array) if thinned is None else thinned
    if str(array.dims[0]).lower() in _EASTWARD:
        array, values = array.T, values.T
    rulers = [ruler_of(array, dim, in_order=True) for dim in array.dims]
    steps = _map_steps(array)
    rows, columns = (
        ruler.at(np.arange(0, size, step))
        for ruler, size, step in zip(rulers, array.shape, steps, strict=True)
    )
    finite = values[np.isfinite(values)]
    largest = np.abs(finite).max(initial=0) or 1
    signed = (finite < 0).any()
    colours = colormaps["RdBu_r" if signed else "Reds"]
    limits: dict[str, Any] = {"vmin": -largest if signed else 0, "vmax": largest}
    mesh = axes.pcolormesh(columns, rows, values, cmap=colours, shading="nearest", rasterized=True, **limits)
    axes.set_facecolor(ABSENT)
    axes.figure.colorbar(mesh, cax=axes.inset_axes((1.02, 0, 0.035, 1))).ax.tick_params(labelsize="small")
    rulers[0].mark(axes.yaxis)
    rulers[1].mark(axes.xaxis)
    if rulers[0].values is None:
        axes.invert_yaxis()  # as an image or a matrix is read
    axes.set_title(title + (f"\none cell in {steps[0]:,} × {steps[1]:,}" if max(steps) > 1 else ""))


def pattern(axes: Axes, array: xr.DataArray, title: str, number: int = 0, reduced: Any = None) -> None:
    """One array of any order: a curve, a map, or the map of its strongest slice.

    `reduced` is the curve's envelope or the thinned map, if that is known.
    """
    array = array.squeeze([dim for dim in array.dims if array.sizes[dim] == 1][: array.ndim - 1])
    if array.ndim == 1:
        curves(axes, array.expand_dims({f"{array.dims[0]}_": 1}, -1), title, [number], reduced)
        return
    if array.ndim > 2:
        energies = (abs(array.variable) ** 2).sum(array.dims[-2:]).values
        strongest = np.unravel_index(energies.argmax(), energies.shape)
        place = dict(zip(array.dims, map(int, strongest), strict=False))
        where = ", ".join(f"{dim} = {array[dim].to_index()[index]}" for dim, index in place.items())
        array, title = array.isel(place), f"{title}\nstrongest slice: {literal(where, 36)}"
    field(axes, array, title, reduced)


def patterns(array: xr.DataArray, titles: Sequence[str], numbers: Sequence[int]) -> list[Panel]:
    """A `pattern` for each index of the last dim. A lazy array is read once for all of them."""
    real = as_real(array, "")[0]
    reduced: Iterable[Any] = [None] * len(titles)
    if array.ndim == 2 and len(array) > MOST_POINTS:
        starts, extremes = envelope(real.data)
        reduced = [(starts, extremes[..., [k]]) for k in range(len(titles))]
    elif array.ndim == 3 and min(array.shape[:2]) > 1:
        reduced = np.moveaxis(_thinned(real), -1, 0)
    return [
        partial(pattern, array=array[..., k], title=title, number=number, reduced=known)
        for k, (title, number, known) in enumerate(zip(titles, numbers, reduced, strict=True))
    ]


def _scale_to_fit(axes: Axes, values: np.ndarray) -> None:
    positive = values[values > 0]
    if len(positive) and positive.max() > 50 * positive.min() and not (values < 0).any():
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_minor_locator(ticker.NullLocator())


def series(axes: Axes, lines: Mapping[str, Any], title: str, along: str, coordinates: Any = None) -> None:
    """Short runs of figures, such as singular values, on a log scale if they span a wide range."""
    arrays = [np.asarray(values, float) for values in lines.values()]
    for name, values in zip(lines, arrays, strict=True):
        at = np.arange(len(values)) if coordinates is None else coordinates
        axes.plot(at, values, marker="o" if len(values) <= 40 else "", ms=4, label=f" {literal(name, 16)}")
    _scale_to_fit(axes, np.concatenate(arrays))
    if coordinates is None or np.asarray(coordinates).dtype.kind in "iu":
        Ruler(literal(along)).mark(axes.xaxis)
    axes.set(title=title, xlabel=literal(along))
    if len(lines) > 1:
        _legend(axes, len(lines))


def spectrum(axes: Axes, lines: Mapping[str, Any], title: str) -> None:
    series(axes, lines, title, "component")
    if axes.get_yscale() == "linear":
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])


def convergence(axes: Axes, info: Any, measure: str, along: str = "iteration") -> None:
    """The history in a model's `info`."""
    steps = np.arange(1, len(info.history) + 1)
    ending = "" if info.stop_reason == "converged" else f" (stopped: {literal(info.stop_reason)})"
    series(axes, {measure: info.history}, f"Convergence{ending}", along, steps)
    axes.set_ylabel(measure)
    if axes.get_yscale() == "linear":
        axes.ticklabel_format(axis="y", useOffset=False)
