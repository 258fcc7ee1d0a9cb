"""One thing that tnd can do, described once for Python, the command line and pipelines.

Functions are named as "module:function", so that listing operations imports nothing heavy.
"""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from tnd.errors import InputError, unknown_name
from tnd.options.base import Options, described
from tnd.options.tables import OpenDataOptions


@dataclass(frozen=True)
class InputKind:
    """A kind of value that operations take and give."""

    name: str
    #: `(path, **options) -> value`
    opener: str
    options: type[Options] = Options
    #: Whether the opener also takes a list of paths.
    many: bool = False


TENSOR = InputKind("tensor", "tnd.storage.tensors:open_tensor", OpenDataOptions, many=True)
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
    #: Whether the command needs `-o`.
    required: bool = True
    #: `(path, kind) -> bool`: whether overwriting may replace what is at the path.
    replaceable: str = "tnd.storage.output.destination:is_own_output"
    #: A step's suffix for each value of the option `format`, where it is not `suffix`.
    formats: Mapping[str | None, str] = field(default_factory=dict, hash=False)


MODEL_OUTPUT = Output("model", ".zarr", "tnd.api.results:write_model")
TENSOR_OUTPUT = Output("tensor", ".zarr", "tnd.api.results:write_tensor")
MEASURES_OUTPUT = Output("summary", ".json", "tnd.api.results:write_summary", required=False)


@dataclass(frozen=True)
class Operation:
    name: str
    help: str
    #: By name, in the order in which `compute` takes them.
    inputs: Mapping[str, InputKind]
    options: type[Options]
    #: `(*inputs, options) -> value`
    compute: str
    output: Output | None = None
    #: `(*inputs, options) -> value with a summary`, made without reading the data.
    plan: str | None = None
    #: Whether it computes enough to need a cluster.
    heavy: bool = True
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
            raise unknown_name("option", unknown[0], sorted(known))
        return {
            options: options.parse({key: values[key] for key in values if key in options.model_fields})
            for options in self.option_sets
        }

    def open(self, given: Mapping[str, Any], parsed: Mapping[type[Options], Options]) -> list[Any]:
        """The inputs as values; paths among them are opened."""
        values = []
        for name, kind in self.inputs.items():
            opening = parsed[kind.options]
            chosen = {option: getattr(opening, option) for option in opening.model_fields_set}
            if is_path(given[name]) or (kind.many and is_path_list(given[name])):
                values.append(resolve_name(kind.opener)(given[name], **chosen))
            elif chosen and kind.options is not self.options:
                raise InputError(f"{min(chosen)} applies only where {name} is a path")
            else:
                values.append(given[name])
        return values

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
            parsed = self.parse(values)
            return resolve_name(self.compute)(*self.open(given, parsed), parsed[self.options])

        listed = "\n".join(f"    {key}: {described(info)}" for key, info in fields.items())
        call.__doc__ = f"{inspect.cleandoc(doc)}\n\nOptions:\n{listed}"
        call.__name__ = call.__qualname__ = name
        call.__module__ = "tnd"
        call.__signature__ = signature  # type: ignore[attr-defined]
        return call
