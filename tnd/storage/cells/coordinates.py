"""A dim's labels from their text: as dates or numbers where all are."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from tnd.errors import InputError
from tnd.options.tables import OpenDataOptions
from tnd.storage.tables import rule, spelling
from tnd.storage.tables.delimiters import is_number

log = logging.getLogger("tnd")

_SHEET_ERROR = re.compile("#[A-Z/0]+[!?]")
_FEW_WORDS = 32
_DATED = re.compile("date|day|time", re.IGNORECASE)
#: The years 1970 to 2100, as spreadsheets count days.
_SERIAL_DAYS = (25_569, 73_051)


@dataclass(frozen=True)
class LabelReading:
    """How a source spells its labels."""

    options: OpenDataOptions
    #: Whether numbers and missing cells arrive as text too.
    is_untyped: bool
    #: Whether 1.234 may be a thousand and more, as between semicolons.
    points_may_group: bool

    @classmethod
    def of_text(cls, options: OpenDataOptions, delimiters: Sequence[str]) -> Self:
        return cls(options, True, ";" in delimiters)

    @property
    def marks(self) -> list[str]:
        return [self.options.decimal] if self.options.decimal else [".", ","]

    def labels(self, cells: pa.Array, fitting: list[str], where: str, dim: str) -> np.ndarray:
        """The label in each of these cells of text. `fitting` are the decimal marks that the values allow."""
        texts = spelling.tidy_labels(cells)
        if self.is_untyped:
            self._refuse_marks(texts, where)
        if (dates := spelling.date_labels(texts, self.options.date_format, where)) is not None:
            return dates
        if self.is_untyped and not rule.are_codes(texts):
            # One file has one decimal mark, so values that settle it do so for the labels too.
            for marks in (fitting, self.marks):
                if (
                    numbers := spelling.number_labels(cells, marks, self.points_may_group, where)
                ) is not None:
                    if not pd.Index(numbers).is_unique:
                        _warn_of_twins(texts, numbers.tolist(), where, "one label")
                    if (
                        _DATED.search(dim)
                        and _SERIAL_DAYS[0] < numbers.min() <= numbers.max() < _SERIAL_DAYS[1]
                    ):
                        log.warning(
                            "%s stays numbers; if they are a spreadsheet's days, save them as dates", where
                        )
                    return numbers
            self._check_words(texts, where)
            if rule.are_values(texts):
                first: dict[str | None, str] = {}
                texts = [first.setdefault(rule.key(text), text) for text in texts]
        # Either may be meant, as with the genotypes AA and Aa.
        _warn_of_twins(texts, list(map(rule.folded, texts)), where, "two labels")
        return np.array(texts, object)

    def _refuse_marks(self, texts: list[str], where: str) -> None:
        """A cell without a label has no place in the tensor. A mark that all cells share is a name."""
        if (marks := rule.missing_marks(texts, self.options.not_missing)) and len(set(texts)) > 1:
            raise InputError(
                f"{where} has {min(marks)!r}, which marks a missing label; mend or remove those rows, or "
                "name it in not_missing if it is a label"
            )

    def _check_words(self, texts: list[str], where: str) -> None:
        """A few words among numbers are more likely lost labels than names."""
        words = set(islice(filterfalse(is_number, texts), _FEW_WORDS))
        lost = {word for word in words if word in self.options.missing or _SHEET_ERROR.fullmatch(word)}
        if lost and lost == words != set(texts):
            raise InputError(f"{where} has {min(lost)!r} among numbers; mend or remove those rows")
        if len(words) == 1 and len(texts) > 2:
            log.warning("%s has %r among numbers, so all its labels are text", where, *words)


def _warn_of_twins(texts: list[str], alike: list[object], where: str, outcome: str) -> None:
    if len(set(alike)) < len(set(texts)):
        first: dict[object, str] = {}
        pairs = ((first.setdefault(each, text), text) for text, each in zip(texts, alike, strict=True))
        twins = next(sorted(pair) for pair in pairs if pair[0] != pair[1])
        log.warning("%s has both %r and %r, which count as %s", where, *twins, outcome)
