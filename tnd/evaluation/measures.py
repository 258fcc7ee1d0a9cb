"""How well a model describes a tensor."""

import math
from typing import Any

import xarray as xr

from tnd.engine.tensors.residuals import Residuals
from tnd.models.tensor.base import TensorModel
from tnd.options.data import EvaluateOptions


def _named(errors: Residuals) -> dict[str, Any]:
    return {"relative_error": errors.relative, "rms_error": errors.rms, "largest_error": errors.largest}


def evaluate(model: Any, x: Any, options: EvaluateOptions) -> xr.Dataset:
    model = TensorModel.require(model)
    along = tuple(sorted(model.labels.modes(options.along or (), "along")))
    errors = model.measure(x, along)
    measures = {**_named(errors), "compression_ratio": model.compression_ratio}
    if missing := math.prod(model.shape) - int(errors.observed):
        measures["missing_cells"] = missing
    if errors.along is not None:
        dims = [model.dims[mode] for mode in along]
        for name, values in _named(errors.along).items():
            measures[f"{name}_along"] = model.labels.put_on(xr.Variable(dims, values))
    return xr.Dataset(measures)
