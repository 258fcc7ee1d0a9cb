"""A long table as a tensor: a column of labels for each dim, and a column of values."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
from toolz import concat

from tnd.budget import thread_resources
from tnd.errors import InputError
from tnd.options.tables import OpenDataOptions, TableOptions
from tnd.storage.arrays.labelled import labelled, shown_label
from tnd.storage.cells.long_columns import choose_columns, find_column, with_values
from tnd.storage.cells.sorted_cells import Cells, SortedCells
from tnd.storage.files.locations import Location
from tnd.storage.files.patterns import natural
from tnd.storage.files.scratch import Scratch
from tnd.storage.tables import spelling
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.labels import loosely
from tnd.storage.tables.opening import open_in_parts

#: Larger parts than this memory allows are no quicker, and with less the sorted runs get too many.
_MOST_MEMORY, _LEAST_MEMORY = 256 * 2**20, 32 * 2**20
_MOST_CELLS = 2**40
#: Sparser than this, a column that the user did not name as a dim is unlikely to be one.
_CELLS_A_ROW = 20

log = logging.getLogger("tnd")


@dataclass(frozen=True)
class Batch:
    """The rows of one part."""

    labels: list[pa.DictionaryArray]
    #: By the decimal mark that they were read with.
    values: dict[str, np.ndarray]
    doubtful: str | None = None


@dataclass(frozen=True)
class Pace:
    """How much is read and sorted at a time, so that it fits the memory budget."""

    threads: int
    text_bytes: int
    part_rows: int
    sorted_rows: int

    @classmethod
    def within_budget(cls) -> "Pace":
        resources = thread_resources()
        memory = min(max(resources.driver_memory, _LEAST_MEMORY), _MOST_MEMORY)
        threads = min(resources.threads, 4)
        # A part under way takes about ten times its text, and a row that is sorted about 64 bytes.
        text_bytes = memory // 64 // max(threads, 2)
        return cls(threads, text_bytes, text_bytes // 16, memory // 256)


def _in_groups(batches: Iterator[Batch], least_rows: int) -> Iterator[list[Batch]]:
    """Parts are small while they are text. Together, they cost fewer lookups of labels and fewer runs."""
    group: list[Batch] = []
    rows = 0
    for batch in batches:
        group.append(batch)
        if (rows := rows + len(batch.labels[0])) >= least_rows:
            yield group
            group, rows = [], 0
    if group:
        yield group


class LongReader:
    """Reads the rows once. It keeps the labels, and leaves codes and values in scratch files."""

    def __init__(self, tables: list[Table], options: OpenDataOptions) -> None:
        self.tables, self.options, self.name = tables, options, tables[0].name
        self.dims, self.variable = choose_columns(tables[0], options)
        self._marks: list[str] = [options.decimal] if options.decimal else [".", ","]
        dialects = [part.dialect for table in tables if table.is_text for part in table.parts]
        self._points_may_group = any(dialect.delimiter == ";" for dialect in dialects)
        self._scratch = Scratch(self.name)
        self.labels_seen: dict[str, pa.Array] = {}
        self.rows, self._stored, self.dtype = 0, 0, np.dtype(np.float32)

    def read(self, pace: Pace) -> None:
        marks, doubtful = self._marks, None
        for group in _in_groups(self._batches(pace), pace.sorted_rows // 2):
            if not (marks := [mark for mark in marks if all(mark in batch.values for batch in group)]):
                raise InputError(f"{self._where(self.variable)} has both decimal points and decimal commas")
            doubtful = next(filter(None, [doubtful, *(batch.doubtful for batch in group)]), None)
            codes = [self._codes(dim, [b.labels[at] for b in group]) for at, dim in enumerate(self.dims)]
            np.save(self._scratch / f"{self._stored}-codes.npy", codes)
            for mark in marks:
                values = np.concatenate([batch.values[mark] for batch in group])
                np.save(self._scratch / f"{self._stored}-{mark}.npy", values)
            self.dtype = np.promote_types(self.dtype, values.dtype)
            self.rows, self._stored = self.rows + len(codes[0]), self._stored + 1
        if not self.rows:
            raise InputError(f"{self.name} has no rows")
        if doubtful and len(marks) > 1:
            raise spelling.unclear_number(doubtful, self._where(self.variable))
        self.value_marks = marks
        pa.default_memory_pool().release_unused()

    def _where(self, column: str) -> str:
        return f"column {column!r} of {self.name}"

    def _batches(self, pace: Pace) -> Iterator[Batch]:
        waiting: deque[Future[Batch]] = deque()
        with ThreadPoolExecutor(pace.threads, "tnd") as pool:
            for table in self.tables:
                columns = [find_column(table, name) for name in (*self.dims, self.variable)]
                for piece in concat(part.pieces(columns, pace.part_rows) for part in table.parts):
                    waiting.append(pool.submit(self._parse, table, piece, columns))
                    if len(waiting) > pace.threads:
                        yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    def _parse(self, table: Table, part: Part, columns: list[str]) -> Batch:
        *labels, cells = with_values(part, columns[-1]).read(columns)

        def row(at: int) -> str:
            named = zip(columns, (*labels, cells), strict=True)
            return f"the row ({', '.join(f'{name}={c[at].as_py()}' for name, c in named)}) of {table.name}"

        for position, column in enumerate(labels):
            if pa.types.is_nested(column.type):
                raise InputError(f"{self._where(columns[position])} holds {column.type}, which are no labels")
            if column.type in (pa.float32(), pa.float64()):
                column = pc.add(column, pa.scalar(0.0, column.type))  # to Arrow, -0.0 is another label
            labels[position] = column = column.dictionary_encode()
            empty = column.dictionary.is_null(nan_is_null=True).take(column.indices).fill_null(True)
            if (at := pc.index(empty, True).as_py()) >= 0:
                raise InputError(f"{row(at)} has no {columns[position]}; fill it in or remove the row")
        values = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
        if not _is_text(values):
            return Batch(labels, dict.fromkeys(self._marks, self._numbers(values)))
        texts = spelling.without_missing(values, table.missing)
        if not (found := spelling.readings(texts, self._marks)):
            at = max(spelling.first_misfit(texts, mark) for mark in self._marks)
            raise InputError(
                f"{row(at)} has a {columns[-1]} that is no number like those above it; mend it, or name "
                "it in missing if it marks a missing cell"
            )
        found = {mark: self._unmarked(numbers) for mark, numbers in found.items()}
        return Batch(labels, found, spelling.doubtful(texts, found, self._points_may_group))

    def _numbers(self, values: pa.Array) -> np.ndarray:
        kinds = (
            pa.types.is_integer,
            pa.types.is_floating,
            pa.types.is_decimal,
            pa.types.is_boolean,
            pa.types.is_null,
        )
        if not any(is_kind(values.type) for is_kind in kinds):
            raise InputError(f"{self._where(self.variable)} holds {values.type} values, not numbers")
        wide = values if values.type == pa.float32() else values.cast(pa.float64(), safe=False)
        return self._unmarked(wide.to_numpy(zero_copy_only=False))

    def _unmarked(self, numbers: np.ndarray) -> np.ndarray:
        """A number that marks missing cells does so in any spelling."""
        marks = pd.to_numeric(list(self.options.missing), errors="coerce").astype(numbers.dtype)
        return np.where(np.isin(numbers, marks), np.nan, numbers) if len(marks) else numbers

    def _codes(self, dim: str, batches: list[pa.DictionaryArray]) -> np.ndarray:
        """Each row's position among the labels in the order in which they were first met."""
        used = [pc.unique(labels.indices) for labels in batches]
        found = [labels.dictionary.take(at) for labels, at in zip(batches, used, strict=True)]
        seen = self.labels_seen.get(dim, found[0][:0])
        try:
            new = pa.concat_arrays([each.cast(seen.type) for each in found])
        except pa.ArrowException:
            other = next(each.type for each in found if each.type != seen.type)
            raise InputError(f"column {dim!r} holds {seen.type} in one file and {other} in another") from None
        self.labels_seen[dim] = seen = pc.unique(pa.concat_arrays([seen, new]))
        positions, codes = pc.index_in(new, seen).to_numpy(), []
        for labels, at in zip(batches, used, strict=True):
            own = np.zeros(len(labels.dictionary), np.int32)
            own[at.to_numpy()], positions = positions[: len(at)], positions[len(at) :]
            codes.append(own[labels.indices.to_numpy()])
        return np.concatenate(codes)

    def coordinate(self, dim: str) -> tuple[np.ndarray, np.ndarray]:
        """The dim's sorted labels, and the position among them of each code."""
        seen, where = self.labels_seen[dim], self._where(dim)
        if not _is_text(seen):
            if pa.types.is_date(seen.type) or pa.types.is_timestamp(seen.type):
                seen = seen.cast(pa.timestamp("ns" if getattr(seen.type, "unit", "") == "ns" else "us"))
            elif pa.types.is_decimal(seen.type):
                seen = seen.cast(pa.float64())
            return np.unique(seen.to_numpy(zero_copy_only=False), return_inverse=True)
        texts = spelling.tidy_labels(seen)
        labels = spelling.date_labels(texts, self.options.date_format, where)
        if labels is None and self.tables[0].is_text:
            spelling.require_no_gap(seen, self.options.missing, where)
            # One file has one decimal mark, so values that settle it do so for the labels too.
            for marks in (self.value_marks, self._marks):
                if (labels := spelling.number_labels(seen, marks, self._points_may_group, where)) is not None:
                    break
        if labels is not None:
            return np.unique(labels, return_inverse=True)
        ordered = pd.Index(sorted(set(texts), key=natural), object)
        spelled: dict[str, str] = {}
        for label in ordered:  # either may be meant, as with the genotypes AA and Aa
            if (other := spelled.setdefault(loosely(label), label)) != label:
                log.warning("%s has both %r and %r, which count as two labels", where, other, label)
                break
        return ordered.to_numpy(), ordered.get_indexer(texts)

    def cells(self, positions: Sequence[np.ndarray], shape: tuple[int, ...]) -> Iterator[Cells]:
        for number in range(self._stored):
            files = [self._scratch / f"{number}-{name}.npy" for name in ("codes", self.value_marks[0])]
            codes, values = map(np.load, files)
            for file in files:
                file.unlink()
            yield (
                np.ravel_multi_index([at[code] for at, code in zip(positions, codes, strict=True)], shape),
                values,
            )


