"""Prints results on standard output, as text or as JSON."""

import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import click

from tnd.pipeline.strict_json import strict

JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
QUIET = click.Option(["--quiet"], is_flag=True, help="Print only the result or the error.")
OVERWRITE = click.Option(["--overwrite"], is_flag=True, help="Replace an earlier result of tnd's.")
DRY_RUN = click.Option(["--dry-run"], is_flag=True, help="Print the plan, and read no data.")
#: They print tracebacks when the scheduler is lost, which tnd reports in a line.
_DASK_LOGS = ("distributed.client", "distributed.batched", "distributed.comm.tcp")


def _when_debugging(record: logging.LogRecord) -> bool:
    return bool(os.environ.get("TND_DEBUG"))


@contextmanager
def progress(quiet: bool) -> Iterator[None]:
    from tnd.engine.progress import show_progress

    # Without any handler, logging would print warnings. A fit's warnings are part of its result too.
    log = logging.getLogger("tnd")
    handler = logging.NullHandler() if quiet else logging.StreamHandler()
    # On a terminal, a line takes the place of the progress display.
    handler.setFormatter(logging.Formatter("\r\x1b[K%(message)s" if sys.stderr.isatty() else "%(message)s"))
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    for name in _DASK_LOGS:
        logging.getLogger(name).addFilter(_when_debugging)
    try:
        with nullcontext() if quiet else show_progress():
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        for name in _DASK_LOGS:
            logging.getLogger(name).removeFilter(_when_debugging)


def show(summary: dict[str, Any] | list[dict[str, Any]], as_json: bool) -> None:
    """One result's figures, or rows of them."""
    if as_json:
        click.echo(json.dumps(strict(summary), default=str))
    elif summary and isinstance(summary, list):
        click.echo(_format_rows(summary))
    elif summary and isinstance(summary, dict):
        from tnd.plots.markup import format_summary

        columns = _columns(summary)
        click.echo(format_summary({name: value for name, value in summary.items() if name not in columns}))
        if columns:
            rows = zip(*columns.values(), strict=True)
            click.echo(f"\n{_format_rows([dict(zip(columns, row, strict=True)) for row in rows])}")


def _columns(summary: dict[str, Any]) -> dict[str, list[Any]]:
    """Lists that are the columns of a short table, as the figures of each rank in a choice of rank are."""
    lists = {name: value for name, value in summary.items() if isinstance(value, list)}
    lengths = set(map(len, lists.values()))
    return lists if "rank" in lists and len(lists) > 2 and len(lengths) == 1 and min(lengths) > 1 else {}


def _format_rows(rows: list[dict[str, Any]]) -> str:
    return aligned([[name.replace("_", " ") for name in rows[0]], *(row.values() for row in rows)])


def _cell(value: Any) -> str:
    if isinstance(value, float | dict | list | tuple):  # a job's status has none, and is spared the import
        from tnd.plots.markup import format_value

        value = format_value(value)
    return "" if value is None else " ".join(str(value).split())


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
