"""A column's categories, and the way between users' labels and codes."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tnd.errors import InputError
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.rule import (
    MARKS,
    NUMBER,
    are_codes,
    are_values,
    folded,
    key,
    keys,
    missing_marks,
    spelled,
)

POOL = "(other)"

_DIGITS = re.compile(r"[-+]?[0-9][0-9.,]*")
_ZONED = re.compile(r"timestamp\[(\w+), tz=(.+)\]")
#: Integers below this serve as their own positions, which spares hashing them.
_SMALL_INTEGERS = 2048


def ordinary(kind: pa.DataType) -> pa.DataType:
    """A type with the same values that Arrow can compute on."""
    if pa.types.is_dictionary(kind):
        index = kind.index_type if pa.types.is_signed_integer(kind.index_type) else pa.int32()
        return pa.dictionary(index, ordinary(kind.value_type), kind.ordered)
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    others = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary(), pa.float16(): pa.float32()}
    return next((other for unusual, other in others.items() if kind == unusual), kind)


def is_text(cells: pa.Array) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def as_text(values: pa.Array, column: str) -> pa.Array:
    try:
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_nan(values), None, values)
        return values.cast(pa.string())
    except pa.ArrowException:
        raise InputError(f"column {column!r} holds {values.type} values, which cannot be labels") from None


def text_of(label: Any, column: str) -> str | None:
    """A label that the user typed, spelled as a cell of its type would be."""
    return as_text(pa.array([label], from_pandas=True), column)[0].as_py()


def factorize(cells: pa.Array, column: str) -> tuple[np.ndarray, pa.Array]:
    """Each cell's position among some labels, and those labels as text. Not every label need occur."""
    if pa.types.is_integer(cells.type) and len(cells) and not cells.null_count:
        values = cells.to_numpy()
        low, high = int(values.min()), int(values.max())
        if 0 <= low <= high < min(_SMALL_INTEGERS, len(values)):
            labels = as_text(pa.array(range(high + 1)), column)
            return values.astype(np.min_scalar_type(high), copy=False), labels
    if not pa.types.is_dictionary(cells.type):
        try:
            cells = cells.dictionary_encode()
        except pa.ArrowException:
            cells = as_text(cells, column).dictionary_encode()
    labels, positions = as_text(cells.dictionary, column), cells.indices
    if positions.null_count:
        positions = positions.cast(pa.int32()).fill_null(len(labels))
        labels = pa.concat_arrays([labels, pa.nulls(1, pa.string())])
    return positions.to_numpy(), labels


def number_type(texts: pa.Array) -> str:
    """The first of "int64", "double" and "string" that holds these cells of a text file without loss."""

    def all_match(pattern: str) -> bool:
        return pc.all(pc.match_substring_regex(texts, f"^({pattern})$"), min_count=0).as_py()

    if all_match("0|-?[1-9][0-9]{0,17}"):
        return "int64"
    if not (all_match(NUMBER.pattern) and all_match(r"-?[0-9]{1,15}([^0-9].*)?")):
        return "string"
    has_zeros = pc.match_substring_regex(texts, r"\.[0-9]+0$").true_count
    return "string" if has_zeros and are_codes(texts.unique().drop_null().to_pylist()) else "double"


def type_name(arrow_type: pa.DataType) -> str:
    """A name that `type_named` understands; types without one become text."""
    if pa.types.is_dictionary(arrow_type):
        return f"category of {type_name(arrow_type.value_type)}"
    kinds = ("int", "uint", "float", "double", "bool", "date32", "timestamp")
    return str(arrow_type) if str(arrow_type).startswith(kinds) else "string"


def type_named(name: str) -> pa.DataType:
    if name.startswith("category of "):
        return pa.dictionary(pa.int32(), type_named(name.removeprefix("category of ")))
    return pa.timestamp(*zoned.groups()) if (zoned := _ZONED.fullmatch(name)) else pa.type_for_alias(name)


