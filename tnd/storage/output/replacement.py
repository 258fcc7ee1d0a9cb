"""Puts a whole result in the place of an older one, so that a crash at any moment leaves one of them.

A folder cannot be swapped in one step: a file system needs two renames, and an object store a copy. So a
note beside the place first names the replacement. While the note is there, readers take the replacement,
and the next writer finishes the swap.
"""

import re
import uuid
from pathlib import Path

from tnd.storage.files.locations import Location, children, read_json, remove, write_json
from tnd.storage.files.urls import Url


def beside(place: Location, state: str = "partial") -> Location:
    return place.with_name(f"{place.name}.{state}-{uuid.uuid4().hex[:8]}")


def _is_beside(place: Location, name: str) -> bool:
    return bool(re.fullmatch(rf"{re.escape(place.name)}\.(partial|replaced)-[0-9a-f]{{8}}(\.whole)?", name))


def _note(place: Location) -> Location:
    return place.with_name(f"{place.name}.incoming")


def latest_complete(place: Location) -> Location:
    """Where the latest whole result for `place` is: nearly always, there."""
    if not place.name or place.parent == place or (isinstance(place, Url) and not place.is_listable):
        return place
    if _note(place).is_file() and _is_beside(place, name := str(read_json(_note(place)).get("replacement"))):
        return place.with_name(name) if place.with_name(name).exists() else place
    return place


def replace(place: Location, new: Location) -> None:
    if isinstance(place, Path) and isinstance(new, Path) and not (new.is_dir() or place.is_dir()):
        new.replace(place)
        return
    write_json(_note(place), {"replacement": new.name})
    finish(place)


def finish(place: Location) -> None:
    """Complete a swap that has begun. It is safe to repeat."""
    new = latest_complete(place)
    if new == place:
        if _is_beside(place, str(_note(place).is_file() and read_json(_note(place)).get("replacement"))):
            remove(_note(place))
        return
    old = beside(place, "replaced")
    if isinstance(place, Path) and isinstance(new, Path):
        if place.exists():
            place.rename(str(old))
        new.rename(place)
    else:
        assert isinstance(place, Url)
        assert isinstance(new, Url)
        _copy(new, place)
    remove(_note(place))
    remove(new if isinstance(new, Url) else old)


def _copy(new: Url, place: Url) -> None:
    """Metadata goes first and comes last, so that not even plain zarr opens a mixture."""

    def stages(names: list[str]) -> list[list[str]]:
        metadata = [name for name in names if name.endswith("/zarr.json")]
        chunks = [name for name in names if not name.endswith("zarr.json")]
        return [chunks, metadata, [name for name in names if name == "zarr.json"]]

    for names in reversed(stages(list(place.files()))):
        place.each("rm_file", [str(place / name) for name in names])
    place.rmdir()
    for names in stages(list(new.files())):
        for folder in {(place / name).parent for name in names}:
            folder.mkdir()
        place.each("cp_file", [str(new / name) for name in names], [str(place / name) for name in names])


def clear_leftovers(place: Location) -> None:
    """Remove what killed writers left beside `place`. Only the holder of its claim may."""
    finish(place)
    for sibling in children(place.parent):
        if _is_beside(place, sibling.name):
            remove(sibling)
