"""What the four decompositions share: labelled parts that expand to a tensor, one box at a time."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import xarray as xr

from tnd.cluster.resources import memory_budget
from tnd.engine.residuals import Expand, Residuals, measure_residuals
from tnd.engine.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Box, Modes, Shape, others
from tnd.kernels.survey import BadCellError
from tnd.models.base import FitInfo, Model
from tnd.models.labels import Labels
from tnd.storage.readable import Readable, lazy_array


class Expansion(Readable):
    """A tensor that is computed from its parts wherever it is read."""

    def __init__(
        self, shape: Shape, expand: Expand, parts: Sequence[Aligned], mean: Aligned | None = None
    ) -> None:
        self.shape, self.dtype = shape, np.result_type(*(part.array.dtype for part in parts))
        self.units = ((*(1 for _ in shape[:-1]), min(shape[-1], 128)),)
        self.expand, self.parts, self.mean = expand, parts, mean

    def read(self, box: Box) -> np.ndarray:
        values = self.expand(*(part.take(box) for part in self.parts))
        if self.mean is None:
            return values
        return values + np.expand_dims(self.mean.take(box), others(self.ndim, self.mean.modes))


class Decomposition(Model):
    #: Which part carries the scale; the others are orthonormal or have unit columns.
    scale_part: ClassVar[int] = 0

    def __init__(self, labels: Labels, parts: Sequence[Aligned], mean: Aligned | None, info: FitInfo) -> None:
        self.labels, self.parts, self._mean, self.info = labels, list(parts), mean, info

    @classmethod
    @abstractmethod
    def expander(cls, modes: Sequence[Modes]) -> Expand:
        """The function that turns parts along these modes into a block."""

    @abstractmethod
    def _part_names(self) -> list[tuple[str, Sequence[str]]]:
        """For each part, its name and its dims in the order in which users see them."""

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

    @property
    def mean(self) -> xr.DataArray | None:
        """What centring subtracted, if anything."""
        return self.labels.put_on(self._mean_variable(self._mean), "mean") if self._mean else None

    @property
    def compression_ratio(self) -> float:
        """Cells ÷ parameters."""
        return math.prod(self.shape) / sum(part.array.size for part in (*self.parts, self._mean) if part)

    def _mean_variable(self, mean: Aligned) -> xr.Variable:
        return xr.Variable([self.dims[mode] for mode in mean.modes], mean.array)

    def _variable(self, number: int) -> tuple[str, xr.Variable]:
        name, shown = self._part_names()[number]
        part = self.parts[number]
        leading = [self.dims[mode] for mode in part.modes]
        variable = xr.Variable([*leading, *(dim for dim in shown if dim not in leading)], part.array)
        return name, variable.transpose(*shown)

    def _labelled(self, number: int) -> xr.DataArray:
        name, variable = self._variable(number)
        return self.labels.put_on(variable, name)

    def _expand(self) -> Expand:
        return self.expander([part.modes for part in self.parts])

    def reconstruct(self) -> xr.DataArray:
        """The modelled tensor, lazily and with the input's labels. A selection computes only that part."""
        values = lazy_array(Expansion(self.shape, self._expand(), self.parts, self._mean))
        return self.labels.put_on(xr.Variable(self.dims, values, dict(self.labels.attrs)), self.labels.name)

    def residual(self, x: Any) -> xr.DataArray:
        """`x` minus the modelled tensor, lazily."""
        data = self.labels.match(x)
        modelled = Expansion(self.shape, self._expand(), self.parts, self._mean)
        values = data - lazy_array(modelled, getattr(data, "chunks", None))
        return self.labels.put_on(xr.Variable(self.dims, values), "residual")

    def measure(self, x: Any, along: Modes = ()) -> Residuals:
        """The size of the residual on `x`, from one pass."""
        source = Source(self.labels.match(x))
        source.widen_to(self.dtype)
        if self._mean:
            source.center(others(source.order, self._mean.modes), self._mean.array)
        try:
            return measure_residuals(source, self._expand(), self.parts, along)
        except BadCellError as error:
            raise self.labels.explain(error) from None

    def relative_error(self, x: Any) -> float:
        """‖x − model‖ / ‖x − mean‖, where the mean is what centring subtracted, if anything."""
        return float(self.measure(x).relative)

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
        named = [self._variable(number) for number in range(len(self.parts))]
        named += [("mean", self._mean_variable(self._mean))] if self._mean else []
        variables: dict[str, xr.Variable] = {}
        for name, variable in named:
            name = self.labels.free_name(name)
            while name in variables:
                name = self.labels.free_name(f"{name}_")
            variables[name] = variable
        names = list(variables)
        structure = {
            "dims": self.dims,
            "parts": names[: len(self.parts)],
            "mean": names[-1] if self._mean else None,
            "name": self.labels.name,
            "attrs": self.labels.attrs,
        }
        return xr.Dataset(variables, self.labels.coords), structure

    @classmethod
    def from_saved(cls, dataset: xr.Dataset, structure: dict[str, Any], info: FitInfo) -> Self:
        dims = tuple(structure["dims"])
        shape = tuple(dataset.sizes[dim] for dim in dims)

        def part(name: str) -> Aligned:
            variable = dataset.variables[name]
            modes = tuple(mode for mode, dim in enumerate(dims) if dim in variable.dims)
            variable = variable.transpose(*(dims[mode] for mode in modes), ...)
            too_large = variable.nbytes > memory_budget() / 4 and name != structure["mean"]
            try:
                return Aligned((variable if too_large else variable.compute(scheduler="threads")).data, modes)
            except RuntimeError as error:
                raise InputError(f"the saved model's {name!r} is damaged: {error}") from error

        labels = Labels(dims, shape, dataset.coords, structure["name"], structure["attrs"])
        mean = part(structure["mean"]) if structure["mean"] else None
        return cls(labels, [part(name) for name in structure["parts"]], mean, info)


def as_decomposition(model: Any) -> Decomposition:
    if not isinstance(model, Decomposition):
        raise InputError(f"this needs an SVD, Tucker, TT or CP model, not a {type(model).__name__}")
    return model
