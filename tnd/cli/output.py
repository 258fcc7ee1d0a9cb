"""Prints results on standard output, as text or as JSON."""

import json
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import click

JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON.")
QUIET = click.Option(["--quiet"], is_flag=True, help="Show no progress.")
OVERWRITE = click.Option(["--overwrite"], is_flag=True, help="Replace an earlier result of tnd's.")
DRY_RUN = click.Option(["--dry-run"], is_flag=True, help="Print the plan, and read no data.")


def progress(quiet: bool) -> AbstractContextManager[None]:
    from tnd.engine.progress import show_progress

    return nullcontext() if quiet else show_progress()


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show(summary: dict[str, Any], as_json: bool) -> None:
    from tnd.models.base import format_summary

    if as_json:
        click.echo(json.dumps(_strict(summary), default=str))
    elif summary:
        click.echo(format_summary(summary))
