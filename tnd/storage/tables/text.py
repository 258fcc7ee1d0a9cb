"""CSV and TSV files. DuckDB sniffs the delimiter, and Arrow parses runs of whole lines."""

import codecs
import csv
import io
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tnd.errors import InputError
from tnd.options.tables import TableOptions
from tnd.storage.locations import Location
from tnd.storage.scratch import Scratch
from tnd.storage.tables.base import Part
from tnd.storage.tables.compressed import text_file, unpack
from tnd.storage.tables.formats import text_suffix

#: Spreadsheets run a cell that starts like this. The writer puts an apostrophe first; the reader drops it.
FORMULA = r"'*[=+\-@\t\r]"

_TOTALS = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_PART_BYTES = 2**24
_HEAD_BYTES = 2**21
_HEAD_RECORDS = 200
_LARGEST_UNSPLIT = 2**28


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


def _decode(raw: bytes, path: Location, encoding: str, final: bool = True) -> str:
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
        head = _decode(file.read(_HEAD_BYTES), path, options.encoding, final=False)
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
    names = [""] * len(cells) if options.header is False else _tidy(pa.array(cells)).to_pylist()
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


def _tidy(labels: pa.Array) -> pa.Array:
    text = bytes(labels.buffers()[-1] or b"")
    if b'"' in text:  # the patterns are slow on a column of measurements
        labels = pc.replace_substring_regex(labels, r'^ +"(.*)" *$', r"\1")
    labels = pc.utf8_trim_whitespace(labels)
    if b"'" in text:
        labels = pc.replace_substring_regex(labels, f"^'({FORMULA}.)", r"\1")
    return pc.if_else(pc.equal(labels, ""), None, labels)


@dataclass(frozen=True)
class TextPart(Part):
    dialect: Dialect
    start: int
    stop: int
    first_line: int
    is_last: bool = True

    def read(self, columns: Sequence[str]) -> Iterator[pa.Array]:
        cells = {}
        filled = np.zeros(1, bool)
        for name, column in zip(self.dialect.columns, self._parse().columns, strict=True):
            column = column.combine_chunks()
            labels = _tidy(column.dictionary)
            cells[name] = pa.DictionaryArray.from_arrays(column.indices, labels, safe=False)
            if not filled.all():
                filled = filled | labels.is_valid().to_numpy(zero_copy_only=False)[column.indices.to_numpy()]
        if self.is_last and not self.dialect.rows_given and filled.any():
            last = int(np.flatnonzero(filled)[-1]) if not filled.all() else -1
            self._refuse_totals(cells[self.dialect.columns[0]], last)
        return (cells[name] if filled.all() else cells[name].filter(filled) for name in columns)

    def _refuse_totals(self, first_column: pa.DictionaryArray, last: int) -> None:
        codes = first_column.indices.to_numpy()
        label = first_column[last].as_py() if len(codes) else None
        if _TOTALS.fullmatch(label or "") and np.count_nonzero(codes == codes[last]) == 1:
            raise InputError(
                f"the last row of {self.dialect.path} looks like a row of totals; remove it, "
                "or give skip_rows (0 where there is no title) to read every row as data"
            )

    def _parse(self) -> pa.Table:
        dialect = self.dialect
        with dialect.file.open("rb") as file:
            file.seek(self.start)
            whole = _decode(file.read(self.stop - self.start), dialect.path, dialect.encoding)
        text = whole[0 if self.start else dialect.preamble :]
        # Arrow lets an open quote swallow the rest. This blank last row shows whether one did.
        body = f"{text}\n{dialect.delimiter * len(dialect.columns)}\n".encode()
        uneven: list[pyarrow.csv.InvalidRow] = []
        blank: list[str] = []

        def on_uneven_row(row: pyarrow.csv.InvalidRow) -> str:
            if row.text.replace(dialect.delimiter, "").replace('""', "").strip():
                uneven.append(row)
                return "error"
            blank.append(row.text)
            return "skip"

        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(body),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(body) + 1, column_names=dialect.columns
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter, newlines_in_values=True, invalid_row_handler=on_uneven_row
                ),
                pyarrow.csv.ConvertOptions(column_types=self._column_types()),
            )
        except pa.ArrowInvalid:
            if not uneven:
                raise InputError(f"cannot read {dialect.path} as CSV from line {self.first_line}") from None
            before = whole[: max(0, f"\n{whole}".replace("\r", "\n").find(_as_lines(uneven[0].text)))]
            raise InputError(
                f"line {self.first_line + len(before.splitlines())} of {dialect.path} has "
                f"{uneven[0].actual_columns} cells separated by {dialect.delimiter!r}, not "
                f"{uneven[0].expected_columns}; mend or remove it, or check its quotes"
            ) from None
        if blank[-1:] != [dialect.delimiter * len(dialect.columns)]:
            raise InputError(f"{dialect.path} has a quote that is never closed, after line {self.first_line}")
        return table

    def _column_types(self) -> dict[str, pa.DataType]:
        return dict.fromkeys(self.dialect.columns, pa.dictionary(pa.int32(), pa.string()))


def _as_lines(row: str) -> str:
    return "\n" + row.replace("\r", "\n")[:200]


def split(dialect: Dialect, most_bytes: int | None = None) -> list[TextPart]:
    """Cut the file at line ends that lie outside quotes."""
    size, part_bytes = dialect.file.stat().st_size, min(_PART_BYTES, most_bytes or _PART_BYTES)
    if not '\n"'.encode(dialect.encoding).endswith(b'\n"'):
        if size > _LARGEST_UNSPLIT:
            raise InputError(f"{dialect.path} is too large to read as {dialect.encoding}; save it as UTF-8")
        return [TextPart(dialect, 0, size, 1)]
    parts, start, line = [], 0, 1
    with dialect.file.open("rb") as file:
        while size - start > part_bytes:
            block = file.read(part_bytes) + file.readline(_LARGEST_UNSPLIT)
            quotes, lines = (int(np.count_nonzero(np.frombuffer(block, np.uint8) == byte)) for byte in b'"\n')
            # A stray quote, as in 5", never evens out. A wrong cut cannot pass: it leaves a quote open.
            stop, nearest = file.tell(), (file.tell(), lines)
            while (
                quotes % 2
                and stop - start < part_bytes + _HEAD_BYTES
                and (more := file.readline(_HEAD_BYTES))
            ):
                quotes, lines, stop = quotes + more.count(b'"'), lines + 1, stop + len(more)
            stop, lines = nearest if quotes % 2 else (stop, lines)
            if stop - start > _LARGEST_UNSPLIT:
                raise InputError(f"{dialect.path} has no line feeds; save it with LF or CRLF line ends")
            parts.append(TextPart(dialect, start, stop, line, is_last=False))
            start, line = file.seek(stop), line + lines
    return [*parts, TextPart(dialect, start, size, line)]
