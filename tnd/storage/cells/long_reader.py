"""Reads a long table, which has a column of labels for each dim and one or more columns of values.

Each part is parsed by itself, on any thread or worker. The parts' `Contents` are combined into the table's,
which give the coordinates. Only then can the labels of a parsed part be turned into positions.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tnd.errors import InputError
from tnd.options.tables import OpenDataOptions
from tnd.storage.arrays.labelled import hashed
from tnd.storage.cells.coordinates import LabelReading
from tnd.storage.files.patterns import natural
from tnd.storage.tables import spelling
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.formats import lists_cells
from tnd.storage.tables.labels import is_text, number_type, plain
from tnd.storage.tables.rule import key
from tnd.storage.tables.text import TextPart


class Contents(NamedTuple):
    """What some rows hold."""

    rows: int
    #: For each dim, the labels as the table spells them.
    labels: list[pa.Array]
    #: The decimal marks with which all the values can be read.
    marks: list[str]
    #: A value that depends on the mark, such as 1,234.
    ambiguous: str | None
    dtype: np.dtype


class ParsedPart(NamedTuple):
    """For each dim, the rows' labels; and for each decimal mark that fits, the columns of values."""

    labels: list[pa.DictionaryArray]
    values: dict[str, list[np.ndarray]]
    contents: Contents


def _index(labels: pa.Array) -> pd.Index:
    """Text becomes objects, since pandas would convert its own type of text at each lookup."""
    return pd.Index(labels.to_numpy(zero_copy_only=False), object if is_text(labels) else None)


class LabelLookup(NamedTuple):
    """The distinct labels of a column as it spells them, and the position of each along its dim."""

    spelled: pd.Index
    type: pa.DataType
    positions: np.ndarray

    def locate(self, column: pa.DictionaryArray) -> np.ndarray:
        """Each row's position along the dim."""
        found = hashed(self.spelled).get_indexer(_index(column.dictionary.cast(self.type)))
        if found.min(initial=0) < 0:
            raise InputError("the table changed while it was being read")
        return self.positions[found].take(column.indices.to_numpy())


def _dictionary_encoded(column: pa.Array) -> pa.DictionaryArray:
    """The column with a dictionary of just the labels that occur, a null among them."""
    if pa.types.is_dictionary(column.type):
        encoded = column.indices.dictionary_encode("encode")
        labels = column.dictionary.take(encoded.dictionary)
    else:
        encoded = column.dictionary_encode("encode")
        labels = encoded.dictionary
    if labels.type in (pa.float32(), pa.float64()):
        labels = pc.add(labels, pa.scalar(0.0, labels.type))  # to Arrow, -0.0 is another label
    return pa.DictionaryArray.from_arrays(encoded.indices, labels, safe=False)


def _distinct(arrays: list[pa.Array], dim: str) -> pa.Array:
    """Numbers beside text become text, since the other way would merge codes."""
    kind = next(filter(is_text, arrays), arrays[0]).type
    try:
        return pc.unique(pa.concat_arrays([labels.cast(kind) for labels in arrays]))
    except pa.ArrowException:
        kinds = sorted({str(labels.type) for labels in arrays})
        raise InputError(f"column {dim!r} holds {kinds[0]} in one part and {kinds[-1]} in another") from None


def lists_cells_only(table: Table) -> bool:
    """Whether its format says that its last column holds values, and the others labels."""
    return table.is_text and lists_cells(table.parts[0].dialect.path)


def _starting_empty(table: Table, columns: list[str]) -> list[str]:
    cells = table.parts[0].read(columns) if columns else ()
    return [name for name, each in zip(columns, cells, strict=True) if not plain(each).is_valid().true_count]


def _roles(table: Table, options: OpenDataOptions, channels: Sequence[str]) -> tuple[list[str], list[str]]:
    """The names of the dims and of the values, spelled as the user did. `channels` overrule `variable`."""
    variables = list(channels or filter(None, [options.variable]))
    if not variables and lists_cells_only(table):
        variables = [table.parts[0].dialect.columns[-1]]
    taken = list(map(table.find, (*(options.dim_names or ()), *variables)))
    rest = [column for column in table.columns if column not in (*taken, table.row_names)]
    if not (variables and options.dim_names):  # a separator at the end of each row, or a margin, is no column
        empty = _starting_empty(table, [column for column in rest if column in table.unnamed])
        rest = [column for column in rest if column not in empty]
    if len(set(taken)) < len(taken):
        raise InputError(f"dim_names and {'channel' if channels else 'variable'} name a column twice")
    if not variables and (options.dim_names is None or len(rest) != 1):
        choices = ", ".join(rest[:50])
        raise InputError(f"{table.name} is a table; name its column of values with variable: {choices}")
    if not (dims := list(options.dim_names or rest)):
        raise InputError(f"{table.name} has no column of labels besides {variables[0]!r}")
    return dims, variables or rest


