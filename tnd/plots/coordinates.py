"""Where the indices of a dim lie on a panel's axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import dates, ticker
from matplotlib.axis import Axis

from tnd.plots.sheet import literal

_MOST_TICKS = 24
_DURATIONS = {"days": "D", "hours": "h", "seconds": "s", "milliseconds": "ms"}


@dataclass(frozen=True)
class Ruler:
    """The title, positions and ticks of an axis along one dim."""

    title: str
    #: Numbers or dates. Without them, an index lies at its position.
    values: np.ndarray | None = None
    #: Labels that have no distances between them, such as the names of samples.
    names: pd.Index | None = None

    def at(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.values is None else self.values[positions]

    def mark(self, axis: Axis) -> None:
        axis.set_label_text(self.title)
        if self.names is not None:
            is_y = axis is axis.axes.yaxis
            ticks = range(0, len(self.names), -(-len(self.names) // (_MOST_TICKS // (1 + is_y))))
            texts = [literal(self.names[tick], 18) for tick in ticks]
            slanted = not is_y and max(map(len, texts)) * len(texts) > 48
            style: dict[str, Any] = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}
            axis.set_ticks(ticks, texts, **(style if slanted else {}))
        elif self.values is None:
            axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        elif self.values.dtype.kind == "M":
            axis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
            axis.set_major_formatter(dates.ConciseDateFormatter(locator))


def ruler_of(array: xr.DataArray, dim: Any, in_order: bool = False) -> Ruler:
    """The axis for `dim`. With `in_order`, labels that are not sorted are placed by position."""
    if dim not in array.coords:
        return Ruler(literal(dim))
    index = array[dim].to_index()
    values, unit = _measured(index)
    unit = unit or array[dim].attrs.get("units")
    if values is None or index.hasnans or (in_order and not _is_ordered(index)):
        return Ruler(literal(dim), names=index)
    return Ruler(literal(f"{dim} ({unit})" if unit else dim), values)


def _is_ordered(index: pd.Index) -> bool:
    return (index.is_monotonic_increasing or index.is_monotonic_decreasing) and index.is_unique


def _measured(index: Any) -> tuple[np.ndarray | None, str | None]:
    """Labels as numbers or dates where they are such, and their unit if this step chose one."""
    if isinstance(index, pd.IntervalIndex):
        return _measured(index.mid)
    if isinstance(index, pd.PeriodIndex):
        return _measured(index.to_timestamp())
    if isinstance(index, pd.DatetimeIndex):
        return index.tz_localize(None).to_numpy(), index.tz and str(index.tz)
    if isinstance(index, xr.CFTimeIndex):
        return xr.DataArray(index.values).dt.decimal_year.values, "year"
    if isinstance(index, pd.TimedeltaIndex):
        span = index.max() - index.min()
        unit = next((name for name, code in _DURATIONS.items() if span >= pd.Timedelta(3, code)), "seconds")
        return (index / pd.Timedelta(1, _DURATIONS[unit])).to_numpy(), unit
    return (index.to_numpy() if index.dtype.kind in "iuf" else None), None
