"""Gathers what a report shows: one result, a stored result with its sources, or a whole run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import pandas as pd
import xarray as xr

from tnd.api.loading import load_model, model_kind, open_anything
from tnd.api.results import summarize
from tnd.errors import InputError
from tnd.models.base import Model
from tnd.options.data import ReportOptions
from tnd.plots.report import Page, Section, of_figures, of_measures, of_model, of_sweep
from tnd.storage.files.locations import Location, locate, read_json
from tnd.storage.output import runs, saved
from tnd.storage.output.destination import is_own_output
from tnd.storage.output.encoding import from_json

_MODELS_OF_A_SWEEP = 3


def _of_value(title: str, value: Any) -> Section:
    if isinstance(value, Model):
        return of_model(title, value)
    if isinstance(value, xr.Dataset):
        return of_measures(title, value)
    if isinstance(value, pd.DataFrame) and "result" in value:  # a sweep, whose results' names say what varies
        swept = [name for name in value if f",{name}=" in f",{value['result'].iloc[0]}"]
        return of_sweep(title, value.to_dict("records"), swept or list(value)[:1])
    if not (isinstance(value, dict | xr.DataArray) or hasattr(value, "summary")):
        raise InputError(f"a report is of a model, measures or a run, not of a {type(value).__name__}")
    return of_figures(title, summarize(value))


def _is_model(path: Location | None) -> bool:
    return path is not None and path.is_dir() and model_kind(path) is not None


def _of_task(task: runs.Finished) -> Section:
    title = f"{task.name} ({task.operation})"
    if _is_model(task.output):
        return of_model(title, load_model(str(task.output)))
    return of_figures(title, task.summary)


def _error(task: runs.Finished) -> float:
    measures = ("relative_error", "validation_nll", "loss", "validation_rms_error", "rms_error")
    return next((task.summary[name] for name in measures if name in task.summary), 0.0)


def _of_step(tasks: Sequence[runs.Finished]) -> Iterator[Section]:
    first = tasks[0]
    if not first.choices:
        yield _of_task(first)
        return
    rows = [task.choices | task.summary | task.choices for task in tasks]
    table = of_sweep(f"{first.step} ({first.operation})", rows, list(first.choices))
    models = [task for task in tasks if _is_model(task.output)]
    if len(models) > _MODELS_OF_A_SWEEP:
        models = sorted(models, key=_error)[:_MODELS_OF_A_SWEEP]
        note = f"The {len(models)} models with the least error follow. Any other can have its own report."
        table = replace(table, note=note)
    yield table
    yield from map(_of_task, models)


def _of_run(run: Location) -> Page:
    names = runs.task_names(run)
    done = {name: task for name in names if (task := runs.finished(run, name))}
    warnings = [f"{name} has not finished." for name in names if runs.is_unfinished(run, name)]
    for name, task in done.items():
        if task.output and not task.output.exists():
            warnings.append(f"The result of {name} is missing.")
        for source, state in task.follows.items():
            if source in done and done[source].result != state:
                warnings.append(f"{name} was made from an earlier result of {source}.")
    shown = sorted((task for task in done.values() if task.operation != "report"), key=lambda t: t.position)
    if not shown:
        raise InputError(f"the run in {run} has no finished step yet")
    steps = (list(tasks) for _, tasks in groupby(shown, lambda task: (task.step, *task.choices)))
    return Page(run.name, [section for tasks in steps for section in _of_step(tasks)], warnings)


def open_subject(path: str | os.PathLike[str]) -> Page:
    location = locate(path)
    if runs.is_run(location):
        return _of_run(location)
    if tasks := runs.lineage(location):
        return Page(tasks[0].name, [*map(_of_task, tasks)])
    if location.suffix in (".yaml", ".yml", ".py"):
        raise InputError(f"{path} is a pipeline; run it, and give the folder of its output")
    if location.is_file() and is_own_output(location, "summary"):
        value = from_json({key: item for key, item in read_json(location).items() if key != saved.MARKER})
    else:
        value = open_anything(path)
    return Page(location.name, [_of_value(location.name, value)])


def report(subject: Any, options: ReportOptions) -> Page:
    if isinstance(subject, Page):
        page = subject
    elif _is_several(subject):
        page = Page("Results", [_of_value(str(name), value) for name, value in subject.items()])
    else:
        title = type(subject).__name__ if hasattr(subject, "summary") else "Measures"
        page = Page(title, [_of_value(title, subject)])
    return replace(page, title=options.title or page.title)


def _is_several(subject: Any) -> bool:
    """Whether it maps names to results, as what `run` returns does, and not to figures."""
    is_mapping = isinstance(subject, Mapping) and not isinstance(subject, xr.Dataset)
    return is_mapping and not any(isinstance(value, int | float | list) for value in subject.values())
