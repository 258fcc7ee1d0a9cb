"""The base of decompositions and embeddings: labelled parts that expand to a tensor, one box at a time."""

import math
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import dask.array as da
import numpy as np
import xarray as xr

from tnd.budget import memory_budget, thread_resources
from tnd.engine.tensors.residuals import Residuals, measure_residuals
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Box, Modes, Shape
from tnd.kernels.preparation import Adjustment, Expand, Modelled
from tnd.labels.tensor import Labels
from tnd.models.base import FitInfo, Model
from tnd.models.tensor import preprocessing as steps
from tnd.options.data import WriteOptions
from tnd.storage.arrays.opened import OpenArray, checked, stamps_behind
from tnd.storage.arrays.readable import Readable, lazy_array
from tnd.storage.files.changes import InputStamp, watching
from tnd.storage.output.destination import Destination
from tnd.storage.output.grid_mapping import with_grid_mapping


class Expansion(Readable):
    """A model's tensor, as a store."""

    def __init__(self, shape: Shape, dtype: np.dtype, modelled: Modelled) -> None:
        self.shape = shape
        self.dtype = dtype
        self.units = ((*(1 for _ in shape[:-1]), min(shape[-1], 128)),)
        self.modelled = modelled

    def read(self, box: Box) -> np.ndarray:
        return self.modelled[box]


