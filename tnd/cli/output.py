"""Prints results on standard output, as text or as JSON."""

import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import click

from tnd.pipeline.figures import strict

JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
QUIET = click.Option(["--quiet"], is_flag=True, help="Show no progress.")
OVERWRITE = click.Option(["--overwrite"], is_flag=True, help="Replace an earlier result of tnd's.")
DRY_RUN = click.Option(["--dry-run"], is_flag=True, help="Print the plan, and read no data.")


@contextmanager
def progress(quiet: bool) -> Iterator[None]:
    from tnd.engine.progress import show_progress

    if quiet:
        yield
        return
    log, handler = logging.getLogger("tnd"), logging.StreamHandler()
    # On a terminal, a line takes the place of the progress display.
    handler.setFormatter(
        logging.Formatter("\r\x1b[K%(message)s" if handler.stream.isatty() else "%(message)s")
    )
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with show_progress():
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def show(summary: dict[str, Any] | list[dict[str, Any]], as_json: bool) -> None:
    """One result's figures, or rows of them."""
    if as_json:
        click.echo(json.dumps(strict(summary), default=str))
    elif summary and isinstance(summary, list):
        click.echo(_format_rows(summary))
    elif summary and isinstance(summary, dict):
        from tnd.models.base import format_summary

        click.echo(format_summary(summary))


def _format_rows(rows: list[dict[str, Any]]) -> str:
    return aligned([[name.replace("_", " ") for name in rows[0]], *(row.values() for row in rows)])


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_cell(item)}" for key, item in value.items())
    return (
        "" if value is None else f"{value:.7g}" if isinstance(value, float) else " ".join(str(value).split())
    )


def aligned(lines: Iterable[Iterable[Any]]) -> str:
    cells = [list(map(_cell, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def show_steps(summaries: Any, as_json: bool) -> None:
    if as_json:
        show(summaries, as_json)
        return
    for step, summary in summaries.items():
        click.secho(f"[{step}]", bold=True)
        show(_differences(summary) if isinstance(summary, list) else summary, as_json)
        click.echo()


def _differences(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A sweep's table without the columns that are the same throughout, so that it fits a terminal."""
    names = [name for name, first in rows[0].items() if any(row[name] != first for row in rows)]
    return [{name: row[name] for name in names} for row in rows] if names else rows
