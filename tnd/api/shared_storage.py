"""Checks that a cluster's workers see the files that the driver sees."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tnd.cluster.checks import report
from tnd.errors import TndError
from tnd.storage.files.locations import Location
from tnd.storage.files.patterns import is_pattern, matches


def _glance(place: Location) -> object:
    """Enough to tell the data from an empty mount point, whose chunks would all read as the fill value."""
    try:
        if is_pattern(place):
            return len(matches(place))
        if isinstance(place, Path) and place.is_dir():
            return sum(not entry.name.startswith(".") for entry in place.iterdir())
        return place.stat().st_size if isinstance(place, Path) else place.exists()
    except (OSError, TndError) as error:
        return f"({getattr(error, 'strerror', None) or error})"


def check_shared_storage(client: Any, places: Iterable[Location], advice: str = "") -> None:
    for place in places if client is not None else ():
        own = _glance(place)
        problems = {}
        for address, seen in client.run(_glance, place).items():
            if seen != own:
                how = seen if isinstance(seen, str) else "as it is here"
                problems[f"the worker {address}"] = f"cannot see {place} {how}"
        report(problems, advice or "keep data and results on storage that all machines share")
