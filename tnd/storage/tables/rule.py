"""The one rule for labels in tables, matrices and folder keys: which are the same, and which are missing.

A typed column, as in Parquet or a frame, says what it holds, and has nulls of its own. Cells of a text file
and names of folders have no type, so a column of them is judged as a whole.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from decimal import Context, Decimal

import pyarrow.csv

# Leading zeros, as in postal codes, mark text. So does an exponent without a sign, as in the code 2E1.
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+][0-9]{1,3})?")
#: What programs write for a missing cell: NA, N/A, NaN, null and the like.
MARKS = frozenset({*pyarrow.csv.ConvertOptions().null_values, "?"} - {""})

_FRACTION = re.compile(r"[-+]?[0-9]+[.,][0-9]+")
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)(?:( \d\d:\d\d:\d\d)(\.\d+)?)?")
_TRUTH = re.compile("true|false", re.IGNORECASE)
_TYPED = str.maketrans("‘’“”‐–—−", "''\"\"----")
_NO_BREAK = str.maketrans("\u00a0\u202f", "  ")
_EXACT = Context(prec=2000)
#: For a mark that is also a name, the names of its like: countries or regions, and signs.
_LIKE = {"NA": re.compile("[A-Z]{2,}"), "?": re.compile(r"\W+")}


def spelled(label: str | None) -> str | None:
    """A label as text: without spaces around it or no-break spaces, and with one encoding of accents."""
    label = (label or "").strip()
    return (label if label.isascii() else unicodedata.normalize("NFC", label).translate(_NO_BREAK)) or None


def key(label: str | None) -> str | None:
    """A label as a value: one spelling for all the ways to write it, such as 1 and 1.0."""
    label = spelled(label) or ""
    if NUMBER.fullmatch(label):
        return format(_EXACT.plus(Decimal(label)).normalize(_EXACT), "f")
    if moment := _TIME.fullmatch(label):
        day, time, fraction = moment.groups("")
        return (day + time + fraction.rstrip(".0")).removesuffix(" 00:00:00")
    return label.lower() if _TRUTH.fullmatch(label) else label or None


def keys(labels: Iterable[str]) -> frozenset[str | None]:
    return frozenset({None, *map(key, labels)})


def folded(label: str) -> str:
    """A key that is the same for labels that differ only in case, width, punctuation or a number's zeros."""
    label = label if label.isascii() else unicodedata.normalize("NFKC", label).translate(_TYPED)
    return (label if label[:1].isalpha() else key(label) or "").casefold().rstrip(".")


def are_codes(labels: Iterable[str]) -> bool:
    """Whether two differ only in zeros at the end, as 250.1 and 250.10 do.

    A program writes a fraction in one way, so these are codes or versions. It may well write both 1 and 1.0.
    """
    fractions = {label for label in labels if ("." in label or "," in label) and _FRACTION.fullmatch(label)}
    return len({label.rstrip("0") for label in fractions}) < len(fractions)


def are_values(labels: Collection[str]) -> bool:
    """Whether untyped labels are all numbers, all times or all truth values. Otherwise they are text."""
    is_one_kind = any(all(map(kind.fullmatch, labels)) for kind in (NUMBER, _TIME, _TRUTH))
    return is_one_kind and not are_codes(labels)


def missing_marks(labels: Collection[str], not_missing: Collection[str] = ()) -> set[str]:
    """Those of a column's untyped labels that stand for a missing cell. NA among DE and FR is a country."""
    marks = set(MARKS.intersection(labels)).difference(not_missing)
    others = [label for label in labels if label not in MARKS] if marks else []
    for mark in marks & _LIKE.keys():
        if len(mark) in map(len, others) and all(map(_LIKE[mark].fullmatch, others)):
            marks.remove(mark)
    return marks
