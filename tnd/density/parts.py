"""A table's parts as training rows of codes."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tnd.engine.training.rows import WeightedRows
from tnd.engine.training.splits import DataPart, validation_data, validation_fraction
from tnd.errors import InputError
from tnd.options.density import DensityOptions
from tnd.storage.files.locations import locate
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.formats import is_delimited, is_loose_text, is_sheet
from tnd.storage.tables.labels import Categories, Encoder, factorize
from tnd.storage.tables.opening import open_table
from tnd.storage.tables.rule import key

_TRANSPOSED_AT_ONCE = 2**17  # cells that stay in the cache


@dataclass(frozen=True)
class _TableLoader:
    """Encodes a part, and drops the rows whose cells are all missing."""

    encoder: Encoder
    refuses_unknown: bool = False
    split_by: str | None = None
    seed: int = 0

    def __call__(self, part: Part) -> tuple[WeightedRows, np.ndarray | None]:
        codes, counts, unknown, extra = self.encoder(part, [self.split_by] if self.split_by else [])
        if unknown and self.refuses_unknown:
            raise InputError(f"column {min(unknown)!r} has a category that init has not seen")
        cells = np.empty(codes.shape[::-1], codes.dtype)
        step = max(1, _TRANSPOSED_AT_ONCE // len(codes))
        for start in range(0, len(cells), step):
            cells[start : start + step] = codes[:, start : start + step].T
        rows = WeightedRows(cells, counts)
        draws = self._group_draws(extra[0]) if extra else None
        if (filled := codes.any(axis=0)).all():
            return rows, draws
        return rows.take(np.flatnonzero(filled)), None if draws is None else draws[filled]

    def _group_draws(self, cells: pa.Array) -> np.ndarray:
        """A draw from [0, 1) for each row, which follows from the seed and its group's label."""
        positions, labels = factorize(cells, str(self.split_by))
        texts = (f"{self.seed} {key(label)}".encode() for label in labels.to_pylist())
        digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
        return (np.frombuffer(digests, "<u8") / 2**64).clip(0, 1 - 1e-15)[positions]


def validation_table(table: Table, options: DensityOptions) -> Table | None:
    """The table that `validation` names. Text or a sheet is read in the dialect of a `table` of its kind."""
    if (data := validation_data(options)) is None:
        return None
    if isinstance(data, str | os.PathLike) and table.is_text and (path := locate(data)).is_file():
        is_text = is_delimited(path) or is_loose_text(path)
        if is_sheet(path) if table.format == "sheet" else is_text:
            return open_table(data, **table.dialect)
    return open_table(data)


def data_parts(
    table: Table,
    held: Table | None,
    categories: Sequence[Categories],
    counts: str | None,
    options: DensityOptions,
) -> list[DataPart]:
    encoder = Encoder(categories, table.missing, counts)
    load = _TableLoader(encoder, options.init is not None, options.split_by, options.seed)
    parts = [DataPart(part, load, validation_fraction(options)) for part in table.parts]
    if held is None:
        return parts
    # A category that only the held-out table has tells nothing about when to stop, so it counts as missing.
    held_counts = held.counts or (counts and held.spelling(counts))
    load = _TableLoader(Encoder.of(held, categories, table.missing, held_counts))
    return parts + [DataPart(part, load, 1.0) for part in held.parts]
