"""Stores what `ingest` was given, as a tensor or as a table."""

from dataclasses import replace
from typing import Any

from tnd.api.results import write_tensor
from tnd.engine.tables.ingest import ingest_table
from tnd.errors import InputError
from tnd.options.tables import IngestOptions
from tnd.storage.files.locations import Location
from tnd.storage.output.destination import Destination, is_own_output
from tnd.storage.tables.base import Table
from tnd.storage.tables.frames import is_frame
from tnd.storage.tables.opening import open_table


def is_own_data(path: Location, kind: str) -> bool:
    return is_own_output(path, "tensor") or is_own_output(path, "table")


def write(data: Any, destination: Destination, options: IngestOptions) -> Any:
    if not (isinstance(data, Table) or is_frame(data) or options.model_fields_set - {"chunks"}):
        return write_tensor(data, replace(destination, kind="tensor"), options)
    if options.chunks is not None:
        raise InputError("chunks applies to tensors; a table's are chosen from its width")
    return ingest_table(open_table(data), destination, options)
