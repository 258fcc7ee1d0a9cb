"""Reads a pipeline file, and checks all of it before any step runs."""

import graphlib
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tnd.api.catalog import OPERATIONS
from tnd.api.operation import Operation
from tnd.errors import InputError, unknown_name
from tnd.options.cluster import ClusterOptions

_LARGEST_FILE = 2**20


@dataclass(frozen=True)
class Step:
    operation: Operation
    #: For each input, the name of another step or a path.
    inputs: dict[str, str | Path]
    values: dict[str, Any]


@dataclass(frozen=True)
class Pipeline:
    cluster: dict[str, Any]
    output: Path
    #: Each step comes after those that it needs.
    steps: dict[str, Step]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # YAML keeps the last of two equal keys, which would drop a step without a word.
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            raise InputError(
                f"{repeated[0]!r} appears twice in the mapping at line {node.start_mark.line + 1}"
            )
        return super().construct_mapping(node, deep)


@contextmanager
def in_step(name: object) -> Iterator[None]:
    """Errors inside this block name the step."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"step {name!r}: {error}") from error


def read_pipeline(path: Path) -> Pipeline:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise InputError(f"{path} is larger than a pipeline file may be (1 MiB)")
        document = yaml.load(path.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"cannot read the pipeline {path}: {error}") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} must be a mapping with the key 'steps'")
    known = ["steps", "output", *ClusterOptions.model_fields]
    for key in document.keys() - known:
        raise unknown_name("pipeline key", key, known)
    listed, output = document.get("steps"), document.get("output", f"runs/{path.stem}")
    if not listed or not isinstance(listed, dict):
        raise InputError(f"{path} needs 'steps': a mapping from each step's name to what it does")
    if not isinstance(output, str):
        raise InputError("output must be the path of a folder")
    folder, steps = path.absolute().parent, {}
    for name, fields in listed.items():
        with in_step(name):
            steps[name] = _read_step(name, fields, list(listed), folder)
    cluster = {key: document[key] for key in ClusterOptions.model_fields if key in document}
    return Pipeline(cluster, folder / Path(output).expanduser(), _in_order(steps))


def _read_step(name: object, fields: Any, names: list[str], folder: Path) -> Step:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise InputError("a step's name becomes a file name, so use only letters, digits, _ and -")
    if not isinstance(fields, dict) or not isinstance(fields.get("do"), str):
        raise InputError(f"say what it does with 'do': one of {', '.join(OPERATIONS)}")
    values = dict(fields)
    if (do := values.pop("do")) not in OPERATIONS:
        raise unknown_name("operation", do, OPERATIONS)
    operation = OPERATIONS[do]
    inputs: dict[str, str | Path] = {}
    for key in operation.inputs:
        if not isinstance(reference := values.pop(key, None), str):
            raise InputError(f"{do} needs {key!r}: the name of a step, or a path")
        location = folder / Path(reference).expanduser()
        if reference in names and key != "path":
            inputs[key] = reference
        elif location.exists():
            inputs[key] = location
        else:
            raise InputError(
                f"{key}: {location} does not exist, and it is an {unknown_name('step', reference, names)}"
            )
    operation.parse(values)
    return Step(operation, inputs, values)


def _in_order(steps: dict[str, Step]) -> dict[str, Step]:
    """As written, except that a step waits for those that it needs."""
    needs = {
        name: [ref for ref in step.inputs.values() if isinstance(ref, str)] for name, step in steps.items()
    }
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise InputError(f"these steps need each other: {' -> '.join(error.args[1])}") from None
    ordered: dict[str, Step] = {}
    ready: list[str] = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=list(steps).index)
        name = ready.pop(0)
        ordered[name] = steps[name]
        sorter.done(name)
    return ordered
