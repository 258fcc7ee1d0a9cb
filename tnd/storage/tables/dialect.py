"""How a CSV or TSV file is laid out, from its first rows."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tnd.errors import InputError, as_input_error
from tnd.options.tables import TableOptions
from tnd.storage.files.locations import Location
from tnd.storage.files.scratch import Scratch
from tnd.storage.tables.compressed import text_file, unpack
from tnd.storage.tables.formats import text_suffix

#: Spreadsheets run a cell that starts like this. The writer puts an apostrophe first; the reader drops it.
FORMULA = r"'*[=+\-@\t\r]"

HEAD_BYTES = 2**21
_HEAD_RECORDS = 200
#: Of those that fit a file equally well, the first is taken.
_DELIMITERS = ",|;\t"
_DECIMAL = re.compile(r"[-+]?\d+([.,]\d{3})*([.,]\d+)?")


@dataclass(frozen=True)
class Dialect:
    """A text file, and all that is needed to parse any run of its lines."""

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
    """The text without a byte-order mark. Unless `final`, the bytes may end within a character."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(raw, final)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        advice = "save it as UTF-8 CSV, or name its encoding, such as cp1252"
        raise InputError(f"{path} is not {encoding} text; {advice}")
    return text.removeprefix("\ufeff")


class _Record(NamedTuple):
    cells: list[str]
    start: int
    end: int


def _records(head: str, delimiter: str, skip: int) -> list[_Record]:
    """The first rows that hold anything, each with where it starts and ends in `head`."""
    stream = io.StringIO(head, newline="")
    lines = iter(stream.readline, "")
    start = sum(map(len, itertools.islice(lines, skip)))
    records = []
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " "):
        if any(cell.strip() for cell in cells):
            records.append(_Record([cell.strip() for cell in cells], start, stream.tell()))
        start = stream.tell()
        if len(records) == _HEAD_RECORDS:
            break
    return records


def _usual_width(rows: Sequence[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _sniff_delimiter(head: str, skip: int, default: str) -> str:
    """The delimiter that cuts the fewest quoted cells, gives the most even rows, and cuts the fewest numbers.

    They count in that order. Where none gives two columns, it is `default`.
    """
    scores = {}
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            rows = [record.cells for record in _records(head, delimiter, skip)]
            if (width := _usual_width(rows)) > 1:
                quotes = sum("".join(row).count('"') for row in rows)
                uneven = sum(len(row) != width for row in rows)
                digits = sum(len(cell) for row in rows for cell in row if _DECIMAL.fullmatch(cell))
                scores[delimiter] = (-quotes, -uneven, digits, width)
    return max(scores, key=scores.__getitem__, default=default)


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
    """The file's dialect, where `options` leave it open. A compressed file is unpacked."""
    unpacked = unpack(path)
    with text_file(path, unpacked).open("rb") as file:
        head = decode(file.read(HEAD_BYTES), path, options.encoding, final=False)
    if not head.strip():
        raise InputError(f"{path} is empty")
    skip = options.skip_rows or 0
    usual = "\t" if text_suffix(path) == ".tsv" else ","
    delimiter = options.delimiter or _sniff_delimiter(head, skip, usual)
    with as_input_error(f"cannot read {path} as CSV", csv.Error):
        records = _records(head, delimiter, skip)
    if not records:
        raise InputError(f"{path} has no rows")
    rows_given = options.skip_rows is not None
    cells, start, end = records[0 if rows_given else _below_title([each.cells for each in records], path)]
    names = [""] * len(cells) if options.header is False else tidy(pa.array(cells)).to_pylist()
    columns = tuple(name or f"x{position}" for position, name in enumerate(names))
    preamble = start if options.header is False else end
    return Dialect(path, options.encoding, delimiter, columns, preamble, rows_given, unpacked)


def tidy(labels: pa.Array) -> pa.Array:
    """The cells without spaces, quotes after spaces or a formula's apostrophe. Empty ones become null."""
    text = bytes(labels.buffers()[-1] or b"")
    if b'"' in text:  # the patterns are slow on a column of measurements
        labels = pc.replace_substring_regex(labels, r'^ +"(.*)" *$', r"\1")
    labels = pc.utf8_trim_whitespace(labels)
    if b"'" in text:
        labels = pc.replace_substring_regex(labels, f"^'({FORMULA}.)", r"\1")
    return pc.if_else(pc.equal(labels, ""), None, labels)
