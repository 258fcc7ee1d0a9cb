"""Formats summaries: as plain text, and for notebooks and reports as HTML, with all their text escaped."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from dask.utils import format_bytes

_LEFT = 'style="text-align:left"'


def format_summary(summary: dict[str, Any], indent: str = "") -> str:
    """A summary as aligned lines of text."""
    width = max(map(len, summary), default=0)
    return "\n".join(
        f"{indent}{name.replace('_', ' '):<{width}}  "
        + (format_bytes(value) if name.endswith("bytes") else format_value(value))
        for name, value in summary.items()
    )


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, dict):
        return ", ".join(f"{key}: {format_value(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        shown = [format_value(item) for item in value]
        return ", ".join(shown if len(shown) <= 24 else [*shown[:12], "…", *shown[-3:]])
    return str(value)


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
