"""The operations that take any stored thing: `ingest` and `info`."""

import os
from typing import TYPE_CHECKING, Any

from tnd.api.operation import TENSOR, TENSOR_OUTPUT, Kind, Operation
from tnd.options.base import Options
from tnd.options.data import OpenOptions, WriteOptions

if TYPE_CHECKING:
    import xarray as xr

_ANYTHING = Kind("tensor or model", "tnd.api.loading:open_anything", OpenOptions)

INGEST = Operation(
    "ingest",
    "Copy a tensor to a well-chunked zarr store.",
    {"input": TENSOR},
    WriteOptions,
    "tnd.api.results:unchanged",
    TENSOR_OUTPUT,
)
INFO = Operation(
    "info",
    "Describe a tensor or a saved model.",
    {"input": _ANYTHING},
    Options,
    "tnd.api.results:unchanged",
    heavy=False,
)


def ingest(
    source: Any, output: str | os.PathLike[str], *, overwrite: bool = False, **options: Any
) -> "xr.DataArray":
    """Copy a tensor (a path or an array) to a well-chunked zarr store in bounded memory, and open that.

    Options: `variable` chooses among a file's variables, and `chunks` sets the chunk sizes.
    """
    from tnd.api.call import Call

    return Call(INGEST, options, output, overwrite).run({"input": source})
