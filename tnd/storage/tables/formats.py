"""Tells from a path what kind of table it holds, without loading a reader."""

import os
import re
from pathlib import PurePath

from tnd.storage.files.locations import Location, files_under, locate
from tnd.storage.files.patterns import matches, natural
from tnd.storage.output import saved

DELIMITERS = {".csv": ",", ".tsv": "\t"}
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
#: Notes or binary data go by these too, so in a folder they count only where no other table does.
_LOOSE_SUFFIXES = (".txt", ".data", ".dat", ".tab", ".psv", ".tns")
_SHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


def holds_table(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is text, a spreadsheet, Parquet or an ingested table, or its first match is."""
    for location in matches(locate(path))[:1]:
        if is_zarr(location):
            return (saved.marker(location) or {}).get("kind") == "table"
        files = files_in(location)
        return any(has_table_suffix(f) or is_loose_text(f) for f in files) or any(map(is_parquet, files[:1]))
    return False


def text_suffix(file: Location) -> str:
    """The suffix before that of a compressor: .csv for both a.CSV and a.csv.gz."""
    name = PurePath(file.name.lower())
    return PurePath(name.stem).suffix if name.suffix in COMPRESSED else name.suffix


def is_delimited(file: Location) -> bool:
    return text_suffix(file) in DELIMITERS


def is_loose_text(file: Location) -> bool:
    if (suffix := text_suffix(file)) not in (".data", ".dat") or file.suffix.lower() in COMPRESSED:
        return suffix in _LOOSE_SUFFIXES
    with file.open("rb") as stream:
        return b"\0" not in stream.read(512)


def lists_cells(file: Location) -> bool:
    """Whether it is a .tns file: a long table without a header, whose last column holds the values."""
    return text_suffix(file) == ".tns"


def is_sheet(file: Location) -> bool:
    return file.suffix.lower() in _SHEET_SUFFIXES


def has_table_suffix(file: Location) -> bool:
    return is_delimited(file) or is_sheet(file) or text_suffix(file) in _PARQUET_SUFFIXES


def is_zarr(path: Location) -> bool:
    return any((path / name).exists() for name in ("zarr.json", ".zgroup", ".zarray"))


def is_parquet(file: Location) -> bool:
    if has_table_suffix(file):
        return file.suffix.lower() in _PARQUET_SUFFIXES
    with file.open("rb") as stream:
        return stream.read(5) == b"PAR1\x15"


def files_in(path: Location) -> list[Location]:
    """The file itself, or a folder's visible files with part.2 before part.10. ~$ starts Excel's locks."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    visible = [file for name, file in files_under(path).items() if not re.search(r"(^|/)([._]|~\$)", name)]
    return sorted(visible, key=natural)
