"""Writes a decomposition for other programs: its parts as CSV, and its reconstruction as NetCDF."""

from dataclasses import replace
from typing import Any

from tnd.budget import thread_resources
from tnd.engine.tensors import netcdf_writing
from tnd.storage.formats.netcdf_output import is_own_tensor
from tnd.storage.output.destination import Destination


def _guarded(model: Any, destination: Destination, replaceable: Any) -> Destination:
    """An approximation must not take the place of the data that it came from."""
    return replace(destination, inputs=(*destination.inputs, *model.info.inputs), replaceable=replaceable)


def write_csv(model: Any, destination: Destination) -> list[str]:
    """The arrays that are saved with the model, so that preprocessing is not left out. It gives the files."""
    from tnd.storage.tables.csv_folder import is_own_folder, write_folder

    arrays = {str(name): array for name, array in model.to_saved()[0].items()}
    if model.kind == "svd":
        arrays |= {"scores": model.scores, "explained_variance_ratio": model.explained_variance_ratio}
    if model.kind == "tt":
        arrays = {
            name: array.transpose(*model.dims, ..., missing_dims="ignore") for name, array in arrays.items()
        }
    write_folder(arrays, model.dims, _guarded(model, destination, is_own_folder), thread_resources().threads)
    return [f"{name}.csv" for name in arrays]


def write_netcdf(model: Any, destination: Destination, chunks: Any = None) -> None:
    netcdf_writing.write_tensor(model.reconstruct(), _guarded(model, destination, is_own_tensor), chunks)
