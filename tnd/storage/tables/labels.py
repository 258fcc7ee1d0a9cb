"""What makes two cells the same category, and the way between users' labels and codes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tnd.errors import InputError
from tnd.storage.tables.base import Part

POOL = "(other)"

# Leading zeros, as in postal codes, mark text. So does an exponent without a sign, as in the code 2E1.
_NUMBER_PATTERN = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+][0-9]{1,3})?"
_NUMBER = re.compile(_NUMBER_PATTERN)
_TIME_WITH_ZEROS = re.compile(r"(\d{4}-\d\d-\d\d)(?: 00:00:00(?:\.0+)?|( \d\d:\d\d:\d\d)\.0+)")
_DIGITS = re.compile(r"[-+]?[0-9][0-9.,]*")
_ZONED = re.compile(r"timestamp\[(\w+), tz=(.+)\]")
_EXACT = Context(prec=2000)
#: Integers below this serve as their own positions, which spares hashing them.
_SMALL_INTEGERS = 2048


def key(label: str | None) -> str | None:
    """One spelling for all the ways to write a label, such as 1, 1.0 and " 1". None is a missing cell."""
    label = (label or "").strip()
    if _NUMBER.fullmatch(label):
        return format(_EXACT.plus(Decimal(label)).normalize(_EXACT), "f")
    if moment := _TIME_WITH_ZEROS.fullmatch(label):
        return moment[1] + (moment[2] or "")
    if label.lower() in ("true", "false"):
        return label.lower()
    return unicodedata.normalize("NFC", label) or None


def keys(labels: Iterable[str]) -> frozenset[str | None]:
    return frozenset({None, *map(key, labels)})


def folded(label: str) -> str:
    """A key that is the same for labels that differ only in case, width or a full stop."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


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
    return "double" if all_match(_NUMBER_PATTERN) and all_match(r"-?[0-9]{1,15}([^0-9].*)?") else "string"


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
    return (False, Decimal(label_key)) if _NUMBER.fullmatch(label_key) else (True, label_key)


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

    @classmethod
    def from_tally(cls, column: str, tally: Counter[str], type: str | None, missing: Iterable[str]) -> Self:
        """From each spelling's count of rows. Without a `type`, labels that are all numbers become such."""
        spelling: dict[str, str] = {}
        totals: dict[str, float] = {}
        absent = keys(missing)
        for label in sorted(tally, key=lambda label: (len(label.strip()), label)):
            if (label_key := key(label)) and label_key not in absent:
                spelling.setdefault(label_key, label.strip())
                totals[label_key] = totals.get(label_key, 0.0) + tally[label]
        ordered = sorted(totals, key=_sort_order)
        if type is None:
            type = number_type(pa.array(ordered, pa.string()))
            if type == "double" and any(key(text_of(float(text), column)) != text for text in ordered):
                type = "string"
            spelling = spelling if type == "string" else dict(zip(ordered, ordered, strict=True))
        return cls(column, tuple(spelling[k] for k in ordered), type, tuple(totals[k] for k in ordered))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def may_have_typos(self) -> bool:
        """Whether labels differ only in case, width or a full stop, or a lone word stands among numbers.

        Either may be meant (the genotypes AA and Aa; 1, 2, "more"), so they are kept and reported.
        """
        listed = self.labels[: len(self) - self.pooled]
        has_twins = len(set(map(folded, listed))) < len(listed)
        words = [rows for text, rows in zip(listed, self.totals, strict=False) if not _DIGITS.fullmatch(text)]
        return self.type == "string" and (has_twins or (words == [1] and len(listed) > 2))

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
    def _codes(self) -> dict[str | None, int]:
        return {key(label): code for code, label in enumerate(self.labels, 1)}

    def code(self, label: str | None, absent: Collection[str | None] = (None,)) -> int:
        """0 for a missing cell, and -1 for a label that is not one of these."""
        label_key = key(label)
        return 0 if label_key in absent else self._codes.get(label_key, len(self) if self.pooled else -1)

    def encode(self, cells: pa.Array, absent: Collection[str | None], out: np.ndarray) -> np.ndarray | None:
        """Write the cells' codes to `out`. Unknown labels get 0; if any occur, the result marks them."""
        positions, labels = factorize(cells, self.column)
        codes = np.array([self.code(label, absent) for label in labels.to_pylist()], np.int64)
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
