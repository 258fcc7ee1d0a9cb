"""Opens saved models."""

import os
from pkgutil import resolve_name
from typing import Any

from tnd.errors import InputError
from tnd.models.base import FitInfo
from tnd.storage import saved
from tnd.storage.locations import locate
from tnd.storage.tensors import open_tensor

_MODEL_TYPES = {
    "svd": "tnd.models.svd:SvdModel",
    "tucker": "tnd.models.tucker:TuckerModel",
    "tt": "tnd.models.tt:TtModel",
    "cp": "tnd.models.cp:CpModel",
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


def open_anything(path: str | os.PathLike[str], variable: str | None = None) -> Any:
    marker = saved.marker(locate(path))
    if marker is not None and marker["kind"] == "model" and variable is None:
        return load_model(path)
    return open_tensor(path, variable)
