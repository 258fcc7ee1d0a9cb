"""What the operations on tensors run, and how results are stored and described."""

import json
from typing import Any

import xarray as xr

from tnd.engine.tensors import writing
from tnd.labels.lookup import by_labels
from tnd.models.base import Model
from tnd.models.decompositions.base import Decomposition, Truncatable
from tnd.models.tensor.base import TensorModel
from tnd.options.base import Options
from tnd.options.data import ReconstructOptions, SelectOptions
from tnd.options.decomposition import TransformOptions, TruncateOptions
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.arrays.readable import Readable
from tnd.storage.formats import netcdf_output
from tnd.storage.objects import as_labelled
from tnd.storage.output import saved
from tnd.storage.output.destination import Destination, require_store_name
from tnd.storage.output.encoding import to_json
from tnd.storage.tables.base import Table
from tnd.storage.tensors import open_tensor


def unchanged(value: Any, options: Options) -> Any:
    return value


def select(x: Any, options: SelectOptions) -> xr.DataArray:
    return by_labels(as_labelled(x), options.where)


def transform(model: Model, x: Any, options: TransformOptions) -> xr.DataArray:
    advice = "; any other has parameters only for the labels that it was fitted to"
    return Decomposition.require(model, advice).transform(x, options.dim)


def impute(model: Model, x: Any, options: Options) -> xr.DataArray:
    return TensorModel.require(model).impute(x)


def truncate(model: Model, options: TruncateOptions) -> Model:
    return Truncatable.require(model, "; fit that rank instead").truncate(**options.model_dump())


def guarded(destination: Destination, inputs: list[Any]) -> Destination:
    """`destination`, made to spare what models were fitted to, and to fail if a table changes meanwhile."""
    for value in inputs:
        if isinstance(value, Model):
            destination = value.sparing_inputs(destination)
        elif isinstance(value, Table):
            destination = destination.made_from(value.stamps)
    return destination


def write_model(model: Model, destination: Destination, options: Options) -> Model:
    model.save(destination.location, destination.overwrite)
    return model


def write_tensor(x: Any, destination: Destination, options: Options) -> xr.DataArray:
    writing.write_zarr(as_labelled(x), destination, getattr(options, "chunks", None))
    return open_tensor(destination.path)


def write_reconstruction(model: Model, destination: Destination, options: ReconstructOptions) -> xr.DataArray:
    model = TensorModel.require(model)
    x = by_labels(model.reconstruct(), options.where or {})
    if not x.dims:  # one cell, which is written as a tensor of one cell
        x = x.expand_dims(model.dims)
    is_netcdf = destination.path.suffix.lower() in netcdf_output.SUFFIXES
    if options.format is None and not is_netcdf:
        require_store_name(destination.location)
    is_zarr = options.format == "zarr" if options.format else not is_netcdf
    (writing.write_zarr if is_zarr else writing.write_netcdf)(
        x, destination, options.chunks, model.lossy_note
    )
    return open_tensor(destination.path)


def write_rows(rows: Any, destination: Destination, options: Options) -> Any:
    return rows.write(destination)


def write_factors(model: Model, destination: Destination, options: Options) -> dict[str, Any]:
    return {"files": TensorModel.require(model).write_csv(destination)}


def write_summary(value: Any, destination: Destination, options: Options) -> Any:
    marker = {"format_version": saved.FIRST_VERSION, "kind": destination.kind}
    with destination.staged() as staging:
        staging.write_text(json.dumps({**to_json(summarize(value)), saved.MARKER: marker}, indent=2) + "\n")
    return value


def summarize(value: Any) -> dict[str, Any]:
    """The figures that a command prints for a result. Anything with a `summary()` describes itself."""
    if value is None or isinstance(value, dict):
        return value or {}
    if isinstance(value, xr.DataArray):
        return _summarize_tensor(value)
    if isinstance(value, xr.Dataset):
        labels = {str(dim): [str(label) for label in index] for dim, index in value.indexes.items()}
        along = {"along": [str(dim) for dim in value.dims]} if value.dims else {}
        return {str(name): measure.values.tolist() for name, measure in value.items()} | labels | along
    return value.summary()


def _summarize_tensor(x: xr.DataArray) -> dict[str, Any]:
    summary = {"variable": x.name, "dims": dict(x.sizes), "dtype": str(x.dtype), "bytes": x.nbytes}
    if x.chunks and isinstance(stored := OpenArray.of(x).data, Readable):
        summary |= stored.storage()
    summary["coordinates"] = [str(name) for name in x.coords] or None
    return {name: value for name, value in summary.items() if value is not None}
