"""Measures data minus model directly, block by block, which no cancellation can spoil."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.source import Source
from tnd.kernels.block_statistics import zero_missing
from tnd.kernels.boxes import Aligned, Modes, others
from tnd.kernels.linalg import squared_norm
from tnd.kernels.preparation import AdjustmentKind, Expand, Rescale, adjust


@dataclass(frozen=True)
class Residuals:
    """Errors over all observed cells, or at each position along some modes."""

    #: Of the adjusted data.
    relative: np.ndarray
    #: In the data's own units.
    rms: np.ndarray
    largest: np.ndarray
    observed: np.ndarray
    along: "Residuals | None" = None


def relative_error(error_energy: np.ndarray | float, energy: np.ndarray | float) -> np.ndarray:
    """Zero data that is met exactly has error 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.equal(error_energy, 0), 0.0, np.sqrt(np.divide(error_energy, energy)))


def _squares(block: np.ndarray, along: Modes) -> np.ndarray:
    if not along:
        return np.array(squared_norm(block))
    return np.square(np.abs(block), dtype=np.float64).sum(axis=others(block.ndim, along))


@dataclass(frozen=True)
class _Measure:
    expand: Expand
    along: Modes
    rescale: Rescale
    gaps: bool
    #: The adjustments that change the units; their values are the first operands.
    units: list[tuple[AdjustmentKind, Modes]]
    #: Keeps the squares in the data's own units from overflowing.
    plain_rescale: Rescale

    def __call__(self, block: np.ndarray, *operands: np.ndarray) -> Sums:
        rest = others(block.ndim, self.along)
        residual = block - self.rescale(self.expand(*operands[len(self.units) :]))
        counts = np.full(
            [block.shape[mode] for mode in self.along],
            block.size // np.prod([block.shape[m] for m in self.along], dtype=int),
        )
        gaps = self.gaps
        for (kind, modes), values in zip(self.units, operands, strict=False):
            if kind == "weights" and not values.all():  # a cell without weight is not modelled
                residual, gaps = adjust(residual, "observed", modes, values != 0), True
        if gaps:
            counts = np.asarray(
                counts - np.count_nonzero(np.isnan(residual), axis=rest if self.along else None)
            )
            residual, block = zero_missing(residual), zero_missing(block.copy())
        errors = plain = _squares(residual, self.along)
        if self.units:
            residual = residual.astype(np.promote_types(residual.dtype, np.float64))
            for (kind, modes), values in zip(self.units, operands, strict=False):
                residual = adjust(residual, kind, modes, 1 / np.where(values != 0, values.real, 1))
            residual = self.plain_rescale(residual)
            plain = _squares(residual, self.along)
        return [
            errors,
            _squares(block, self.along),
            plain,
            counts,
            np.asarray(np.abs(residual).max(axis=rest)),
        ]


def measure_residuals(
    source: Source, expand: Expand, parts: Sequence[Aligned], along: Modes = ()
) -> Residuals:
    """`parts` model the adjusted data, in its own units. A source with gaps must be showing them."""
    spec = PassSpec([*[Total(along)] * 4, Total(along, merge=np.maximum)], scratch=2)
    units = [step for step in source.adjustments if step.kind in ("scale", "weights")]
    operands = [*(step.values for step in units), *parts]
    kinds, plain_rescale = [(step.kind, step.values.modes) for step in units], Rescale()
    for step in units:
        if step.kind == "scale":
            plain_rescale = plain_rescale.towards_one(float(step.values.array.max()))
    while True:
        kernel = _Measure(expand, along, source.rescale, source.has_missing, kinds, plain_rescale)
        *sums, largest = source.run(Pass(kernel, operands, spec))
        if kernel.rescale == source.rescale:  # or else this pass found the values too extreme to square
            break

    def summarize(
        errors: np.ndarray, energy: np.ndarray, plain: np.ndarray, count: np.ndarray, peak: np.ndarray
    ) -> Residuals:
        seen = np.where(count > 0, 1.0, np.nan)
        rms, peak = (
            plain_rescale.undo(source.rescale.undo(value * seen))
            for value in (np.sqrt(plain / np.maximum(count, 1)), peak)
        )
        return Residuals(relative_error(errors, energy) * seen, rms, peak, count.astype(np.int64))

    overall = summarize(*(np.asarray(total.sum()) for total in sums), largest.max())  # type: ignore[call-arg]
    return replace(overall, along=summarize(*sums, largest)) if along else overall  # type: ignore[call-arg]
