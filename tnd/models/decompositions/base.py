"""What the four decompositions share: labelled parts that expand to a tensor, one box at a time."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import dask.array as da
import numpy as np
import xarray as xr

from tnd.budget import memory_budget
from tnd.engine.tensors.projection import project_samples
from tnd.engine.tensors.residuals import Residuals, measure_residuals
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Box, Modes, Shape, others
from tnd.kernels.linalg import eps, unfold
from tnd.kernels.preparation import Adjustment, Expand, restore
from tnd.labels.tensor import Labels
from tnd.models.base import FitInfo, Model
from tnd.models.decompositions.presenting import Presenting
from tnd.models.tensor import preprocessing as steps
from tnd.options.decomposition import TransformOptions, TruncateOptions
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.arrays.readable import Readable, lazy_array

#: Matrices that each have a row for every cell of some modes.
DesignMatrices = list[tuple[Modes, np.ndarray]]


class Expansion(Readable):
    """A tensor that is computed from its parts wherever it is read."""

    def __init__(
        self, shape: Shape, expand: Expand, parts: Sequence[Aligned], adjustments: Sequence[Adjustment] = ()
    ) -> None:
        self.shape, self.dtype = shape, np.result_type(*(part.array.dtype for part in parts))
        self.units = ((*(1 for _ in shape[:-1]), min(shape[-1], 128)),)
        self.expand, self.parts, self.adjustments = expand, parts, adjustments

    def read(self, box: Box) -> np.ndarray:
        return restore(self.expand(*(part.take(box) for part in self.parts)), self.adjustments, box)


class Decomposition(Presenting, Model):
    """`parts` model the data after `preprocessing`. They hold zeros where users see NaN."""

    #: Which part carries the scale; the others are orthonormal or have unit columns.
    scale_part: ClassVar[int] = 0
    #: Whether the first part is a weight for each component.
    has_weights: ClassVar[bool] = False

    def __init__(
        self, labels: Labels, parts: Sequence[Aligned], preprocessing: Sequence[Adjustment], info: FitInfo
    ) -> None:
        self.labels, self.parts, self.preprocessing, self.info = (
            labels,
            list(parts),
            tuple(preprocessing),
            info,
        )

    @classmethod
    @abstractmethod
    def expander(cls, modes: Sequence[Modes]) -> Expand:
        """The function that turns parts along these modes into a block."""

    @classmethod
    def design_matrices(cls, slot: int, parts: Sequence[Aligned]) -> DesignMatrices:
        """The other parts, as matrices whose Kronecker product takes a row of this part to its cells."""
        rows, arrays = parts[slot].modes, [part.array for part in parts]
        extra = arrays[slot].shape[len(rows) :]
        count = math.prod(extra)
        arrays[slot] = np.eye(count, dtype=arrays[slot].dtype).reshape(count, *[1] * (len(rows) - 1), *extra)
        patterns = cls.expander([part.modes for part in parts])(*arrays)
        return [(others(patterns.ndim, rows), unfold(patterns, rows).T)]

    @abstractmethod
    def _part_names(self) -> list[tuple[str, Sequence[str]]]:
        """For each part, its name and its dims in the order in which users see them."""

    def _truncated(self, rank: Any, allowed: float) -> tuple[list[Aligned], float]:
        """The parts at this rank, or else at the lowest that loses at most `allowed`; and what they lose.

        Both are shares of the data's squared norm.
        """
        raise InputError(
            f"the best lower-rank fit is no part of this {self.kind} model; fit that rank instead"
        )

    def _score_parts(self) -> list[Aligned]:
        """The parts against which new samples are scored: the scores take over any weights."""
        weights, *rest = self.parts
        return [Aligned(np.ones_like(weights.array)), *rest] if self.has_weights else self.parts

    @property
    @abstractmethod
    def rank(self) -> int | tuple[int, ...]: ...

    @property
    def dims(self) -> tuple[str, ...]:
        return self.labels.dims

    @property
    def shape(self) -> Shape:
        return self.labels.shape

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*(part.array.dtype for part in self.parts))

    def _step(self, kind: str) -> xr.DataArray | None:
        return next(
            (steps.as_array(self.labels, step) for step in self.preprocessing if step.kind == kind), None
        )

    @property
    def mean(self) -> xr.DataArray | None:
        """What centring subtracted, if anything."""
        return self._step("mean")

    @property
    def scale(self) -> xr.DataArray | None:
        """What scaling divided by, if anything."""
        return self._step("scale")

    @property
    def compression_ratio(self) -> float:
        """Cells ÷ parameters."""
        learned = [step.values for step in self.preprocessing if step.kind in ("mean", "scale")]
        return math.prod(self.shape) / sum(part.array.size for part in (*self.parts, *learned))

    @property
    def _norm(self) -> float:
        return self.info.details.get("norm") or 1.0

    def _masks(self) -> list[Aligned]:
        return [step.values for step in self.preprocessing if step.kind == "observed"]

    def _variable(self, number: int, part: Aligned | None = None) -> tuple[str, xr.Variable]:
        name, shown = self._part_names()[number]
        masks, part = self._masks() if part is None else [], part or self.parts[number]
        leading = [self.dims[mode] for mode in part.modes]
        variable = xr.Variable([*leading, *(dim for dim in shown if dim not in leading)], part.array)
        for mask in masks:
            if set(mask.modes) <= set(part.modes):
                variable = variable.where(xr.Variable([self.dims[mode] for mode in mask.modes], mask.array))
        return name, variable.transpose(*shown)

    def _labelled(self, number: int) -> xr.DataArray:
        name, variable = self._variable(number)
        return self.labels.put_on(variable, name)

    def _expand(self) -> Expand:
        return self.expander([part.modes for part in self.parts])

    def _modelled(self, like: Any = None) -> da.Array:
        expansion = Expansion(self.shape, self._expand(), self.parts, self.preprocessing)
        return lazy_array(expansion, getattr(like, "chunks", None))

    def _like_input(self, values: Any) -> xr.DataArray:
        return self.labels.put_on(xr.Variable(self.dims, values, dict(self.labels.attrs)), self.labels.name)

    def reconstruct(self) -> xr.DataArray:
        """The modelled tensor, lazily, with the input's labels and units. A selection costs only that part.

        Gaps are filled, but an index or a place that was never observed is NaN.
        """
        return self._like_input(self._modelled())

    def residual(self, x: Any) -> xr.DataArray:
        """`x` minus the modelled tensor, lazily."""
        data = self.labels.aligned(x).data
        return self.labels.put_on(xr.Variable(self.dims, data - self._modelled(data)), "residual")

    def impute(self, x: Any) -> xr.DataArray:
        """`x` with its gaps filled from the model, lazily. Observed values stay as they are."""
        data = self.labels.aligned(x).data
        return self._like_input(da.where(np.isnan(data), self._modelled(data), data))  # type: ignore[arg-type]

    def _source(self, data: OpenArray, preprocessing: Sequence[Adjustment]) -> Source:
        source = Source(data)
        source.widen_to(self.dtype)
        source.adjust(preprocessing)
        if self.info.details.get("missing_cells"):
            source.show_missing()
        return source

    def measure(self, x: Any, along: Modes = ()) -> Residuals:
        """The size of the residual on the observed cells of `x`, from one pass."""
        source = self._source(self.labels.match(x), self.preprocessing)
        return self.labels.allowing_missing(
            source, lambda: measure_residuals(source, self._expand(), self.parts, along)
        )

    def relative_error(self, x: Any) -> float:
        """‖x − model‖ / ‖x‖ over the observed cells, after any centring, scaling and weights."""
        return float(self.measure(x).relative)

    def _sample_modes(self) -> Modes:
        return (self.labels.sample_mode,)

    def transform(self, x: Any, dim: Any = None) -> xr.DataArray:
        """The least-squares scores of new samples along `dim`, from their observed cells, in one pass."""
        dim = TransformOptions.parse({"dim": dim}).dim
        new = self._sample_modes() if dim is None else tuple(sorted(self.labels.modes(dim, "dim")))
        slot = next(
            (n for n, part in enumerate(self.parts) if part.modes == new and self._has_scores(n)), None
        )
        if slot is None:
            known = (
                " and ".join(self.dims[m] for m in p.modes)
                for n, p in enumerate(self.parts)
                if self._has_scores(n)
            )
            raise InputError(f"new samples must run along a factor of the model: {'; or '.join(known)}")
        samples = self.labels.aligned(x, new)
        data, labels = OpenArray.of(samples), Labels.of(samples)
        adjustments = steps.for_new_samples(self.preprocessing, labels, new)
        source, parts = self._source(data, adjustments), self._score_parts()
        masks = [step.values for step in adjustments if step.kind == "observed"]
        scores = labels.allowing_missing(
            source, lambda: project_samples(source, self._expand(), parts, slot, masks)
        )
        _, variable = self._variable(slot, Aligned(scores.astype(source.dtype), new))
        return labels.put_on(variable, "scores")

    def _has_scores(self, number: int) -> bool:
        return number > 0

    def truncate(self, rank: Any = None, *, max_error: float | None = None) -> Self:
        """The model at a lower rank, or at the lowest rank that meets a larger error, without the data."""
        options = TruncateOptions.parse({"rank": rank, "max_error": max_error})
        error, allowed = self.info.relative_error, 0.0
        # The residual is orthogonal to what is dropped only if every cell took part in the fit.
        known = error is not None and not self.info.details.get("filled")
        if options.max_error is not None:
            if error is None or not known:
                raise InputError("only the data can tell this model's error after truncating; give a rank")
            if options.max_error < error:
                raise InputError(f"the model's error is already {error:.6g}, which is more than max_error")
            allowed = max(self._room(error, options.max_error * (1 - 1e-4) - 4 * eps(self.dtype)), 0.0)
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

    def _room(self, error: float, bound: float) -> float:
        """The squared error that truncating may add."""
        return bound**2 - error**2

    def summary(self) -> dict[str, Any]:
        return {
            "model": self.kind,
            "dims": dict(zip(self.dims, self.shape, strict=True)),
            "dtype": str(self.dtype),
            "rank": self.rank,
            "compression_ratio": self.compression_ratio,
            **self.info.summary(),
        }

    def to_saved(self) -> tuple[xr.Dataset, dict[str, Any]]:
        arrays = [self._labelled(number) for number in range(len(self.parts))]
        arrays += [steps.as_array(self.labels, step) for step in self.preprocessing]
        dataset, names = self.labels.coords.to_dataset(), []
        for array in arrays:
            name = str(array.name)
            while name in dataset.variables or any(name in each.dims for each in arrays):
                name += "_"
            dataset[name] = array.variable
            dataset = dataset.assign_coords(
                {key: array[key].variable for key in array.coords if key not in dataset.coords}
            )
            names.append(name)
        described = zip(self.preprocessing, names[len(self.parts) :], strict=True)
        structure = {
            "dims": self.dims,
            "parts": names[: len(self.parts)],
            "preprocessing": [{**steps.describe(step), "array": name} for step, name in described],
            "name": self.labels.name,
            "attrs": self.labels.attrs,
        }
        return dataset, structure

    @classmethod
    def from_saved(cls, dataset: xr.Dataset, structure: dict[str, Any], info: FitInfo) -> Self:
        dims = tuple(structure["dims"])
        shape = tuple(dataset.sizes[dim] for dim in dims)
        own = dataset.coords.to_dataset()
        coords = own.drop_dims(set(own.dims) - set(dims)).coords
        labels = Labels(dims, shape, coords, structure["name"], structure["attrs"])

        def read(name: str, lazy: bool = False) -> xr.DataArray:
            try:
                return dataset[name] if lazy else dataset[name].compute(scheduler="threads")
            except RuntimeError as error:
                raise InputError(f"the saved model's {name!r} is damaged: {error}") from error

        def part(name: str) -> Aligned:
            variable = read(name, lazy=dataset[name].nbytes > memory_budget() / 4).variable.fillna(0)
            modes = tuple(mode for mode, dim in enumerate(dims) if dim in variable.dims)
            return Aligned(variable.transpose(*(dims[mode] for mode in modes), ...).data, modes)

        preprocessing = [
            steps.from_array(labels, read(step["array"]), step) for step in structure["preprocessing"]
        ]
        return cls(labels, [part(name) for name in structure["parts"]], preprocessing, info)


def as_decomposition(model: Any) -> Decomposition:
    if not isinstance(model, Decomposition):
        raise InputError(f"this needs an SVD, Tucker, TT or CP model, not a {type(model).__name__}")
    return model
