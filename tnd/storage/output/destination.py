"""Where a result goes. Nothing is replaced until its replacement is whole, and nothing else is touched."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tnd.errors import InputError
from tnd.storage.files import locations
from tnd.storage.files.locations import LEFT_BY_FILE_BROWSERS, Location, children, locate, overlap, resolved
from tnd.storage.files.retries import best_effort
from tnd.storage.files.urls import Url
from tnd.storage.output import leases, replacement, saved


def is_own_output(path: Location, kind: str) -> bool:
    """Whether `path` holds a result of this kind that tnd wrote, and nothing besides."""
    if path.is_file():
        try:
            with path.open("rb") as file:
                return bool(json.loads(file.read(2**26))[saved.MARKER]["kind"] == kind)
        except (OSError, ValueError, KeyError, TypeError):
            return False
    marker = saved.marker(path)
    if marker is None or marker["kind"] != kind:
        return False
    expected = {"zarr.json", *marker.get("labels", {}).get("variables", ()), *LEFT_BY_FILE_BROWSERS}
    return all(entry.name in expected for entry in path.iterdir())


def require_writable(path: Location) -> None:
    """Refuse a location whose folder is not there and cannot be made."""
    if isinstance(path, Url):
        root = path
        while root.parent != root:
            root = root.parent
        if not path.is_listable or root == path:
            raise InputError(f"cannot write {path}: give a place inside a bucket or a writable folder")
        filesystem, bucket = root.filesystem()
        # The first look retries and names refused access, but older s3fs misses an empty bucket there.
        if filesystem.async_impl and not (root.exists() or filesystem.exists(bucket)):
            raise InputError(f"cannot write {path}: {root} does not exist")
        return
    parent = next((folder for folder in path.parents if folder.exists()), path)
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {path}: {parent} is not a writable folder")


@dataclass(frozen=True)
class Destination:
    """Where to write a result of one kind, and what may be replaced there."""

    location: str | os.PathLike[str]
    kind: str
    overwrite: bool = False
    #: Paths that the work reads, which no output may replace, contain or lie in.
    inputs: tuple[str, ...] = ()
    replaceable: Callable[[Any, str], bool] = is_own_output

    @property
    def path(self) -> Location:
        return resolved(locate(self.location))

    def check(self) -> None:
        """Refuse now what could not be written later."""
        path = self.path
        for source in self.inputs:
            if overlap(path, locate(source)):
                problem = f"the output {self.location} overlaps the input {source}"
                raise InputError(f"{problem}; choose another path")
        require_writable(path)
        found = replacement.latest_complete(path)
        if found.exists() and not (found.is_dir() and not children(found)):
            if not self.replaceable(found, self.kind):
                raise InputError(
                    f"{self.location} exists and is not just a {self.kind} written by tnd, so it is never "
                    "replaced; choose another path"
                )
            if not self.overwrite:
                raise InputError(f"{self.location} exists; choose another path, or overwrite it")

    @contextmanager
    def leased(self) -> Iterator[Location]:
        """Inside this block, another command that would write here is refused."""
        with leases.hold(self.path.with_name(f".{self.path.name}.claims"), self.location) as lease:
            replacement.clear_leftovers(self.path)
            yield lease

    @contextmanager
    def staged_store(self) -> Iterator[Location]:
        """A location to write to, which replaces the destination if the block ends without an error."""
        self.check()
        path = self.path
        replacement.finish(path)
        if isinstance(path, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
        new = replacement.beside(path)
        try:
            yield new
            self.check()  # the location may have been taken meanwhile
            leases.confirm()
            replacement.replace(path, new)
        except BaseException:
            with best_effort():
                if replacement.latest_complete(path) != new:  # in a swap, it is the only complete one
                    locations.remove(new)
            raise

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """The same for writers that need a file system: what they write for a URL is uploaded."""
        with self.staged_store() as staging:
            if isinstance(staging, Path):
                yield staging
                return
            with tempfile.TemporaryDirectory() as folder:
                local = Path(folder) / staging.name
                yield local
                names = [""] if local.is_file() else list(locations.files_under(local))
                locations.copy_files(local, staging, names)
