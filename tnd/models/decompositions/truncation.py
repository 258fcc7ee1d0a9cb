"""Lowers the rank of an SVD, Tucker or TT model, whose orthonormal parts tell what that loses."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self

from tnd.errors import InputError
from tnd.kernels.boxes import Aligned
from tnd.kernels.linalg import eps
from tnd.models.decompositions.base import Decomposition
from tnd.options.decomposition import TruncateOptions

#: The share of max_error that is left unused, so that rounding cannot take the error above it.
_MARGIN = 1e-4


class Truncatable(Decomposition):
    description = "an SVD, Tucker or TT model"

    @abstractmethod
    def _truncated(self, rank: Any, allowed: float) -> tuple[list[Aligned], float]:
        """The parts at this rank, or else at the lowest that loses at most `allowed`; and what they lose.

        Both are shares of the data's squared norm.
        """

    def _allowed_loss(self, error: float, bound: float) -> float:
        """The squared error that truncating may add."""
        return bound**2 - error**2

    def truncate(self, rank: Any = None, *, max_error: float | None = None) -> Self:
        """The model at a lower rank, or at the lowest rank that meets a larger error, without the data."""
        options = TruncateOptions.parse({"rank": rank, "max_error": max_error})
        error = self.info.relative_error
        allowed = 0.0
        # The residual is orthogonal to what is dropped only if every cell took part in the fit.
        known = error is not None and not self.was_filled
        if options.max_error is not None:
            if error is None or not known:
                raise InputError("only the data can tell this model's error after truncating; give a rank")
            if options.max_error < error:
                raise InputError(f"the model's error is already {error:.6g}, which is more than max_error")
            bound = options.max_error * (1 - _MARGIN) - 4 * eps(self.dtype)
            allowed = max(self._allowed_loss(error, bound), 0.0)
        parts, lost = self._truncated(options.rank, allowed)
        new_error = math.sqrt((error or 0) ** 2 + lost) if known else None
        details = {key: value for key, value in self.info.details.items() if key != "rms_error"}
        info = replace(
            self.info, method=f"{self.info.method}, truncated", relative_error=new_error, details=details
        )
        parts = [
            replace(part, array=part.array.astype(old.array.dtype))
            for part, old in zip(parts, self.parts, strict=True)
        ]
        return type(self)(self.labels, parts, self.preprocessing, info)
