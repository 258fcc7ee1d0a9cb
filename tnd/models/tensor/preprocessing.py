"""A model's centring, scaling, weights and masks as labelled arrays, and back."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tnd.errors import InputError
from tnd.kernels.boxes import Aligned, Modes
from tnd.kernels.preparation import Adjustment, Grouped
from tnd.labels.tensor import Labels


def as_array(labels: Labels, step: Adjustment) -> xr.DataArray:
    """The step's values with labels. A grouped mean has its groups, such as `month`, for their dim."""
    values = step.values.array
    dims = [labels.dims[mode] for mode in step.values.modes]
    if not isinstance(values, Grouped):
        return labels.put_on(xr.Variable(dims, values), step.kind)
    dims[values.axis] = groups = labels.free_name(values.name.rpartition(".")[2])
    return labels.put_on(xr.Variable(dims, values.table), step.kind).assign_coords({groups: values.labels})


def describe(step: Adjustment) -> dict[str, Any]:
    return {"kind": step.kind, "grouping": getattr(step.values.array, "name", None)}


def from_array(labels: Labels, array: xr.DataArray, described: dict[str, Any]) -> Adjustment:
    values = np.asarray(array.values)
    dims = [str(dim) for dim in array.dims]
    if described["grouping"] is None:
        return Adjustment(described["kind"], Aligned(values, labels.modes(dims, "dims")))
    mode, codes, groups = labels.groups(described["grouping"])
    axis = next(axis for axis, dim in enumerate(dims) if dim not in labels.dims)
    dims[axis] = labels.dims[mode]
    grouped = Grouped(values, axis, codes, described["grouping"], groups)
    return Adjustment(described["kind"], Aligned(grouped, labels.modes(dims, "dims")))


def for_new_samples(steps: tuple[Adjustment, ...], labels: Labels, new: Modes) -> list[Adjustment]:
    """The steps as they apply to data with other labels along the `new` modes."""
    applied = []
    for step in steps:
        values = step.values.array
        along = set(step.values.modes) & set(new)
        if isinstance(values, Grouped) and along == {step.values.modes[values.axis]}:
            _, codes, groups = labels.groups(values.name)
            known = pd.Index(values.labels).get_indexer(groups)
            if known.min() < 0:
                raise InputError(f"the model has no mean for {values.name} = {groups[known < 0][0]}")
            applied.append(
                Adjustment("mean", Aligned(replace(values, codes=known[codes]), step.values.modes))
            )
        elif not along:
            applied.append(step)
        elif step.kind != "observed":
            dim = labels.dims[min(along)]
            raise InputError(
                f"the model's {step.kind} differs along {dim!r}, so it has none for new samples there"
            )
    return applied
