"""A matrix in a text file or a sheet, and several of them as one tensor. Each is parsed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr

from tnd.budget import memory_budget
from tnd.errors import InputError
from tnd.options.tables import OpenDataOptions
from tnd.storage.arrays.file_arrays import NpyHeader, RawArray, VariableArray
from tnd.storage.arrays.joined import FileTensor, join
from tnd.storage.arrays.labelled import default_dims, labelled
from tnd.storage.arrays.readable import Readable
from tnd.storage.cells.coordinates import LabelReading
from tnd.storage.cells.matrix_layout import (
    MOST_DIMS,
    Layout,
    filled_span,
    find_layout,
    first_row,
    lists_cells,
)
from tnd.storage.files.locations import Location
from tnd.storage.files.scratch import Scratch
from tnd.storage.tables import spelling, text
from tnd.storage.tables.dialect import Head, has_header, heads
from tnd.storage.tables.folder_keys import Keys, keys_of

_VALUES = "values"
_FLOAT = np.dtype(np.float64)
#: So few values travel with a task rather than through a file.
_HELD_BYTES = 2**23
#: A part under way takes about this many times its text.
_GROWTH = 32


class _Parsed(RawArray):
    def __init__(self, source: Location, scratch: Scratch, start: int, shape: tuple[int, int]) -> None:
        super().__init__(source, start, NpyHeader(shape, False, _FLOAT))
        self._scratch = scratch

    def _file(self) -> Path:
        return self._scratch / _VALUES


@dataclass(frozen=True)
class _Matrix:
    """A parsed matrix, whose values lie in the scratch file from the byte `start` on."""

    source: Location
    sheet: str | None
    start: int
    shape: tuple[int, int]
    corner: str
    #: Of the rows and of the columns.
    labels: tuple[np.ndarray | None, np.ndarray | None]


class _Parser:
    def __init__(self, head: Head, layout: Layout, options: OpenDataOptions) -> None:
        self._layout, self._options = layout, options
        self._dialect = head.dialect(layout.header)
        self._span = filled_span(head)
        self._names = first_row(head)
        self._columns = self._dialect.columns[self._span]
        self._as_table = head.dialect(has_header(head, options)).columns[self._span]
        self._reading = LabelReading.of_text(options, [self._dialect.delimiter])

    def _no_matrix(self, reason: str, remedy: str) -> InputError:
        return InputError(
            f"{self._dialect.name} {reason}. If it is a long table, name its column of values with variable "
            f"({', '.join(self._as_table[:20])}); if it is a matrix, {remedy}"
        )

    def _grids(self) -> Iterator[tuple[pa.Array, int]]:
        """For each part, its cells column by column, and its number of rows."""
        for part in text.split(self._dialect, max(2**16, memory_budget() // 2 // _GROWTH)):
            cells = part.grid()
            rows = len(cells) // len(self._dialect.columns)
            inner = cells[self._span.start * rows : self._span.stop * rows]
            if len(inner) - inner.null_count < len(cells) - cells.null_count:
                raise InputError(f"{self._dialect.name} has cells in a column without a name; remove them")
            if rows:
                yield inner, rows

    def _refuse_long_table(self, cells: pa.Array, rows: int) -> None:
        columns = (cells[at * rows : (at + 1) * rows] for at in range(min(len(self._names), MOST_DIMS)))
        codes = [each.dictionary_encode("encode").indices.to_numpy().astype(np.int64) for each in columns]
        if self._options.row_labels is None and lists_cells(codes):
            raise self._no_matrix("has columns that look like labels", "set row_labels to true or false")

    def _no_number(self, texts: pa.Array, rows: int, before: int, marks: list[str]) -> InputError:
        at = max(0, *(spelling.first_misfit(texts, mark) for mark in marks))
        column, row = divmod(at, rows)
        place = f"row {before + row + 1} of column {self._columns[column + self._layout.row_labels]!r}"
        reason = f"has {texts[at].as_py()!r:.40} in {place}, which is no number like the others"
        return self._no_matrix(
            reason, "mend or remove that, or name it in missing if it marks a missing cell"
        )

    def _write(self, out: IO[bytes], marks: list[str]) -> tuple[int, list[pa.Array], list[str]]:
        """Append the values. Gives the number of rows, their labels, and the decimal marks that fit."""
        start, count, labels = out.tell(), 0, []
        ambiguous, used = None, marks[0]
        for cells, rows in self._grids():
            if not count:
                self._refuse_long_table(cells, rows)
            if self._layout.row_labels:
                labels.append(pa.concat_arrays([cells[:rows]]))  # a copy, so that the part can go
                cells = cells[rows:]
            texts = spelling.without_missing(cells, self._options.missing)
            if not (found := spelling.numbers_by_mark(texts, marks)):
                raise self._no_number(texts, rows, count, marks)
            if count and used not in found:  # the rows so far may have been read with the wrong mark
                out.seek(start)
                return self._write(out, list(found))
            found = {mark: spelling.masked(values, self._options.missing) for mark, values in found.items()}
            ambiguous = ambiguous or spelling.first_ambiguous(texts, found, self._reading.points_may_group)
            marks = list(found)
            out.write(found[used := marks[0]].reshape(-1, rows).T.tobytes())
            count += rows
        if not count:
            raise InputError(f"{self._dialect.name} has no rows")
        if ambiguous and len(marks) > 1:
            raise spelling.ambiguous_number(ambiguous, self._dialect.name)
        return count, labels, marks

    def _labels(self, cells: pa.Array, marks: list[str], kind: str) -> np.ndarray:
        if cells.null_count:
            at = pc.index(cells.is_null(), True).as_py() + 1
            raise self._no_matrix(f"has no label for {kind} {at} of its values", "fill it in")
        name = self._names[0] if kind == "row" and self._layout.header else ""
        where = f"the {'first column' if kind == 'row' else 'header'} of {self._dialect.name}"
        labels = self._reading.labels(cells, marks, where, name)
        option, line = ("row_labels", "column") if kind == "row" else ("header", "row")
        if getattr(self._options, option) is None and (twice := pd.Index(labels).duplicated()).any():
            reason = f"has the label {cells[int(twice.argmax())].as_py()!r} in several {kind}s"
            raise self._no_matrix(reason, f"set {option} to true, which takes one {line} for labels")
        return labels

    def parse(self, out: IO[bytes]) -> _Matrix:
        if len(self._names) <= self._layout.row_labels:
            raise InputError(f"{self._dialect.name} has a column of labels, but none of values")
        start = out.tell()
        rows, first_column, marks = self._write(out, self._reading.marks)
        names = self._names[self._layout.row_labels :]
        header = pa.array([name or None for name in names], pa.string())
        labels = (
            self._labels(pa.concat_arrays(first_column), marks, "row") if first_column else None,
            self._labels(header, marks, "column") if self._layout.header else None,
        )
        corner = self._names[0] if all(self._layout) else ""
        return _Matrix(self._dialect.path, self._dialect.sheet, start, (rows, len(names)), corner, labels)


def _parse_all(files: Sequence[Location], options: OpenDataOptions, out: IO[bytes]) -> list[list[_Matrix]]:
    """The matrices of each file. The first one's layout holds for all."""
    layout = None
    matrices: list[list[_Matrix]] = []
    for file in files:
        matrices.append([])
        for head in heads(file, options):
            try:
                layout = layout or find_layout(head, options)
                matrices[-1].append(_Parser(head, layout, options).parse(out))
            except InputError as error:
                if head.layout.sheet is None or options.sheet is not None:
                    raise
                raise InputError(f"{error}. To read just one sheet, name it with sheet") from None
    return matrices


