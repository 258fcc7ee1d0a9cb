"""A report: one HTML page that loads nothing and runs nothing, with a section for each result."""

import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any, Self

import jinja2
import numpy as np
import pandas as pd
import xarray as xr

from tnd.options.base import Options
from tnd.plots import summaries
from tnd.plots.markup import figures_table, rows_table
from tnd.plots.sheet import Sheet
from tnd.storage.files.locations import Location
from tnd.storage.output.destination import Destination

_MARK = b'<meta name="generator" content="tnd '


@dataclass(frozen=True)
class Section:
    title: str
    figures: Mapping[str, Any] = field(default_factory=dict)
    rows: Sequence[Mapping[str, Any]] = ()
    sheet: Sheet | None = None
    warnings: Sequence[str] = ()
    #: How the result was made; it is folded away.
    provenance: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True)
class Page:
    title: str
    sections: Sequence[Section]
    warnings: Sequence[str] = ()

    def summary(self) -> dict[str, Any]:
        pictures = sum(section.sheet is not None for section in self.sections)
        return {"sections": [section.title for section in self.sections], "pictures": pictures}

    def html(self) -> str:
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
        )
        templates.filters |= {"figures": figures_table, "rows": rows_table, "base64": b64encode}
        return templates.get_template("report.html").render(page=self, version=version("tnd"))

    def write(self, destination: Destination, options: Options) -> Self:
        with destination.staged() as staging:
            staging.write_text(self.html(), "utf-8", errors="replace")
        return self


def is_own_page(path: Location, kind: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK in file.read(256)


def of_figures(title: str, summary: Mapping[str, Any]) -> Section:
    """Any summary. Those of `select_rank` and of `evaluate` along a dim get their pictures."""
    figures = {name: value for name, value in summary.items() if name != "warnings"}
    section = Section(title, figures, warnings=summary.get("warnings") or ())
    if "suggested" in figures and isinstance(figures.get("rank"), list):
        columns = {
            name: figures.pop(name)
            for name, value in summary.items()
            if name in figures and isinstance(value, list) and len(value) == len(summary["rank"])
        }
        rows = pd.DataFrame(columns).to_dict("records")
        return replace(section, rows=rows, sheet=summaries.rank_choice(summary))
    if along := [name for name in figures if name.endswith("_along")]:
        errors = {name: np.array(figures.pop(name), float) for name in along}
        return replace(section, sheet=summaries.errors_along(_labelled(errors, figures)))
    return section


def _labelled(errors: Mapping[str, np.ndarray], figures: dict[str, Any]) -> xr.Dataset:
    """Errors with the labels that a stored summary holds as texts; those are taken out of `figures`."""
    shape = next(iter(errors.values())).shape
    dims = figures.pop("along", None) or [f"dim_{mode}" for mode in range(len(shape))]
    labels = {dim: _parsed(figures.pop(dim)) for dim in dims if isinstance(figures.get(dim), list)}
    return xr.Dataset({name: (dims, values) for name, values in errors.items()}, labels)


def _parsed(texts: list[str]) -> Any:
    if all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]\d+)?", text) for text in texts):
        return pd.to_numeric(texts)
    dates = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    is_dates = not dates.hasnans and all(re.match(r"\d{4}-\d\d-\d\d ", text) for text in texts)
    return dates.tz_localize(None) if is_dates else texts


def of_measures(title: str, measures: xr.Dataset) -> Section:
    figures = {str(name): measure.item() for name, measure in measures.items() if not measure.ndim}
    return Section(title, figures, sheet=summaries.errors_along(measures))


def of_model(title: str, model: Any) -> Section:
    info = model.info
    # Pages get passed around, so they name files without their folders or a URL's query.
    inputs = [re.split(r"[/\\]", path.partition("?")[0].rstrip("/"))[-1] for path in info.inputs]
    options = {name: value for name, value in info.options.items() if not _is_path(value)}
    provenance = {"inputs": inputs or None, **options, "versions": info.versions}
    provenance = {name: value for name, value in provenance.items() if value not in (None, [], {})}
    return replace(of_figures(title, model.summary()), sheet=model.sheet(), provenance=provenance)


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(set(value) & set("/\\"))


def of_sweep(title: str, rows: Sequence[Mapping[str, Any]], swept: Sequence[str]) -> Section:
    """Figures that all rows share are given once, and long lists not at all."""
    table = pd.DataFrame(rows)
    brief = [
        name
        for name in table
        if name in swept or not any(isinstance(cell, list) and len(cell) > 6 for cell in table[name])
    ]
    constant = [name for name in brief if table[name].map(repr).nunique() == 1]
    shared = {name: table[name][0] for name in constant if name not in (*swept, "warnings")}
    differing = table[[name for name in brief if name not in shared]].to_dict("records")
    return Section(title, shared, differing, summaries.sweep(table, swept))
