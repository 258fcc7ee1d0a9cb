"""Summaries as plain text."""

from typing import Any

from dask.utils import format_bytes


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
