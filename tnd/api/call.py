"""Runs an operation from start to stored result, as a command or a pipeline step does."""

import os
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from tnd.api.operation import Operation, is_path, is_path_list
from tnd.storage.arrays.opened import paths_behind
from tnd.storage.output.destination import Destination


class Call:
    """An operation with its options checked. `given` maps each input's name to a path or a value."""

    def __init__(
        self,
        operation: Operation,
        values: Mapping[str, Any],
        output: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> None:
        self.operation = operation
        self.output = output
        self.overwrite = overwrite
        self._parsed = operation.parse(values)
        self.options = self._parsed[operation.options]

    def open(self, given: Mapping[str, Any]) -> list[Any]:
        return self.operation.open(given, self._parsed)

    def destination(self, given: Mapping[str, Any]) -> Destination | None:
        """The checked place for the result, if it is to be stored."""
        stored = self.operation.output
        if stored is None or self.output is None:
            return None
        inputs: list[str] = []
        for value in given.values():
            paths = [value] if is_path(value) else value
            inputs += map(os.fspath, paths) if is_path_list(paths) else paths_behind(value)
        replaceable = resolve_name(stored.replaceable)
        destination = Destination(self.output, stored.kind, self.overwrite, tuple(inputs), replaceable)
        destination.check()
        return destination

    def plan(self, inputs: list[Any]) -> Any:
        plan = self.operation.plan
        return resolve_name(plan)(*inputs, self.options) if plan else None

    def compute(self, inputs: list[Any], destination: Destination | None) -> Any:
        return self.store(resolve_name(self.operation.compute)(*inputs, self.options), destination)

    def store(self, value: Any, destination: Destination | None) -> Any:
        if destination is None or self.operation.output is None:
            return value
        return resolve_name(self.operation.output.writer)(value, destination, self.options)

    def run(self, given: Mapping[str, Any]) -> Any:
        destination = self.destination(given)
        return self.compute(self.open(given), destination)
