"""A long table's rows as cells, part by part: one pass finds the labels, and later ones look them up."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tnd.errors import InputError
from tnd.options.tables import OpenDataOptions
from tnd.storage.cells.long_columns import find_column
from tnd.storage.cells.long_table import Batch, LongReader
from tnd.storage.cells.observed import CellReader, Cells, tagged
from tnd.storage.tables import spelling
from tnd.storage.tables.base import Part, Table

_FEW_ROWS = 20


class Found(NamedTuple):
    """In one part."""

    rows: int
    labels: list[pa.Array]
    marks: set[str]
    doubtful: str | None
    dtype: np.dtype


class Axis(NamedTuple):
    labels: np.ndarray
    #: The labels as the table spells them, and the position of each.
    spelled: pd.Index
    positions: np.ndarray


def _index(labels: pa.Array) -> pd.Index:
    return pd.Index(labels.to_numpy(zero_copy_only=False))


class LongRows(LongReader):
    """`variables` are the columns of values, where there are several."""

    def __init__(self, tables: list[Table], options: OpenDataOptions, variables: Sequence[str] = ()) -> None:
        if variables:
            taken = [find_column(tables[0], name) for name in variables]
            if len(set(taken)) < len(taken) or set(variables) & set(options.dim_names or ()):
                raise InputError("dim_names and channel name a column twice")
            dims = options.dim_names or tuple(name for name in tables[0].columns if name not in taken)
            options = options.model_copy(update={"variable": variables[0], "dim_names": dims})
        super().__init__(tables, options)
        self.variables = list(variables) or [self.variable]

    def parts(self) -> list[Any]:
        bare = [replace(table, parts=(), index=None) for table in self.tables]
        return [
            tagged(own, part) for table, own in zip(self.tables, bare, strict=True) for part in table.parts
        ]

    def portable(self) -> "LongRows":
        """A copy for workers, which reads the parts that it is given and holds none."""
        bare = copy(self)
        bare.tables, bare.labels_seen = [], {}
        return bare

    def parse(self, part: tuple[Table, Part]) -> list[Batch]:
        """A batch for each column of values. The first has the labels."""
        table, rows = part
        asked = [[*self.dims, self.variables[0]], *([name] for name in self.variables[1:])]
        return [self._parse(table, rows, [find_column(table, name) for name in names]) for names in asked]

    def find(self, part: tuple[Table, Part], position: int) -> Found:
        batches = self.parse(part)
        values = [next(iter(batch.values.values())) for batch in batches]
        return Found(
            len(values[0]),
            [labels.dictionary.take(pc.unique(labels.indices)) for labels in batches[0].labels],
            set.intersection(*(set(batch.values) for batch in batches)),
            next((batch.doubtful for batch in batches if batch.doubtful), None),
            np.result_type(*values),
        )

    def axes(self, parts: Iterable[Found], named: bool) -> list[Axis]:
        """From what `find` gave for each part. `named` says whether the user chose the dims."""
        marks, doubtful, where = set(self._marks), None, self._where(", ".join(self.variables))
        piles: list[list[pa.Array]] = [[] for _ in self.dims]
        for found in (found for found in parts if found.rows):
            marks, doubtful = marks & found.marks, doubtful or found.doubtful
            self.rows, self.dtype = self.rows + found.rows, np.promote_types(self.dtype, found.dtype)
            for dim, pile, labels in zip(self.dims, piles, found.labels, strict=True):
                pile.append(labels)
                if sum(map(len, pile)) > 4 * len(pile[0]):
                    pile[:] = [_distinct(pile, dim)]
        if not self.rows:
            raise InputError(f"{self.name} has no rows")
        if not marks:
            raise InputError(f"{where} has both decimal points and decimal commas")
        if doubtful and len(marks) > 1:
            raise spelling.unclear_number(doubtful, where)
        self.value_marks = [mark for mark in self._marks if mark in marks]
        self.labels_seen = {dim: _distinct(pile, dim) for dim, pile in zip(self.dims, piles, strict=True)}
        for dim, seen in self.labels_seen.items():
            if not named and _FEW_ROWS <= self.rows == len(seen):
                raise InputError(
                    f"{self._where(dim)} has another value in every row, like an id; "
                    "name the columns that are dims in dim_names"
                )
        coordinates = zip(self.labels_seen.values(), map(self.coordinate, self.dims), strict=True)
        return [
            Axis(labels, _index(seen), positions.astype(np.uint32))
            for seen, (labels, positions) in coordinates
        ]


def _distinct(pile: list[pa.Array], dim: str) -> pa.Array:
    try:
        return pc.unique(pa.concat_arrays([labels.cast(pile[0].type) for labels in pile]))
    except pa.ArrowException:
        kinds = sorted({str(labels.type) for labels in pile})
        raise InputError(f"column {dim!r} holds {kinds[0]} in one part and {kinds[-1]} in another") from None


@dataclass(frozen=True, eq=False)
class LongCells(CellReader):
    rows: LongRows
    #: For each dim, an `Axis`'s `spelled` and `positions`.
    lookups: Sequence[tuple[pd.Index, np.ndarray]]
    #: The column of labels that holds the channels, if one does, and their number.
    channel: tuple[int | None, int]

    def __call__(self, part: tuple[Table, Part]) -> Cells:
        batches = self.rows.parse(part)
        values = np.stack([batch.values[self.rows.value_marks[0]] for batch in batches], axis=1)
        positions = np.empty((len(values), len(self.lookups)), np.uint32)
        for mode, (labels, (spelled, places)) in enumerate(zip(batches[0].labels, self.lookups, strict=True)):
            known, codes = spelled.get_indexer(_index(labels.dictionary)), labels.indices.to_numpy()
            if known.min(initial=0) < 0 and (known[codes] < 0).any():
                raise InputError(f"{self.rows.name} changed while it was read")
            positions[:, mode] = places[known].astype(np.uint32).take(codes)
        return Cells(positions, values).observed().with_channel(*self.channel)
