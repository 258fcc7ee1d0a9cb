"""Which columns of a long table are dims, and which holds the values."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tnd.errors import InputError, unknown_name
from tnd.options.tables import OpenDataOptions
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.text import TextPart


@dataclass(frozen=True, kw_only=True)
class _MeasuredPart(TextPart):
    """Measurements hardly repeat, so looking for equal ones would take as long as all the rest."""

    measured: str

    def _column_types(self) -> dict[str, pa.DataType]:
        return super()._column_types() | {self.measured: pa.string()}

    def _parse(self) -> pa.Table:
        table = super()._parse()
        cells = table[self.measured].combine_chunks()
        each = pa.DictionaryArray.from_arrays(np.arange(len(cells), dtype=np.int32), cells, safe=False)
        return table.set_column(table.column_names.index(self.measured), self.measured, each)


def with_values(part: Part, column: str) -> Part:
    return _MeasuredPart(**vars(part), measured=column) if isinstance(part, TextPart) else part


def find_column(table: Table, name: str) -> str:
    """The column of this name, in any letter case."""
    alike = [column for column in table.columns if column.casefold() == name.casefold()]
    if name not in table.columns and len(alike) != 1:
        raise InputError(f"{table.name}: {unknown_name('column', name, table.columns[:50])}")
    return name if name in table.columns else alike[0]


def _starts_empty(table: Table, column: str) -> bool:
    (cells,) = table.parts[0].read([column])
    return not cells.cast(pa.string()).is_valid().true_count


def choose_columns(table: Table, options: OpenDataOptions) -> tuple[list[str], str]:
    """The names of the dims and of the values, spelled as the user did."""
    given = [*(options.dim_names or ()), *([options.variable] if options.variable else ())]
    taken = [find_column(table, name) for name in given]
    rest = [column for column in table.columns if column not in taken]
    if rest[-1:] == [f"x{len(table.columns) - 1}"] and _starts_empty(table, rest[-1]):
        rest.pop()  # no column, but a separator at the end of each row
    if len(set(taken)) < len(taken):
        raise InputError("dim_names and variable name a column twice")
    if options.variable is None and (options.dim_names is None or len(rest) != 1):
        raise InputError(
            f"{table.name} is a table; name its column of values with variable: {', '.join(rest[:50])}"
        )
    if not (dims := list(options.dim_names or rest)):
        raise InputError(f"{table.name} has no column of labels besides {options.variable!r}")
    return dims, options.variable or rest[0]
