"""Reads a pipeline file, and checks all of it before any step runs."""

import graphlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tnd.api.catalog import OPERATIONS
from tnd.errors import InputError, unknown_name
from tnd.options.base import unknown_option
from tnd.options.cluster import ClusterOptions
from tnd.options.yaml_file import parse_yaml
from tnd.pipeline.parameters import Settings, apply_settings, parse_settings
from tnd.pipeline.tasks import PipelineStep, Task, expand, in_step, locations
from tnd.storage.files.locations import Location, locate
from tnd.storage.files.patterns import is_pattern, is_present

MOST_STEPS = 1000
MOST_TASKS = 10_000
_SETTABLE = ["output", *ClusterOptions.model_fields]


@dataclass(frozen=True)
class Pipeline:
    path: Path
    cluster: ClusterOptions
    output: Location
    #: Each step's tasks; a step comes after those that it needs.
    steps: dict[str, list[Task]]

    @cached_property
    def tasks(self) -> list[Task]:
        return [task for tasks in self.steps.values() for task in tasks]

    @cached_property
    def sources(self) -> list[Location]:
        """What it reads besides its own results."""
        references = (reference for task in self.tasks for reference in task.references.values())
        return list(dict.fromkeys(location for reference in references for location in locations(reference)))

    def require_sources(self) -> None:
        missing = [s for s in self.sources if not is_present(s)]
        for task in self.tasks:
            for key, reference in task.references.items():
                for source in filter(missing.__contains__, locations(reference)):
                    others = [name for name in self.steps if name != task.step]
                    is_name = key != "path" and source.parent == self.path.parent and not source.suffix
                    hint = f", and it is an {unknown_name('step', source.name, others)}" if is_name else ""
                    problem = "matches no file" if is_pattern(source) else f"does not exist{hint}"
                    raise InputError(f"step {task.step!r}: {key}: {source} {problem}")


def read_pipeline(path: Path, text: bytes, settings: Settings, cluster: Mapping[str, Any]) -> Pipeline:
    """`text` is the content of the file at `path`. `cluster` replaces the file's own cluster options."""
    document = parse_yaml(text, f"the pipeline {path}")
    if not isinstance(document, dict):
        raise InputError(f"{path} must be a mapping with the key 'steps'")
    known = ["steps", "params", *_SETTABLE]
    for key in document.keys() - known:
        raise unknown_name("pipeline key", key, known)
    if not document.get("steps") or not isinstance(document["steps"], dict):
        raise InputError(f"{path} needs 'steps': a mapping from each step's name to what it does")
    if len(document["steps"]) > MOST_STEPS:
        raise InputError(f"{path} has more steps than a pipeline may have ({MOST_STEPS})")
    document = apply_settings(document, parse_settings(settings), _SETTABLE)
    written = document.get("output", f"runs/{path.stem}")
    if isinstance(written, bool) or not isinstance(written, str | int | float) or written == "":
        raise InputError("output must be the path or the URL of a folder")
    output = locate(str(written), path.parent)
    steps = {}
    for name, fields in document["steps"].items():
        with in_step(name):
            steps[name] = _read_step(name, fields)
    if len({name.lower() for name in steps}) < len(steps):
        raise InputError(
            "two steps' names differ only in case, and some file systems would take them for one"
        )
    tasks: dict[str, list[Task]] = {}
    for name in _in_order(steps):
        with in_step(name):
            tasks[name] = expand(steps[name], tasks, path.parent, output)
        if sum(map(len, tasks.values())) > MOST_TASKS:
            raise InputError(f"the sweeps of {path} come to more than {MOST_TASKS:,} results")
    return Pipeline(path, _cluster(document, cluster, path.parent), output, tasks)


def _cluster(document: dict[str, Any], given: Mapping[str, Any], folder: Path) -> ClusterOptions:
    written = {key: document[key] for key in ClusterOptions.model_fields if key in document}
    if "cluster" in given:
        # Another cluster has no use for the file's number of workers, and a profile has its own memory.
        kept = written.keys() & {"memory"} if given["cluster"] in ("threads", "local") else ()
        return ClusterOptions.parse({**{key: written[key] for key in kept}, **given}).anchored(Path.cwd())
    return ClusterOptions.parse({**written, **given}).anchored(folder)


def _read_step(name: object, fields: Any) -> PipelineStep:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]{0,59}", name):
        raise InputError(
            "a step's name becomes a file name, so use a word of up to 60 letters, digits, _ and -"
        )
    if not isinstance(fields, dict) or not isinstance(fields.get("do"), str):
        raise InputError(f"say what it does with 'do': one of {', '.join(OPERATIONS)}")
    values = dict(fields)
    if (do := values.pop("do")) not in OPERATIONS:
        raise unknown_name("operation", do, OPERATIONS)
    operation = OPERATIONS[do]
    sweep = values.pop("sweep", {})
    if not isinstance(sweep, dict) or not all(isinstance(grid, list) and grid for grid in sweep.values()):
        raise InputError("sweep must map options to lists of their values, as in {rank: [4, 8]}")
    options = [key for each in operation.all_option_sets for key in each.model_fields]
    known = [*operation.inputs, *options]
    for key in (*values, *sweep):
        if key not in known:
            raise unknown_option(key, [*known, "sweep"])
        if key in values and key in sweep:
            raise InputError(f"{key} is both given and swept; keep one")
    return PipelineStep(name, operation, values, sweep)


def _in_order(steps: dict[str, PipelineStep]) -> Iterator[str]:
    """The steps' names as written, except that a step waits for those that it needs."""
    waiting = {name: step.needs(steps.keys()) for name, step in steps.items()}
    try:
        graphlib.TopologicalSorter(waiting).prepare()
    except graphlib.CycleError as error:
        raise InputError(f"these steps need each other: {' -> '.join(error.args[1])}") from None
    while waiting:
        first = next(name for name, needs in waiting.items() if waiting.keys().isdisjoint(needs))
        del waiting[first]
        yield first
