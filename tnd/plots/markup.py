"""Summaries as HTML, for notebooks and reports. Every name and value is escaped."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from dask.utils import format_bytes

from tnd.plots.text import format_value

_LEFT = 'style="text-align:left"'


def _heading(name: object) -> str:
    return escape(str(name).replace("_", " "))


def _cell(name: object, value: Any) -> str:
    if value is None or (isinstance(value, float) and value != value):
        return ""
    is_size = str(name).endswith("bytes") and isinstance(value, int)
    return escape(format_bytes(value) if is_size else format_value(value))


def figures_table(figures: Mapping[str, Any]) -> str:
    rows = (
        f"<tr><th {_LEFT}>{_heading(name)}</th><td {_LEFT}>{_cell(name, value)}</td></tr>"
        for name, value in figures.items()
    )
    return f"<table>{''.join(rows)}</table>"


def rows_table(rows: Sequence[Mapping[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    head = "".join(f"<th>{_heading(name)}</th>" for name in names)
    body = ("".join(f"<td>{_cell(name, row.get(name))}</td>" for name in names) for row in rows)
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{cells}</tr>' for cells in body)}</table>"


def notebook_view(title: str, summary: Mapping[str, Any], rows: Sequence[Mapping[str, Any]] = ()) -> str:
    warnings = "".join(f"<p><b>Warning:</b> {escape(text)}</p>" for text in summary.get("warnings") or ())
    figures = figures_table({name: value for name, value in summary.items() if name != "warnings"})
    body = f"<b>{escape(title)}</b>{warnings}{figures}{rows_table(rows) if rows else ''}"
    # These classes stop notebooks from reading a label's $ as the start of a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'