class TensorModel(Model):
    """`parts` model the data after `preprocessing`. They hold zeros where users see NaN."""

    description = "an SVD, Tucker, TT or CP model, or an embedding"

    def __init__(
        self, labels: Labels, parts: Sequence[Aligned], preprocessing: Sequence[Adjustment], info: FitInfo
    ) -> None:
        self.labels = labels
        self.parts = list(parts)
        self.preprocessing = tuple(preprocessing)
        self.info = info

    @abstractmethod
    def _expand(self) -> Expand:
        """The function that turns the parts' rows for a box into that block."""

    @abstractmethod
    def _part_names(self) -> list[tuple[str, Sequence[str]]]:
        """For each part, its name and its dims in the order in which users see them."""

    @property
    @abstractmethod
    def _expects_missing(self) -> bool:
        """Whether new data probably has missing cells, so that a pass should mask them from the start."""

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

    def _adjustment(self, kind: str) -> xr.DataArray | None:
        found = [step for step in self.preprocessing if step.kind == kind]
        return steps.as_array(self.labels, found[0]) if found else None

    @property
    def mean(self) -> xr.DataArray | None:
        """What centring subtracted, if anything."""
        return self._adjustment("mean")

    @property
    def scale(self) -> xr.DataArray | None:
        """What scaling divided by, if anything."""
        return self._adjustment("scale")

    @property
    def compression_ratio(self) -> float:
        """Cells ÷ parameters."""
        learned = [step.values for step in self.preprocessing if step.kind in ("mean", "scale")]
        return math.prod(self.shape) / sum(part.array.size for part in (*self.parts, *learned))

    def _masks(self) -> list[Aligned]:
        return [step.values for step in self.preprocessing if step.kind == "observed"]

    def _variable(self, number: int, part: Aligned | None = None) -> tuple[str, xr.Variable]:
        """A part's name, and its values with NaN where nothing was observed; or `part`, in its layout."""
        name, shown = self._part_names()[number]
        masks = self._masks() if part is None else []
        part = part or self.parts[number]
        leading = [self.dims[mode] for mode in part.modes]
        variable = xr.Variable([*leading, *(dim for dim in shown if dim not in leading)], part.array)
        for mask in masks:
            if set(mask.modes) <= set(part.modes):
                variable = variable.where(xr.Variable([self.dims[mode] for mode in mask.modes], mask.array))
        return name, variable.transpose(*shown)

    def _labelled(self, number: int) -> xr.DataArray:
        name, variable = self._variable(number)
        return self.labels.put_on(variable, name)

    def _stamps(self) -> tuple[InputStamp, ...]:
        """Of the files that lazy parts are read from."""
        return tuple(stamp for part in self.parts for stamp in stamps_behind(part.array))

    def _modelled(self, like: Any = None) -> da.Array:
        expansion = Expansion(
            self.shape, self.dtype, Modelled(self._expand(), self.parts, self.preprocessing)
        )
        expansion.paths, expansion.stamps = self.info.inputs, self._stamps()
        return lazy_array(expansion, getattr(like, "chunks", None))

    def _like_input(self, values: Any) -> xr.DataArray:
        attrs = with_grid_mapping(self.labels.attrs, self.labels.coords)
        return self.labels.put_on(xr.Variable(self.dims, values, attrs), self.labels.name)

    def reconstruct(self) -> xr.DataArray:
        """The modelled tensor, lazily, with the input's labels and units. A selection costs only that part.

        Missing cells are filled, but an index or a fibre that was never observed is NaN.
        """
        return self._like_input(self._modelled())

    def residual(self, x: Any) -> xr.DataArray:
        """`x` minus the modelled tensor, lazily."""
        data = self.labels.aligned(x).data
        return self.labels.put_on(xr.Variable(self.dims, data - self._modelled(data)), "residual")

    def impute(self, x: Any) -> xr.DataArray:
        """`x` with its missing cells filled from the model, lazily. Observed values stay as they are."""
        data = self.labels.aligned(x).data
        return self._like_input(da.where(np.isnan(data), self._modelled(data), data))  # type: ignore[arg-type]

    def _source(self, data: OpenArray, preprocessing: Sequence[Adjustment]) -> Source:
        source = Source.of(data).adjusted(*preprocessing)
        source.promote(self.dtype)
        return source.masked() if self._expects_missing else source

    @watching()
    def measure(self, x: Any, along: Modes = ()) -> Residuals:
        """The size of the residual on the observed cells of `x`, from one pass."""
        source = self._source(self.labels.match(x), self.preprocessing)
        return self.labels.allowing_missing(
            source, lambda view: measure_residuals(view, self._expand(), self.parts, along)
        )

    def relative_error(self, x: Any) -> float:
        """‖x − model‖ / ‖x‖ over the observed cells, after any centring, scaling and weights."""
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

    @property
    def lossy_note(self) -> str:
        """What a written reconstruction says of itself, so that it is not taken for the data."""
        error = self.info.relative_error
        centred = " after preprocessing" * any(step.kind != "observed" for step in self.preprocessing)
        measured = "" if error is None else f"; its relative error{centred} is {error:.3g}"
        return f"Lossy reconstruction from tnd's {self.kind} model of rank {self.rank}{measured}"

    def to_csv(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a folder with a CSV file for each factor, and for every other array of the model."""
        self.write_csv(Destination(folder, "folder of factors", overwrite))

    def write_csv(self, destination: Destination) -> list[str]:
        """As `to_csv`. It returns the files' names."""
        from tnd.storage.tables.csv_folder import is_own_folder, write_folder

        destination = replace(
            self.sparing_inputs(destination).made_from(self._stamps()), replaceable=is_own_folder
        )
        arrays = self._csv_arrays()
        write_folder(arrays, self.dims, destination, thread_resources().threads)
        return [f"{name}.csv" for name in arrays]

    def _csv_arrays(self) -> dict[str, xr.DataArray]:
        """All that is saved with the model, so that preprocessing is not left out."""
        return {str(name): array for name, array in self.to_saved()[0].items()}

    def to_netcdf(
        self,
        path: str | os.PathLike[str],
        overwrite: bool = False,
        chunks: Sequence[int] | Mapping[str, int] | None = None,
    ) -> None:
        """Write the reconstruction as NetCDF-4, in bounded memory."""
        from tnd.engine.tensors.writing import write_netcdf
        from tnd.storage.formats.netcdf_output import is_own_tensor

        options = WriteOptions.parse({"chunks": chunks})
        destination = self.sparing_inputs(Destination(path, "tensor", overwrite, replaceable=is_own_tensor))
        write_netcdf(self.reconstruct(), destination, options.chunks, self.lossy_note)

    def to_saved(self) -> tuple[xr.Dataset, dict[str, Any]]:
        arrays = [self._labelled(number) for number in range(len(self.parts))]
        arrays += [steps.as_array(self.labels, step) for step in self.preprocessing]
        dataset = self.labels.coords.to_dataset()
        names = []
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
                stored = dataset[name]
                if lazy:
                    return stored.copy(deep=False, data=checked(stored.data, stamps_behind(stored)))
                return stored.compute(scheduler="threads")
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
