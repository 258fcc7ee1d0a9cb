"""The rows of text files. Arrow parses runs of whole lines."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tnd.errors import InputError
from tnd.storage.tables.base import Part
from tnd.storage.tables.delimiters import squeezed
from tnd.storage.tables.dialect import HEAD_BYTES, Dialect, decode, tidy

_TOTALS = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_CODED_TEXT = pa.dictionary(pa.int32(), pa.string())
_PART_BYTES = 2**24
#: The most bytes that are parsed at once, where a file cannot be cut at line feeds.
_LARGEST_UNSPLIT = 2**28


@dataclass(frozen=True)
class TextPart(Part):
    """The lines between two byte offsets. Blank rows are dropped, and cells are tidied."""

    dialect: Dialect
    start: int
    stop: int
    first_line: int
    is_last: bool = True
    #: Columns of measurements, which hardly repeat: looking for equal cells would double the time.
    measured: Sequence[str] = ()
    #: Further columns that have one label in all rows, from the file's folders.
    keys: Mapping[str, str | None] = field(default_factory=dict)

    def read(self, columns: Sequence[str]) -> Iterator[pa.Array]:
        cells = {}
        filled = np.zeros(1, bool)
        types = [pa.string() if name in self.measured else _CODED_TEXT for name in self.dialect.columns]
        table = self._parse(types)
        for name, column in zip(self.dialect.columns, table.columns, strict=True):
            column = column.combine_chunks()
            if name in self.measured:
                codes, labels = np.arange(len(column), dtype=np.int32), tidy(column)
            else:
                codes, labels = column.indices.to_numpy(), tidy(column.dictionary)
            cells[name] = pa.DictionaryArray.from_arrays(codes, labels, safe=False)
            if not filled.all():
                filled = filled | labels.is_valid().to_numpy(zero_copy_only=False)[codes]
        for name, label in self.keys.items():
            only = tidy(pa.array([label], pa.string()))
            cells[name] = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), only, safe=False)
        self._refuse_totals(cells[self.dialect.columns[0]], filled)
        return (cells[name] if filled.all() else cells[name].filter(filled) for name in columns)

    def grid(self) -> pa.Array:
        """All cells, one column after the other. This spares a wide file the work for each column."""
        table = self._parse([pa.string()] * len(self.dialect.columns))
        cells = tidy(pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks]))
        filled = cells.is_valid().to_numpy(zero_copy_only=False).reshape(table.shape[::-1]).any(axis=0)
        self._refuse_totals(cells[: len(table)], filled)
        return cells if filled.all() else cells.filter(np.tile(filled, table.num_columns))

    def _refuse_totals(self, first_column: pa.Array, filled: np.ndarray) -> None:
        if not self.is_last or self.dialect.rows_given or not filled.any():
            return
        label = first_column[-1 if filled.all() else int(np.flatnonzero(filled)[-1])].as_py()
        if _TOTALS.fullmatch(label or "") and pc.equal(first_column, label).true_count == 1:
            raise InputError(
                f"the last row of {self.dialect.name} looks like a row of totals; remove it, "
                "or give skip_rows (0 where there is no title) to read every row as data"
            )

    def _parse(self, types: Sequence[pa.DataType]) -> pa.Table:
        dialect, delimiter = self.dialect, self.dialect.delimiter
        with dialect.file.open("rb") as file:
            file.seek(self.start)
            whole = decode(file.read(self.stop - self.start), dialect.name, dialect.encoding)
        whole = squeezed(whole) if dialect.separator.aligned else whole
        text = whole[0 if self.start else dialect.preamble :]
        # Arrow lets an open quote swallow the rest. This blank last row shows whether one did.
        body = f"{text}\n{delimiter * len(dialect.columns)}\n".encode()
        uneven: list[csv.InvalidRow] = []
        blank: list[str] = []

        def on_uneven(row: csv.InvalidRow) -> str:
            if row.text.replace(delimiter, "").replace('""', "").strip():
                uneven.append(row)
                return "error"
            blank.append(row.text)
            return "skip"

        names = list(map(str, range(len(types))))
        try:
            table = csv.read_csv(
                pa.BufferReader(body),
                csv.ReadOptions(use_threads=False, block_size=len(body) + 1, column_names=names),
                csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_uneven),
                csv.ConvertOptions(column_types=dict(zip(names, types, strict=True))),
            )
        except pa.ArrowInvalid:
            if not uneven:
                raise InputError(f"cannot read {dialect.path} as CSV from line {self.first_line}") from None
            row = uneven[0]
            at = f"\n{whole}".replace("\r", "\n").find(f"\n{row.text[:200]}".replace("\r", "\n"))
            line = self.first_line + len(whole[: max(0, at)].splitlines())
            raise InputError(
                f"line {line} of {dialect.name} has {row.actual_columns} cells separated by {delimiter!r}, "
                f"not {row.expected_columns}; mend it, check its quotes, or give delimiter or skip_rows"
            ) from None
        if blank[-1:] != [delimiter * len(dialect.columns)]:
            raise InputError(f"{dialect.path} has a quote that is never closed, after line {self.first_line}")
        return table


def split(dialect: Dialect, most_bytes: int | None = None) -> list[TextPart]:
    """Cut the file at line ends that lie outside quotes."""
    size, part_bytes = dialect.file.stat().st_size, min(_PART_BYTES, most_bytes or _PART_BYTES)
    if not '\n"'.encode(dialect.encoding).endswith(b'\n"'):
        if size > _LARGEST_UNSPLIT:
            raise InputError(f"{dialect.path} is too large to read as {dialect.encoding}; save it as UTF-8")
        return [TextPart(dialect, 0, size, 1)]
    parts = []
    start = 0
    line = 1
    with dialect.file.open("rb") as file:
        while size - start > part_bytes:
            block = file.read(part_bytes) + file.readline(_LARGEST_UNSPLIT)
            quotes, lines = (int(np.count_nonzero(np.frombuffer(block, np.uint8) == byte)) for byte in b'"\n')
            # A stray quote, as in 5", never evens out. A wrong cut cannot pass: it leaves a quote open.
            stop, nearest = file.tell(), (file.tell(), lines)
            farthest = start + part_bytes + HEAD_BYTES
            while quotes % 2 and stop < farthest and (more := file.readline(HEAD_BYTES)):
                quotes, lines, stop = quotes + more.count(b'"'), lines + 1, stop + len(more)
            stop, lines = nearest if quotes % 2 else (stop, lines)
            if stop - start > _LARGEST_UNSPLIT:
                raise InputError(f"{dialect.path} has no line feeds; save it with LF or CRLF line ends")
            parts.append(TextPart(dialect, start, stop, line, is_last=False))
            start, line = file.seek(stop), line + lines
    return [*parts, TextPart(dialect, start, size, line)]
