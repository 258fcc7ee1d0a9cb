"""Measures data minus model directly, block by block, which no cancellation can spoil."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tnd.engine.passes import Demand, Pass, Sums, Total
from tnd.engine.source import Source
from tnd.kernels.boxes import Aligned, Modes, cells, others
from tnd.kernels.linalg import squared_norm

Expand = Callable[..., np.ndarray]


@dataclass(frozen=True)
class Residuals:
    """Errors over all cells, or at each position along some modes, in the data's units."""

    relative: np.ndarray
    rms: np.ndarray
    largest: np.ndarray
    along: "Residuals | None" = None


def relative_error(error_energy: np.ndarray | float, energy: np.ndarray | float) -> np.ndarray:
    """Zero data that is met exactly has error 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.equal(error_energy, 0), 0.0, np.sqrt(np.divide(error_energy, energy)))


def _squares(block: np.ndarray, modes: Modes) -> np.ndarray:
    return np.asarray(np.square(np.abs(block), dtype=np.float64).sum(axis=modes))


def _kernel(
    expand: Expand, along: Modes, rescale: Callable[..., np.ndarray], block: np.ndarray, *parts: np.ndarray
) -> Sums:
    residual = np.abs(block - rescale(expand(*parts)))
    if not along:
        return [np.array(squared_norm(residual)), np.array(residual.max())]
    rest = others(block.ndim, along)
    return [_squares(residual, rest), residual.max(axis=rest), _squares(block, rest)]


def measure_residuals(
    source: Source, expand: Expand, parts: Sequence[Aligned], along: Modes = ()
) -> Residuals:
    """`parts` are in the data's units, and model the centred data."""
    demand = Demand([Total(along), Total(along, merge=np.maximum), *([Total(along)] if along else [])])
    while True:
        rescale = source.rescale
        errors, largest, *energies = source.run(Pass(partial(_kernel, expand, along, rescale), parts, demand))
        if rescale == source.rescale:  # or else this pass found the values too extreme to square
            break

    def summarize(
        errors: np.ndarray, energy: np.ndarray | float, largest: np.ndarray, count: int
    ) -> Residuals:
        rms, largest = (
            source.rescale.undo(np.asarray(value)) for value in (np.sqrt(errors / count), largest)
        )
        return Residuals(relative_error(errors, energy), rms, largest)

    overall = summarize(errors.sum(), source.energy, largest.max(), source.size)
    if not along:
        return overall
    return replace(
        overall, along=summarize(errors, energies[0], largest, source.size // cells(source.shape, along))
    )