class LongReader:
    """Reads the parts of `tables`, but holds none, so it is cheap to send to a worker.

    `channels` are the columns of values, where there are several.
    """

    def __init__(self, tables: list[Table], options: OpenDataOptions, channels: Sequence[str] = ()) -> None:
        self.name = tables[0].name
        self.dims, self.variables = _roles(tables[0], options, channels)
        self._missing = tables[0].missing
        dialects = [part.dialect for table in tables if table.is_text for part in table.parts]
        named = options.model_copy(
            update={"missing": self._missing, "not_missing": options.not_missing + tables[0].not_missing}
        )
        self._reading = LabelReading(
            named, tables[0].is_text, any(each.delimiter == ";" for each in dialects)
        )
        self._marks = self._reading.marks
        if options.row_labels is not None:
            raise InputError(f"row_labels applies only to matrices, and {self.name} is read as a long table")

    def where(self, column: str) -> str:
        return f"column {column!r} of {self.name}"

    def columns(self, table: Table) -> list[str]:
        """The dims and then the variables, as this table spells them."""
        return [table.find(name) for name in (*self.dims, *self.variables)]

    def parse(self, table: Table, part: Part) -> ParsedPart:
        """The rows of one part. One without a label, or whose value is no number, is an error."""
        names = self.columns(table)
        order = len(self.dims)
        if isinstance(part, TextPart):
            part = replace(part, measured=names[order:])
        columns = dict(zip(names, part.read(names), strict=True))

        def row(at: int) -> str:
            cells = ", ".join(f"{name}={column[at].as_py()}" for name, column in columns.items())
            return f"the row ({cells}) of {table.name}"

        labels = []
        for name in names[:order]:
            if pa.types.is_nested(columns[name].type):
                raise InputError(f"{self.where(name)} holds {columns[name].type}, which are no labels")
            labels.append(column := _dictionary_encoded(columns[name]))
            if (is_empty := column.dictionary.is_null(nan_is_null=True)).true_count:
                at = pc.index(is_empty.take(column.indices), True).as_py()
                raise InputError(f"{row(at)} has no {name}; fill it in or remove the row")
        readings = []
        ambiguous = None
        for name in names[order:]:
            if not is_text(cells := plain(columns[name])):
                readings.append(dict.fromkeys(self._marks, self._masked(self._numbers(cells, name))))
                continue
            texts = spelling.without_missing(cells, table.missing)
            if not (found := spelling.numbers_by_mark(texts, self._marks)):
                at = max(spelling.first_misfit(texts, mark) for mark in self._marks)
                raise InputError(
                    f"{row(at)} has a {name} that is no number like those above it; mend it, or name "
                    "it in missing if it marks a missing cell"
                )
            readings.append({mark: self._masked(numbers) for mark, numbers in found.items()})
            ambiguous = ambiguous or spelling.first_ambiguous(
                texts, readings[-1], self._reading.points_may_group
            )
        marks = [mark for mark in self._marks if all(mark in found for found in readings)]
        values = {mark: [found[mark] for found in readings] for mark in marks}
        dtype = np.result_type(*(numbers for found in readings for numbers in found.values()))
        contents = Contents(len(labels[0]), [each.dictionary for each in labels], marks, ambiguous, dtype)
        return ParsedPart(labels, values, contents)

    def _numbers(self, cells: pa.Array, name: str) -> np.ndarray:
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        if cells.type not in (pa.bool_(), pa.null()) and not any(is_kind(cells.type) for is_kind in kinds):
            raise InputError(f"{self.where(name)} holds {cells.type} values, not numbers")
        floats = cells if cells.type == pa.float32() else cells.cast(pa.float64(), safe=False)
        return floats.to_numpy(zero_copy_only=False)

    def _masked(self, numbers: np.ndarray) -> np.ndarray:
        return spelling.masked(numbers, self._missing)

    def combine(self, parts: Iterable[Contents]) -> Contents:
        """The contents of the whole table, with each label once. Its first mark is the one to read with."""
        where = self.where(", ".join(self.variables))
        rows = 0
        marks = self._marks
        ambiguous = None
        dtype = np.dtype(np.float32)
        seen: list[list[pa.Array]] = [[] for _ in self.dims]
        for part in (part for part in parts if part.rows):
            if not (marks := [mark for mark in marks if mark in part.marks]):
                raise InputError(f"{where} has both decimal points and decimal commas")
            rows += part.rows
            ambiguous = ambiguous or part.ambiguous
            dtype = np.promote_types(dtype, part.dtype)
            for dim, arrays, labels in zip(self.dims, seen, part.labels, strict=True):
                arrays.append(labels)
                if sum(map(len, arrays)) > 4 * len(arrays[0]):  # seldom enough to take linear time
                    arrays[:] = [_distinct(arrays, dim)]
        if not rows:
            raise InputError(f"{self.name} has no rows")
        if ambiguous and len(marks) > 1:
            raise spelling.ambiguous_number(ambiguous, where)
        return Contents(rows, list(map(_distinct, seen, self.dims)), marks, None, dtype)

    def coordinates(self, contents: Contents) -> tuple[dict[str, Any], list[LabelLookup]]:
        """For each dim, its sorted labels, and the lookup of positions among them."""
        coordinates = {}
        lookups = []
        for dim, seen in zip(self.dims, contents.labels, strict=True):
            coordinates[dim], positions = self._coordinate(seen, contents.marks, dim)
            lookups.append(LabelLookup(_index(seen), seen.type, positions.astype(np.uint32)))
        return coordinates, lookups

    def _coordinate(self, seen: pa.Array, fitting: list[str], dim: str) -> tuple[np.ndarray, np.ndarray]:
        """The sorted labels, as dates or numbers where all are, and the position of each of `seen`."""
        if pa.types.is_decimal(seen.type):  # as floats, long ids would merge
            seen = pa.array(map(key, seen.cast(pa.string()).to_pylist()), pa.string())
            seen = seen.cast(number_type(seen))
        elif pa.types.is_date(seen.type) or pa.types.is_timestamp(seen.type):
            seen = seen.cast(pa.timestamp("ns" if getattr(seen.type, "unit", "") == "ns" else "us"))
        if not is_text(seen):
            return np.unique(seen.to_numpy(zero_copy_only=False), return_inverse=True)
        if (labels := self._reading.labels(seen, fitting, self.where(dim), dim)).dtype.kind != "O":
            return np.unique(labels, return_inverse=True)
        ordered = pd.Index(sorted(set(labels), key=natural), object)
        return ordered.to_numpy(), ordered.get_indexer(pd.Index(labels, object))
