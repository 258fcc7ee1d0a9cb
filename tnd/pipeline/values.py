"""Opens what tasks read, and what they made.

A task reads its inputs from storage also right after they were made, so a resumed run sees the same.
"""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any

import pandas as pd

from tnd.api.catalog import OPERATIONS
from tnd.api.operation import Call
from tnd.pipeline.tasks import Task
from tnd.storage.files.locations import Location


class Values:
    def __init__(self) -> None:
        self._unstored: dict[Task, Any] = {}
        self._opened: dict[Any, list[Any]] = {}

    def _given(self, source: Task | Location | tuple[Location, ...]) -> Any:
        """A path, or the lazy value of a task that stores nothing."""
        if isinstance(source, tuple):
            return list(map(str, source))
        if not isinstance(source, Task):
            return str(source)
        return str(source.output) if source.output else self.of(source)

    def call(self, task: Task, **values: Any) -> Call:
        linked = {
            key: self._given(s) for key, s in task.references.items() if key not in task.operation.inputs
        }
        return Call(task.operation, {**task.values, **linked, **values})

    def inputs(self, task: Task) -> list[Any]:
        """The opened inputs. They are cached for other tasks, but of stored results only the latest are."""
        sources = {key: task.references[key] for key in task.operation.inputs}
        own = task.operation.options.model_fields
        opening = repr({name: value for name, value in task.values.items() if name not in own})
        key = (*task.operation.inputs.values(), *sources.values(), opening)
        if key not in self._opened:
            given = {name: self._given(source) for name, source in sources.items()}
            for earlier in list(self._opened):
                if any(isinstance(part, Task) and part.output for part in earlier):
                    del self._opened[earlier]
            self._opened[key] = Call(task.operation, task.values).open(given)
        return self._opened[key]

    def of(self, task: Task) -> Any:
        """A finished task's result, or None if it is only figures."""
        if task.operation.output is None:
            if task not in self._unstored:
                self._unstored[task] = self.call(task).compute(self.inputs(task))
            return self._unstored[task]
        kinds = (kind for operation in OPERATIONS.values() for kind in operation.inputs.values())
        opener = next((kind.opener for kind in kinds if kind.name == task.operation.output.kind), None)
        return resolve_name(opener)(str(task.output)) if opener else None


class Results(Mapping[str, Any]):
    """Each step's result by name, loaded when asked for. That of a sweep is a frame with a row a point.

    One point's result is under a name such as "fit/rank=4".
    """

    def __init__(self, steps: dict[str, list[Task]], values: Values) -> None:
        self._steps = steps
        self._values = values
        #: Each step's figures; for a sweep, a list of rows.
        self.summaries: dict[str, Any] = {}
        #: The tasks that this run did, and did not find done.
        self.ran: list[str] = []

    def __getitem__(self, step: str) -> Any:
        if "/" in step:
            return self._values.of({task.name: task for task in self._steps[step.partition("/")[0]]}[step])
        first = self._steps[step][0]
        if first.choices:
            return pd.DataFrame(self.summaries[step])
        value = self._values.of(first)
        return self.summaries[step] if value is None else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        return f"<tnd results of {', '.join(self)}>"
