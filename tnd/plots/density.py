"""The sheet of a density model: what it says of each column, and of each pair of them."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from scipy.special import rel_entr

from tnd.errors import InputError, unknown_name
from tnd.plots import panels
from tnd.plots.coordinates import Ruler
from tnd.plots.sheet import Panel, Sheet, literal
from tnd.storage.tables.labels import code_type

_DEFAULT_COLUMNS = 10
_MOST_BARS = 12
_LARGEST_PAIR = 2500


def _marginals(model: Any, groups: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """The exact marginal of each group of positions, all from one walk along the chain."""
    categories = model.chain_categories
    shapes = [[len(categories[position]) for position in group] for group in groups]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    codes = np.zeros((len(categories), ends[-1]), code_type(categories))
    for group, shape, cells in zip(groups, shapes, np.split(codes, ends[:-1], axis=1), strict=True):
        cells[list(group)] = np.indices(shape).reshape(len(shape), -1) + 1
    return [*map(np.reshape, np.split(np.exp(model.chain.log_prob(codes)), ends[:-1]), shapes)]


def _bars(axes: Axes, column: Any, probabilities: np.ndarray) -> None:
    shown = np.sort(np.argsort(-probabilities, kind="stable")[:_MOST_BARS])
    axes.barh(np.arange(len(shown)), probabilities[shown])
    Ruler("", names=pd.Index([column.labels[code] for code in shown])).mark(axes.yaxis)
    axes.invert_yaxis()
    part = f" (likeliest {len(shown)} of {len(column):,})" if len(shown) < len(column) else ""
    axes.set(title=literal(column.column, 28) + part, xlabel="probability")


def density(model: Any, columns: Sequence[str] | str | None = None) -> Sheet:
    names = model.columns[:_DEFAULT_COLUMNS] if columns is None else columns
    names = [names] if isinstance(names, str) else list(dict.fromkeys(map(str, names)))
    order = model.column_order
    categories = model.chain_categories
    if not names:
        raise InputError("columns is empty; name one or more")
    for name in set(names) - set(order):
        raise unknown_name("column", name, model.columns[:50])
    positions = [order.index(name) for name in names]
    pairs = [
        pair
        for pair in combinations(positions, 2)
        if math.prod(len(categories[position]) for position in pair) <= _LARGEST_PAIR
    ]
    found = _marginals(model, [*((position,) for position in positions), *pairs])
    shown: list[Panel] = [
        partial(_bars, column=categories[position], probabilities=marginal)
        for position, marginal in zip(positions, found, strict=False)
    ]
    if pairs:
        information = np.full((len(names), len(names)), np.nan)
        for pair, joint in zip(pairs, found[len(names) :], strict=True):
            one, other = map(positions.index, pair)
            nats = max(0, rel_entr(joint, np.outer(found[one], found[other])).sum())
            information[one, other] = information[other, one] = nats
        matrix = xr.DataArray(information, [("", names), (" ", names)])
        shown.append(partial(panels.field, array=matrix, title="Mutual information (nats)"))
    if len(model.info.history) > 1:
        shown.append(partial(panels.convergence, info=model.info, measure="loss (nats)", along="check"))
    part = f" ({len(names)} of {len(order):,} columns)" if len(names) < len(order) else ""
    return Sheet(f"Density model {model.model}, rank {model.rank}{part}", shown, 2 if len(shown) <= 6 else 3)
