"""Knows which tasks are done: each has a record of what it was made from, under OUTPUT/.tnd."""

import hashlib
import json
import secrets
from importlib.metadata import version
from typing import Any

from tnd.pipeline.file import Pipeline
from tnd.pipeline.tasks import Task, columns, locations
from tnd.storage.files.locations import Location, children, read_json, remove, stamp, write_json
from tnd.storage.output import replacement
from tnd.storage.output.encoding import from_json, to_json
from tnd.storage.output.runs import STATE


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(to_json(value), sort_keys=True).encode()).hexdigest()


class Ledger:
    """A record has `done` for the stored result, and `begun` while another one is being made."""

    def __init__(self, pipeline: Pipeline, overwrite: bool) -> None:
        self._pipeline = pipeline
        self._overwrite = overwrite
        # Before anything is read, so that a change during the run is noticed by the next one.
        self._sources = {source: stamp(source) for source in pipeline.sources}
        self._records: dict[Task, dict[str, Any]] = {}
        #: What the tasks that follow a finished one are made from.
        self._versions: dict[Task, str] = {}

    def _record_path(self, task: Task) -> Location:
        return self._pipeline.output / STATE / "steps" / f"{task.name}.json"

    def checkpoints(self, task: Task) -> Location:
        return self._pipeline.output / STATE / "checkpoints" / task.name.replace("/", ".")

    def _record(self, task: Task) -> dict[str, Any]:
        if task not in self._records:
            self._records[task] = read_json(self._record_path(task))
        return self._records[task]

    def _write(self, task: Task, **fields: Any) -> None:
        self._records[task] = {"pipeline": self._pipeline.path.name, **fields}
        write_json(self._record_path(task), self._records[task])

    def _origin(self, task: Task) -> dict[str, Any] | None:
        """Digests of the task's options and inputs, or None while it waits for another task."""
        inputs = {
            key: self._versions.get(source)
            if isinstance(source, Task)
            else tuple(self._sources[location].digest for location in locations(source))
            for key, source in task.references.items()
        }
        if None in inputs.values():
            return None
        linked = dict.fromkeys(task.references.keys() - task.operation.inputs, "linked")
        parsed = task.operation.parse({**task.values, **linked}).values()
        # As pairs, since the order of a mapping can matter.
        options = [json.dumps(to_json(each.model_dump(exclude_defaults=True))) for each in parsed]
        chosen = [text for text in options if text != "{}"]
        return {"options": _digest([task.operation.name, chosen]), "inputs": _digest(inputs)}

    @staticmethod
    def _result(task: Task) -> str | None:
        return stamp(task.output, strict=False).digest if task.output else None

    def reason_to_run(self, task: Task) -> str | None:
        """Why the task must run, or None if it is done. Ask about the tasks that it follows first."""
        if task in self._versions:
            return None
        origin = self._origin(task)
        record = self._record(task)
        done = record.get("done")
        if self._overwrite and record:
            return "overwrite was asked for"
        if done and origin == done["origin"] and self._result(task) == done["result"]:
            self._versions[task] = _digest([origin, done["result"]])
            return None
        if origin and record.get("begun", {}).get("origin") == origin:
            return "it was interrupted"
        if not done:
            return "it has not run"
        if origin is None:
            return "it follows a step that must run"
        if origin["options"] != done["origin"]["options"]:
            return "its options changed"
        return "its input changed" if origin != done["origin"] else "its result is missing or was changed"

    def may_replace(self, task: Task) -> bool:
        return self._overwrite or self._record(task).get("pipeline") == self._pipeline.path.name

    def has_swept(self, step: str) -> bool:
        return bool(children(self._pipeline.output / STATE / "steps" / step))

    def changed_sources(self) -> list[Location]:
        """Those that are no longer as they were when the run began."""
        return [source for source, then in self._sources.items() if then.is_known and stamp(source) != then]

    def clear_leftovers(self, task: Task) -> None:
        """Clear away what a killed run left of this task."""
        if task.output and "begun" in self._record(task):
            replacement.clear_leftovers(task.output)

    def begin(self, task: Task) -> int:
        """Note that the task starts. It gives a fresh seed, which is the same again on resuming."""
        record = self._record(task)
        begun = {"origin": self._origin(task), "tnd": version("tnd")}
        if not self._overwrite and begun.items() <= record.get("begun", {}).items():
            return record["begun"]["seed"]
        remove(self.checkpoints(task))
        seed = secrets.randbits(31)
        self._write(task, done=record.get("done"), begun={**begun, "seed": seed})
        return seed

    def _report_fields(self, task: Task) -> dict[str, Any]:
        """What a report needs to know of the pipeline; `tnd.storage.output.runs` reads it."""
        headings = columns(self._pipeline.steps[task.step]) if task.choices else {}
        return {
            "do": task.operation.name,
            "position": self._pipeline.tasks.index(task),
            "suffix": task.output and task.output.suffix,
            "follows": {source.name: self._record(source)["done"]["result"] for source in task.follows},
            "choices": to_json({headings[key]: value for key, value in task.choices.items()}),
        }

    def finish(self, task: Task, summary: dict[str, Any]) -> None:
        origin = self._origin(task)
        result = self._result(task)
        done = {"origin": origin, "result": result, "summary": to_json(summary)}
        self._write(task, done=done | {"task": self._report_fields(task)})
        self._versions[task] = _digest([origin, result])
        if task.output:
            remove(self.checkpoints(task))

    def summary(self, task: Task) -> dict[str, Any]:
        return from_json(self._record(task)["done"]["summary"])
