"""Results with a row for each row of a table: as frames, eager or lazy, and written by the workers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa

from tnd.engine.tables.passes import map_parts, map_table, part_tasks
from tnd.storage.files.changes import InputStamp, glance
from tnd.storage.files.locations import Location
from tnd.storage.output.destination import Destination
from tnd.storage.tables import output
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.formats import DELIMITERS
from tnd.storage.tables.labels import number_type, plain, type_name, type_named
from tnd.storage.tables.opening import open_table

_NARROW_TO_WIDE = ("int64", "double", "string")


@dataclass(frozen=True)
class TableOutline:
    """The rows of each part of a table, and the types that its kept columns have in every part."""

    lengths: Sequence[int]
    types: dict[str, str]
    is_text: bool

    def typed(self, columns: Sequence[pa.Array]) -> dict[str, pa.Array]:
        """The kept columns of a part, with a text file's numbers as numbers."""
        named = zip(self.types.items(), columns, strict=True)
        return {name: plain(cells).cast(kind) if self.is_text else cells for (name, kind), cells in named}


def _outline_part(names: Sequence[str], is_text: bool, part: Part, position: int) -> tuple[int, list[str]]:
    columns = list(part.read(names))
    return len(columns[0]), [number_type(plain(c)) if is_text else type_name(c.type) for c in columns]


def outline_table(table: Table, keep: Sequence[str]) -> TableOutline:
    """The table's outline, which takes a pass where the format does not tell: for text and dask frames."""
    keep = list(dict.fromkeys(map(table.find, keep)))
    measure = partial(_outline_part, keep or table.columns[:1], table.is_text)
    if table.rows is not None:
        types = measure(table.parts[0], 0)[1] if keep else []
        return TableOutline([part.rows for part in table.parts], dict(zip(keep, types, strict=True)), False)
    lengths, found = zip(*map_table(measure, table, "counting rows"), strict=True)
    by_column = zip(*found, strict=True)
    types = [max(kinds, key=_NARROW_TO_WIDE.index) if table.is_text else kinds[0] for kinds in by_column]
    return TableOutline(lengths, dict(zip(keep, types, strict=False)), table.is_text)


def _to_frame(rows: pa.Table, index: Any) -> pd.DataFrame:
    frame = rows.to_pandas()
    for name, cells in zip(rows.column_names, rows.columns, strict=True):
        if cells.null_count and pa.types.is_integer(cells.type):  # as floats, long ids would change
            frame[name] = cells.to_pandas(types_mapper=pd.ArrowDtype).convert_dtypes()
    return frame.set_axis(index)


def _least(rows: pa.Table, numbers: np.ndarray, name: str, count: int) -> tuple[pa.Table, np.ndarray]:
    """The `count` rows that are least in a column, and their numbers. Of equals, the earlier is first."""
    values = rows[name].to_numpy()
    near = np.flatnonzero(values <= np.partition(values, count)[count]) if count < len(values) else None
    chosen = np.argsort(values, stable=True) if near is None else near[np.argsort(values[near], stable=True)]
    return rows.take(chosen[:count]), numbers[chosen[:count]]


def _if_unchanged(stamps: Sequence[InputStamp], compute: Callable[..., Any], *arguments: Any) -> Any:
    """Lazy rows outlive the call that opened their table."""
    try:
        return compute(*arguments)
    finally:
        glance(stamps)


