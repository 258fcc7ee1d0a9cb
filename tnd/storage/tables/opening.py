"""Opens a table in any supported format."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tnd.errors import InputError, as_input_error
from tnd.options.tables import OpenDataOptions, TableOptions
from tnd.storage.files.locations import Location, locate
from tnd.storage.files.urls import Url, cached_lookups
from tnd.storage.formats.numpy_files import open_npy
from tnd.storage.formats.zarr_tensor import open_zarr_tensor
from tnd.storage.output import saved
from tnd.storage.output.replacement import latest_complete
from tnd.storage.tables import text
from tnd.storage.tables.base import Table
from tnd.storage.tables.coded import open_coded
from tnd.storage.tables.dialect import sniff
from tnd.storage.tables.formats import DELIMITED, files_in, is_parquet, is_zarr, text_suffix
from tnd.storage.tables.frames import frame_table


def open_table(source: Any, **options: Any) -> Table:
    """Open CSV, TSV or Parquet (a file or a folder of them) or zarr as a lazy table. No rows are kept.

    A pandas or dask frame and a 2-D array work too. Options: `missing` names labels that stand for a
    missing cell; `delimiter`, `skip_rows` and `header` overrule what is sniffed; `encoding` is UTF-8.
    """
    return _open(source, TableOptions.parse(options))


def open_tables(given: Sequence[Any], options: OpenDataOptions, text_bytes: int | None = None) -> list[Table]:
    """A table for each source, with those of the options that are for tables."""
    chosen = options.model_dump(include=set(TableOptions.model_fields), exclude_defaults=True)
    return [_open(source, TableOptions.parse(chosen), text_bytes) for source in given]


def _open(source: Any, parsed: TableOptions, text_bytes: int | None = None) -> Table:
    """`text_bytes` bounds the parts of a text file."""
    if isinstance(source, str | os.PathLike | Url):
        table = _open_path(latest_complete(locate(source)), parsed, text_bytes)
    else:
        table = source if isinstance(source, Table) else frame_table(source)
    if not table.is_text and (unused := parsed.model_fields_set - {"missing"}):
        raise InputError(f"{min(unused)} applies only to CSV and TSV files")
    return replace(table, missing=(*table.missing, *parsed.missing)) if parsed.missing else table


def _open_path(path: Location, options: TableOptions, text_bytes: int | None) -> Table:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if is_zarr(path):
        if (saved.marker(path) or {}).get("kind", "tensor") != "tensor":
            return open_coded(path)
        with cached_lookups():
            return frame_table(open_zarr_tensor(path, None, "auto"))
    if path.suffix.lower() == ".npy":
        return frame_table(open_npy(path, None))
    with as_input_error(f"cannot read {path}", OSError):
        files = files_in(path)
        if parquet := [file for file in files if is_parquet(file)]:
            from tnd.storage.tables.parquet import open_parquet

            if any(text_suffix(file) in DELIMITED for file in set(files) - set(parquet)):
                raise InputError(f"{path} holds both Parquet and CSV files; keep one kind in the folder")
            return open_parquet(path, parquet)
        if path.is_dir():
            files = [file for file in files if text_suffix(file) in DELIMITED]
            names = set(map(str, files))
            for file in (file for file in files if str(file).removesuffix(file.suffix) in names):
                raise InputError(f"{file} lies beside its unpacked copy, so its rows would count twice")
        return _open_text(path, files, options, text_bytes)


def _open_text(path: Location, files: list[Location], options: TableOptions, text_bytes: int | None) -> Table:
    if not files:
        raise InputError(f"{path} holds no CSV, TSV or Parquet file")
    dialects = [sniff(file, options) for file in files]
    for dialect in dialects:
        if sorted(dialect.columns) != sorted(dialects[0].columns):
            raise InputError(f"{dialect.path} and {dialects[0].path} have different columns")
    return Table(
        columns=dialects[0].columns,
        parts=[part for dialect in dialects for part in text.split(dialect, text_bytes)],
        format="csv",
        paths=(str(path),),
        dialect=options.model_dump(exclude_unset=True, exclude={"missing"}),
    )
