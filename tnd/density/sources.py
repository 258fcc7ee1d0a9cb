"""A table's parts as training rows."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tnd.engine.training.shards import Rows, Source
from tnd.errors import InputError
from tnd.options.density import DensityOptions
from tnd.storage.files.locations import locate
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.encoder import Encoder
from tnd.storage.tables.formats import TEXT_SUFFIXES, text_suffix
from tnd.storage.tables.labels import Categories, factorize, key
from tnd.storage.tables.opening import open_table

_TRANSPOSED_AT_ONCE = 2**17


@dataclass(frozen=True)
class _Load:
    encoder: Encoder
    refuses_unknown: bool = False
    split_by: str | None = None
    seed: int = 0

    def __call__(self, part: Part) -> tuple[Rows, np.ndarray | None]:
        codes, counts, unknown, extra = self.encoder(part, [self.split_by] if self.split_by else [])
        if unknown and self.refuses_unknown:
            raise InputError(f"column {min(unknown)!r} has a category that init has not seen")
        cells, step = np.empty(codes.shape[::-1], codes.dtype), max(1, _TRANSPOSED_AT_ONCE // len(codes))
        for start in range(0, len(cells), step):  # in pieces that stay in the cache
            cells[start : start + step] = codes[:, start : start + step].T
        rows, groups = Rows(cells, counts), self._groups(extra[0]) if extra else None
        if (filled := codes.any(axis=0)).all():
            return rows, groups
        return rows.take(np.flatnonzero(filled)), None if groups is None else groups[filled]

    def _groups(self, cells: pa.Array) -> np.ndarray:
        positions, labels = factorize(cells, str(self.split_by))
        texts = (f"{self.seed} {key(label)}".encode() for label in labels.to_pylist())
        digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
        return (np.frombuffer(digests, "<u8") / 2**64).clip(0, 1 - 1e-15)[positions]


def _is_like(validation: Any, table: Table) -> bool:
    """Whether it is a file of the training table's kind, and so of its dialect."""
    is_path = isinstance(validation, str | os.PathLike)
    return is_path and table.is_text and text_suffix(locate(validation)) in TEXT_SUFFIXES


def held_out_table(table: Table, options: DensityOptions) -> Table | None:
    if options.split_by and not isinstance(options.validation, float):
        raise InputError("split_by needs validation to be a share")
    if options.validation is None or isinstance(options.validation, float):
        return None
    if _is_like(options.validation, table):
        return open_table(options.validation, **table.dialect)
    return open_table(options.validation)


def training_sources(
    table: Table,
    held: Table | None,
    categories: Sequence[Categories],
    counts: str | None,
    options: DensityOptions,
) -> list[Source]:
    share = options.validation if isinstance(options.validation, float) else 0.0
    load = _Load(
        Encoder(categories, table.missing, counts), options.init is not None, options.split_by, options.seed
    )
    sources = [Source(part, load, share) for part in table.parts]
    if held is None:
        return sources
    # A category that only the held-out table has tells nothing about when to stop, so it counts as missing.
    held.require([column.column for column in categories])
    held_counts = held.counts or (counts if counts in held.columns else None)
    load = _Load(Encoder(categories, (*table.missing, *held.missing), held_counts))
    return [*sources, *(Source(part, load, 1.0) for part in held.parts)]
