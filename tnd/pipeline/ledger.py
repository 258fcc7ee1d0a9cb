"""Knows which tasks are done: each has a record of what it was made from, under OUTPUT/.tnd."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tnd.pipeline.file import Pipeline
from tnd.pipeline.tasks import Task, columns, locations
from tnd.storage.files.locations import Location, children, locate, read_json, remove, stamp, write_json
from tnd.storage.files.patterns import matches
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
        self._digests = {source: stamp(source).digest for source in pipeline.sources}
        #: The files that a task was found to read besides its sources, as through the links of HDF5.
        self._links: dict[Task, list[str]] = {}
        self._release = version("tnd")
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
        self._records[task] = {"pipeline": self._pipeline.path.name, "file": self._spellings, **fields}
        write_json(self._record_path(task), self._records[task])

    @cached_property
    def _spellings(self) -> list[str]:
        """The pipeline's path, also as seen from its output, with which it may be moved."""
        file, output = self._pipeline.path.resolve(), self._pipeline.output
        return [str(file), *([os.path.relpath(file, output.resolve())] if isinstance(output, Path) else ())]

    @cached_property
    def _stamped(self) -> set[str]:
        places = (found for source in self._pipeline.sources for found in matches(source))
        return {*map(str, places), *(str(task.output) for task in self._pipeline.tasks if task.output)}

    def note_reads(self, task: Task, paths: Iterable[str]) -> None:
        """Add those to the task's origin that lie in no source and in no step's result."""

        def is_stamped(path: str) -> bool:
            return bool(path) and (path in self._stamped or is_stamped(path.rpartition("/")[0]))

        self._links[task] = sorted({*self._links.get(task, ()), *(p for p in paths if not is_stamped(p))})

    def _linked(self, task: Task) -> dict[str, str | None]:
        """The digest of each linked file; until the input is opened, of those that it had the last time."""
        record = self._record(task)
        recorded = ((record.get("done") or record.get("begun") or {}).get("origin") or {}).get("links", ())
        links = {path: locate(path) for path in self._links.get(task, recorded)}
        self._digests |= {link: stamp(link).digest for link in links.values() if link not in self._digests}
        return {path: self._digests[link] for path, link in links.items()}

    def _origin(self, task: Task) -> dict[str, Any] | None:
        """Digests of the task's options and inputs, or None while it waits for another task."""
        inputs = {
            key: self._versions.get(source)
            if isinstance(source, Task)
            else tuple(self._digests[location] for location in locations(source))
            for key, source in task.references.items()
        }
        if None in inputs.values():
            return None
        linked = dict.fromkeys(task.references.keys() - task.operation.inputs, "linked")
        parsed = task.operation.parse({**task.values, **linked}).values()
        # As pairs, since the order of a mapping can matter.
        options = [json.dumps(to_json(each.model_dump(exclude_defaults=True))) for each in parsed]
        chosen = [text for text in options if text != "{}"]
        digests = {"options": _digest([task.operation.name, chosen]), "inputs": _digest(inputs)}
        return digests | {"links": self._linked(task), "tnd": self._release}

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
        if origin["tnd"] != done["origin"].get("tnd"):
            return "another version of tnd made it"
        if origin["options"] != done["origin"]["options"]:
            return "its options changed"
        return "its input changed" if origin != done["origin"] else "its result is missing or was changed"

    def _rival(self, record: dict[str, Any]) -> str | None:
        """The other pipeline that wrote this record, if one did. tnd 0.1 recorded only the file's name."""
        if self._overwrite or not record:
            return None
        if "file" in record:
            return record["file"][0] if set(self._spellings).isdisjoint(record["file"]) else None
        return None if record.get("pipeline") == self._pipeline.path.name else str(record.get("pipeline"))

    def rival(self, task: Task) -> str | None:
        return self._rival(self._record(task))

    def may_replace(self, task: Task) -> bool:
        return self._overwrite or bool(self._record(task) and not self.rival(task))

    def has_swept(self, step: str) -> bool:
        """Whether the step's table is this pipeline's to replace."""
        records = children(self._pipeline.output / STATE / "steps" / step)
        return any(not self._rival(read_json(record)) for record in records)

    def is_done(self, task: Task) -> bool:
        return task in self._versions

    def clear_leftovers(self, task: Task) -> None:
        """Clear away what a killed run left of this task."""
        if task.output and "begun" in self._record(task):
            replacement.clear_leftovers(task.output)

    def begin(self, task: Task) -> int:
        """Note that the task starts. It gives a fresh seed, which is the same again on resuming."""
        record = self._record(task)
        begun = {"origin": self._origin(task)}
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