def _dims(matrices: list[_Matrix], options: OpenDataOptions) -> Sequence[str]:
    """A corner names the rows, unless it names the sample or both dims, as in em/ex."""
    if options.dim_names is None:
        rows, columns = default_dims(2)
        corner, *others = {matrix.corner for matrix in matrices}
        is_name = corner[:1].isalpha() and corner != columns and not set(corner) & set("/\\")
        return corner if is_name and not others else rows, columns
    if len(set(options.dim_names)) != len(options.dim_names) or len(options.dim_names) != 2:
        raise InputError(
            f"dim_names names neither columns of {matrices[0].source} nor a matrix's two dims; concat_dim "
            "names the dim that joins several matrices"
        )
    return options.dim_names


def _key_labels(keys: Sequence[Keys], options: OpenDataOptions) -> list[dict[str, Any]]:
    """For each file, the labels that its key=value folders give it."""
    reading = LabelReading.of_text(options, [])
    labels = {}
    for name in dict.fromkeys(name for each in keys for name in each):
        if (cells := pa.array([each.get(name) for each in keys], pa.string())).null_count:
            raise InputError(f"only some of the files lie in a folder that gives their {name}")
        labels[name] = reading.labels(cells, reading.marks, f"the folder key {name!r}", name)
    return [{name: values[at] for name, values in labels.items()} for at in range(len(keys))]


def open_matrices(files: Sequence[Location], root: Location, options: OpenDataOptions) -> xr.DataArray:
    """A workbook's sheets run along `sheet`, and files are joined as those of any other format are."""
    if options.absent != "missing":
        raise InputError("absent applies only to long tables; name the column of values with variable")
    scratch = Scratch(files[0])
    with (scratch / _VALUES).open("wb") as out:
        found = _parse_all(files, options, out)
        is_held = out.tell() <= _HELD_BYTES
    dims = _dims([matrix for own in found for matrix in own], options)

    def tensor(matrix: _Matrix) -> xr.DataArray:
        values: Readable = _Parsed(matrix.source, scratch, matrix.start, matrix.shape)
        if is_held:
            values = VariableArray(xr.Variable(dims, values[:, :]), values.path)
        coords = {dim: labels for dim, labels in zip(dims, matrix.labels, strict=True) if labels is not None}
        return labelled(values, dims).assign_coords(coords)

    def of_file(matrices: list[_Matrix]) -> xr.DataArray:
        if len(matrices) == 1:
            return tensor(matrices[0])
        sheets = [
            (f"sheet {m.sheet!r} of {m.source}", tensor(m).assign_coords(sheet=m.sheet)) for m in matrices
        ]
        return join([FileTensor(*sheet) for sheet in sheets], "sheet")

    keys = _key_labels([keys_of(file, root) for file in files], options)
    keyed = zip(files, found, keys, strict=True)
    pieces = [FileTensor(str(file), of_file(matrices).assign_coords(own)) for file, matrices, own in keyed]
    if len(pieces) == 1 and options.concat_dim is None:
        return pieces[0].x
    return join(pieces, options.concat_dim)
