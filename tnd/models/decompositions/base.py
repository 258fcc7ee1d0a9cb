"""What the decompositions share: scoring new samples, truncating, plots and TensorLy's types."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import xarray as xr

from tnd.budget import memory_budget
from tnd.engine.tensors.projection import project_samples
from tnd.engine.tensors.source import Source
from tnd.errors import InputError, MemoryBudgetError
from tnd.kernels.boxes import Aligned, Modes
from tnd.kernels.linalg import eps
from tnd.kernels.preparation import Expand
from tnd.labels.tensor import Labels
from tnd.models.tensor import preprocessing as steps
from tnd.models.tensor.base import TensorModel
from tnd.options.decomposition import TransformOptions, TruncateOptions
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.files.changes import watching

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from tnd.plots.sheet import Sheet

#: The share of max_error that is left unused, so that rounding cannot take the error above it.
_MARGIN = 1e-4


def import_tensorly() -> ModuleType:
    try:
        import tensorly
    except ImportError:
        raise InputError("converting to or from TensorLy's types needs: pip install tensorly") from None
    return tensorly


class Decomposition(TensorModel):
    """A model whose tensor is linear in each of its parts."""

    description = "an SVD, Tucker, TT or CP model"
    #: Which part carries the scale; the others are orthonormal or have unit columns.
    scale_part: ClassVar[int] = 0
    #: Whether the first part is a weight for each component.
    has_weights: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def expander(cls, modes: Sequence[Modes]) -> Expand:
        """The function that turns parts along these modes into a block."""

    def _expand(self) -> Expand:
        return self.expander([part.modes for part in self.parts])

    @property
    def _norm(self) -> float:
        """That of the preprocessed data's observed cells, or 1 if it is zero or not known."""
        return self.info.details.get("norm") or 1.0

    @property
    def _expects_missing(self) -> bool:
        return bool(self.info.details.get("missing_cells"))

    @property
    def was_filled(self) -> bool:
        """Whether the fit filled missing cells in, rather than leaving out whole indices or fibres."""
        return bool(self.info.details.get("filled"))

    def scores_of(self, source: Source, slot: int, masks: Sequence[Aligned] = ()) -> np.ndarray:
        """Of the preprocessed samples in `source`, in the layout of that part. They take over any weights."""
        parts = list(self.parts)
        if self.has_weights:
            parts[slot] = replace(parts[slot], array=parts[slot].array * parts[0].array)
            parts[0] = Aligned(np.ones_like(parts[0].array))
        observed = math.prod(self.shape) - self.info.details.get("missing_cells", 0)
        noise = (self.info.relative_error or (0, *self.info.history)[-1]) * self._norm / math.sqrt(observed)
        bounded = self.info.options.get("nonnegative") or ()
        nonnegative = bounded is True or parts[slot].modes[0] in self.labels.modes(bounded, "nonnegative")
        if nonnegative and source.dtype.kind == "c":
            raise InputError("a non-negative model needs real samples, and these are complex")
        return project_samples(source, self._expand(), parts, slot, masks, noise, nonnegative)

    def _sample_modes(self) -> Modes:
        return (self.labels.time_mode or 0,)

    def _has_scores(self, number: int) -> bool:
        return number > 0

    @watching()
    def transform(self, x: Any, dim: Any = None) -> xr.DataArray:
        """The least-squares scores of new samples along `dim`, in one pass. The model's constraints hold.

        A sample's missing cells are filled first, from its other cells and the spread of the model's scores.
        """
        dim = TransformOptions.parse({"dim": dim}).dim
        new = self._sample_modes() if dim is None else tuple(sorted(self.labels.modes(dim, "dim")))
        slots = {part.modes: slot for slot, part in enumerate(self.parts) if self._has_scores(slot)}
        if new not in slots:
            known = (" and ".join(self.dims[mode] for mode in modes) for modes in slots)
            raise InputError(f"new samples must run along a factor of the model: {'; or '.join(known)}")
        samples = self.labels.aligned(x, new)
        labels = Labels.of(samples)
        adjustments = steps.for_new_samples(self.preprocessing, labels, new)
        source = self._source(OpenArray.of(samples), adjustments)
        masks = [step.values for step in adjustments if step.kind == "observed"]
        scores = labels.allowing_missing(source, lambda view: self.scores_of(view, slots[new], masks))
        _, variable = self._variable(slots[new], Aligned(scores.astype(source.dtype), new))
        return labels.put_on(variable, "scores")

    def plot(self, components: int | Sequence[int] | None = None) -> "Figure":
        """Factors against their coordinates, maps of two-dimensional patterns, the spectrum and convergence.

        `components` is how many leading ones to show, or a list of their numbers from 0.
        """
        return self.sheet(components=components).figure()

    def sheet(self, **choices: Any) -> "Sheet":
        from tnd.plots import decompositions

        return getattr(decompositions, self.kind)(self, **choices)

    def to_tensorly(self, preprocessed: bool = False) -> Any:
        """TensorLy's `CPTensor`, `TuckerTensor` or `TTTensor`; an SVD gives the `CPTensor` of its matrix.

        Those types have no place for centring, scaling, weights or a mask, so a model with any is refused,
        unless `preprocessed` asks for the model of the preprocessed data.
        """
        if self.preprocessing and not preprocessed:
            raise InputError(
                "TensorLy's types have no place for this model's centring, scaling, weights or mask; "
                "preprocessed=True gives the model of the preprocessed data"
            )
        tl = import_tensorly()
        if (size := self._tensorly_size()) * self.dtype.itemsize > memory_budget():
            raise MemoryBudgetError(
                f"TensorLy holds a model in memory, and this one's {size:,} numbers are over the memory "
                "budget"
            )
        return self._tensorly_form(tl, *(np.array(part.array) for part in self.parts))

    def _tensorly_size(self) -> int:
        return sum(part.array.size for part in self.parts)

    def _tensorly_form(self, tl: ModuleType, *arrays: np.ndarray) -> Any:
        """By default the parts are weights and factors. A factor along several dims has them merged."""
        weights, *factors = arrays
        matrices = [tl.tensor(factor.reshape(-1, len(weights))) for factor in factors]
        return tl.cp_tensor.CPTensor((tl.tensor(weights), matrices))


class Truncatable(Decomposition):
    """A decomposition whose orthonormal parts tell what a lower rank loses."""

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
        details = {key: value for key, value in self.info.details.items() if not key.endswith("_error")}
        info = replace(
            self.info, method=f"{self.info.method}, truncated", relative_error=new_error, details=details
        )
        parts = [
            replace(part, array=part.array.astype(old.array.dtype))
            for part, old in zip(parts, self.parts, strict=True)
        ]
        return type(self)(self.labels, parts, self.preprocessing, info)
