"""Checks that a cluster's workers see the files that the driver sees."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tnd.cluster.checks import raise_first
from tnd.errors import TndError
from tnd.storage.files.locations import Location
from tnd.storage.files.patterns import is_pattern, matches


def _fingerprint(location: Location) -> object:
    """A size or a count of entries. It tells data from an empty mount point, which reads as fill values."""
    try:
        if is_pattern(location):
            return len(matches(location))
        if isinstance(location, Path) and location.is_dir():
            return sum(not entry.name.startswith(".") for entry in location.iterdir())
        return location.stat().st_size if isinstance(location, Path) else location.exists()
    except (OSError, TndError) as error:
        return f"({getattr(error, 'strerror', None) or error})"


def check_shared_storage(client: Any, locations: Iterable[Location], advice: str = "") -> None:
    for location in locations if client is not None else ():
        own = _fingerprint(location)
        problems = {}
        for address, seen in client.run(_fingerprint, location).items():
            if seen != own:
                how = seen if isinstance(seen, str) else "as it is here"
                problems[f"the worker {address}"] = f"cannot see {location} {how}"
        raise_first(problems, advice or "keep data and results on storage that all machines share")
