"""One thing that tnd can do, described once for Python, the command line and pipelines.

Functions are named as "module:function", so that listing operations imports nothing heavy.
"""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from tnd.errors import InputError, as_input_error
from tnd.options.base import Options, described, unknown_option

if TYPE_CHECKING:
    from tnd.storage.output.destination import Destination


@dataclass(frozen=True)
class InputKind:
    """A kind of value that operations take and give."""

    name: str
    #: `(path, **options) -> value`
    opener: str
    options: type[Options] = Options
    #: Whether the opener also takes a list of paths.
    many: bool = False
    #: `(value) -> value`, which refuses one of another type.
    check: str | None = None


MODEL = InputKind("model", "tnd.api.loading:load_model")


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_path_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(is_path, value))


@dataclass(frozen=True)
class Output:
    """How an operation's result is stored."""

    kind: str
    suffix: str
    #: `(value, destination, options) -> value`; it returns what later steps should use.
    writer: str
    #: `(path, kind) -> bool`: whether overwriting may replace what is at the path.
    replaceable: str = "tnd.storage.output.destination:is_own_output"
    #: Whether the command needs `-o`.
    required: bool = True
    #: A step's suffix for each value of the option `format`, where it is not `suffix`.
    formats: Mapping[str | None, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Operation:
    name: str
    help: str
    #: By name, in the order in which `compute` takes them.
    inputs: Mapping[str, InputKind]
    options: type[Options] = Options
    #: `(*inputs, options) -> value`
    compute: str = "tnd.api.results:unchanged"
    output: Output | None = None
    #: `(*inputs, options) -> value with a summary`, made without reading the data.
    plan: str | None = None
    #: Whether it computes enough to need a cluster.
    heavy: bool = True
    #: Whether `compute` and `plan` get a model in place of its path in the option `init`.
    loads_init: bool = False
    #: The operation that takes its place where the model is one of a tensor, and not a density model.
    on_tensor_models: "Operation | None" = None

    @property
    def variants(self) -> "list[Operation]":
        return [self, *filter(None, [self.on_tensor_models])]

    @property
    def option_sets(self) -> list[type[Options]]:
        """Its own options, then those for opening its inputs."""
        return list(dict.fromkeys([self.options, *(kind.options for kind in self.inputs.values())]))

    @property
    def all_option_sets(self) -> list[type[Options]]:
        return [options for variant in self.variants for options in variant.option_sets]

    def parse(self, values: Mapping[str, Any]) -> dict[type[Options], Options]:
        """Check `values`, and share them out among the option sets."""
        known = {name for options in self.option_sets for name in options.model_fields}
        if unknown := [name for name in values if name not in known]:
            raise unknown_option(unknown[0], sorted(known))
        return {
            options: options.parse({key: values[key] for key in values if key in options.model_fields})
            for options in self.option_sets
        }

    def function(self, name: str, doc: str) -> Callable[..., Any]:
        """The Python function: it takes the inputs, then the options, and returns the result unsaved."""
        parameter = inspect.Parameter
        fields = {key: info for options in self.option_sets for key, info in options.model_fields.items()}
        # The rank may follow the inputs by position.
        leading = {key: fields[key] for key in fields.keys() & {"rank"} if self.inputs}
        parameters = [parameter(key, parameter.POSITIONAL_OR_KEYWORD) for key in self.inputs] + [
            parameter(
                key,
                parameter.POSITIONAL_OR_KEYWORD if key in leading else parameter.KEYWORD_ONLY,
                default=parameter.empty if info.is_required() else info.default,
            )
            for key, info in (leading | fields).items()
        ]
        signature = inspect.Signature(parameters)
        inputs_only = inspect.Signature([p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD])

        def call(*arguments: Any, **values: Any) -> Any:
            positional = {key: values.pop(key) for key in inputs_only.parameters if key in values}
            values |= inputs_only.bind_partial(*arguments, **positional).arguments
            if missing := [key for key in self.inputs if key not in values]:
                raise TypeError(f"{name}() needs the argument {missing[0]!r}")
            given = {key: values.pop(key) for key in self.inputs}
            return Call(self, values).run(given)

        listed = "\n".join(f"    {key}: {described(info)}" for key, info in fields.items())
        call.__doc__ = f"{inspect.cleandoc(doc)}\n\nOptions:\n{listed}"
        call.__name__ = call.__qualname__ = name
        call.__module__ = "tnd"
        call.__signature__ = signature  # type: ignore[attr-defined]
        return call


@dataclass
class Call:
    """An operation with its options checked. `given` maps each input's name to a path or a value."""

    operation: Operation
    values: Mapping[str, Any]
    output: str | os.PathLike[str] | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        self._parsed = self.operation.parse(self.values)
        self.options: Any = self._parsed[self.operation.options]

    def open(self, given: Mapping[str, Any]) -> list[Any]:
        """The inputs as values; paths among them are opened."""
        values = []
        for name, kind in self.operation.inputs.items():
            opening = self._parsed[kind.options]
            chosen = {option: getattr(opening, option) for option in opening.model_fields_set}
            value = given[name]
            if is_path(value) or (kind.many and is_path_list(value)):
                with as_input_error(f"cannot read {value}", PermissionError):
                    value = resolve_name(kind.opener)(value, **chosen)
            elif chosen and opening is not self.options:
                raise InputError(f"{min(chosen)} applies only where {name} is a path")
            values.append(resolve_name(kind.check)(value) if kind.check else value)
        return values

    def destination(self, given: Mapping[str, Any]) -> "Destination | None":
        """The checked destination of the result, if it is to be stored."""
        stored = self.operation.output
        if stored is None or self.output is None:
            return None
        from tnd.storage.arrays.opened import paths_behind
        from tnd.storage.output.destination import Destination, require_store_name

        inputs: list[str] = []
        for value in given.values():
            paths = [value] if is_path(value) else value
            inputs += map(os.fspath, paths) if is_path_list(paths) else paths_behind(value)
        replaceable = resolve_name(stored.replaceable)
        destination = Destination(self.output, stored.kind, self.overwrite, tuple(inputs), replaceable)
        destination.check()
        if stored.suffix == ".zarr" and not stored.formats:
            require_store_name(self.output)
        return destination

    def _apply(self, function: str, inputs: list[Any]) -> Any:
        options = self.options
        if self.operation.loads_init and is_path(options.init):
            options = options.model_copy(update={"init": resolve_name(MODEL.opener)(options.init)})
        return resolve_name(function)(*inputs, options)

    def plan(self, inputs: list[Any]) -> Any:
        return self._apply(self.operation.plan, inputs) if self.operation.plan else None

    def compute(self, inputs: list[Any], destination: "Destination | None" = None) -> Any:
        from tnd.api.results import guarded
        from tnd.storage.files.changes import watching

        if destination is not None:
            guarded(destination, inputs).check()
        with watching():
            value = self._apply(self.operation.compute, inputs)
        return self.store(value, inputs, destination)

    def store(self, value: Any, inputs: list[Any], destination: "Destination | None") -> Any:
        from tnd.api.results import guarded

        if destination is None or self.operation.output is None:
            return value
        return resolve_name(self.operation.output.writer)(value, guarded(destination, inputs), self.options)

    def run(self, given: Mapping[str, Any]) -> Any:
        destination = self.destination(given)
        return self.compute(self.open(given), destination)
