"""Tells from a path what kind of table it holds, without loading a reader."""

import os
import re
from pathlib import PurePath

from tnd.storage.files.locations import Location, files_under, locate
from tnd.storage.files.patterns import natural
from tnd.storage.output import saved

DELIMITED = (".csv", ".tsv")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
TEXT_SUFFIXES = (*DELIMITED, ".txt")
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


def holds_table(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a table rather than a tensor or a model."""
    location = locate(path)
    if is_zarr(location):
        return (saved.marker(location) or {}).get("kind") == "table"
    return any(text_suffix(file) in TEXT_SUFFIXES or is_parquet(file) for file in files_in(location)[:1])


def text_suffix(file: Location) -> str:
    """The suffix before that of a compressor: .csv for both a.CSV and a.csv.gz."""
    name = PurePath(file.name.lower())
    return PurePath(name.stem).suffix if name.suffix in COMPRESSED else name.suffix


def has_table_suffix(file: Location) -> bool:
    return text_suffix(file) in (*DELIMITED, *_PARQUET_SUFFIXES)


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
    return sorted(visible, key=natural)
