"""Holding data out: what `validation` asks for, and the split of a part of the data into two."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.delayed import Delayed

from tnd.engine.training.rows import WeightedRows
from tnd.errors import InputError
from tnd.options.training import LoopOptions

_HELD_OUT_RUNS = 5  # few enough to be long, and enough to lie in different places along a dim


def validation_fraction(options: LoopOptions) -> float:
    """The fraction of the data to hold out: 0 if `validation` is none, or is data of its own."""
    if isinstance(options.validation, float):
        return options.validation
    if options.split_by:
        raise InputError("split_by needs validation to be a fraction")
    return 0.0


def validation_data(options: LoopOptions) -> Any:
    """The data that `validation` names, or None."""
    return None if validation_fraction(options) else options.validation


def run_length(size: int, fraction: float) -> int:
    """The length of the contiguous runs in which `fraction` of a dim is held out."""
    return max(1, round(fraction * size / _HELD_OUT_RUNS))


@dataclass(frozen=True)
class DataPart:
    """A part of the data, the way to load it, and the fraction of its rows to hold out."""

    part: Any
    #: Gives the rows, and perhaps a draw from [0, 1] for each, which holds it out if below `held_out`.
    #: Without `load`, `part` is the rows themselves, and they all go to one side in their own order.
    load: Callable[[Any], tuple[WeightedRows, np.ndarray | None]] | None
    held_out: float

    def split(self, rng: np.random.Generator, worker: Any) -> tuple[WeightedRows, WeightedRows]:
        """The training rows and the validation rows, each shuffled. `worker` is this dask worker, if any."""
        if isinstance(part := self.part, Delayed):
            part = part.compute(scheduler=None if worker is None else worker.client)
        if self.load is None:
            return (part.cut(slice(0)), part) if self.held_out else (part, part.cut(slice(0)))
        rows, draws = self.load(part)
        order = rng.permutation(len(rows.cells))
        if rows.weights is None:
            if draws is not None:
                is_held = draws[order] < self.held_out
                return rows.take(order[~is_held]), rows.take(order[is_held])
            count = round(self.held_out * len(order))
            return rows.take(order[count:]), rows.take(order[:count])
        if draws is not None:
            held = rows.weights * (draws < self.held_out)
        else:  # a row with a count stands for that many rows, and each is held out or not by itself
            whole, rest = np.divmod(rows.weights, 1)
            held = rng.binomial(np.minimum(whole, 2**62).astype(np.int64), self.held_out)
            held = held + rest * (rng.random(len(rest)) < self.held_out)
        return _evenly_weighted(rows.cells, rows.weights - held, rng), _evenly_weighted(rows.cells, held, rng)


def _evenly_weighted(cells: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> WeightedRows:
    """Heavy rows as several light ones, so that no batch hinges on whether it drew one of them."""
    copies = np.ceil(weights / (2 * weights[weights > 0].mean() if weights.any() else 1)).astype(np.intp)
    light = WeightedRows(cells, weights / np.maximum(copies, 1))
    return light.take(rng.permutation(np.repeat(np.arange(len(weights)), copies)))
