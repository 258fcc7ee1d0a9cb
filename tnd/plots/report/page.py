"""Writes sections as one HTML file that loads nothing and runs nothing."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from tnd.plots.markup import figures_table, rows_table
from tnd.storage.files.locations import Location
from tnd.storage.output.destination import Destination

if TYPE_CHECKING:
    from tnd.plots.report.sections import Section

_MARK = b'<meta name="generator" content="tnd '


@dataclass(frozen=True)
class Page:
    title: str
    sections: "Sequence[Section]"
    warnings: Sequence[str] = ()

    def summary(self) -> dict[str, Any]:
        pictures = sum(section.sheet is not None for section in self.sections)
        return {"sections": [section.title for section in self.sections], "pictures": pictures}

    def html(self) -> str:
        import jinja2

        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
        )
        templates.filters |= {"figures": figures_table, "rows": rows_table, "base64": _as_base64}
        return templates.get_template("page.html").render(page=self, version=version("tnd"))

    def write(self, destination: Destination) -> None:
        with destination.staged() as staging:
            staging.write_text(self.html(), "utf-8", errors="replace")


def _as_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def is_own_page(path: Location, kind: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(256)
