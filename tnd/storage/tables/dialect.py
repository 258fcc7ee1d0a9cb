"""How a text file or a sheet is laid out, from its first rows."""

import codecs
import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from tnd.errors import InputError, as_input_error
from tnd.options.tables import TableOptions
from tnd.storage.files.locations import Location
from tnd.storage.files.scratch import Scratch
from tnd.storage.formats import signatures
from tnd.storage.tables.compressed import text_file, unpack
from tnd.storage.tables.delimiters import Record, Separator, find_separator, is_number, records, usual_width
from tnd.storage.tables.formats import DELIMITERS, is_sheet, lists_cells, text_suffix
from tnd.storage.tables.sheets import unpack_sheets

#: Spreadsheets run a cell that starts like this. The writer puts an apostrophe first; the reader drops it.
FORMULA = r"'*[=+\-@\t\r]"

HEAD_BYTES = 2**21
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+([T ]\d.*)?")


@dataclass(frozen=True)
class Dialect:
    """A text file, and all that is needed to parse any run of its lines."""

    path: Location
    encoding: str
    separator: Separator
    #: Whether the user has said which rows hold data.
    rows_given: bool
    #: Holds the text of a compressed file or of a sheet.
    unpacked: Scratch | None = None
    sheet: str | None = None
    columns: tuple[str, ...] = ()
    #: The title and the header, in characters.
    preamble: int = 0

    @property
    def file(self) -> Location:
        return text_file(self.path, self.unpacked)

    @property
    def delimiter(self) -> str:
        return self.separator.delimiter

    @property
    def name(self) -> str:
        return str(self.path) if self.sheet is None else f"sheet {self.sheet!r} of {self.path}"


@dataclass(frozen=True)
class Head:
    """A file's first rows below any title. Whether the first of them is a header is still open."""

    layout: Dialect
    first: Record
    below: list[list[str]]
    #: Whether each row starts with a name that the header has no cell for, as R writes it.
    has_row_names: bool

    @property
    def names(self) -> list[str]:
        """The first row's cells as the names of the columns. Some may be empty."""
        return [""] * self.has_row_names + tidy(pa.array(self.first.cells)).fill_null("").to_pylist()

    @property
    def starts_with_data(self) -> bool:
        """Whether the first row has numbers above numbers, and mostly words that their columns repeat."""
        cells = self.first.cells
        others = [row for row in self.below if row != cells]  # an equal one may be a repeated header
        numbers = [at for at, cell in enumerate(cells) if _is_value(cell)]
        if self.has_row_names or not numbers:
            return False
        if not all(any(_is_value(row[at]) for row in others) for at in numbers):
            return False
        if not (words := [at for at, cell in enumerate(cells) if cell and not _is_value(cell)]):
            return len({cells[at] for at in numbers}) < len(numbers)
        return 2 * sum(any(row[at] == cells[at] for row in others) for at in words) > len(words)

    def dialect(self, header: bool) -> Dialect:
        names = self.names if header else [""] * len(self.names)
        taken = set(names)
        columns = tuple(name or f"x{at}" + "_" * (f"x{at}" in taken) for at, name in enumerate(names))
        return replace(self.layout, columns=columns, preamble=self.first.end if header else self.first.start)


def _is_value(cell: str) -> bool:
    return is_number(cell) or _DATE.fullmatch(cell) is not None


def decode(raw: bytes, path: object, encoding: str, final: bool = True) -> str:
    """The text without a byte-order mark. Unless `final`, the bytes may end within a character."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(raw, final)
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        advice = "save it as UTF-8 CSV, or name its encoding, such as cp1252"
        raise InputError(f"{path} is not {encoding} text; {advice}")
    return text.removeprefix("\ufeff")


def _has_row_names(rows: Sequence[list[str]], is_quoted: bool, layout: Dialect) -> bool:
    """Whether the first row names all columns of the others but the first, whose cells are distinct."""
    header, *below = rows
    if not (below and all(header) and usual_width(below) == len(header) + 1):
        return False
    if len({row[0] for row in below}) < len(below) or not any(row[-1] for row in below):
        return False
    if layout.rows_given:
        return True
    # It is no title if the next row is no header. Between commas, a decimal comma also adds a cell.
    has_numbers = any(map(is_number, below[0]))
    return len(header) > 1 and (is_quoted or (has_numbers and layout.delimiter != ","))


def _below_title(rows: Sequence[list[str]], delimiter: str) -> int:
    """The first row that belongs to the table. A title fills half of the columns at most."""
    width = usual_width(rows)
    used = sorted({at for row in rows if len(row) == width for at, cell in enumerate(row) if cell})
    for position, row in enumerate(rows):
        # Between spaces, a comment may have as many words as a row has numbers.
        is_comment = row[0] == "#" and delimiter == " " and not rows[-1][0].isdigit()
        if is_comment or (len(row) != width and row[0].startswith("#")):
            continue
        unnamed_index = len(row) == width and all(row[at] for at in used[1:])
        numbers = (is_number(cell) for each in rows[position : position + 2] for cell in each if cell)
        if unnamed_index or 2 * sum(map(bool, row)) > len(used) or (len(row) == width and all(numbers)):
            return position
    return 0


def _refuse_other_formats(raw: bytes, layout: Dialect) -> None:
    """A table's text may begin with a short signature by chance, but not as a page or a pointer does."""
    start = raw[:1024]
    kind = signatures.array_format(start) or signatures.other_format(start)
    if kind and (b"\0" in start or kind.startswith(("a web page", "a pointer"))):
        raise InputError(f"cannot read {layout.name} as a table: it is {kind}")