def from_text(texts: pa.Array, name: str) -> pa.Array:
    """Labels in the named type; those of a categorical in the type of its values."""
    return texts.cast(type_named(name.removeprefix("category of ")))


def _sort_order(label_key: str) -> tuple[bool, Decimal | str]:
    return (False, Decimal(label_key)) if NUMBER.fullmatch(label_key) else (True, label_key)


@dataclass(frozen=True)
class Categories:
    """A column's labels. Code 0 is a missing cell, and code i is `labels[i - 1]`."""

    column: str
    labels: tuple[str, ...]
    type: str
    #: How many rows hold each label.
    totals: tuple[float, ...] = ()
    #: Whether the last label stands for every label that is not listed.
    pooled: bool = False
    #: Whether the labels are text, so that each spelling is another one. Otherwise they are values.
    exact: bool = False
    #: The marks such as NA that are labels here; any other is a missing cell. None stands for all.
    not_missing: tuple[str, ...] | None = None

    @classmethod
    def from_tally(cls, column: str, tally: Counter[str], type: str | None, table: Table) -> Self:
        """From each spelling's count of rows. Without a `type`, the labels tell theirs."""
        absent = keys(table.missing)
        rows: dict[str, float] = {}
        for label, total in tally.items():
            if (text := spelled(label)) and key(text) not in absent:
                rows[text] = rows.get(text, 0.0) + total
        for mark in missing_marks(rows, table.not_missing) if table.is_text else ():
            del rows[mark]
        exact = type.endswith("string") if type else not are_values(rows)
        spelling: dict[Any, str] = {}
        totals: dict[Any, float] = {}
        for label in sorted(rows, key=lambda label: (len(label), label)):
            spelling.setdefault(same := label if exact else key(label), label)
            totals[same] = totals.get(same, 0.0) + rows[label]
        ordered = sorted(totals, key=_sort_order)
        if type is None:
            type = "string" if exact else number_type(pa.array(ordered, pa.string()))
            if type == "double" and any(key(text_of(float(text), column)) != text for text in ordered):
                type = "string"
            spelling = spelling if type == "string" else dict(zip(ordered, ordered, strict=True))
        labels = tuple(spelling[k] for k in ordered)
        not_missing = tuple(sorted(MARKS.intersection([*labels, *table.not_missing])))
        return cls(column, labels, type, tuple(totals[k] for k in ordered), False, exact, not_missing)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def may_have_typos(self) -> bool:
        """Whether labels are nearly the same, one is a mark such as NA, or a lone word stands among numbers.

        Each may be meant (the genotypes AA and Aa; Namibia; 1, 2, "more"), so they are kept and reported.
        """
        listed = self.labels[: len(self) - self.pooled]
        has_twins = len(set(map(folded, listed))) < len(listed)
        words = [rows for text, rows in zip(listed, self.totals, strict=False) if not _DIGITS.fullmatch(text)]
        has_commas = not words and any("," in text for text in listed)  # decimals, or lists such as 1,3
        return self.type == "string" and (
            has_commas or has_twins or not MARKS.isdisjoint(listed) or (words == [1] and len(listed) > 2)
        )

    def keeping(self, is_kept: Callable[[str, float], bool]) -> Self:
        """With only the labels for which `is_kept(label, total)` holds."""
        kept = dict(pair for pair in zip(self.labels, self.totals, strict=True) if is_kept(*pair))
        return replace(self, labels=tuple(kept), totals=tuple(kept.values()))

    def pooling(self, min_count: float) -> Self:
        """With the labels of fewer than `min_count` rows merged into one."""
        if min(self.totals) >= min_count:
            return self
        common = self.keeping(lambda label, total: total >= min_count and label != POOL)
        totals = (*common.totals, sum(self.totals) - sum(common.totals))
        return replace(self, labels=(*common.labels, POOL), totals=totals, type="string", pooled=True)

    @cached_property
    def _by_spelling(self) -> dict[str | None, int]:
        """Also as they are written, since a saved model may list two that now count as one."""
        codes = {spelled(label): code for code, label in enumerate(self.labels, 1)}
        codes.update((label, code) for code, label in enumerate(self.labels, 1))
        return codes

    @cached_property
    def _by_value(self) -> dict[str | None, int]:
        """Without the values that several labels spell."""
        values = list(map(key, self.labels))
        times = Counter(values)
        return {value: code for code, value in enumerate(values, 1) if times[value] == 1}

    def code(
        self, label: str | None, absent: Collection[str | None] = (None,), is_value: bool = False
    ) -> int:
        """0 for a missing cell, and -1 for a label that is not one of these.

        `is_value` says that the label was a number, a time or a truth value, which has no spelling.
        """
        value = key(label)
        if value in absent:
            return 0
        if self.not_missing is None and self.type == "int32" and value and re.fullmatch("[0-9]+", value):
            value = value.lstrip("0") or "0"  # such models were saved when the folder month=01 gave 1
        found = None if self.exact and not is_value else self._by_value.get(value)
        if not (found or is_value):
            found = self._by_spelling.get(label) or self._by_spelling.get(spelled(label))
        if found:
            return found
        if value in MARKS and self.not_missing is not None and value not in self.not_missing:
            return 0
        return len(self) if self.pooled else -1

    def encode(self, cells: pa.Array, absent: Collection[str | None], out: np.ndarray) -> np.ndarray | None:
        """Write the cells' codes to `out`. Unknown labels get 0; if any occur, the result marks them."""
        positions, labels = factorize(cells, self.column)
        is_value = not is_text(getattr(cells, "dictionary", cells))
        codes = np.array([self.code(label, absent, is_value) for label in labels.to_pylist()], np.int64)
        known = np.maximum(codes, 0).astype(out.dtype)
        if len(known) and np.array_equal(known, known[0] + np.arange(len(known))):
            np.add(positions, known[0], out=out, casting="unsafe")
        else:
            known.take(positions, out=out, mode="clip")
        unknown = (codes < 0).take(positions) if (codes < 0).any() else None
        return unknown if unknown is not None and unknown.any() else None

    @cached_property
    def values(self) -> pa.Array:
        return from_text(pa.array(self.labels, pa.string()), self.type)

    def decode(self, codes: np.ndarray) -> pa.Array:
        positions = pa.array(codes.astype(np.int32) - 1, mask=None if codes.all() else codes == 0)
        if self.type.startswith("category of "):
            return pa.DictionaryArray.from_arrays(positions, self.values)
        return self.values.take(positions)


