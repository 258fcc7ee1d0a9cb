"""A location is a path or a URL. These functions work on both."""

import hashlib
import json
import os
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tnd.errors import InputError
from tnd.storage.files.listing import is_litter, unreadable, walk
from tnd.storage.files.patterns import is_pattern, matches, would_match
from tnd.storage.files.urls import Url, cached_lookups

Location = Path | Url

_HIDDEN = re.compile("/[._]")


def locate(location: str | os.PathLike[str] | Url, folder: Location | None = None) -> Location:
    """An absolute location, since workers have another working directory. `folder` is where to start."""
    if isinstance(location, Url):
        return location
    if not isinstance(location, str | os.PathLike):
        raise InputError(f"this takes a path or a URL, and got the type {type(location).__name__}")
    text = os.fspath(location).removeprefix("file://")
    if "\0" in text:
        raise InputError(f"{text!r} is not a path")
    if re.match(r"[\w+:]{2,}://", text):
        return Url.parse(text)
    path = Path(os.path.expanduser(text))  # noqa: PTH111 (unlike Path's, it leaves an unknown ~name alone)
    return path.absolute() if folder is None or path.is_absolute() else folder / str(path)


def resolved(location: Location) -> Location:
    return location.resolve() if isinstance(location, Path) else location


def overlap(first: Location, second: Location) -> bool:
    """Whether the two are the same, or one lies in the other. The second may be a pattern."""
    places = map(resolved, (first, *matches(second)))
    own, *others = (f"{place}".rstrip(os.sep).replace(os.sep, "/") + "/" for place in places)
    return would_match(second, first) or any(own.startswith(each) or each.startswith(own) for each in others)


def children(folder: Location) -> list[Location]:
    try:
        return sorted(folder.iterdir(), key=str)
    except (FileNotFoundError, NotADirectoryError):
        return []


def files_under(folder: Location) -> dict[str, Location]:
    """Each file but litter, by its relative path. An unreadable entry is an error, unless it is hidden."""
    if isinstance(folder, Url):
        return {name: folder / name for name in folder.files() if not is_litter(name.rpartition("/")[2])}
    files: dict[str, Location] = {}
    for name, status in walk(folder) if folder.is_dir() else ():
        if not isinstance(status, OSError):
            files[name[1:]] = folder / name[1:]
        elif not _HIDDEN.search(name):
            raise unreadable(f"{folder}{name}", status)
    return files


def write_whole(location: Location, content: bytes | memoryview) -> None:
    """Write atomically: a reader finds the old content or the new, and never a part."""
    if isinstance(location, Url):
        location.write_bytes(bytes(content))
        return
    location.parent.mkdir(parents=True, exist_ok=True)
    draft = location.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(location)
    finally:
        draft.unlink(missing_ok=True)


def write_json(location: Location, value: Any) -> None:
    write_whole(location, json.dumps(value, indent=1).encode())


def read_json(location: Location) -> dict[str, Any]:
    """One of tnd's own records; an absent or damaged one is empty."""
    try:
        found = json.loads(location.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def copy_files(source: Location, target: Url, names: list[str]) -> None:
    """Copy or upload the files with these relative paths."""
    for folder in {(target / name).parent for name in names}:
        folder.mkdir()
    method = "cp_file" if isinstance(source, Url) else "put_file"
    target.each(method, [str(source / name) for name in names], [str(target / name) for name in names])


def remove(location: Location) -> None:
    if isinstance(location, Url):
        with suppress(FileNotFoundError):
            # File by file, since a recursive removal reads * and [ in a name as patterns.
            location.each("rm_file", [str(location / name) for name in location.files()])
            location.rmdir()
    elif location.is_dir() and not location.is_symlink():
        shutil.rmtree(location, ignore_errors=True)
    else:
        location.unlink(missing_ok=True)


class Stamp(NamedTuple):
    """A fingerprint of the files at a location."""

    #: It changes whenever a file is added, removed or written, and is None where there is no file.
    digest: str | None
    nbytes: int
    #: False where the server does not tell what has changed; the digest is then new each time.
    is_known: bool = True
    files: int = 0
    #: The message on the first entry that cannot be read.
    unreadable: str | None = None


def stamp(location: Location, strict: bool = True) -> Stamp:
    """The state of all files at a location, from listings alone.

    `strict` also notices a write after which the time was set back, and with that any change of permissions.
    """
    files: list[tuple[Any, ...]]
    problem = None
    if is_pattern(location):
        stamps = {str(found): stamp(found, strict) for found in matches(location)}
        files = [(name, each.nbytes, each.digest if each.is_known else "") for name, each in stamps.items()]
    elif isinstance(location, Path):
        files, problem = _local_files(location, strict)
    else:
        files = _remote_files(location)
    nbytes = sum(file[1] for file in files)
    if any(file[2] == "" for file in files):
        return Stamp(uuid.uuid4().hex, nbytes, is_known=False)
    digest = hashlib.sha256(repr(sorted(files)).encode()).hexdigest() if files else None
    return Stamp(digest, nbytes, files=len(files), unreadable=problem)


def _local_files(root: Path, strict: bool) -> tuple[list[tuple[Any, ...]], str | None]:
    files, problem = [], None
    for name, status in walk(root) if root.is_dir() else [("", root.stat())] if root.exists() else ():
        if not isinstance(status, OSError):
            files.append((name, status.st_size, status.st_mtime_ns, strict and status.st_ctime_ns))
        elif not (problem or _HIDDEN.search(name)):
            problem = str(unreadable(f"{root}{name}", status))
    return files, problem


def _remote_files(url: Url) -> list[tuple[Any, ...]]:
    with suppress(InputError), cached_lookups():  # a bucket may allow reading, but no listing
        if url.is_file():
            return [("", *url.stat())]
        if url.is_listable:
            return [(name, *s) for name, s in url.files().items() if not is_litter(name.rpartition("/")[2])]
    return [("", 0, "")]
