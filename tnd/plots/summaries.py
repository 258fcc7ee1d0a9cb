"""The sheets of results that are no models: a choice of rank, errors along a dim, and a sweep."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from tnd.plots import panels
from tnd.plots.sheet import Panel, Sheet, literal

_SWEPT_FIGURES = (
    "relative_error",
    "loss",
    "validation_nll",
    "validation_rms_error",
    "compression_ratio",
    "seconds",
)


def _by_rank(
    axes: Axes, summary: Mapping[str, Any], lines: Mapping[str, Any], title: str, top: float | None
) -> None:
    # Core consistency falls without bound, which would flatten the part that matters.
    lines = {name: np.maximum(values, 0) for name, values in lines.items()}
    panels.series(axes, lines, title, "rank", summary["rank"])
    if top is not None:
        axes.set(yscale="linear", ylim=(-0.05 * top, 1.05 * top))
    if len(lines) > 1:
        axes.legend(frameon=False, fontsize="small", loc="upper right")
    if summary["suggested"] is not None:
        axes.axvline(summary["suggested"], color="0.5", ls=":", zorder=0)


def rank_choice(summary: Mapping[str, Any]) -> Sheet:
    """The sheet for the summary of a `RankSelection`."""
    kinds = [
        ("Relative error", {"fitted": "error", "held out": "held_out_error"}, None),
        ("Core consistency (%, 0 if below)", {"": "core_consistency"}, 100),
        ("Agreement between starts", {"": "agreement"}, 1),
    ]
    shown: list[Panel] = []
    for title, columns, top in kinds:
        lines = {name: np.array(summary.get(column, ()), float) for name, column in columns.items()}
        if lines := {name: values for name, values in lines.items() if np.isfinite(values).any()}:
            shown.append(partial(_by_rank, summary=summary, lines=lines, title=title, top=top))
    return Sheet(f"Choice of rank: {summary['suggested']} is suggested", shown, 3)


def errors_along(measures: xr.Dataset) -> Sheet | None:
    """The sheet for what `evaluate` gives."""
    shown: list[Panel] = [
        partial(panels.pattern, array=errors, title=literal(name).removesuffix("_along").replace("_", " "))
        for name, errors in measures.items()
        if errors.ndim
    ]
    return Sheet("Errors by position", shown, 3) if shown else None


def _by_option(axes: Axes, table: pd.DataFrame, swept: Sequence[str], figure: str) -> None:
    """A line along the first option, for each choice of the others."""
    along, *rest = swept
    is_number = table[along].dtype.kind in "iuf"
    coordinates = table[along] if is_number else table[along].map(str)
    groups = [", ".join(f"{name}={table[name][row]}" for name in rest) for row in table.index]
    lines = pd.pivot_table(table, figure, coordinates.to_numpy(), np.array(groups), sort=is_number)
    title = figure.replace("_", " ")
    panels.series(axes, dict(lines.items()), title, along, lines.index if is_number else None)
    if not is_number:
        axes.set_xticks(range(len(lines)), [literal(name, 14) for name in lines.index], rotation=30)
    if len(lines.columns) > 10:
        axes.get_legend().remove()  # type: ignore[union-attr]


def sweep(table: pd.DataFrame, swept: Sequence[str]) -> Sheet | None:
    figures = [name for name in _SWEPT_FIGURES if name in table and name not in swept]
    shown: list[Panel] = [
        partial(_by_option, table=table, swept=swept, figure=name)
        for name in figures
        if table[name].dtype.kind == "f" and np.isfinite(table[name]).any()
    ]
    return Sheet(f"Sweep of {', '.join(swept)}", shown[:3], 3) if shown else None