def plain(cells: pa.Array) -> pa.Array:
    """The cells without dictionary encoding."""
    return cells.dictionary.take(cells.indices) if pa.types.is_dictionary(cells.type) else cells


def row_counts(cells: pa.Array, column: str) -> np.ndarray:
    with suppress(pa.ArrowException):
        counts = pc.cast(plain(cells), pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if (np.isfinite(counts) & (counts >= 0)).all():
            return counts
    wanted = "a count of 0 or more in every row, as a plain number such as 1200"
    raise InputError(f"column {column!r} must hold {wanted}")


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
    #: The table's own spelling of the columns' names.
    spellings: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, table: Table, categories: Sequence[Categories], missing: Iterable[str], counts: Any) -> Self:
        """For another table than the one that `categories` and `missing` come from."""
        spellings = {column.column: table.find(column.column) for column in categories}
        if more := table.not_missing:
            categories = [
                c if c.not_missing is None else replace(c, not_missing=c.not_missing + more)
                for c in categories
            ]
        return cls(categories, (*missing, *table.missing), counts and table.find(counts), spellings)

    def __call__(self, part: Part, extra: Sequence[str] = ()) -> Encoded:
        names = [column.column for column in self.categories]
        wanted = [*names, *filter(None, [self.counts]), *extra]
        cells = part.read([self.spellings.get(name, name) for name in wanted])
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
