"""Finds the categories of a table's columns in one pass, and refuses columns that are not categorical."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tnd.engine.tables.passes import map_table
from tnd.errors import InputError
from tnd.options.tables import ColumnOptions, IngestOptions
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.labels import Categories, factorize, row_counts, type_name
from tnd.storage.tables.rule import MARKS, NUMBER, key, keys

Chosen = TypeVar("Chosen", bound=ColumnOptions)

_MOST_CATEGORIES = 1000
_MOST_BEFORE_POOLING = 60_000  # codes have 16 bits
_MOST_FRACTIONS = 64  # a column with more decimal numbers is a measurement
_MOST_NAMED = 20  # columns in one message


@dataclass(frozen=True)
class TableCategories:
    categories: tuple[Categories, ...]
    counts: str | None
    #: The rows of each part.
    lengths: tuple[int, ...]
    #: Columns that were left out because they hold nothing.
    empty: tuple[str, ...]
    passes: int
    #: Columns in which a mark such as NA was a missing cell, and in which 1 and 1.0 were one label.
    marked: tuple[str, ...] = ()
    merged: tuple[str, ...] = ()


class _Tally(NamedTuple):
    rows: int
    #: For each column, the rows of each label; None where the labels are far too many.
    labels: list[Counter[str] | None]
    #: None where the labels tell it.
    types: list[str | None]


def _refuse(reasons: dict[str, str | None], advice: str) -> None:
    if found := [f"column {column!r} {reason}" for column, reason in reasons.items() if reason]:
        more = [f"and so on for {len(found) - _MOST_NAMED:,} more"] if len(found) > _MOST_NAMED else []
        raise InputError(
            f"{'; '.join([*found[:_MOST_NAMED], *more])}. Leave such a column out with exclude (or name the "
            f"others with columns), bin it, or allow it with max_categories{advice}"
        )


def _is_far_over(labels: int, most: int) -> bool:
    return labels > 4 * most + 100  # leaves room for several spellings of each label


def _tally(names: Sequence[str], counts: str | None, most: int, part: Part, position: int) -> _Tally:
    columns = part.read([*filter(None, [counts]), *names])
    weights = row_counts(next(columns), counts) if counts else None
    tallies: list[Counter[str] | None] = []
    types: list[str | None] = []
    for name, cells in zip(names, columns, strict=True):
        positions, labels = factorize(cells, name)
        totals = np.bincount(positions, weights, len(labels))
        seen = np.flatnonzero(totals if weights is None else np.bincount(positions))
        tally: Counter[str] | None = None
        if not _is_far_over(len(seen), most):
            tally = Counter()
            for label, total in zip(labels.take(seen).to_pylist(), totals[seen].tolist(), strict=True):
                tally[label or ""] += total
        tallies.append(tally)
        types.append(None if pa.types.is_decimal(cells.type) else type_name(cells.type))
    return _Tally(len(cells), tallies, types)


def _why_not_categorical(column: Categories, most: int | None, min_count: float) -> str | None:
    seen, rows = len(column), sum(column.totals)
    if most is None and rows >= 20 and seen > 0.9 * rows and min(column.totals) >= 1:
        return "has another value in nearly every row, like an id or a measurement"
    if most is None and column.type in ("float", "double") and seen > _MOST_FRACTIONS:
        fractions = sum("." in (key(label) or "") for label in column.labels)
        if fractions > seen // 2:
            return f"has {seen:,} different decimal numbers, like a measurement"
    if seen and (kept := len(column.pooling(min_count))) > (most or _MOST_CATEGORIES):
        return f"has {kept:,} different values, over {most or _MOST_CATEGORIES:,}"
    return None


def as_named_in(table: Table, options: Chosen) -> Chosen:
    """The options with each name of a column spelled as the table spells it."""
    names = options.model_dump(
        include={"columns", "exclude", "keep", "counts", "split_by"}, exclude_defaults=True
    )
    found = {k: table.find(v) if isinstance(v, str) else tuple(map(table.find, v)) for k, v in names.items()}
    return options.model_copy(update=found)


def chosen_columns(table: Table, options: ColumnOptions, aside: Sequence[str]) -> list[str]:
    options, aside = as_named_in(table, options), list(map(table.find, aside))
    counts = options.counts or table.counts
    if options.columns is not None and counts in options.columns:
        raise InputError(f"column {counts!r} holds the counts, so leave it out of columns")
    offered = [column.column for column in table.categories] or table.columns
    names = options.columns or [name for name in offered if name not in (*aside, counts, table.row_names)]
    names = [name for name in dict.fromkeys(names) if name not in options.exclude]
    if not names or options.columns == ():
        raise InputError(f"no column of {table.name} is left to use")
    return names


def is_counted(table: Table, options: ColumnOptions, names: Sequence[str]) -> bool:
    """Whether `ingest` has found the categories already."""
    return options.counts in (None, table.counts) and {c.column for c in table.categories} >= set(names)


def _count(
    table: Table, names: Sequence[str], counts: str | None, allowed: int | None, min_count: float, advice: str
) -> tuple[list[Categories], list[int], dict[str, Counter[str]]]:
    """The categories, the rows of each part, and the spellings that were seen in each column."""
    most = _MOST_BEFORE_POOLING if min_count else allowed or _MOST_CATEGORIES
    totals: dict[str, Counter[str]] = {name: Counter() for name in names}
    types: dict[str, str | None] = {}
    lengths = []

    def found(name: str) -> Categories:
        kind = None if table.is_text else types.get(name, "string")
        return Categories.from_tally(name, totals[name], kind, table)

    for part in map_table(partial(_tally, names, counts, most), table, "finding categories"):
        lengths.append(part.rows)
        over = {}
        for name, tally, kind in zip(names, part.labels, part.types, strict=True):
            totals[name].update(tally)
            if tally and tally.keys() - {""} and types.get(name) not in ("double", "string"):
                types[name] = kind
            if tally is None or _is_far_over(len(totals[name]), most):
                over[name] = f"has more than {most:,} different values"
        if over:  # reading on is pointless, so the others are judged by what has been read
            _refuse(
                {n: over.get(n) or _why_not_categorical(found(n), allowed, min_count) for n in names}, advice
            )
    if table.header_assumed and all(key(name) in keys(total) for name, total in totals.items()):
        raise InputError(
            f"the first row of {table.name} looks like data, or its header is repeated further down. "
            "Remove the repeats, or set header to false (or to true, if the file is right)"
        )
    return list(map(found, names)), lengths, totals


def _merges_numbers(column: Categories, seen: Counter[str], table: Table) -> bool:
    numbers = [key(label) for label in seen if NUMBER.fullmatch(label)] if table.is_text else []
    absent = keys(table.missing)
    numbers = [number for number in numbers if number not in absent]
    return not column.exact and len(set(numbers)) < len(numbers)


def find_categories(
    table: Table,
    options: ColumnOptions,
    aside: Sequence[str] = (),
    min_count: float = 0,
    uncounted: bool = False,
) -> TableCategories:
    """The categories of the chosen columns. Those in `aside` are used only if `columns` names them.

    With `uncounted`, labels that occur only in rows with a count of zero are categories too.
    """
    options = as_named_in(table, options)
    counts = options.counts or table.counts
    may_be_tensor = isinstance(options, IngestOptions) and table.is_text
    advice = ". To store a tensor, give a long table's variable, or a matrix's row_labels" * may_be_tensor
    seen: dict[str, Counter[str]] = {}
    names = chosen_columns(table, options, aside)
    known = {column.column: column for column in table.categories}
    most = options.max_categories
    if ingested := is_counted(table, options, names):
        absent = keys(table.missing)
        found = [known[name].keeping(lambda label, _: key(label) not in absent) for name in names]
        lengths, most = [part.rows for part in table.parts], most or _MOST_BEFORE_POOLING
    else:
        found, lengths, seen = _count(table, names, counts, most, min_count, advice)
    counted = [column for column in found if column.column in seen]
    marked = tuple(c.column for c in counted if MARKS.intersection(seen[c.column]) - set(c.labels))
    if merged := tuple(c.column for c in counted if _merges_numbers(c, seen[c.column], table)):
        warning = "column %r of %s spells a number in two ways, such as 1 and 1.0, which count as one label"
        logging.getLogger("tnd").warning(warning, merged[0], table.name)
    found = [column.keeping(lambda _, total: uncounted or total > 0) for column in found]
    empty = tuple(column.column for column in found if not len(column))
    if len(empty) == len(found):
        raise InputError(f"{table.name} has no rows with anything in them")
    if empty and options.columns is not None:
        raise InputError(f"column {empty[0]!r} is empty in every row; leave it out")
    _refuse({column.column: _why_not_categorical(column, most, min_count) for column in found}, advice)
    categories = tuple(column.pooling(min_count) for column in found if len(column))
    return TableCategories(categories, counts, tuple(lengths), empty, int(not ingested), marked, merged)
