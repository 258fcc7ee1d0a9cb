"""A table is a list of parts that any worker can read by itself."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa
from toolz import groupby

from tnd.errors import InputError, unknown_name
from tnd.storage.files.changes import InputStamp

#: The largest part, so that each thread can hold one.
_PART_CELLS = 2**24
_PART_ROWS = 2**20


def rows_per_part(columns: int, cell_bytes: int = 1) -> int:
    return max(256, min(_PART_ROWS, _PART_CELLS // (max(columns, 1) * cell_bytes)))


def loose_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


class Part(ABC):
    """Some consecutive rows of a table."""

    #: The number of rows, where it is known without reading.
    rows: int | None = None

    @abstractmethod
    def read(self, columns: Sequence[str]) -> Iterator[pa.Array]:
        """The named columns, in that order."""

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator["Part"]:
        """Parts of about this many rows that hold these columns, where the format can be read bit by bit."""
        yield self


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Table:
    """A lazy table. `open_table` makes one from a path."""

    columns: tuple[str, ...]
    #: Each is a `Part`, or a dask `Delayed` that gives one.
    parts: Sequence[Any]
    format: str
    paths: tuple[str, ...] = ()
    #: The state of its files when it was opened.
    stamps: tuple[InputStamp, ...] = ()
    #: Labels that stand for a missing cell, besides the empty one.
    missing: tuple[str, ...] = ()
    #: Marks such as NA that are labels all the same.
    not_missing: tuple[str, ...] = ()
    #: Columns that the file gives no name, and that of R's row names, which is used only if it is asked for.
    unnamed: tuple[str, ...] = ()
    row_names: str | None = None
    #: The options that a text file was opened with.
    dialect: dict[str, Any] = field(default_factory=dict)
    #: The index of a table that is in memory; results for such a table are eager.
    index: Any = None
    #: An ingested table knows its categories, its column of counts, and so which columns are only kept.
    categories: tuple[Any, ...] = ()
    counts: str | None = None
    #: Figures about how it was made, for its summary.
    notes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if repeated := [name for name, times in Counter(self.columns).items() if times > 1]:
            advice = "; if the first row holds data, set header to false" if self.header_assumed else ""
            raise InputError(f"{self.name} has more than one column named {repeated[0]!r}{advice}")
        if not self.columns:
            raise InputError(f"{self.name} has no columns")

    @property
    def name(self) -> str:
        return self.paths[0] if self.paths else "the table"

    @property
    def encoding(self) -> dict[str, str]:
        """Its source, where xarray's objects have theirs, so that no output replaces it."""
        return {"source": self.paths[0]} if self.paths else {}

    @property
    def is_text(self) -> bool:
        """Whether numbers arrive as text."""
        return self.format in ("csv", "sheet")

    @property
    def in_memory(self) -> bool:
        return self.index is not None

    @property
    def header_assumed(self) -> bool:
        return self.is_text and self.dialect.get("header") is None

    @property
    def rows(self) -> int | None:
        """The number of rows, where it is known without reading them."""
        known: list[Any] = [part.rows if isinstance(part, Part) else None for part in self.parts]
        return None if None in known else sum(known)

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        return groupby(loose_name, self.columns)

    def spelling(self, name: str) -> str | None:
        """The column of this name, or else the only one that differs from it just in letter case."""
        alike = self._spellings.get(loose_name(name), [])
        return name if name in alike else alike[0] if len(alike) == 1 else None

    def find(self, name: str) -> str:
        if (column := self.spelling(name)) is None:
            is_doubtful = self.header_assumed and re.fullmatch(r"x\d+", name) and not self.unnamed
            advice = "; if the first row holds data, set header to false" if is_doubtful else ""
            raise InputError(f"{self.name}: {unknown_name('column', name, self.columns[:50])}{advice}")
        return column

    def summary(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"format": self.format, "rows": self.rows, "columns": list(self.columns)}
        figures |= {"counts": self.counts, "categories": [len(column) for column in self.categories] or None}
        return {name: value for name, value in figures.items() if value is not None} | self.notes

    def __repr__(self) -> str:
        rows = "" if self.rows is None else f"{self.rows:,} rows × "
        return f"<tnd.Table: {self.format}, {rows}{len(self.columns)} columns>"
