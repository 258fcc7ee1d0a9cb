"""The table of a sweep: a row for each point, as CSV and as JSON beside the results."""

import csv
import io
import json
from contextlib import suppress
from typing import Any

from tnd.pipeline.strict_json import strict
from tnd.pipeline.tasks import Task, columns
from tnd.storage.files.locations import Location, remove, write_whole

TABLES = ("table.csv", "table.json")


def sweep_rows(summaries: dict[Task, dict[str, Any]]) -> list[dict[str, Any]]:
    headings = columns(list(summaries))
    rows = []
    for task, summary in summaries.items():
        row = {heading: task.choices.get(key) for key, heading in headings.items()}
        for name, figure in summary.items():
            # A rank that was asked for can differ from the one that the fit took.
            row[f"fitted_{name}" if name in headings.values() and figure != row[name] else name] = figure
        rows.append(row | ({"result": task.output.name} if task.output else {}))
    names = list(dict.fromkeys(name for row in rows for name in row))
    return [{name: row.get(name, row.get(name.removeprefix("fitted_"))) for name in names} for row in rows]


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return json.dumps(strict(value), default=str)
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r\n")) else value


def write_table(rows: list[dict[str, Any]], folder: Location) -> None:
    if not rows:
        for name in TABLES:
            remove(folder / name)
        return
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, line) for line in [rows[0], *(row.values() for row in rows)])
    contents = (text.getvalue(), json.dumps(strict(rows), indent=1, default=str))
    for name, content in zip(TABLES, contents, strict=True):
        with suppress(FileNotFoundError):
            if (folder / name).read_bytes() == content.encode():
                continue
        write_whole(folder / name, content.encode())
