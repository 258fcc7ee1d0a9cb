"""How a CSV or TSV file is laid out, from its first rows. DuckDB sniffs the delimiter."""

import codecs
import csv
import io
import itertools
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tnd.errors import InputError
from tnd.options.tables import TableOptions
from tnd.storage.files.locations import Location
from tnd.storage.files.scratch import Scratch
from tnd.storage.tables.compressed import text_file, unpack
from tnd.storage.tables.formats import text_suffix

#: Spreadsheets run a cell that starts like this. The writer puts an apostrophe first; the reader drops it.
FORMULA = r"'*[=+\-@\t\r]"

HEAD_BYTES = 2**21
_HEAD_RECORDS = 200


@dataclass(frozen=True)
class Dialect:
    path: Location
    encoding: str
    delimiter: str
    columns: tuple[str, ...]
    #: The title and the header, in characters.
    preamble: int
    #: Whether the user has said which rows hold data.
    rows_given: bool
    #: Holds the text of a compressed file.
    unpacked: Scratch | None = None

    @property
    def file(self) -> Location:
        return text_file(self.path, self.unpacked)


def decode(raw: bytes, path: Location, encoding: str, final: bool = True) -> str:
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(raw, final)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(
            f"{path} is not {encoding} text; save it as UTF-8 CSV, or name its encoding, such as cp1252"
        )
    return text.removeprefix("\ufeff")


def _sniff_delimiter(head: str, path: Location) -> str:
    import duckdb

    query = """select Delimiter from sniff_csv(?, all_varchar=true, null_padding=true, strict_mode=false,
               quote='"', escape='"', comment='')"""
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={"threads": 1}) as connection:
        sample = Path(folder, "head.csv")  # DuckDB would take the user's path for a pattern or an address
        sample.write_text("\n".join(head.splitlines()[: 5 * _HEAD_RECORDS]), "utf-8")
        try:
            return connection.execute(query, [str(sample)]).fetchall()[0][0]
        except duckdb.Error:
            raise InputError(f"cannot tell what separates the cells of {path}; give delimiter") from None


def _records(head: str, delimiter: str, skip: int) -> list[tuple[list[str], int, int]]:
    """The first rows that hold anything, each with where it starts and ends."""
    stream = io.StringIO(head, newline="")
    lines = iter(stream.readline, "")
    start, records = sum(map(len, itertools.islice(lines, skip))), []
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " "):
        if any(cell.strip() for cell in cells):
            records.append(([cell.strip() for cell in cells], start, stream.tell()))
        start = stream.tell()
        if len(records) == _HEAD_RECORDS:
            break
    return records


def _usual_width(rows: Sequence[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _below_title(rows: Sequence[list[str]], path: Location) -> int:
    """The first row that spans the table. A title fills half of the columns at most."""
    width = _usual_width(rows)
    used = sorted({at for row in rows if len(row) == width for at, cell in enumerate(row) if cell})
    for position, row in enumerate(rows):
        filled = sum(map(bool, row))
        unnamed_index = len(row) == width and all(row[at] for at in used[1:])
        if unnamed_index or (2 * filled > len(used) and len(row) >= width):
            return position
        if 2 * filled > len(used):
            raise InputError(
                f"{path} starts with a row of {len(row)} cells above rows of {width}: "
                "name every column, or give skip_rows if that row is a title"
            )
    return 0


def sniff(path: Location, options: TableOptions) -> Dialect:
    unpacked = unpack(path)
    with text_file(path, unpacked).open("rb") as file:
        head = decode(file.read(HEAD_BYTES), path, options.encoding, final=False)
    if not head.strip():
        raise InputError(f"{path} is empty")
    delimiter = options.delimiter or _sniff_delimiter(head, path)
    try:
        records = _records(head, delimiter, options.skip_rows or 0)
        if options.delimiter is None and _usual_width([cells for cells, _, _ in records]) == 1:
            delimiter = "\t" if text_suffix(path) == ".tsv" else ","
            records = _records(head, delimiter, options.skip_rows or 0)
    except csv.Error as error:
        raise InputError(f"cannot read {path} as CSV: {error}") from None
    if not records:
        raise InputError(f"{path} has no rows")
    title = _below_title([cells for cells, _, _ in records], path) if options.skip_rows is None else 0
    cells, start, end = records[title]
    names = [""] * len(cells) if options.header is False else tidy(pa.array(cells)).to_pylist()
    columns = tuple(name or f"x{position}" for position, name in enumerate(names))
    return Dialect(
        path,
        options.encoding,
        delimiter,
        columns,
        start if options.header is False else end,
        options.skip_rows is not None,
        unpacked,
    )


def tidy(labels: pa.Array) -> pa.Array:
    text = bytes(labels.buffers()[-1] or b"")
    if b'"' in text:  # the patterns are slow on a column of measurements
        labels = pc.replace_substring_regex(labels, r'^ +"(.*)" *$', r"\1")
    labels = pc.utf8_trim_whitespace(labels)
    if b"'" in text:
        labels = pc.replace_substring_regex(labels, f"^'({FORMULA}.)", r"\1")
    return pc.if_else(pc.equal(labels, ""), None, labels)
