"""The operations that take any stored thing: `ingest` and `info`."""

import os
from typing import Any

from tnd.api.operation import InputKind, Operation, Output
from tnd.options.base import Options
from tnd.options.tables import IngestOptions, OpenDataOptions

_DATA = InputKind("tensor or table", "tnd.api.loading:open_data", OpenDataOptions, many=True)
_ANYTHING = InputKind("tensor, table or model", "tnd.api.loading:open_anything", OpenDataOptions, many=True)

INGEST = Operation(
    "ingest",
    "Copy a tensor to a well-chunked zarr store, or a table to integer codes in zarr.",
    {"input": _DATA},
    IngestOptions,
    "tnd.api.results:unchanged",
    Output(_DATA.name, ".zarr", "tnd.api.ingest_steps:write", replaceable="tnd.api.ingest_steps:is_own_data"),
)
INFO = Operation(
    "info",
    "Describe a tensor, a table or a saved model.",
    {"input": _ANYTHING},
    Options,
    "tnd.api.results:unchanged",
    heavy=False,
)


def ingest(source: Any, output: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> Any:
    """Copy a tensor or a table (a path, an array or a frame) to zarr in bounded memory, and open that.

    A tensor is opened as by `open_tensor`, with its options, and `chunks` sets the chunk sizes. An
    interrupted copy of files goes on where it stopped, unless they have changed.

    With `variable` or `dim_names`, a CSV or Parquet file is a long table of a tensor's cells. Any other table
    becomes integer codes: `columns`, `exclude` and `counts` choose columns as for `fit_density`, and `keep`
    names those, such as an id, that ride along as they are.
    """
    from tnd.api.call import Call

    return Call(INGEST, options, output, overwrite).run({"input": source})
