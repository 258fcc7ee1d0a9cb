"""Turns a part of a table into codes and row counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tnd.errors import InputError
from tnd.storage.tables.base import Part
from tnd.storage.tables.labels import Categories, keys


def plain(cells: pa.Array) -> pa.Array:
    """The cells without dictionary encoding."""
    return cells.dictionary.take(cells.indices) if pa.types.is_dictionary(cells.type) else cells


def row_counts(cells: pa.Array, column: str) -> np.ndarray:
    advice = f"column {column!r} must hold a count of 0 or more in every row, as a plain number such as 1200"
    try:
        counts = pc.cast(plain(cells), pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        raise InputError(advice) from None
    if not (np.isfinite(counts) & (counts >= 0)).all():
        raise InputError(advice)
    return counts


def code_type(categories: Sequence[Categories]) -> np.dtype:
    return np.min_scalar_type(max(map(len, categories)))


class Encoded(NamedTuple):
    codes: np.ndarray  # (columns, rows); cells with an unknown label are 0, like missing ones
    counts: np.ndarray | None
    unknown: dict[str, np.ndarray]  # for each column that has unknown labels, the rows that hold one
    extra: list[pa.Array]  # further columns, as they were read


@dataclass(frozen=True)
class Encoder:
    """Codes the columns of `categories`, and reads the column `counts`, in any part of a table."""

    categories: Sequence[Categories]
    missing: tuple[str, ...] = ()
    counts: str | None = None

    def __call__(self, part: Part, extra: Sequence[str] = ()) -> Encoded:
        names = [column.column for column in self.categories]
        cells = part.read([*names, *filter(None, [self.counts]), *extra])
        absent = keys(self.missing)
        codes = np.empty(0)
        unknown = {}
        for line, column in enumerate(self.categories):
            labels = next(cells)
            if line == 0:
                codes = np.empty((len(names), len(labels)), code_type(self.categories))
            if (rows := column.encode(labels, absent, codes[line])) is not None:
                unknown[column.column] = rows
        counts = row_counts(next(cells), self.counts) if self.counts else None
        return Encoded(codes, counts, unknown, list(cells))
