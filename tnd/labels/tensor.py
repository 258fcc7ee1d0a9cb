"""Takes the labels off a tensor, and matches new data to them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from tnd.engine.tensors.source import Source
from tnd.errors import InputError, unknown_name
from tnd.kernels.agreement import differences, positions_in, same_unit
from tnd.kernels.block_statistics import BadCellError
from tnd.kernels.boxes import Modes, Shape, others
from tnd.storage.arrays.labelled import check_values, default_dims
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.arrays.times import is_time
from tnd.storage.objects import as_labelled
from tnd.storage.output import encoding

T = TypeVar("T")


@dataclass(frozen=True)
class Labels:
    """All of a labelled tensor but its values."""

    dims: tuple[str, ...]
    shape: Shape
    coords: xr.Coordinates = field(default_factory=xr.Coordinates)
    name: Any = None
    attrs: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, array: xr.DataArray) -> Self:
        coords = array.coords.to_dataset().compute().drop_encoding().coords
        return cls(array.dims, array.shape, coords, array.name, dict(array.attrs))  # type: ignore[arg-type]

    def index(self, mode: int) -> pd.Index:
        """A dim's labels. Without any, they are its positions."""
        dim = self.dims[mode]
        return self.coords.indexes[dim] if dim in self.coords.xindexes else pd.RangeIndex(self.shape[mode])

    def modes(self, dims: Sequence[str | int], option: str) -> Modes:
        """The axis numbers of dims that are given by name or by number."""
        modes = []
        for dim in dims:
            if dim in self.dims:
                modes.append(self.dims.index(str(dim)))
            elif str(dim).removeprefix("-").isdecimal() and -len(self.dims) <= int(dim) < len(self.dims):
                modes.append(int(dim) % len(self.dims))
            else:
                raise InputError(f"{option}: {unknown_name('dim', dim, self.dims)}")
        if len(set(modes)) < len(modes):
            raise InputError(f"{option} names a dim twice: {tuple(dims)}")
        return tuple(modes)

    @property
    def time_mode(self) -> int | None:
        """The dim that holds dates or is called time."""
        for mode, dim in enumerate(self.dims):
            if is_time(self.coords.variables, dim) or isinstance(
                self.coords.indexes.get(dim), pd.PeriodIndex
            ):
                return mode
        return None

    def is_grouping(self, name: str | int) -> bool:
        """Whether `name` is a coordinate that is no dim, or a part of one such as `time.month`."""
        known = {*self.coords, *self.dims}
        return isinstance(name, str) and name not in self.dims and name.partition(".")[0] in known

    def groups(self, name: str) -> tuple[int, np.ndarray, np.ndarray]:
        """For a coordinate or a part such as `time.month`: the mode, each position's group, the groups."""
        try:
            values = self.coords.to_dataset()[name]
        except (KeyError, AttributeError, TypeError):
            raise InputError(
                f"cannot group by {name!r}: give a coordinate, or a part of dates such as time.month"
            ) from None
        if values.ndim != 1:
            raise InputError(f"cannot group by {name!r}, which does not run along one dim")
        codes, groups = pd.factorize(values.values, sort=True)
        if codes.min() < 0:
            raise InputError(f"cannot group by {name!r}, which has missing labels")
        return self.dims.index(str(values.dims[0])), codes, np.asarray(groups)

    def free_name(self, name: str) -> str:
        """`name`, with underscores added until it is neither a dim nor a coordinate."""
        while name in self.dims or name in self.coords:
            name += "_"
        return name

    def put_on(self, variable: xr.Variable, name: Any = None) -> xr.DataArray:
        """The variable with all coordinates that fit its dims."""
        unfit = [key for key, coord in self.coords.variables.items() if set(coord.dims) - set(variable.dims)]
        array = xr.DataArray(variable, self.coords.to_dataset().drop_vars(unfit).coords)
        array.name = name
        return array

    def check_saveable(self) -> None:
        if self.coords or self.dims != default_dims(len(self.dims)):
            encoding.check_names(self.dims)
            encoding.encode(self.coords.to_dataset())

    def explain(self, error: BadCellError) -> InputError:
        """The error for a missing or infinite cell, which names the cell by its labels."""
        place = ", ".join(
            f"{dim}={self.coords[dim].to_index()[index] if dim in self.coords else index}"
            for dim, index in zip(self.dims, error.index, strict=True)
        )
        if np.isnan(error.value):
            advice = "fill or drop missing cells first"
            return InputError(f"the data has a missing value (NaN) at {place}; {advice}")
        return InputError(f"the data has an infinite value at {place}")

    def allowing_missing(self, source: Source, work: Callable[[Source], T]) -> T:
        """Do the work as if no cell were missing, which is quicker, and start again if one is."""
        while True:
            try:
                return work(source)
            except BadCellError as error:
                if source.allows_missing or not np.isnan(error.value):
                    raise self.explain(error) from None
                source = source.masked()

    def match(self, x: Any) -> OpenArray:
        """The values of `x`, with its dims and labels in this order. Other dims or labels are an error."""
        return OpenArray.of(self.aligned(x))

    def aligned(self, x: Any, new: Modes = ()) -> xr.DataArray:
        """`x` with these dims, and these labels in this order along all but the `new` modes."""
        array = as_labelled(x)
        _require_same_unit("the data", array.attrs, self.attrs)
        if set(array.dims) == set(self.dims):
            array = array if array.dims == self.dims else array.transpose(*self.dims)
        elif array.ndim == len(self.dims) and default_dims(array.ndim) in (array.dims, self.dims):
            array = xr.DataArray(array.data, dims=self.dims)
        else:
            raise InputError(f"the data has dims {array.dims}, but the model has {self.dims}")
        for mode in others(array.ndim, new):
            dim, size, found = self.dims[mode], self.shape[mode], array.shape[mode]
            if size != found:
                raise InputError(f"dim {dim!r} has size {found} in the data, but {size} in the model")
            array = self.reorder(array, dim)
        for name, coord in self.coords.variables.items():
            if name in array.coords and coord.ndim and not any(self.dims[m] in coord.dims for m in new):
                given = array.coords.variables[name]
                _require_same_unit(f"the data's coordinate {name!r}", given.attrs, coord.attrs)
                # Labels that are no index, such as a curvilinear grid's, cannot be matched up, only compared.
                if name not in self.coords.xindexes and _differ(coord, given):
                    raise InputError(f"the data's coordinate {name!r} differs from the model's")
        return array

    def reorder(self, array: xr.DataArray, dim: str) -> xr.DataArray:
        """`array` with its labels along `dim` in this order, if both have labels there."""
        if dim not in self.coords.xindexes or dim not in array.xindexes:
            return array
        index, wanted = array.indexes[dim], self.coords[dim].to_index()
        if wanted.equals(index):
            return array
        if len(wanted) == len(index) and not differences(wanted.to_numpy(), index.to_numpy()).any():
            return array
        if not (wanted.is_unique and index.is_unique):
            raise InputError(f"dim {dim!r} has repeated labels, in another order than the model's")
        order = positions_in(index, wanted)
        if (order < 0).any():
            raise InputError(f"the data lacks the model's label {wanted[order < 0][0]} along {dim!r}")
        return array.isel({dim: order})


def _require_same_unit(what: str, attrs: Mapping[Any, Any], of_model: Mapping[Any, Any]) -> None:
    if not same_unit(found := attrs.get("units"), expected := of_model.get("units")):
        raise InputError(
            f"{what} has the units {found!r}, but the model has {expected!r}; convert the values, or correct "
            "the attribute if these are one unit"
        )


def _differ(one: xr.Variable, other: xr.Variable) -> bool:
    sizes = {**one.sizes, **other.sizes}
    return bool(differences(one.set_dims(sizes).values, other.set_dims(sizes).values).any())


def take_labels(x: Any) -> tuple[OpenArray, Labels]:
    """Open a user's tensor, once, as its values and its labels."""
    if type(x) is np.ndarray:  # xarray's overhead would show in a small fit
        dims = default_dims(x.ndim)
        check_values(x.shape, x.dtype, dims, "the tensor")
        return OpenArray(x), Labels(dims, x.shape)
    array = as_labelled(x)
    return OpenArray.of(array), Labels.of(array)
