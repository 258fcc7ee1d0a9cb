"""Turns declared options into command-line flags."""

import typing
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

import click
from pydantic.fields import FieldInfo

from tnd.options.base import Options, described

_PLACEHOLDERS = {int: "N", float: "X", tuple: "A,B,…", dict: "NAME=A,…", str: "TEXT", Any: "TEXT"}


def _members(annotation: Any) -> Iterator[Any]:
    """The types and literal values that an annotation allows, without their parameters. Lists are tuples."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        yield from _members(arguments[0])
    elif origin is Literal:
        yield from arguments
    elif origin in (tuple, list, dict) or origin is None:
        yield tuple if origin is list else origin or annotation
    else:
        for argument in arguments:
            yield from _members(argument)


def placeholder(field: FieldInfo) -> str:
    """What a flag takes, as help shows it. Brackets mean that the flag alone stands for true."""
    members = list(_members(field.annotation))
    choices = [member for member in members if isinstance(member, str)]
    shown = "|".join(dict.fromkeys([*choices, *(_PLACEHOLDERS[m] for m in members if m in _PLACEHOLDERS)]))
    return f"[{shown or 'true|false'}]" if bool in members else shown or "TEXT"


def _parse_flag(
    members: list[Any], context: click.Context, flag: click.Parameter, texts: tuple[str, ...]
) -> Any:
    """Parse `4,5` as a list and `time=4` as a mapping. The option then checks the values.

    Repeating a flag adds to its list or mapping; keeping only the last would drop a condition unnoticed.
    """
    if not texts:
        return None
    is_list = tuple in members
    is_single = bool({int, float, str} & set(members))
    value = ",".join(texts)
    items = [item.strip() for item in value.split(",")]
    word = value.lower()
    if dict in members and all("=" in item for item in items):
        pairs = [item.partition("=") for item in items]
        mapping = {key.strip(): item.strip() for key, _, item in pairs}
        if len(mapping) < len(pairs):
            raise click.BadParameter(f"{value!r} gives a name twice")
        return mapping
    if len(texts) > 1 and (is_single or not is_list):
        raise click.BadParameter("it is given twice")
    if bool in members and word in ("true", "false"):
        return word == "true"
    if type(None) in members and word == "none" and str not in members:
        return None
    return items if is_list and (len(items) > 1 or not is_single) else value


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _flag(name: str, field: FieldInfo) -> click.Option:
    spelled = as_flag(name)
    members = list(_members(field.annotation))
    option = partial(click.Option, help=described(field))
    if members == [bool]:
        return option([f"{spelled}/--no-{spelled[2:]}", name])
    bare: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if bool in members else {}
    parse = partial(_parse_flag, members)
    return option([spelled, name], multiple=True, callback=parse, metavar=placeholder(field), **bare)


def flags(options: type[Options]) -> list[click.Option]:
    return [_flag(name, field) for name, field in options.model_fields.items()]


def given(*option_sets: type[Options]) -> dict[str, Any]:
    """The values that were typed for these options; the rest keep their declared defaults."""
    context = click.get_current_context()
    typed = click.core.ParameterSource.COMMANDLINE
    return {
        name: context.params[name]
        for options in option_sets
        for name in options.model_fields
        if context.get_parameter_source(name) is typed
    }
