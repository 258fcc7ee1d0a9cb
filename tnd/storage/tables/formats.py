"""Tells from a path what kind of table it holds, without loading a reader."""

import os
import re
from pathlib import Path

from tnd.storage import saved

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


def holds_table(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a table rather than a tensor or a model."""
    location = Path(path).expanduser()
    if is_zarr(location):
        return (saved.marker(location) or {}).get("kind") == "table"
    return any(file.suffix.lower() in _TEXT_SUFFIXES or is_parquet(file) for file in files_in(location)[:1])


def is_zarr(path: Path) -> bool:
    return any((path / name).exists() for name in ("zarr.json", ".zgroup", ".zarray"))


def is_parquet(file: Path) -> bool:
    with file.open("rb") as stream:
        return file.suffix.lower() in _PARQUET_SUFFIXES or stream.read(5) == b"PAR1\x15"


def files_in(path: Path) -> list[Path]:
    """The file itself, or a folder's visible files with part.2 before part.10."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    files = [file for file in path.rglob("*") if file.is_file()]
    visible = [file for file in files if not any(name[0] in "._" for name in file.relative_to(path).parts)]
    return sorted(visible, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))
