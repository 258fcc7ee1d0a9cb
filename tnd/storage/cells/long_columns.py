"""Which columns of a long table are dims, and which hold the values."""

from collections.abc import Sequence

import pyarrow as pa

from tnd.errors import InputError, unknown_name
from tnd.options.tables import OpenDataOptions
from tnd.storage.tables.base import Part, Table


def find_column(table: Table, name: str) -> str:
    """The column of this name, in any letter case."""
    alike = [column for column in table.columns if column.casefold() == name.casefold()]
    if name not in table.columns and len(alike) != 1:
        raise InputError(f"{table.name}: {unknown_name('column', name, table.columns[:50])}")
    return name if name in table.columns else alike[0]


def _starts_empty(table: Table, column: str) -> bool:
    part = table.parts[0]
    return isinstance(part, Part) and not next(part.read([column])).cast(pa.string()).is_valid().true_count


def choose_columns(
    table: Table, options: OpenDataOptions, channels: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The names of the dims and of the values, spelled as the user did. `channels` overrule `variable`."""
    variables = list(channels or filter(None, [options.variable]))
    taken = [find_column(table, name) for name in (*(options.dim_names or ()), *variables)]
    rest = [column for column in table.columns if column not in taken]
    if rest[-1:] == [f"x{len(table.columns) - 1}"] and _starts_empty(table, rest[-1]):
        rest.pop()  # no column, but a separator at the end of each row
    if len(set(taken)) < len(taken):
        raise InputError(f"dim_names and {'channel' if channels else 'variable'} name a column twice")
    if not variables and (options.dim_names is None or len(rest) != 1):
        raise InputError(
            f"{table.name} is a table; name its column of values with variable: {', '.join(rest[:50])}"
        )
    if not (dims := list(options.dim_names or rest)):
        raise InputError(f"{table.name} has no column of labels besides {variables[0]!r}")
    return dims, variables or rest
