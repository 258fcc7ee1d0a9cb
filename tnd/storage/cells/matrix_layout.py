"""Which cells of a text file or a sheet are a matrix's labels. What could be either is an error."""

import math
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pandas as pd

from tnd.errors import InputError
from tnd.options.tables import OpenDataOptions
from tnd.storage.tables.delimiters import is_number
from tnd.storage.tables.dialect import Head
from tnd.storage.tables.rule import MARKS

#: Fewer measurements than this are often in order by chance.
_LEAST_IN_ORDER = 8
#: Fewer counts than this are often evenly spaced by chance.
_LEAST_EVEN = 5
_COMMENT = re.compile("^# +(?!of )")
_WHOLE = re.compile(r"-?\d+")
_ID = re.compile(
    r"(?i:(.*[\W_])?(id|nr\.?|no\.)|(sample|subject|patient)(id|.?no|.?number)?|index|date|year)"
    r"|.*[a-z]I[dD]|#|Unnamed: \d+"
)
#: So many cells show how the others are spelled.
_SAMPLE = 1000
#: A long table's dims are looked for among this many columns.
MOST_DIMS = 8


class Layout(NamedTuple):
    header: bool
    row_labels: bool


def _numbers(cells: Sequence[str]) -> np.ndarray:
    """Good enough to tell their order, with either decimal mark. What is no number is NaN."""
    plain = [cell.replace(",", "" if "." in cell else ".") for cell in cells]
    return pd.to_numeric(np.array(plain, object), errors="coerce").astype(float)


def _in_order(cells: Sequence[str]) -> bool:
    steps = np.diff(_numbers(cells))
    return bool((steps > 0).all() or (steps < 0).all())


def _evenly_spaced(cells: Sequence[str]) -> bool:
    steps = np.diff(_numbers(cells))
    return len(steps) > 1 and _in_order(cells) and np.allclose(steps, steps[0], rtol=0.01, atol=0)


def _is_axis(cells: Sequence[str], beside: Sequence[str]) -> bool:
    """Whether they run as wavelengths or years do, unlike the cells beside them."""
    is_long = len(cells) >= _LEAST_IN_ORDER
    is_even = _evenly_spaced(cells) and not _evenly_spaced(beside)
    return is_even or (is_long and _in_order(cells) and not _in_order(beside))


def _are_whole(cells: Sequence[str]) -> bool:
    return len(cells) > 0 and all(map(_WHOLE.fullmatch, cells))


def _whole_among_fractions(cells: Sequence[str], others: Sequence[str]) -> bool:
    """Whether they are distinct whole numbers, which the others are too seldom for that to be chance."""
    if not (_are_whole(cells) and 1 < len(cells) == len(set(cells))):
        return False
    numbers = list(filter(is_number, others[:_SAMPLE]))
    share = (sum(_are_whole([cell]) for cell in numbers) + 1) / (len(numbers) + 2)
    return share < 0.5 and share ** len(cells) < 0.01


def _stand_out(cells: Sequence[str], rows: list[list[str]]) -> bool:
    """Whether these numbers are of another kind or another size than those in the rows below them."""
    if _whole_among_fractions(cells, [cell for row in rows for cell in row]):
        return True
    if len(set(cells)) < 2 or len(rows) < _LEAST_IN_ORDER or not (_are_whole(cells) or _in_order(cells)):
        return False
    # The next row may be a header's second.
    columns = np.array([_numbers(row[:_LEAST_IN_ORDER]) for row in rows[1:]])
    low, high, own = np.fmin.reduce(columns), np.fmax.reduce(columns), _numbers(cells[:_LEAST_IN_ORDER])
    return bool(((own > 2 * high - low) | (own < 2 * low - high)).all())


def _is_word(cell: str, options: OpenDataOptions) -> bool:
    if cell in MARKS or cell in options.missing or cell.lower().lstrip("+-") in ("", "inf", "infinity"):
        return False
    return not is_number("".join(cell.split()).replace("'", ""))


def _are_words(cells: Sequence[str], options: OpenDataOptions) -> bool:
    """Whether most are. A few among numbers are mistakes, which reading the values reports."""
    return 2 * sum(_is_word(cell, options) for cell in cells) > sum(map(bool, cells))


def filled_span(head: Head) -> slice:
    """Without the columns at either side that hold nothing, not even a name."""
    rows = [head.names, *head.below]
    filled = [at for at in range(len(rows[0])) if any(row[at] for row in rows)]
    return slice(filled[0], filled[-1] + 1)


def first_row(head: Head) -> list[str]:
    """The cells of the `filled_span`, without the sign that NumPy puts before a header."""
    corner, *names = head.names[filled_span(head)]
    is_label = any(row[0].startswith("#") for row in head.below)
    return [corner if is_label else _COMMENT.sub("", corner), *names]


