"""Cuts the start of a text file into rows, and finds what separates their cells."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

_HEAD_RECORDS = 200
#: Of those that fit a file equally well, the first is taken.
_USUAL = ",|;\t"
#: These are common inside cells, so they must fit every row, and better than the usual ones do.
_RARE = ":~^ "
_DECIMAL = re.compile(r"[-+−]?(\d+([.,]\d{3})*(\.\d*|,\d+)?|[.,]\d+)([eE][-+]?\d+)?")


class Separator(NamedTuple):
    delimiter: str
    #: Whether a run of blanks counts as one space, as where columns are lined up.
    aligned: bool = False


class Record(NamedTuple):
    cells: list[str]
    start: int
    end: int


def is_number(cell: str) -> bool:
    return _DECIMAL.fullmatch(cell) is not None


def squeezed(text: str) -> str:
    """Outside quotes, with one space between cells and none around a line."""
    pieces = text.split('"')
    for at in range(0, len(pieces), 2):
        piece = re.sub("  +", " ", pieces[at].replace("\t", " "))
        for end in "\r\n":
            piece = piece.replace(f" {end}", end).replace(f"{end} ", end)
        pieces[at] = piece
    return '"'.join(pieces).strip(" ")


def records(head: str, separator: Separator, skip: int) -> list[Record]:
    """The first rows that hold anything, each with where it starts and ends in the (squeezed) text."""
    stream = io.StringIO(squeezed(head) if separator.aligned else head, newline="")
    lines = iter(stream.readline, "")
    start = sum(map(len, itertools.islice(lines, skip)))
    found = []
    for cells in csv.reader(
        lines, delimiter=separator.delimiter, skipinitialspace=separator.delimiter != " "
    ):
        if any(cell.strip() for cell in cells):
            found.append(Record([cell.strip() for cell in cells], start, stream.tell()))
        start = stream.tell()
        if len(found) == _HEAD_RECORDS:
            break
    return found


def usual_width(rows: Sequence[list[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width), default=0)


class _Fit(NamedTuple):
    """How a separator cuts some rows."""

    rows: list[list[str]]
    width: int
    #: Quotes that are left in the cells.
    quotes: int
    #: Rows of another width: all, and those at the top.
    uneven: int
    title: int

    @property
    def digits(self) -> int:
        return sum(len(cell) for row in self.rows for cell in row if is_number(cell))


def _fit(head: str, separator: Separator, skip: int) -> _Fit:
    rows = []
    with suppress(csv.Error):
        rows = [record.cells for record in records(head, separator, skip)]
    width = usual_width(rows)
    is_even = [len(row) == width for row in rows]
    quotes = sum("".join(row).count('"') for row in rows)
    return _Fit(rows, width, quotes, is_even.count(False), is_even.index(True) if rows else 0)


def _spaces(head: str, skip: int) -> Separator:
    """Between single spaces a cell may be empty, so runs count as one only where that fits as well."""
    single, aligned = Separator(" "), Separator(" ", aligned=True)
    return aligned if _fit(head, aligned, skip).uneven <= _fit(head, single, skip).uneven else single


def _is_plausible(delimiter: str, fit: _Fit, rival: _Fit, is_named: bool) -> bool:
    """Whether a rare delimiter separates cells, rather than words or hours and minutes."""
    if fit.width < 2 or fit.uneven > fit.title:
        return False
    if fit.quotes != rival.quotes:
        return fit.quotes < rival.quotes
    are_numbers = delimiter == " " and all(map(is_number, fit.rows[-1]))
    if delimiter == " " and is_named and not are_numbers:
        return False
    if rival.width > 1:
        return fit.uneven < rival.uneven
    lacks_row_name = fit.title == 1 and len(fit.rows[0]) == fit.width - 1 > 1
    return not fit.title or lacks_row_name or (are_numbers and not is_named)


def find_separator(head: str, skip: int, given: str | None, by_suffix: str | None) -> Separator:
    """The one that cuts the fewest quoted cells, gives the most even rows, and cuts the fewest numbers.

    They count in that order. Where none gives two columns, it is the one that the file's suffix names.
    """
    if given is not None:
        return _spaces(head, skip) if given == " " else Separator(given)
    fits = {each: _fit(head, Separator(each), skip) for each in _USUAL if each in head}
    fits = {each: fit for each, fit in fits.items() if fit.width > 1}

    # A tab is seldom part of a cell, unless it follows a delimiter. So lines without one are a title.
    is_tabbed = "\t" in fits and (by_suffix == "\t" or not re.search("[,;|]\t", head))

    def score(each: str) -> tuple[int, ...]:
        fit = fits[each]
        is_likely = is_tabbed and each == "\t"
        return -fit.quotes, fit.title * is_likely - fit.uneven, is_likely, fit.digits, fit.width

    best = Separator(max(fits, key=score) if len(fits) > 1 else next(iter(fits), by_suffix or ","))
    rival = fits.get(best.delimiter) or _fit(head, best, skip)
    if rival.width > 1 and (best.delimiter == "\t" or not (rival.uneven or rival.quotes)):
        return best
    is_padded = rival.width > 1 and f"{best.delimiter} " in head and not rival.quotes
    for each in (each for each in _RARE if each in head and not (each == " " and is_padded)):
        separator = _spaces(head, skip) if each == " " else Separator(each)
        if _is_plausible(each, _fit(head, separator, skip), rival, by_suffix is not None):
            return separator
    return best
