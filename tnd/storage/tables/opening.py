"""Opens a table in any supported format."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tnd.errors import InputError, as_input_error
from tnd.options.tables import TableOptions
from tnd.storage.files.changes import InputStamp, watch
from tnd.storage.files.locations import Location, locate
from tnd.storage.files.patterns import matches
from tnd.storage.files.urls import Url, cached_lookups
from tnd.storage.formats.numpy_files import open_npy
from tnd.storage.formats.zarr_tensor import open_zarr_tensor
from tnd.storage.output import saved
from tnd.storage.output.replacement import latest_complete
from tnd.storage.tables import formats
from tnd.storage.tables.base import Table
from tnd.storage.tables.coded import open_coded
from tnd.storage.tables.folder_keys import key_types, keys_of, refuse_logged_table, root_of
from tnd.storage.tables.frames import frame_table
from tnd.storage.tables.text_table import DIALECT_OPTIONS, open_text


def open_table(source: Any, **options: Any) -> Table:
    """Open text, a spreadsheet or Parquet (a file, a folder or a pattern) or zarr as a lazy table.

    A frame of pandas, polars, Arrow or dask and a 2-D array work too. Options: `missing` names more labels
    that stand for a missing cell, and `not_missing` those that do not; `delimiter`, `skip_rows` and `header`
    overrule what is sniffed; `sheet` chooses a sheet; `encoding` is UTF-8.
    """
    return open_tables([source], TableOptions.parse(options))[0]


def open_tables(
    sources: Sequence[Any], options: TableOptions, given: Any = None, text_bytes: int | None = None
) -> list[Table]:
    """A table for each source. `given` is the pattern that found them; `text_bytes` bounds parts of text."""
    if all(isinstance(source, str | os.PathLike | Url) for source in sources):
        paths = [latest_complete(locate(source)) for source in sources]
        tables = _open_paths(paths, keys_root(paths, given), options, text_bytes)
    else:
        tables = [source if isinstance(source, Table) else frame_table(source) for source in sources]
    watch(stamp for table in tables for stamp in table.stamps)
    unused = options.model_dump(include=DIALECT_OPTIONS, exclude_defaults=True)
    if unused and not all(table.is_text for table in tables):
        raise InputError(f"{min(unused)} applies only to text files and spreadsheets")
    if not (options.missing or options.not_missing):
        return tables
    return [
        replace(t, missing=t.missing + options.missing, not_missing=t.not_missing + options.not_missing)
        for t in tables
    ]


def keys_root(paths: Sequence[Location], given: Any) -> Location:
    """Where key=value folders start to count."""
    patterns = given if isinstance(given, list | tuple) else [given] * (given is not None)
    return root_of([*map(locate, patterns), *paths])


def _open_paths(paths: list[Location], root: Location, options: TableOptions, text_bytes: Any) -> list[Table]:
    stored = {path: _open_stored(path) for path in paths}
    files = {path: table_files(path) for path in paths if stored[path] is None}
    keys = {file: keys_of(file, root) for found in files.values() for file, _ in found}
    types = key_types(list(keys.values()))  # of all together, so that a label is the same in each table
    if parquet := [file for found in files.values() for file, is_parquet in found if is_parquet]:
        refuse_logged_table(parquet, root)

    def opened(path: Location) -> Table:
        own = {file: keys[file] for file, _ in files[path]}
        stamp = InputStamp(own)  # before anything is read
        if files[path][0][1]:
            from tnd.storage.tables.parquet import open_parquet

            return replace(open_parquet(path, own, types), stamps=(stamp,))
        with as_input_error(f"cannot read {path}", OSError):
            return replace(open_text(path, own, list(types), options, text_bytes), stamps=(stamp,))

    return [stored[path] or opened(path) for path in paths]


def _open_stored(path: Location) -> Table | None:
    """The table in a zarr store or a .npy file, if that is what `path` is."""
    is_zarr = formats.is_zarr(path)
    if not (is_zarr or (path.suffix.lower() == ".npy" and path.is_file())):
        return None
    stamp = InputStamp([path])
    if is_zarr and (saved.marker(path) or {}).get("kind", "tensor") != "tensor":
        return replace(open_coded(path), stamps=(stamp,))
    with cached_lookups():
        array = open_zarr_tensor(path, None, "auto") if is_zarr else open_npy(path, None)
    return replace(frame_table(array), stamps=(stamp,))


def table_files(path: Location) -> list[tuple[Location, bool]]:
    """The files of the table at a file, a folder or a pattern, each with whether it is Parquet."""
    if not (found := matches(path)):
        raise InputError(f"{path} matches no file")
    if not found[0].exists():
        raise InputError(f"{path} does not exist")
    with as_input_error(f"cannot read {path}", OSError):
        files = [file for each in found for file in formats.files_in(each)]
        if parquet := [file for file in files if formats.is_parquet(file)]:
            if any(map(formats.is_delimited, files)):
                raise InputError(f"{path} holds both Parquet and CSV files; choose one kind with a pattern")
            return [(file, True) for file in parquet]
        if files != found:  # a folder may hold notes too
            kinds = (formats.is_delimited, formats.is_sheet, formats.is_loose_text)
            files = next(filter(None, (list(filter(kind, files)) for kind in kinds)), [])
    if not files:
        raise InputError(f"{path} holds no text file, spreadsheet or Parquet file")
    names = set(map(str, files))
    for file in (file for file in files if file.suffix and str(file).removesuffix(file.suffix) in names):
        raise InputError(f"{file} lies beside its unpacked copy, so its rows would count twice")
    return [(file, False) for file in files]
