"""A pipeline's `params`, the `${name}` that stand for them, and the settings that change one run."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tnd.errors import InputError, unknown_name
from tnd.options.yaml_file import LARGEST_FILE, parse_yaml
from tnd.pipeline.tasks import in_step

#: By name, or as the texts `name=value` of the command line.
Settings = Mapping[str, Any] | Sequence[str]

_REFERENCE = re.compile(r"\$(\$?)\{([^}]*)(\}?)")
MOST_INSERTED = 16 * LARGEST_FILE


def parse_settings(settings: Settings) -> dict[str, Any]:
    if isinstance(settings, Mapping):
        return dict(settings)
    parsed = {}
    for setting in [settings] if isinstance(settings, str) else settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise InputError(f"cannot set {setting!r}: write NAME=VALUE, as in year=2021 or fit.rank=8")
        if name in parsed:
            raise InputError(f"{name} is set twice")
        if re.fullmatch(r"\d+(,\d+)+", text):  # as in --rank 4,5,6
            text = f"[{text}]"
        is_yaml = text.startswith(("[", "{")) or re.fullmatch(r"[-+]?[\w.][\w.+-]*", text)
        parsed[name] = parse_yaml(text, f"the value of {name}") if is_yaml else text
    return parsed


def apply_settings(
    document: dict[str, Any], settings: Mapping[str, Any], keys: Sequence[str]
) -> dict[str, Any]:
    """The document with its parameters filled in. Settings name parameters, `keys`, or STEP.OPTION."""
    declared = document.get("params") or {}
    is_named = isinstance(declared, dict) and all(isinstance(n, str) and n.isidentifier() for n in declared)
    if not is_named:
        raise InputError("params must map names, made of letters, digits and _, to their default values")
    document = {key: value for key, value in document.items() if key != "params"}
    for name, value in settings.items():
        if "." in name:
            document["steps"] = _with_option(document["steps"], name, value)
        elif name in keys and name not in declared:
            document[name] = value
        elif name not in declared:
            raise InputError(f"cannot set {name}: {unknown_name('parameter', name, [*declared, *keys])}")
    filler = _Filler()
    for name, default in declared.items():
        if default is None and name not in settings:
            advice = f"give it with --set {name}=VALUE, or in Python with set"
            raise InputError(f"the parameter {name} has no default; {advice}")
        filler.params[name] = settings[name] if name in settings else filler.fill(default)
    steps = {}
    for name, fields in document.pop("steps").items():
        with in_step(name):
            steps[name] = filler.fill(fields)
    return {**filler.fill(document), "steps": steps}


def _with_option(steps: dict[Any, Any], name: str, value: Any) -> dict[Any, Any]:
    """A copy of the steps with STEP.OPTION set, since YAML aliases may share a mapping between steps."""
    step, option, *inner = name.split(".")
    if not isinstance(steps.get(step), dict):
        raise InputError(f"cannot set {name}: {unknown_name('step', step, steps)}")
    fields = dict(steps[step])
    if inner:
        if len(inner) > 1 or not isinstance(fields.get(option, {}), dict):
            raise InputError(f"cannot set {name}: {option} is not a mapping with such a key")
        fields[option] = {**fields.get(option, {}), inner[0]: value}
        if option == "sweep":
            fields.pop(inner[0], None)
    else:
        fields[option] = value
        if isinstance(fields.get("sweep"), dict):
            fields["sweep"] = {key: grid for key, grid in fields["sweep"].items() if key != option}
    return {**steps, step: fields}


class _Filler:
    """Replaces `${name}` by its parameter, and bounds the text that this inserts."""

    def __init__(self) -> None:
        self.params: dict[str, Any] = {}
        self._inserted = 0

    def fill(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.fill(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item) for item in value]
        if not isinstance(value, str):
            return value
        if (only := _REFERENCE.fullmatch(value)) and not only[1]:
            return self._value(only)  # it keeps its type
        return _REFERENCE.sub(self._text, value)

    def _value(self, reference: re.Match[str]) -> Any:
        if not reference[3]:
            raise InputError(f"{reference[0]!r:.80} lacks its closing brace")
        if reference[2] not in self.params:
            raise unknown_name("parameter", reference[2], self.params)
        value = self.params[reference[2]]
        self._inserted += len(str(value))
        if self._inserted > MOST_INSERTED:
            raise InputError(f"the parameters expand to more than {MOST_INSERTED // 2**20} MiB")
        return value

    def _text(self, reference: re.Match[str]) -> str:
        if reference[1]:
            return reference[0][1:]
        value = self._value(reference)
        if value is None or isinstance(value, list | dict):
            raise InputError(f"the parameter {reference[2]} is {value!r:.80}, which cannot be part of a text")
        return str(value).lower() if isinstance(value, bool) else str(value)
