"""Turns steps into tasks: one for each point of a step's own sweep and of the sweeps that it follows."""

import hashlib
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from tnd.api.catalog import DENSITY, PMF
from tnd.api.loading import holds_tensor_model
from tnd.api.operation import Operation, is_path_list
from tnd.errors import InputError, TndError
from tnd.storage.files.locations import Location, locate

LARGEST_SWEEP = 1000
#: Options that may name a step or a path: what they take, and the words that they take instead.
_LINKS = {"init": ("model", ("svd", "random")), "validation": ("table or tensor", ("none", "null"))}
_NUMBER = re.compile(r"[\d.]+([eE]-?\d+)?")

#: The value of each swept option, by step and option.
Choices = dict[tuple[str, str], Any]


@contextmanager
def in_step(name: object) -> Iterator[None]:
    """Errors inside this block name the step."""
    try:
        yield
    except TndError as error:
        raise type(error)(f"step {name!r}: {error}") from error
    except OSError as error:
        raise TndError(f"step {name!r}: {error}") from error


@dataclass(frozen=True)
class PipelineStep:
    name: str
    operation: Operation
    values: dict[str, Any]
    sweep: dict[str, list[Any]]

    def refers(self, key: str, value: Any) -> bool:
        """Whether the value names a step or a path."""
        if key in self.operation.inputs:
            return True
        is_link = key in _LINKS and isinstance(value, str) and value not in _LINKS[key][1]
        return is_link and not _NUMBER.fullmatch(value)

    def needs(self, steps: Collection[str]) -> list[str]:
        pairs = [*self.values.items(), *((key, value) for key, grid in self.sweep.items() for value in grid)]
        return [value for key, value in pairs if self.refers(key, value) and _is_step(key, value, steps)]


@dataclass(frozen=True, eq=False)
class Task:
    step: str
    operation: Operation
    #: The inputs, and the options that name a result or a path.
    references: "dict[str, Task | Location | tuple[Location, ...]]"
    values: dict[str, Any]
    choices: Choices
    #: Such as `fit`, or `fit/rank=4` in a sweep.
    name: str = ""
    output: Location | None = None

    @property
    def follows(self) -> "list[Task]":
        return [source for source in self.references.values() if isinstance(source, Task)]

    @property
    def kinds(self) -> set[str]:
        """What its result may be. A task that stores nothing passes its input on."""
        stored = self.operation.output
        return _kinds(stored.kind if stored else next(iter(self.operation.inputs.values())).name)


def locations(reference: Task | Location | tuple[Location, ...]) -> tuple[Location, ...]:
    """The paths that a reference names; a step is none."""
    return () if isinstance(reference, Task) else reference if isinstance(reference, tuple) else (reference,)


def _kinds(name: str) -> set[str]:
    return set(re.split(", | or ", name))


def _is_step(key: str, value: Any, steps: Collection[str]) -> bool:
    return key != "path" and isinstance(value, str) and value in steps


def _takes_tensor_model(step: PipelineStep, earlier: Mapping[str, list[Task]], folder: Path) -> bool:
    model = step.values.get("model", step.sweep.get("model", [None])[0])
    if not isinstance(model, str) or not model:
        return False
    if model in earlier:
        return earlier[model][0].operation not in (DENSITY, PMF)
    return holds_tensor_model(locate(model, folder))


def expand(step: PipelineStep, earlier: dict[str, list[Task]], folder: Path, output: Location) -> list[Task]:
    """The step's tasks. `earlier` has those of all the steps that it needs."""
    _require_small(math.prod(map(len, step.sweep.values())))
    if step.operation.on_tensor_models and _takes_tensor_model(step, earlier, folder):
        step = replace(step, operation=step.operation.on_tensor_models)
    tasks: list[Task] = []
    for point in product(*step.sweep.values()):
        swept = dict(zip(step.sweep, point, strict=True))
        values = {**step.values, **swept}
        keys = [*step.operation.inputs, *(k for k in _LINKS if step.refers(k, values.get(k)))]
        named = {key: values.pop(key, None) for key in keys}
        step.operation.parse({**values, **{key: named[key] for key in named.keys() - step.operation.inputs}})
        found = [Task(step.name, step.operation, {}, values, {(step.name, k): v for k, v in swept.items()})]
        for key, value in named.items():
            if _is_step(key, value, earlier):
                _require_kind(step.operation, key, earlier[value][0])
                found = _joined(found, key, earlier[value])
            elif isinstance(value, str | os.PathLike) and value:
                found = [replace(t, references={**t.references, key: locate(value, folder)}) for t in found]
            elif value and is_path_list(value) and step.operation.inputs[key].many:
                files = tuple(locate(path, folder) for path in value)
                found = [replace(t, references={**t.references, key: files}) for t in found]
            else:
                raise InputError(f"{step.operation.name} needs {key!r}: the name of a step, or a path")
        tasks += found
        _require_small(len(tasks))
    return _named(tasks, output)


def _require_small(count: int) -> None:
    if count > LARGEST_SWEEP:
        raise InputError(f"with the sweeps that it follows, it has more than {LARGEST_SWEEP} results")


def _require_kind(operation: Operation, key: str, source: Task) -> None:
    wanted = operation.inputs[key].name if key in operation.inputs else _LINKS[key][0]
    # A matrix can be read as a table.
    if not source.kinds & (_kinds(wanted) | ({"tensor"} if "table" in wanted else set())):
        given = " or ".join(sorted(source.kinds))
        raise InputError(f"{key} must be a {wanted}, but the step {source.step!r} gives a {given}")


def _joined(tasks: list[Task], key: str, sources: list[Task]) -> list[Task]:
    """Each task with each source that made the same choices in the sweeps that both follow."""
    joined = []
    for task, source in product(tasks, sources):
        if all(task.choices.get(swept, value) == value for swept, value in source.choices.items()):
            references = {**task.references, key: source}
            choices = {**source.choices, **task.choices}
            joined.append(replace(task, references=references, choices=choices))
            _require_small(len(joined))
    return joined


def columns(tasks: list[Task]) -> dict[tuple[str, str], str]:
    """A name for each swept option: its own, unless two steps sweep it."""
    swept = dict.fromkeys(key for task in tasks for key in task.choices)
    uses = Counter(option for _, option in swept)
    return {(step, option): option if uses[option] == 1 else f"{step}.{option}" for step, option in swept}


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return "x".join(map(_spelled, value))
    return value if isinstance(value, str) else str(value).lower()


def _named(tasks: list[Task], output: Location) -> list[Task]:
    headings = columns(tasks)
    named = {}
    for task in tasks:
        label = ",".join(f"{headings[key]}={_spelled(value)}" for key, value in task.choices.items())
        if not re.fullmatch(r"[a-z0-9_.,=+-]{0,120}", label):
            digest = hashlib.sha256(ascii(label).encode()).hexdigest()[:8]
            label = f"{re.sub(r'[^A-Za-z0-9_.,=+-]+', '_', label)[:100]}-{digest}"
        name = f"{task.step}/{label}" if label else task.step
        stored = task.operation.output
        if name in named:
            raise InputError(f"the sweep has {label} twice")
        suffix = stored and stored.formats.get(task.values.get("format"), stored.suffix)
        named[name] = replace(task, name=name, output=output / f"{name}{suffix}" if stored else None)
    return list(named.values())
