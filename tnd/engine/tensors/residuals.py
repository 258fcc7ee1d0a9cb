"""Measures data minus model directly, block by block, which no cancellation can spoil."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from toolz import concat, partition

from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.source import Source
from tnd.kernels.block_statistics import zero_missing
from tnd.kernels.boxes import Aligned, Modes, cells, others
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

    @classmethod
    def from_totals(cls, totals: Sums, to_units: Callable[[np.ndarray], np.ndarray]) -> "Residuals":
        """From Σ|e|², Σ|x|², Σ|p|², the count of cells and max|p|: each a number, or one for each position.

        x is the adjusted data and e its error. p is the error without scale and weights, and `to_units`
        takes it to the data's own units.
        """
        errors, energy, plain, count, largest = totals
        seen = np.where(count > 0, 1.0, np.nan)
        rms = to_units(np.sqrt(plain / np.maximum(count, 1)) * seen)
        relative = relative_error(errors, energy) * seen
        each = cls(relative, rms, to_units(largest * seen), count.astype(np.int64))
        if not count.ndim:
            return each
        overall = [*(total.sum() for total in totals[:-1]), largest.max()]
        return replace(cls.from_totals(overall, to_units), along=each)


def relative_error(error_energy: np.ndarray | float, energy: np.ndarray | float) -> np.ndarray:
    """√(error_energy / energy), which is 0 for zero data that is met exactly."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.equal(error_energy, 0), 0.0, np.sqrt(np.divide(error_energy, energy)))


def _squares(block: np.ndarray, along: Modes) -> np.ndarray:
    if not along:
        return np.array(squared_norm(block))
    return np.square(np.abs(block), dtype=np.float64).sum(axis=others(block.ndim, along))


@dataclass(frozen=True)
class _Measure:
    """The kernel: for each model, one block's share of the totals that `Residuals.from_totals` takes."""

    expand: Expand
    parts_each: int
    along: Modes
    rescale: Rescale
    has_missing: bool
    #: The adjustments that change the units; their values are the first operands.
    units: list[tuple[AdjustmentKind, Modes]]
    #: Keeps the squares in the data's own units from overflowing.
    plain_rescale: Rescale

    def __call__(self, block: np.ndarray, *operands: np.ndarray) -> Sums:
        rest = others(block.ndim, self.along)
        counts = np.full([block.shape[mode] for mode in self.along], cells(block.shape, rest))
        has_missing = self.has_missing
        for (kind, modes), values in zip(self.units, operands, strict=False):
            if kind == "weights" and not values.all():  # a cell without weight is not modelled
                block = adjust(block, "observed", modes, values != 0)
                has_missing = True
        if has_missing:
            seen = ~np.isnan(block)
            counts = np.asarray(np.count_nonzero(seen, axis=rest if self.along else None))
            block, seen = zero_missing(block.copy()), seen.astype(block.real.dtype)
        energy = _squares(block, self.along)
        difference = np.empty_like(block)
        sums = []
        for parts in partition(self.parts_each, operands[len(self.units) :]):
            residual = np.subtract(block, self.rescale(self.expand(*parts)), out=difference)
            if has_missing:
                residual *= seen
            errors = plain = _squares(residual, self.along)
            if self.units:
                residual = self._in_plain_units(residual, operands)
                plain = _squares(residual, self.along)
            sums += [
                errors,
                energy,
                plain,
                counts,
                np.asarray(np.abs(residual, out=residual).real.max(axis=rest)),
            ]
        return sums

    def _in_plain_units(self, residual: np.ndarray, operands: Sequence[np.ndarray]) -> np.ndarray:
        residual = residual.astype(np.promote_types(residual.dtype, np.float64))
        for (kind, modes), values in zip(self.units, operands, strict=False):
            residual = adjust(residual, kind, modes, 1 / np.where(values != 0, values.real, 1))
        return self.plain_rescale(residual)


def measure_residuals(
    source: Source, expand: Expand, parts: Sequence[Aligned], along: Modes = ()
) -> Residuals:
    """`parts` model the adjusted data, in its own units. A source must show its missing cells."""
    return measure_each(source, expand, [parts], along)[0]


def measure_each(
    source: Source, expand: Expand, models: Sequence[Sequence[Aligned]], along: Modes = ()
) -> list[Residuals]:
    """The same for the parts of several models, in one pass."""
    totals = [*[Total(along)] * 4, Total(along, merge=np.maximum)]
    # More scratch makes smaller tiles, which stay in the cache while each model visits them.
    spec = PassSpec(totals * len(models), scratch=1 + 3 * len(models))
    units = [step for step in source.adjustments if step.kind in ("scale", "weights")]
    operands = [*(step.values for step in units), *concat(models)]
    kinds = [(step.kind, step.values.modes) for step in units]
    plain_rescale = Rescale()
    for step in units:
        if step.kind == "scale":
            plain_rescale = plain_rescale.towards_one(float(step.values.array.max()))
    while True:
        kernel = _Measure(
            expand, len(models[0]), along, source.rescale, source.has_missing, kinds, plain_rescale
        )
        sums = source.run(Pass(kernel, operands, spec))
        if kernel.rescale == source.rescale:  # or else this pass found the values too extreme to square
            break
    return [
        Residuals.from_totals(list(each), lambda errors: plain_rescale.undo(source.rescale.undo(errors)))
        for each in partition(len(totals), sums)
    ]
