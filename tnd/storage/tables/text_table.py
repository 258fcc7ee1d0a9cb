"""Text files or sheets as one table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tnd.errors import InputError
from tnd.options.tables import TableOptions
from tnd.storage.files.locations import Location
from tnd.storage.tables import text
from tnd.storage.tables.base import Table
from tnd.storage.tables.dialect import has_header, only_head
from tnd.storage.tables.folder_keys import Keys
from tnd.storage.tables.labels import factorize
from tnd.storage.tables.rule import key, keys, missing_marks

DIALECT_OPTIONS = TableOptions.model_fields.keys() - {"missing", "not_missing"}
#: A summary reads no more text than this.
_COUNTED_BYTES = 2**24


class TextTable(Table):
    def summary(self) -> dict[str, Any]:
        """A small table is read for its rows and missing cells, unless its maker has told its figures."""
        if self.notes or sum(part.stop - part.start for part in self.parts) > _COUNTED_BYTES:
            return super().summary()
        tallies: dict[str, Counter[str]] = {name: Counter() for name in self.columns}
        for part in self.parts:
            for name, cells in zip(self.columns, part.read(self.columns), strict=True):
                positions, labels = factorize(cells, name)
                for label, rows in zip(labels.to_pylist(), np.bincount(positions).tolist(), strict=False):
                    tallies[name][label or ""] += rows
        named = keys(self.missing)
        missing = {}
        for name, tally in tallies.items():
            labels = {label for label in tally if label and not (self.missing and key(label) in named)}
            labels -= missing_marks(labels, self.not_missing)
            if rows := tally.total() - sum(map(tally.__getitem__, labels)):
                missing[name] = rows
        figures = {"format": self.format, "rows": tally.total(), "columns": list(self.columns)}
        return figures | ({"missing_cells": missing} if missing else {})


def open_text(
    path: Location,
    files: Mapping[Location, Keys],
    key_names: Sequence[str],
    options: TableOptions,
    text_bytes: int | None,
) -> Table:
    """The table in `files`, which `path` stands for. The first tells whether they have a header."""
    first = only_head(next(iter(files)), options)
    header = has_header(first, options)
    own = first.dialect(header)
    further = [name for name in key_names if name not in own.columns]
    parts = []
    for file, found in files.items():
        dialect = own if file == own.path else only_head(file, options).dialect(header)
        if sorted(dialect.columns) != sorted(own.columns):
            raise InputError(f"{dialect.path} and {own.path} have different columns")
        constant = {name: found.get(name) for name in further}
        parts += [replace(part, keys=constant) for part in text.split(dialect, text_bytes)]
    return TextTable(
        columns=(*own.columns, *further),
        parts=parts,
        format="csv" if own.sheet is None else "sheet",
        paths=(str(path),),
        dialect=options.model_dump(include=DIALECT_OPTIONS, exclude_defaults=True),
        row_names=own.columns[0] if first.has_row_names else None,
        unnamed=tuple(c for c, name in zip(own.columns, first.names, strict=True) if not (header and name)),
    )
