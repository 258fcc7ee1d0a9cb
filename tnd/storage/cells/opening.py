"""Opens text, spreadsheets or Parquet as a tensor: a long table of its cells, or matrices."""

from collections.abc import Sequence
from typing import Any

import xarray as xr

from tnd.errors import InputError, as_input_error
from tnd.options.tables import OpenDataOptions
from tnd.storage.cells.long_table import open_long_table
from tnd.storage.cells.matrices import open_matrices
from tnd.storage.files.locations import Location
from tnd.storage.tables.base import loose_name
from tnd.storage.tables.dialect import has_header, heads
from tnd.storage.tables.folder_keys import keys_of
from tnd.storage.tables.formats import is_zarr, lists_cells
from tnd.storage.tables.opening import keys_root, table_files


def is_long(files: Sequence[Location], options: OpenDataOptions, given: Any = None) -> bool:
    """Whether the options name its columns, or its format holds no matrices."""
    if options.variable is not None or is_zarr(files[0]):
        return True
    file, is_parquet = table_files(files[0])[0]
    if is_parquet or lists_cells(file):
        return True
    if options.dim_names is None or options.row_labels is not None:
        return False
    with as_input_error(f"cannot read {file}", OSError):
        head = heads(file, options)[0]
    columns = [*head.dialect(has_header(head, options)).columns, *keys_of(file, keys_root(files, given))]
    # The corner may name a matrix's rows, but no cell names its columns.
    return len(options.dim_names) != 2 or loose_name(options.dim_names[1]) in map(loose_name, columns)


def open_table_tensor(files: Sequence[Location], options: OpenDataOptions, given: Any = None) -> xr.DataArray:
    if is_long(files, options, given):
        return open_long_table(files, options, given)
    found = [each for path in files for each in table_files(path)]
    for file in (file for file, is_parquet in found if is_parquet):
        raise InputError(f"{file} is Parquet, and the files before it are not")
    with as_input_error(f"cannot read {files[0]}", OSError):
        return open_matrices([file for file, _ in found], keys_root(files, given), options)
