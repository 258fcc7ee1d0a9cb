"""What happens to a block before a solver's kernel sees it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tnd.errors import InputError
from tnd.kernels.block_statistics import block_statistics, zero_missing
from tnd.kernels.boxes import Aligned, Box, Modes, others
from tnd.kernels.linalg import squared_norm

Expand = Callable[..., np.ndarray]
#: Subtract, divide, multiply by the square root, and treat as missing where false.
AdjustmentKind = Literal["mean", "scale", "weights", "observed"]


@dataclass(frozen=True)
class Adjustment:
    """One step from the data to what is modelled."""

    kind: AdjustmentKind
    values: Aligned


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
        rest = self.table[(*box[: self.axis], slice(None), *box[self.axis + 1 :])]
        return rest.take(self.codes[box[self.axis]], self.axis)

    @property
    def size(self) -> int:
        return self.table.size


def _spread(values: np.ndarray, modes: Modes, order: int) -> np.ndarray:
    return np.expand_dims(values, others(order, modes))


def adjust(block: np.ndarray, kind: AdjustmentKind, modes: Modes, values: np.ndarray) -> np.ndarray:
    values = _spread(values, modes, block.ndim)
    if kind == "observed":
        with np.errstate(invalid="ignore"):  # 0/0 is NaN; np.where takes four times as long on a random mask
            return block + np.divide(0, values, dtype=block.real.dtype)
    return (
        block - values if kind == "mean" else block / values if kind == "scale" else block * np.sqrt(values)
    )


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
class Completion:
    """Replaces a block with missing cells by `guess + step · (block − guess)`, and by the guess in those.

    The guess is a sum of models, each given as its weight, its expansion and its number of parts.
    """

    terms: tuple[tuple[float, Expand, int], ...]
    step: float

    def apply(self, block: np.ndarray, operands: Iterator[np.ndarray]) -> tuple[np.ndarray, float]:
        """The completed block, and the guess's squared error on the observed cells."""
        guess: Any = None
        for weight, expand, count in self.terms:
            term = expand(*(next(operands) for _ in range(count)))
            term = term if weight == 1 else weight * term
            guess = term if guess is None else guess + term
        residual = zero_missing(block.copy() if guess is None else block - guess)
        error = squared_norm(residual)
        if self.step != 1:
            residual *= self.step
        if guess is not None:
            residual += guess
        return residual, error


@dataclass(frozen=True)
class Preparation:
    dtype: np.dtype
    #: The kind and the modes of each adjustment; their values come as operands.
    steps: tuple[tuple[AdjustmentKind, Modes], ...] = ()
    rescale: Rescale = Rescale()
    #: Whether NaN is a missing cell and no error. Without a completion, the kernel sees it.
    has_missing: bool = False
    completion: Completion | None = None

    def apply(self, raw: np.ndarray, operands: Iterator[np.ndarray]) -> tuple[np.ndarray, float]:
        block = raw.astype(self.dtype, copy=False)
        for kind, modes in self.steps:
            block = adjust(block, kind, modes, next(operands))
        block = self.rescale(block)
        return self.completion.apply(block, operands) if self.completion else (block, 0.0)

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
            block, error = self.apply(raw, remaining)
            if not with_statistics:
                return list(kernel(block, *remaining))
            numbers = zero_missing(block.copy()) if self.has_missing and not self.completion else block
            found = block_statistics(numbers, raw, box, self.has_missing)
            return [*kernel(block, *remaining), *found, np.array(error)]
