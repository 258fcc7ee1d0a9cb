"""Tells from a path what kind of table it holds, without loading a reader."""

import os
import re

from tnd.storage import saved
from tnd.storage.locations import Location, files_under, locate

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


def holds_table(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a table rather than a tensor or a model."""
    location = locate(path)
    if is_zarr(location):
        return (saved.marker(location) or {}).get("kind") == "table"
    return any(file.suffix.lower() in _TEXT_SUFFIXES or is_parquet(file) for file in files_in(location)[:1])


def is_zarr(path: Location) -> bool:
    return any((path / name).exists() for name in ("zarr.json", ".zgroup", ".zarray"))


def is_parquet(file: Location) -> bool:
    with file.open("rb") as stream:
        return file.suffix.lower() in _PARQUET_SUFFIXES or stream.read(5) == b"PAR1\x15"


def files_in(path: Location) -> list[Location]:
    """The file itself, or a folder's visible files with part.2 before part.10."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    visible = [file for name, file in files_under(path).items() if not re.search("(^|/)[._]", name)]
    return sorted(visible, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
