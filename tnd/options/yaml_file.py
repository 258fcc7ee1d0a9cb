"""Reads the YAML of pipelines and profiles: within limits, and without YAML 1.1's surprises.

There `12:00:00` is the number 43200, `010` is 8, `no` is false and `1e-3` is text. Here only decimal
numbers, true, false and null are anything but text.
"""

import re
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import yaml

from tnd.errors import InputError

LARGEST_FILE = 2**18
DEEPEST_NESTING = 20
MOST_VALUES = 100_000

_PLAIN = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,99})",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class _Decimal(float):
    """It prints as it was written, so the parameters 1.1 and 1.10 name different files."""

    def __init__(self, written: str) -> None:
        self.written = written

    def __str__(self) -> str:
        return self.written

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(rf"({form})\Z")) for tag, form in _PLAIN.items()]
    }

    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self._depth = 0
        #: The values and the levels in each finished node, with its aliases expanded.
        self._sizes: dict[int, tuple[int, int]] = {}

    def fetch_flow_collection_start(self, token: Any) -> None:
        # The scanner looks ahead through all open brackets, before any node is made.
        self._require(self.flow_level < DEEPEST_NESTING, f"nests deeper than {DEEPEST_NESTING} levels")
        super().fetch_flow_collection_start(token)

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise yaml.YAMLError(f"it {problem} at line {self.line + 1}")

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        self._require(self._depth <= DEEPEST_NESTING, f"nests deeper than {DEEPEST_NESTING} levels")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            self._require(id(node) in self._sizes, "has an alias that contains itself")
            return node
        inner = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            inner = [part for pair in node.value for part in pair]
            # YAML keeps the last of two equal keys, which would drop a step without a word.
            keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            for key in (key for key, count in keys.items() if count > 1):
                raise yaml.YAMLError(
                    f"{key!r} appears twice in the mapping at line {node.start_mark.line + 1}"
                )
        sizes = [self._sizes[id(part)] for part in inner]
        values = 1 + sum(size[0] for size in sizes)
        levels = 1 + max((size[1] for size in sizes), default=0)
        self._require(values <= MOST_VALUES, f"expands to more than {MOST_VALUES:,} values")
        self._require(levels <= DEEPEST_NESTING, f"nests deeper than {DEEPEST_NESTING} levels")
        self._sizes[id(node)] = (values, levels)
        return node


_Loader.add_constructor("tag:yaml.org,2002:float", lambda _, node: _Decimal(node.value))


def parse_yaml(text: bytes | str, what: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        line = mark.buffer.splitlines()[mark.line : mark.line + 1] if mark and mark.buffer else []
        hint = '; inside { } or [ ], put quotes around "${name}"' if "${" in "".join(line) else ""
        raise InputError(f"cannot read {what}: {error.problem}{where}{hint}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        raise InputError(f"cannot read {what}: {error}") from None


def read_small(path: Path, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from error
    if len(content) > LARGEST_FILE:
        raise InputError(f"{path} is larger than a {what} may be ({LARGEST_FILE // 1024} KiB)")
    return content
