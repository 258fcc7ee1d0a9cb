"""The operations that show results to people and to other programs."""

import os
from typing import Any

from tnd.api.operation import MODEL, InputKind, Operation, Output
from tnd.options.base import Options
from tnd.options.presenting import ReportOptions

_SUBJECT = InputKind("model, summary, tensor, table or run", "tnd.api.report_steps:open_subject")

EXPORT = Operation(
    "export",
    "Write a decomposition's factors as a folder of CSV files.",
    {"model": MODEL},
    Options,
    "tnd.api.results:unchanged",
    Output(
        "folder of factors",
        ".factors",
        "tnd.api.results:write_factors",
        replaceable="tnd.storage.tables.csv_folder:is_own_folder",
    ),
    heavy=False,
)
REPORT = Operation(
    "report",
    "Write one HTML page on a model, stored measures or a pipeline's run.",
    {"input": _SUBJECT},
    ReportOptions,
    "tnd.api.report_steps:report",
    Output(
        "report",
        ".html",
        "tnd.api.report_steps:write_page",
        replaceable="tnd.plots.report.page:is_own_page",
    ),
    heavy=False,
)


def report(
    input: Any, output: str | os.PathLike[str], *, title: str | None = None, overwrite: bool = False
) -> None:
    """Write one self-contained HTML page.

    `input` is a model, what `evaluate`, `select_rank` or `run` returned, a dict of such results by name, or
    the path of a saved result or of a pipeline's output folder.
    """
    from tnd.api.call import Call

    Call(REPORT, {"title": title}, output, overwrite).run({"input": input})
