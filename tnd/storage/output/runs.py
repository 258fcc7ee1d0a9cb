"""Reads the records that a pipeline keeps of its finished tasks, without the pipeline's file."""

import json
from dataclasses import dataclass
from typing import Any

from tnd.storage.files.locations import Location, children, read_json, stamp
from tnd.storage.output.encoding import from_json

STATE = ".tnd"


@dataclass(frozen=True)
class Finished:
    """The record of a finished task."""

    #: Such as `fit`, or `fit/rank=4` in a sweep.
    name: str
    operation: str
    #: In the order of the pipeline.
    position: int
    summary: dict[str, Any]
    output: Location | None
    #: The state in which it left its output.
    result: str | None
    #: The same for each task that it read, by name.
    follows: dict[str, str | None]
    #: The swept options' values, by their headings in the sweep's table.
    choices: dict[str, Any]

    @property
    def step(self) -> str:
        return self.name.partition("/")[0]

    @property
    def is_intact(self) -> bool:
        return self.output is None or stamp(self.output, strict=False).digest == self.result


def is_run(folder: Location) -> bool:
    return (folder / STATE / "steps").is_dir()


def _record(run: Location, name: str) -> dict[str, Any]:
    return read_json(run / STATE / "steps" / f"{name}.json")


def finished(run: Location, name: str) -> Finished | None:
    done = _record(run, name).get("done") or {}
    if not (task := done.get("task")):
        return None
    output = run / f"{name}{task['suffix']}" if task["suffix"] else None
    facts = task["do"], task["position"], from_json(done["summary"]), output, done["result"]
    return Finished(name, *facts, task["follows"], from_json(task["choices"]))


def task_names(run: Location) -> list[str]:
    """Every task that was begun, but not the points that a sweep has since dropped."""
    names: list[str] = []
    for entry in children(run / STATE / "steps"):
        records = children(entry) if entry.is_dir() else [entry]
        found = [record.name.removesuffix(".json") for record in records if record.suffix == ".json"]
        if entry.is_dir() and (table := run / entry.name / "table.json").is_file():
            listed = {row["result"].rpartition(".")[0] for row in json.loads(table.read_bytes())}
            found = [name for name in found if name in listed or is_unfinished(run, f"{entry.name}/{name}")]
        names += [f"{entry.name}/{name}" for name in found] if entry.is_dir() else found
    return names


def is_unfinished(run: Location, name: str) -> bool:
    return "begun" in _record(run, name)


def lineage(result: Location) -> list[Finished]:
    """If a pipeline made `result`: its task, then the tasks whose present results it was made from."""
    stem = result.name.removesuffix(result.suffix)
    as_step, as_sweep_point = (result.parent, stem), (result.parent.parent, f"{result.parent.name}/{stem}")
    for run, name in (as_step, as_sweep_point):
        if (own := finished(run, name)) and own.output == result and own.is_intact:
            tasks = [own]
            for task in tasks:  # breadth first, as the list grows
                for source, state in task.follows.items():
                    earlier = None if source in (t.name for t in tasks) else finished(run, source)
                    if earlier and earlier.result == state and earlier.is_intact:
                        tasks.append(earlier)
            return tasks
    return []