def _is_text(values: pa.Array) -> bool:
    return values.type in (pa.string(), pa.large_string())


def open_long_table(files: Sequence[Location], options: OpenDataOptions) -> xr.DataArray:
    if options.concat_dim is not None:
        raise InputError("concat_dim does not apply to tables, whose rows say where they belong")
    chosen = TableOptions.parse(
        options.model_dump(include=set(TableOptions.model_fields), exclude_defaults=True)
    )
    pace = Pace.within_budget()
    reader = LongReader([open_in_parts(file, chosen, pace.text_bytes) for file in files], options)
    reader.read(pace)
    labels, positions = zip(*map(reader.coordinate, reader.dims), strict=True)
    coordinates, shape = dict(zip(reader.dims, labels, strict=True)), tuple(map(len, labels))
    if options.date_format not in (None, "text") and all(each.dtype.kind != "M" for each in labels):
        raise InputError(
            f"no column of labels in {reader.name} is text in the format {options.date_format!r}"
        )
    if math.prod(shape) > (_MOST_CELLS if options.dim_names else _CELLS_A_ROW * reader.rows):
        sizes = " × ".join(f"{len(each):,} {dim}" for dim, each in coordinates.items())
        advice = (
            "that is more than 2^40" if options.dim_names else "name the columns that are dims in dim_names"
        )
        raise InputError(f"the {reader.rows:,} rows of {reader.name} would span {sizes} cells; {advice}")

    def repeated(key: int) -> InputError:
        at = zip(coordinates.items(), np.unravel_index(key, shape), strict=True)
        cell = ", ".join(f"{dim}={shown_label(each[index])}" for (dim, each), index in at)
        source = reader.name + (" and the other files" if len(files) > 1 else "")
        return InputError(
            f"the cell ({cell}) has more than one row in {source}; keep one, or add to dim_names"
        )

    fill = 0.0 if options.absent == "zero" else np.nan
    cells = reader.cells(positions, shape)
    values = SortedCells(shape, reader.dtype, fill, cells, repeated, tuple(map(str, files)), pace.sorted_rows)
    return labelled(values, reader.dims, reader.variable).assign_coords(coordinates)