@dataclass(frozen=True)
class RowResult:
    """Rows that have not been computed yet."""

    parts: Sequence[Any]
    #: `(part, position)` to the part's rows, and figures that add up over the parts.
    compute: Callable[[Any, int], tuple[pa.Table, Counter[str]]]
    #: The number of each part's first row, and at the end the number of rows.
    starts: Sequence[int]
    schema: pa.Schema
    #: The index of the frame in memory that the rows belong to. Without one, results are lazy.
    index: Any = None
    #: Whether a written result starts with a column `row`.
    numbered: bool = False
    #: The rows' numbers in the table, if they are a choice from it.
    numbers: np.ndarray | None = None
    #: From the summed figures to those of the summary.
    conclude: Callable[[Counter[str]], dict[str, Any]] = dict
    notes: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_table(cls, table: Table, compute: Any, found: TableOutline, new: pa.Schema, **fields: Any) -> Self:
        """A row for each of the table's, with the kept columns before the `new` ones."""
        kept = [(name, type_named(kind)) for name, kind in found.types.items()]
        starts = np.cumsum([0, *found.lengths]).tolist()
        compute = partial(_if_unchanged, table.stamps, compute)
        return cls(table.parts, compute, starts, pa.schema([*kept, *new]), table.index, **fields)

    @property
    def _portable(self) -> Self:
        return replace(self, parts=(), index=None)

    def _map(self, function: Callable[[Any, int], Any], label: str) -> Iterator[Any]:
        return map_parts(function, self.parts, label, local=self.index is not None)

    def _span(self, position: int) -> pd.RangeIndex:
        return pd.RangeIndex(self.starts[position], self.starts[position + 1])

    def _part_frame(self, part: Any, position: int) -> pd.DataFrame:
        return _to_frame(self.compute(part, position)[0], self._span(position))

    def _part_array(self, name: str, part: Any, position: int) -> np.ndarray:
        return self.compute(part, position)[0][name].to_numpy().copy()

    def _least_of_part(self, name: str, count: int, part: Any, position: int) -> tuple[Any, ...]:
        rows, figures = self.compute(part, position)
        return *_least(rows, self._span(position).to_numpy(), name, count), figures

    def _write_part(self, folder: Location, suffix: str, part: Any, position: int) -> Counter[str]:
        rows, figures = self.compute(part, position)
        if self.numbered:
            numbers = self._span(position).to_numpy() if self.numbers is None else self.numbers
            rows = rows.add_column(0, "row", pa.array(numbers))
        output.write_part(rows, folder, position, suffix)
        return figures

    def least(self, name: str, count: int) -> Self:
        """The `count` rows with the least values in a column, in order. It computes, and keeps only those."""
        select = partial(self._portable._least_of_part, name, count)
        rows = None
        numbers = np.zeros(0, np.int64)
        figures: Counter[str] = Counter()
        for more, more_numbers, more_figures in self._map(select, "scoring"):
            joined = more if rows is None else pa.concat_tables([rows, more], promote_options="permissive")
            rows, numbers = _least(joined, np.concatenate([numbers, more_numbers]), name, count)
            figures.update(more_figures)
        return replace(
            self,
            parts=[(rows, figures)],
            compute=lambda part, _: part,
            starts=[0, len(numbers)],
            index=pd.Index(numbers) if self.index is None else self.index[numbers],
            numbers=numbers,
        )

    def _computed(self) -> pa.Table:
        parts = [rows for rows, _ in self._map(self.compute, "computing rows")]
        return pa.concat_tables(parts, promote_options="permissive")

    def frame(self) -> Any:
        if self.index is not None:
            return _to_frame(self._computed(), self.index)
        import dask.dataframe as dd

        tasks = part_tasks(self._portable._part_frame, self.parts)
        divisions = (*self.starts[:-1], self.starts[-1] - 1) if all(np.diff(self.starts)) else None
        meta = dd.utils.clear_known_categories(_to_frame(self.schema.empty_table(), pd.RangeIndex(0)))
        with dask.config.set({"dataframe.convert-string": False}):
            return dd.from_delayed(tasks, meta, divisions, verify_meta=False)

    def array(self, name: str) -> Any:
        if self.index is not None:
            return self._computed()[name].to_numpy().copy()
        tasks = part_tasks(partial(self._portable._part_array, name), self.parts)
        dtype = self.schema.field(name).type.to_pandas_dtype()
        return da.concatenate([da.from_delayed(t, (len(self._span(n)),), dtype) for n, t in enumerate(tasks)])

    def write(self, destination: Destination) -> Table:
        suffix = output.check_suffix(destination.path)
        figures: Counter[str] = Counter()
        with destination.staged_store() as folder:
            folder.mkdir()
            write = partial(self._portable._write_part, folder, suffix)
            for part_figures in self._map(write, "writing rows"):
                figures.update(part_figures)
            output.gather(folder, len(self.parts), suffix)
        output.leave_receipt(destination.path)
        delimiter = DELIMITERS.get(suffix)
        dialect = {"delimiter": delimiter, "skip_rows": 0, "header": True} if delimiter else {}
        notes = {"rows": self.starts[-1], **self.conclude(figures), **self.notes}
        return replace(open_table(destination.path, **dialect), notes=notes)
