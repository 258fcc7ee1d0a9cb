"""What happens to a block before a solver's kernel sees it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnd.errors import InputError
from tnd.kernels.boxes import Modes
from tnd.kernels.survey import survey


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
    #: The modes that the mean was taken over.
    centred: Modes | None = None
    rescale: Rescale = Rescale()

    def apply(self, block: Any, mean: Any) -> Any:
        block = block.astype(self.dtype, copy=False)
        if self.centred is not None:
            block = block - np.expand_dims(mean, self.centred)
        return self.rescale(block)

    def run(
        self, kernel: Callable[..., Any], surveying: bool, raw: np.ndarray, *operands: Any
    ) -> list[np.ndarray]:
        """The kernel's results, then the survey's. The first two operands are the box and the mean."""
        box, mean, *rest = operands
        with np.errstate(all="ignore"):  # the survey finds what overflows
            block = self.apply(raw, mean)
            found = survey(block, raw, box) if surveying else []
            return [*kernel(block, *rest), *found]
