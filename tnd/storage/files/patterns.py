"""One input may be many files: a pattern such as archive/*.nc, or a list."""

import fnmatch
import glob
import os
import re
from pathlib import Path

from tnd.storage.files.listing import is_litter, unreadable
from tnd.storage.files.urls import Url

_WILDCARD = re.compile(r"[*?[]")


def natural(name: object) -> tuple[str, str]:
    """A sort key that puts frame2 before Frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name).casefold()), str(name)


def is_pattern(location: Path | Url) -> bool:
    """Whether it has wildcards, unless a file of that very name exists."""
    if isinstance(location, Url):
        return location.is_listable and "*" in location.name and not location.exists()
    return bool(_WILDCARD.search(str(location))) and not os.path.exists(location)  # noqa: PTH110 (never raises)


def _split(pattern: Path) -> tuple[Path, str]:
    """The deepest folder that exists, whose name is taken literally, and the rest."""
    folder = next(parent for parent in pattern.parents if os.path.exists(parent))  # noqa: PTH110
    return folder, str(pattern.relative_to(folder))


def matches(location: Path | Url) -> list[Path | Url]:
    """What a pattern matches, in natural order and without hidden files; anything else stands for itself."""
    if not is_pattern(location):
        return [location]
    found: list[Path | Url]
    if isinstance(location, Url):
        listed = location.parent.iterdir() if location.parent.is_dir() else ()
        found = [u for u in listed if u.name[0] != "." and fnmatch.fnmatchcase(u.name, location.name)]
    else:
        folder, rest = _split(location)
        _require_searchable(folder, Path(rest).parts)
        found = [*_globbed(folder, rest)]
    return sorted(set(found), key=natural)


def _globbed(folder: Path, pattern: str) -> list[Path]:
    # Unlike Path.glob, this leaves out hidden files, such as the ._ twins that macOS makes.
    return [folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True)]  # noqa: PTH207


def _require_searchable(folder: Path, parts: tuple[str, ...]) -> None:
    """Refuse a folder or a link on a pattern's way that cannot be read, which glob takes for empty."""
    for depth, part in enumerate(parts):
        on_the_way = "/".join(parts[: depth + (part == "**")])
        for place in [folder, *_globbed(folder, on_the_way)] if depth or part == "**" else [folder]:
            try:
                if _WILDCARD.search(part):
                    os.scandir(place).close()
                os.stat(f"{place}/.")  # noqa: PTH116 (pathlib drops the dot, which takes the right to enter)
            except NotADirectoryError:
                continue
            except OSError as error:
                if not is_litter(place.name):
                    raise unreadable(place, error) from None


def is_present(location: Path | Url) -> bool:
    return any(found.exists() for found in matches(location))


def would_match(pattern: Path | Url, output: Path | Url) -> bool:
    """Whether something written at `output` would become part of what `pattern` matches."""
    if not is_pattern(pattern):
        return False
    if isinstance(pattern, Url) or isinstance(output, Url):
        return output.parent == pattern.parent and fnmatch.fnmatchcase(output.name, pattern.name)
    folder, rest = _split(pattern)
    if not output.resolve().is_relative_to(folder.resolve()):
        return False
    names, wanted = output.resolve().relative_to(folder.resolve()).parts, Path(rest).parts
    if "**" in wanted:
        return any(fnmatch.fnmatch(name, wanted[-1]) for name in names)
    return len(names) >= len(wanted) and all(map(fnmatch.fnmatch, names, wanted))