def _has_header(first: list[str], below: list[list[str]], options: OpenDataOptions) -> bool | None:
    corner, *names = first
    if _are_words(names or first, options):
        return True
    if not below:
        return False
    rows = [row[1:] for row in below]
    is_axis, stand_out = _is_axis(names, rows[0]), _stand_out(names, rows)
    is_counted = _evenly_spaced(names) and len(names) >= _LEAST_EVEN
    if is_number(corner):
        if names and first == list(map(str, range(len(first)))) and not _evenly_spaced(below[0]):
            # So pandas names columns that have no names, but a few counts may run so too.
            return True if len(first) >= _LEAST_EVEN or _stand_out(first, below) else None
        is_doubtful = (is_axis and len(names) > 3) or _is_axis(first, below[0])
        return None if is_doubtful or stand_out or _stand_out(first, below) else False
    side = [row[0] for row in below]
    if not _is_word(corner, options):  # an empty corner, or a missing value
        is_listed = corner == "" and all(map(is_number, names)) and len(set(names)) == len(names)
        if is_axis or (is_listed and _in_order(names) and (_in_order(side) or _are_words(side, options))):
            return True
        return None if is_listed or stand_out else False
    is_name = not any(map(str.isdigit, corner))  # and no mistyped value
    if _are_words(side, options):  # the corner may be a row's label like the others
        is_header = (is_axis and is_counted) or (stand_out and (is_axis or (is_name and _in_order(names))))
        return is_header or None
    return is_axis or (is_name and _in_order(names)) or None


def _has_row_labels(names: list[str] | None, rows: list[list[str]], options: OpenDataOptions) -> bool | None:
    first, second = ([row[at] for row in rows] for at in (0, 1))
    if _are_words(first, options) or (names and not names[0]):
        return True
    is_named = names is not None and _is_word(names[0], options)
    if names and is_named and not _are_words(names[1:], options):
        return True
    if names and _evenly_spaced(first) and not _evenly_spaced(second):
        return len(first) >= _LEAST_EVEN or bool(_ID.fullmatch(names[0])) or None
    is_numbered = names and all(map(is_number, first)) and len(first) >= _LEAST_IN_ORDER and _in_order(first)
    are_ids = not is_named and _whole_among_fractions(first, [cell for row in rows for cell in row[1:]])
    return None if is_numbered or are_ids or _is_axis(first, second) else False


def _refuse_ids(name: str, first: list[str], rows: list[list[str]], row_labels: bool) -> None:
    """Whole numbers under a name such as id would pass for measurements."""
    for at in range(row_labels, len(first)):
        if rows and _ID.fullmatch(first[at]) and _are_whole([row[at] for row in rows if row[at]]):
            moved = "remove it, or make it the first and " if at else ""
            raise InputError(
                f"column {first[at]!r} of {name} may hold labels or values. If labels, {moved}set row_labels "
                f"to true, or name a long table's column of values with variable; if values, set row_labels "
                f"to {str(row_labels).lower()}"
            )


def find_layout(head: Head, options: OpenDataOptions) -> Layout:
    span = filled_span(head)
    first, below = first_row(head), [row[span] for row in head.below]
    is_marked = options.header is None and first != head.names[span]
    header = True if head.has_row_names or is_marked else options.header
    if header is None and (header := _has_header(first, below, options)) is None:
        raise InputError(
            f"the first row of {head.layout.name} may hold labels or values; set header to true or false"
        )
    row_labels = options.row_labels if len(first) > 1 else False
    if row_labels is not None:
        return Layout(header, row_labels)
    rows = below if header else [first, *below]
    if (row_labels := _has_row_labels(first if header else None, rows, options)) is None:
        raise InputError(
            f"the first column of {head.layout.name} may hold labels or values; set row_labels to true or "
            "false, or name a long table's column of values with variable"
        )
    if header:
        _refuse_ids(head.layout.name, first, rows, row_labels)
    return Layout(header, row_labels)


def lists_cells(codes: Sequence[np.ndarray]) -> bool:
    """Whether some of these columns of codes tell the rows apart, as a long table's dims do.

    They do if their labels repeat, and yet two rows share them all far less often than by chance.
    """
    rows = len(codes[0])
    dims = [column for column in codes if 1 < column.max(initial=0) + 1 <= rows / 2]
    joined = accumulate(dims, lambda cell, column: pd.factorize(cell * rows + column)[0])
    for count, cell in enumerate(joined, 1):
        cells = math.prod(int(column.max()) + 1 for column in dims[:count])
        sizes = np.bincount(cell)
        pairs, by_chance = sizes @ (sizes - 1) / 2, rows * (rows - 1) / 2 / cells
        if 1 < count < len(codes) and pairs <= by_chance / 10 and (by_chance >= 3 or cells == rows):
            return True
    return False
