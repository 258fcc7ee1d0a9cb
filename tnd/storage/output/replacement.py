"""Replaces an older result with a complete new one, so that a crash at any moment leaves one of them.

A folder cannot be swapped in one step: a file system needs two renames, and an object store a copy. So a
pointer file beside it first names the replacement. While the pointer is there, readers take the replacement,
and the next writer finishes the swap.
"""

import re
import uuid
from pathlib import Path

from tnd.storage.files.locations import Location, children, copy_files, read_json, remove, write_json
from tnd.storage.files.urls import Url


def beside(output: Location, state: str = "partial") -> Location:
    return output.with_name(f"{output.name}.{state}-{uuid.uuid4().hex[:8]}")


def _is_beside(output: Location, name: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(output.name)}\.(partial|replaced)-[0-9a-f]{{8}}(\.whole)?", name))


def _pointer(output: Location) -> Location:
    return output.with_name(f"{output.name}.incoming")


def _incoming(output: Location) -> Location | None:
    """The replacement that the pointer names, if there is one."""
    name = str(read_json(_pointer(output)).get("replacement")) if _pointer(output).is_file() else ""
    return output.with_name(name) if _is_beside(output, name) else None


def latest_complete(output: Location) -> Location:
    """Where the latest complete result for `output` is: nearly always, there."""
    if not output.name or output.parent == output or (isinstance(output, Url) and not output.is_listable):
        return output
    new = _incoming(output)
    return new if new and new.exists() else output


def replace(output: Location, new: Location) -> None:
    if isinstance(output, Path) and isinstance(new, Path) and not (new.is_dir() or output.is_dir()):
        new.replace(output)
        return
    write_json(_pointer(output), {"replacement": new.name})
    finish(output)


def finish(output: Location) -> None:
    """Complete a swap that has begun. It is safe to repeat."""
    new = latest_complete(output)
    if new == output:
        if _incoming(output):
            remove(_pointer(output))
        return
    old = beside(output, "replaced")
    if isinstance(output, Path) and isinstance(new, Path):
        if output.exists():
            output.rename(str(old))
        new.rename(output)
    elif isinstance(output, Url) and isinstance(new, Url):
        _copy(new, output)
    remove(_pointer(output))
    remove(new if isinstance(new, Url) else old)


def _copy(new: Url, output: Url) -> None:
    """Swap by copying. Metadata is removed first and written last, so that plain zarr opens no mixture."""

    def stages(names: list[str]) -> list[list[str]]:
        metadata = [name for name in names if name.endswith("/zarr.json")]
        chunks = [name for name in names if not name.endswith("zarr.json")]
        return [chunks, metadata, [name for name in names if name == "zarr.json"]]

    for names in reversed(stages(list(output.files()))):
        output.each("rm_file", [str(output / name) for name in names])
    output.rmdir()
    for names in stages(list(new.files())):
        copy_files(new, output, names)


def clear_leftovers(output: Location) -> None:
    """Remove what killed writers left beside `output`. Only the holder of its lease may."""
    finish(output)
    for sibling in children(output.parent):
        if _is_beside(output, sibling.name):
            remove(sibling)
