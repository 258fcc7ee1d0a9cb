"""Writes rows as CSV or Parquet: one file a part, gathered at the end."""

import shutil
import tempfile
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from tnd.errors import InputError
from tnd.storage.files.locations import Location, children, remove, stamp, write_whole
from tnd.storage.files.urls import Url
from tnd.storage.output import saved
from tnd.storage.tables.dialect import FORMULA
from tnd.storage.tables.formats import DELIMITERS
from tnd.storage.tables.labels import is_text, plain

_MARK = {saved.MARKER.encode(): b"rows"}


def check_suffix(path: Location) -> str:
    suffix = path.suffix.lower()
    if suffix not in (*DELIMITERS, ".parquet"):
        raise InputError(f"{path} must end in .csv, .tsv or .parquet")
    return suffix


def _receipt(path: Location) -> Location:
    """The file beside a CSV that marks it as tnd's, since the format has no metadata."""
    return path.with_name(f".{path.name}.tnd")


def _stamp(path: Location) -> bytes:
    return str(stamp(path, strict=False).digest).encode()


def leave_receipt(path: Location) -> None:
    if path.suffix.lower() in DELIMITERS:
        write_whole(_receipt(path), _stamp(path))


def is_own_rows(path: Location, kind: str) -> bool:
    """Whether tnd wrote the rows at `path`, and nobody has changed or added to them."""
    try:
        if path.suffix.lower() in DELIMITERS:
            return _receipt(path).read_bytes() == _stamp(path)
        files = path.iterdir() if path.is_dir() else [path]
        return all(_MARK.items() <= _metadata(file).items() for file in files)
    except (OSError, pa.ArrowException):
        return False


def _metadata(file: Location) -> dict[bytes, bytes]:
    with file.open("rb") as stream:
        return pq.read_schema(stream).metadata or {}


def _as_plain_text(cells: pa.Array) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    cells = plain(cells)
    if not is_text(cells):
        return cells
    runs = pc.match_substring_regex(cells, f"(?s)^{FORMULA}.")
    if not pc.any(runs).as_py():
        return cells
    runs = pc.and_not(runs, pc.match_substring_regex(cells, r"^-[0-9.]+$"))
    return pc.if_else(runs, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def write_part(rows: pa.Table, folder: Location, position: int, suffix: str) -> None:
    path = folder / f"part-{position:06d}{suffix}"
    file: Any = pa.BufferOutputStream() if isinstance(path, Url) else path
    if suffix == ".parquet":
        repetitive = [field.name for field in rows.schema if field.name not in ("row", "log_prob")]
        pq.write_table(rows.replace_schema_metadata(_MARK), file, use_dictionary=repetitive)
    else:
        names = _as_plain_text(pa.array(rows.column_names)).to_pylist()
        safe = pa.table([_as_plain_text(column.combine_chunks()) for column in rows.columns], names)
        options = pyarrow.csv.WriteOptions(include_header=position == 0, delimiter=DELIMITERS[suffix])
        pyarrow.csv.write_csv(safe, file, options)
    if isinstance(path, Url):
        write_whole(path, file.getvalue())


def gather(folder: Location, parts: int, suffix: str) -> None:
    """Put one file in the folder's place, unless it holds several Parquet files."""
    files = children(folder)
    if len(files) != parts:
        advice = "the output must be on a shared file system"
        raise InputError(f"the workers cannot write to {folder.parent}: {advice}")
    if suffix == ".parquet" and parts > 1:
        return
    if isinstance(folder, Url):
        with tempfile.NamedTemporaryFile() as joined:
            joined.writelines(file.read_bytes() for file in files)
            joined.flush()
            remove(folder)
            folder.each("put_file", [joined.name], [str(folder)])
        return
    first, *rest = (folder / file.name for file in files)
    with first.open("ab") as whole:
        for file in rest:
            with file.open("rb") as part:
                shutil.copyfileobj(part, whole, 2**22)
            file.unlink()
    aside = first.rename(folder.with_name(f"{folder.name}.whole"))
    folder.rmdir()
    aside.rename(folder)
