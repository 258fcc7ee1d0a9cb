"""Opens saved models, and paths that may hold a model, a tensor or a table."""

import os
from pkgutil import resolve_name
from typing import Any

from tnd.errors import InputError
from tnd.models.base import FitInfo
from tnd.storage import saved
from tnd.storage.locations import locate
from tnd.storage.tables.formats import holds_table
from tnd.storage.tensors import open_tensor

_MODEL_TYPES = {
    "svd": "tnd.models.svd:SvdModel",
    "tucker": "tnd.models.tucker:TuckerModel",
    "tt": "tnd.models.tt:TtModel",
    "cp": "tnd.models.cp:CpModel",
    "density": "tnd.models.density:DensityModel",
}


def load_model(path: str | os.PathLike[str]) -> Any:
    """Load a model that `save` or a command wrote. No code is run from the store."""
    dataset, record = saved.read(locate(path), "model")
    if record["model"] not in _MODEL_TYPES:
        raise InputError(
            f"{path} holds a {record['model']!r} model, which this tnd does not know; upgrade tnd"
        )
    model_type = resolve_name(_MODEL_TYPES[record["model"]])
    return model_type.from_saved(dataset, record["structure"], FitInfo.from_record(record["info"]))


def open_data(path: str | os.PathLike[str], variable: str | None = None, **table_options: Any) -> Any:
    """A table or a tensor. An option that only one of them takes settles which."""
    if variable is not None and table_options:
        raise InputError(f"variable is for tensors and {min(table_options)} for tables; give one of them")
    if table_options or (variable is None and holds_table(path)):
        from tnd.storage.tables.opening import open_table

        return open_table(path, **table_options)
    return open_tensor(path, variable)


def open_anything(path: str | os.PathLike[str], **options: Any) -> Any:
    marker = saved.marker(locate(path))
    if marker is not None and marker["kind"] == "model" and not options:
        return load_model(path)
    return open_data(path, **options)
