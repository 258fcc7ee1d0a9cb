"""Turns declared options into command-line flags."""

import typing
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import click
from pydantic.fields import FieldInfo

from tnd.options.base import Options


def _members(annotation: Any) -> Iterator[Any]:
    """The types and literal values that an annotation allows, without their parameters."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        yield from _members(arguments[0])
    elif origin is Literal:
        yield from arguments
    elif origin in (tuple, list, dict) or origin is None:
        yield origin or annotation
    else:
        for argument in arguments:
            yield from _members(argument)


class _Text(click.ParamType):
    """Gives text its shape: `4,5` is a list and `time=4` a mapping. The option then checks the values."""

    def __init__(self, members: list[Any]) -> None:
        self.members = members
        choices = [member for member in members if isinstance(member, str)]
        names = {
            int: "N",
            float: "X",
            tuple: "A,B,…",
            list: "A,B,…",
            dict: "NAME=A,…",
            str: "TEXT",
            Any: "TEXT",
        }
        self.name = "|".join(dict.fromkeys([*choices, *(names[m] for m in members if m in names)])) or "TEXT"

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        items, word = [item.strip() for item in value.split(",")], value.lower()
        if bool in self.members and word in ("true", "false"):
            return word == "true"
        if type(None) in self.members and word == "none" and str not in self.members:
            return None
        if dict in self.members and all("=" in item for item in items):
            pairs = [item.partition("=") for item in items]
            if len({key for key, _, _ in pairs}) < len(pairs):
                self.fail(f"{value!r} gives a name twice", param, ctx)
            return {key.strip(): item.strip() for key, _, item in pairs}
        single = {int, float, str} & set(self.members)
        return items if {tuple, list} & set(self.members) and (len(items) > 1 or not single) else value


def _flag(name: str, field: FieldInfo) -> click.Option:
    spelled, members = name.replace("_", "-"), list(_members(field.annotation))
    shown = "" if field.is_required() or field.default in (None, False, ()) else f" Default: {field.default}."
    description = f"{field.description}{' Required.' if field.is_required() else shown}"
    if members == [bool]:
        return click.Option([f"--{spelled}/--no-{spelled}", name], help=description)
    bare: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if bool in members else {}
    return click.Option([f"--{spelled}", name], type=_Text(members), help=description, **bare)


def flags(options: type[Options]) -> list[click.Option]:
    return [_flag(name, field) for name, field in options.model_fields.items()]


def given(options: type[Options]) -> dict[str, Any]:
    """The values that were typed for these options; the rest keep their declared defaults."""
    context = click.get_current_context()
    typed = click.core.ParameterSource.COMMANDLINE
    return {
        name: context.params[name]
        for name in options.model_fields
        if context.get_parameter_source(name) is typed
    }