def _head(layout: Dialect, options: TableOptions) -> Head:
    with layout.file.open("rb") as file:
        raw = file.read(HEAD_BYTES)
    _refuse_other_formats(raw, layout)
    text = decode(raw, layout.name, layout.encoding, final=False)
    if not text.strip():
        raise InputError(f"{layout.name} is empty")
    skip = options.skip_rows or 0
    if layout.sheet is None:
        by_suffix = DELIMITERS.get(text_suffix(layout.path))
        layout = replace(layout, separator=find_separator(text, skip, options.delimiter, by_suffix))
    with as_input_error(f"cannot read {layout.name} as CSV", csv.Error):
        found = records(text, layout.separator, skip)
    if not found:
        raise InputError(f"{layout.name} has no rows")
    if not layout.rows_given:
        found = found[_below_title([each.cells for each in found], layout.delimiter) :]
    rows = [each.cells for each in found]
    is_quoted = text[found[0].start :].lstrip().startswith('"')
    has_row_names = options.header is not False and _has_row_names(rows, is_quoted, layout)
    width = len(rows[0]) + has_row_names
    if width < usual_width(rows) and not layout.rows_given:
        raise InputError(
            f"{layout.name} starts with a row of {width} cells above rows of {usual_width(rows)}: name every "
            "column, or give skip_rows (the lines of a title, or 0 where rows start with names of their own)"
        )
    return Head(layout, found[0], [row for row in rows[1:] if len(row) == width], has_row_names)


def heads(path: Location, options: TableOptions) -> list[Head]:
    """The head of a text file, or of each sheet that `options` leave open. A compressed file is unpacked."""
    layout = Dialect(path, options.encoding, Separator(","), rows_given=options.skip_rows is not None)
    if not is_sheet(path):
        if options.sheet is not None:
            raise InputError(f"sheet applies only to spreadsheets, and {path} is none")
        return [_head(replace(layout, unpacked=unpack(path)), options)]
    if options.delimiter is not None:
        raise InputError(f"delimiter applies only to text files, and {path} is a spreadsheet")
    sheets = unpack_sheets(path, options.sheet, getattr(options, "decimal", None) or ".")
    found = [
        _head(replace(layout, encoding="utf-8", unpacked=text, sheet=name), options) for name, text in sheets
    ]
    return [head for head in found if len(head.names) > 1] or found  # a single column holds notes


def only_head(path: Location, options: TableOptions) -> Head:
    if len(found := heads(path, options)) > 1:
        names = ", ".join(repr(head.layout.sheet) for head in found)
        raise InputError(f"{path} has several sheets ({names}); choose one with sheet")
    return found[0]


def has_header(head: Head, options: TableOptions) -> bool:
    if options.header is not None:
        return options.header
    return not (lists_cells(head.layout.path) or head.starts_with_data)


def tidy(labels: pa.Array) -> pa.Array:
    """The cells without spaces, quotes after spaces or a formula's apostrophe. Empty ones become null."""
    text = bytes(labels.buffers()[-1] or b"")
    if b'"' in text:  # the patterns are slow on a column of measurements
        labels = pc.replace_substring_regex(labels, r'^ +"(.*)" *$', r"\1")
    labels = pc.utf8_trim_whitespace(labels)
    if b"'" in text:
        labels = pc.replace_substring_regex(labels, f"^'({FORMULA}.)", r"\1")
    return pc.if_else(pc.equal(labels, ""), None, labels)
