"""The key=value folders above a table's files, which are further columns."""

from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from tnd.errors import InputError
from tnd.storage.files.locations import Location, children
from tnd.storage.files.patterns import is_pattern
from tnd.storage.files.urls import Url
from tnd.storage.tables.labels import number_type

_NULL = "__HIVE_DEFAULT_PARTITION__"
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}

#: By column, a file's label.
Keys = dict[str, str | None]


def _is_under(path: Location, folder: Location) -> bool:
    return f"{path}/".startswith(f"{folder}".rstrip("/") + "/")


def root_of(given: Sequence[Location]) -> Location:
    """The deepest place that holds all that was given, and has no wildcard. Keys above it are no columns."""
    root = given[0]
    while (is_pattern(root) or not all(_is_under(each, root) for each in given)) and root.parent != root:
        root = root.parent
    return root


def keys_of(file: Location, root: Location) -> Keys:
    folders = str(file).removeprefix(str(root)).split("/")[:-1]
    pairs = [map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:]]
    return {name: None if label in ("", _NULL) else label for name, label in pairs}


def key_types(keys: Sequence[Keys]) -> dict[str, str]:
    """Each key's type, by the rule for the cells of a text file."""
    names = dict.fromkeys(name for each in keys for name in each)
    return {name: number_type(pa.array([each.get(name) for each in keys], pa.string())) for name in names}


def refuse_logged_table(files: Sequence[Location], root: Location) -> None:
    """Such a table keeps the files of removed rows, and only its log tells which they are."""
    if root in files or (isinstance(root, Url) and not root.is_listable):
        return
    folders = {root}
    for folder in {file.parent for file in files}:
        while "=" in folder.name:
            folder = folder.parent
        folders.add(folder)
    for folder in folders:
        kinds = [kind for log, kind in _LOGS.items() if (folder / log).is_dir()]
        beside = children(folder.parent / "metadata") if folder.name == "data" else ()
        for kind in kinds + ["Iceberg" for file in beside if file.name.endswith(".metadata.json")]:
            raise InputError(
                f"{folder} belongs to a table of {kind}, whose files also hold removed rows; read it with "
                "that format's own library, and write it as plain Parquet"
            )
