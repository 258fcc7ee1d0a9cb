"""What happens to a block before a solver's kernel sees it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tnd.errors import InputError
from tnd.kernels.block_statistics import block_statistics, zero_missing
from tnd.kernels.boxes import Aligned, Box, Modes, others

Expand = Callable[..., np.ndarray]
#: "mean" subtracts, "scale" divides, and "weights" multiplies by the square root. "observed" makes cells
#: missing where it is false, and "hidden" at the positions that it lists. "fill" stands in for missing cells.
AdjustmentKind = Literal["mean", "scale", "weights", "observed", "hidden", "fill"]


@dataclass(frozen=True)
class Adjustment:
    """One step from the data to what is modelled."""

    kind: AdjustmentKind
    values: Aligned
    #: A fill makes an observed cell `fill + stretch · (cell − fill)`.
    stretch: float = 1.0


@dataclass(frozen=True)
class Grouped:
    """Stands for an array whose `axis` repeats the table's entry for each position's group."""

    table: np.ndarray
    axis: int
    codes: np.ndarray
    #: Such as "time.month", and the groups' labels.
    name: str
    labels: np.ndarray

    def __getitem__(self, box: Box) -> np.ndarray:
        values = self.table
        for axis in others(len(box), [self.axis]):
            values = values[(slice(None),) * axis + (box[axis],)]
        return values.take(self.codes[box[self.axis]], self.axis)

    @property
    def size(self) -> int:
        return self.table.size


def _spread(values: np.ndarray, modes: Modes, order: int) -> np.ndarray:
    return np.expand_dims(values, others(order, modes))


def adjust(
    block: np.ndarray, kind: AdjustmentKind, modes: Modes, values: np.ndarray, stretch: float = 1.0
) -> np.ndarray:
    if kind == "hidden":
        block = block.copy()
        block[values] = np.nan
        return block
    if kind == "fill":
        return _filled(block, values, stretch) if modes else zero_missing(block.copy())
    values = _spread(values, modes, block.ndim)
    if kind == "observed":
        with np.errstate(invalid="ignore"):  # 0/0 is NaN; np.where takes four times as long on a random mask
            return block + np.divide(0, values, dtype=block.real.dtype)
    return (
        block - values if kind == "mean" else block / values if kind == "scale" else block * np.sqrt(values)
    )


def _filled(block: np.ndarray, fill: np.ndarray, stretch: float) -> np.ndarray:
    filled = zero_missing(np.subtract(block, fill, dtype=block.dtype))
    if stretch != 1:
        filled *= stretch
    filled += fill
    return filled


def restore(block: np.ndarray, adjustments: Sequence[Adjustment], box: Box) -> np.ndarray:
    """Undo the adjustments. A cell that had no weight, or whose fibre was never observed, is NaN."""
    for step in reversed(adjustments):
        values = _spread(step.values.take(box), step.values.modes, block.ndim)
        if step.kind == "observed":
            block = np.where(values, block, np.nan)
        elif step.kind == "weights":
            block = block / np.where(values > 0, np.sqrt(values), np.nan)
        else:
            block = block + values if step.kind == "mean" else block * values
    return block


@dataclass(frozen=True)
class Modelled:
    """Stands for a model's tensor, with its adjustments undone. A box of it is computed when it is taken."""

    expand: Expand
    parts: Sequence[Aligned]
    adjustments: Sequence[Adjustment] = ()

    def __getitem__(self, box: Box) -> np.ndarray:
        return restore(self.expand(*(part.take(box) for part in self.parts)), self.adjustments, box)

    @property
    def size(self) -> int:
        """The numbers that it holds."""
        return sum(part.array.size for part in self.parts)

    @property
    def has_missing(self) -> bool:
        return not all(
            step.values.array.all() for step in self.adjustments if step.kind in ("observed", "weights")
        )


@dataclass(frozen=True)
class Rescale:
    """Multiplies by 2**exponent, which is exact."""

    exponent: int = 0

    def __call__(self, values: Any) -> Any:
        if not self.exponent:
            return values
        half = self.exponent // 2  # the whole factor might overflow
        return values * 2.0**half * 2.0 ** (self.exponent - half)

    def undo(self, values: Any) -> Any:
        return Rescale(-self.exponent)(values)

    def towards_one(self, magnitude: float) -> "Rescale":
        if not math.isfinite(magnitude):
            raise InputError("the values overflow their type; scale them down, or convert them to float64")
        return Rescale(self.exponent - math.frexp(magnitude)[1])


@dataclass(frozen=True)
class Preparation:
    dtype: np.dtype
    #: The kind, the modes and the stretch of each adjustment; their values come as operands.
    steps: tuple[tuple[AdjustmentKind, Modes, float], ...]
    rescale: Rescale
    #: Whether NaN in the data is a missing cell and no error, and whether the steps leave any.
    allows_missing: bool
    has_missing: bool

    def apply(self, raw: np.ndarray, operands: Iterator[np.ndarray]) -> np.ndarray:
        block = raw.astype(self.dtype, copy=False)
        for kind, modes, stretch in self.steps:
            block = adjust(block, kind, modes, next(operands), stretch)
        return self.rescale(block)

    def run(
        self,
        kernel: Callable[..., Any],
        with_statistics: bool,
        raw: np.ndarray,
        box: Box,
        *operands: np.ndarray,
    ) -> list[np.ndarray]:
        """The kernel's results, then the block's statistics. The kernel gets the remaining operands."""
        remaining = iter(operands)
        with np.errstate(all="ignore"):  # the statistics find what overflows
            block = self.apply(raw, remaining)
            if not with_statistics:
                return list(kernel(block, *remaining))
            numbers = zero_missing(block.copy()) if self.has_missing else block
            statistics = block_statistics(numbers, raw, box, self.allows_missing)
            return [*kernel(block, *remaining), *statistics]
