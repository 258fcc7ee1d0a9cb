"""Which cells of a text file or a sheet are a matrix's labels. What could be either is an error."""

import math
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


def _has_header(first: list[str], below: list[list[str]], options: OpenDataOptions) -> bool | None:
    corner, *names = first
    if _are_words(names or first, options):
        return True
    if not below:
        return False
    is_axis = _is_axis(names, below[0][1:])
    if is_number(corner):
        if first == list(map(str, range(len(first)))) and not _evenly_spaced(below[0]):
            return True  # as pandas names columns that have no names
        return None if (is_axis and len(names) > 3) or _is_axis(first, below[0]) else False
    side = [row[0] for row in below]
    if not _is_word(corner, options):  # an empty corner, or a missing value
        is_listed = corner == "" and all(map(is_number, names)) and len(set(names)) == len(names)
        if is_axis or (is_listed and _in_order(names) and (_in_order(side) or _are_words(side, options))):
            return True
        return None if is_listed else False
    is_name = not any(map(str.isdigit, corner))  # and no mistyped value
    return True if is_axis or (is_name and _in_order(names) and not _are_words(side, options)) else None


def _has_row_labels(names: list[str] | None, rows: list[list[str]], options: OpenDataOptions) -> bool | None:
    first, second = ([row[at] for row in rows] for at in (0, 1))
    if _are_words(first, options) or (names and not names[0]):
        return True
    if names and _is_word(names[0], options) and not _are_words(names[1:], options):
        return True
    if names and _evenly_spaced(first) and not _evenly_spaced(second):
        return True
    is_numbered = names and all(map(is_number, first)) and len(first) >= _LEAST_IN_ORDER and _in_order(first)
    return None if is_numbered or _is_axis(first, second) else False


def find_layout(head: Head, options: OpenDataOptions) -> Layout:
    span = filled_span(head)
    first, below = head.names[span], [row[span] for row in head.below]
    header = True if head.has_row_names else options.header
    if header is None and (header := _has_header(first, below, options)) is None:
        raise InputError(
            f"the first row of {head.layout.name} may hold labels or values; set header to true or false"
        )
    row_labels = options.row_labels if len(first) > 1 else False
    rows = below if header else [first, *below]
    if (
        row_labels is None
        and (row_labels := _has_row_labels(first if header else None, rows, options)) is None
    ):
        raise InputError(
            f"the first column of {head.layout.name} may hold labels or values; set row_labels to true or "
            "false, or name a long table's column of values with variable"
        )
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
