"""Finds the categories of a table's columns in one pass, and refuses columns that are not categorical."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tnd.engine.table_passes import map_table
from tnd.errors import InputError
from tnd.options.tables import ColumnOptions
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.encoder import row_counts
from tnd.storage.tables.labels import Categories, factorize, key, keys, type_name

_MOST_CATEGORIES = 1000
_MOST_BEFORE_POOLING = 60_000
_MOST_FRACTIONS = 64


@dataclass(frozen=True)
class Census:
    categories: tuple[Categories, ...]
    counts: str | None
    #: The rows of each part.
    lengths: tuple[int, ...]
    #: Columns that were left out because they hold nothing.
    empty: tuple[str, ...]
    passes: int


class _Tally(NamedTuple):
    rows: int
    labels: list[Counter[str]]
    types: list[str]


def _not_categorical(column: str, reason: str) -> InputError:
    return InputError(
        f"column {column!r} {reason}. Leave it out with exclude (or name the others with columns), "
        "bin it, or allow it with max_categories"
    )


def _tally(names: Sequence[str], counts: str | None, most: int, part: Part, position: int) -> _Tally:
    columns = part.read([*filter(None, [counts]), *names])
    weights = row_counts(next(columns), counts) if counts else None
    tallies, types, rows = [], [], 0
    for name, cells in zip(names, columns, strict=True):
        positions, labels = factorize(cells, name)
        totals = np.bincount(positions, weights, len(labels))
        seen = np.flatnonzero(totals if weights is None else np.bincount(positions))
        if len(seen) > 4 * most + 100:  # leaves room for several spellings of each label
            raise _not_categorical(name, f"has more than {most:,} different values")
        tally: Counter[str] = Counter()
        for label, total in zip(labels.take(seen).to_pylist(), totals[seen].tolist(), strict=True):
            tally[label or ""] += total
        tallies.append(tally)
        types.append(type_name(cells.type))
        rows = len(cells)
    return _Tally(rows, tallies, types)


def _check(column: Categories, most: int | None, min_count: float) -> Categories:
    seen, rows = len(column), sum(column.totals)
    if most is None and rows >= 20 and seen > 0.9 * rows and min(column.totals) >= 1:
        raise _not_categorical(
            column.column, "has another value in nearly every row, like an id or a measurement"
        )
    if most is None and column.type in ("float", "double") and seen > _MOST_FRACTIONS:
        fractions = sum("." in (key(label) or "") for label in column.labels)
        if fractions > seen // 2:
            raise _not_categorical(
                column.column, f"has {seen:,} different decimal numbers, like a measurement"
            )
    column = column.pooling(min_count)
    if len(column) > (most or _MOST_CATEGORIES):
        raise _not_categorical(
            column.column, f"has {len(column):,} different values, over {most or _MOST_CATEGORIES:,}"
        )
    return column


def _chosen(table: Table, options: ColumnOptions, counts: str | None, aside: Sequence[str]) -> list[str]:
    table.require([*(options.columns or ()), *options.exclude, *aside, *filter(None, [counts])])
    if options.columns is not None and counts in options.columns:
        raise InputError(f"column {counts!r} holds the counts, so leave it out of columns")
    offered = [column.column for column in table.categories] or table.columns
    names = options.columns or [name for name in offered if name not in (*aside, counts)]
    names = [name for name in dict.fromkeys(names) if name not in options.exclude]
    if not names or options.columns == ():
        raise InputError(f"no column of {table.name} is left to use")
    return names


def _count(
    table: Table, names: Sequence[str], counts: str | None, most: int
) -> tuple[list[Categories], list[int]]:
    totals: list[Counter[str]] = [Counter() for _ in names]
    types: dict[str, str] = {}
    lengths = []
    for part in map_table(partial(_tally, names, counts, most), table, "finding categories"):
        lengths.append(part.rows)
        for name, total, tally, kind in zip(names, totals, part.labels, part.types, strict=True):
            total.update(tally)
            if tally.keys() - {""} and types.get(name) not in ("double", "string"):
                types[name] = kind
            if len(total) > 4 * most + 100:
                raise _not_categorical(name, f"has more than {most:,} different values")
    named = zip(names, totals, strict=True)
    if table.header_assumed and all(key(name) in keys(total) for name, total in named):
        raise InputError(
            f"the first row of {table.name} looks like data, or its header is repeated further down. "
            "Remove the repeats, or set header to false (or to true, if the file is right)"
        )
    return [
        Categories.from_tally(
            name, total, None if table.is_text else types.get(name, "string"), table.missing
        )
        for name, total in zip(names, totals, strict=True)
    ], lengths


def take_census(
    table: Table,
    options: ColumnOptions,
    aside: Sequence[str] = (),
    min_count: float = 0,
    uncounted: bool = False,
) -> Census:
    """The categories of the chosen columns. Those in `aside` are used only if `columns` names them.

    With `uncounted`, labels that occur only in rows with a count of zero are categories too.
    """
    counts = options.counts or table.counts
    names = _chosen(table, options, counts, aside)
    known = {column.column: column for column in table.categories}
    most = options.max_categories
    if ingested := counts == table.counts and known.keys() >= set(names):
        absent = keys(table.missing)
        found = [
            known[name].keeping(key(label) not in absent for label in known[name].labels) for name in names
        ]
        lengths, most = [part.rows for part in table.parts], most or _MOST_BEFORE_POOLING
    else:
        found, lengths = _count(
            table, names, counts, _MOST_BEFORE_POOLING if min_count else most or _MOST_CATEGORIES
        )
    found = [column.keeping(uncounted or total > 0 for total in column.totals) for column in found]
    empty = tuple(column.column for column in found if not len(column))
    if len(empty) == len(found):
        raise InputError(f"{table.name} has no rows with anything in them")
    if empty and options.columns is not None:
        raise InputError(f"column {empty[0]!r} is empty in every row; leave it out")
    categories = tuple(_check(column, most, min_count) for column in found if len(column))
    return Census(categories, counts, tuple(lengths), empty, int(not ingested))
