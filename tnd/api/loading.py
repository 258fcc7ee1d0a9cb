"""Opens saved models, and paths that may hold a model, a tensor or a table."""

import os
from functools import partial
from pkgutil import resolve_name
from typing import Any

from tnd.api.operation import is_path
from tnd.errors import InputError
from tnd.models.base import Model, read_model
from tnd.options.data import OpenOptions
from tnd.storage.files.locations import Location, locate
from tnd.storage.output import saved
from tnd.storage.tables.formats import holds_table
from tnd.storage.tensor_files import arrays_in
from tnd.storage.tensors import open_tensor

_MODEL_TYPES = {
    "svd": "tnd.models.decompositions.svd:SvdModel",
    "tucker": "tnd.models.decompositions.tucker:TuckerModel",
    "tt": "tnd.models.decompositions.tt:TtModel",
    "cp": "tnd.models.decompositions.cp:CpModel",
    "density": "tnd.models.density.model:DensityModel",
    "embedding": "tnd.models.embedding.model:EmbeddingModel",
}


def model_kind(path: str | os.PathLike[str] | Location) -> str | None:
    """Which kind of model is saved at `path`, if one is."""
    return (saved.marker(locate(path)) or {}).get("model")


def holds_tensor_model(path: str | os.PathLike[str] | Location) -> bool:
    from tnd.models.tensor.base import TensorModel

    kind = model_kind(path)
    return isinstance(kind, str) and issubclass(_model_type(path, kind), TensorModel)


def _model_type(path: object, kind: str) -> type[Model]:
    if kind not in _MODEL_TYPES:
        raise InputError(f"{path} holds a {kind!r} model, which this tnd does not know; upgrade tnd")
    return resolve_name(_MODEL_TYPES[kind])


def load_model(path: str | os.PathLike[str]) -> Any:
    """Load a model that `save` or a command wrote. No code is run from the store."""
    return read_model(path, partial(_model_type, path))


def open_data(path: Any, **options: Any) -> Any:
    """A table or a tensor. An option that only tensors take makes a table the long form of one."""
    if not is_path(path) or options.keys() & OpenOptions.model_fields or arrays_in(locate(path)):
        return open_tensor(path, **options)
    if options or holds_table(path):
        from tnd.storage.tables.opening import open_table

        return open_table(path, **options)
    return open_tensor(path)


def open_anything(path: Any, **options: Any) -> Any:
    if is_path(path) and not options and model_kind(path):
        return load_model(path)
    return open_data(path, **options)
