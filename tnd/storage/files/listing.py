"""Lists local folders. pathlib and glob pass over what they cannot read, and so lose data."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from tnd.errors import InputError

_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", ".directory", "lost+found"}


def is_litter(name: str) -> bool:
    """Whether a file browser or the file system leaves this name, and no user."""
    return name in _LITTER or name.startswith("._")


def unreadable(path: str | Path, error: OSError) -> InputError:
    is_dangling = isinstance(error, FileNotFoundError) and Path(path).is_symlink()
    cause = (
        f"it is a link to {Path(path).readlink()}, which does not exist" if is_dangling else error.strerror
    )
    return InputError(f"cannot read {path}: {cause}")


def require_readable(path: Path) -> None:
    """Refuse a dangling link, or a file or folder without permission, before a library calls it damaged."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        raise unreadable(path, error) from None


def walk(root: Path) -> Iterator[tuple[str, os.stat_result | OSError]]:
    """Each file at any depth but litter, and each entry that cannot be read, by its path from `root` on.

    Links are followed, but a folder is listed only once, and by its real name where it has one.
    """
    start = len(str(root))
    folders, listed = deque([(str(root), root.stat())]), set()
    while folders:
        folder, status = folders.pop()
        if status.st_ino and (status.st_dev, status.st_ino) in listed:
            continue
        listed.add((status.st_dev, status.st_ino))
        try:
            entries = os.scandir(folder)
        except OSError as error:
            yield folder[start:], error
            continue
        with entries:
            for entry in entries:
                if is_litter(entry.name):
                    continue
                try:
                    status = entry.stat()
                except OSError as error:
                    yield entry.path[start:], error
                    continue
                if entry.is_dir():
                    (folders.appendleft if entry.is_symlink() else folders.append)((entry.path, status))
                elif entry.is_file():
                    yield entry.path[start:], status
