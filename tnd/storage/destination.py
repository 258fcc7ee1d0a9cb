"""Where a result goes. Nothing is replaced until its replacement is whole, and nothing else is touched."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tnd.errors import InputError
from tnd.storage import saved

_LEFT_BY_FILE_BROWSERS = {".DS_Store", "Thumbs.db", "desktop.ini"}


def is_own_output(path: Path, kind: str) -> bool:
    """Whether `path` holds a result of this kind that tnd wrote, and nothing besides."""
    if path.is_file():
        try:
            with path.open() as file:
                return bool(json.loads(file.read(2**26))[saved.MARKER]["kind"] == kind)
        except (OSError, ValueError, KeyError, TypeError):
            return False
    marker = saved.marker(path)
    if marker is None or marker["kind"] != kind:
        return False
    expected = {"zarr.json", *marker["labels"]["variables"], *_LEFT_BY_FILE_BROWSERS}
    return all(entry.name in expected for entry in path.iterdir())


@dataclass(frozen=True)
class Destination:
    location: str | os.PathLike[str]
    kind: str
    overwrite: bool = False
    #: Paths that the work reads, which no output may replace, contain or lie in.
    inputs: tuple[str, ...] = ()
    replaceable: Callable[[Path, str], bool] = is_own_output

    @property
    def path(self) -> Path:
        return Path(self.location).expanduser().resolve()

    def check(self) -> None:
        """Refuse now what could not be written later."""
        path = self.path
        if "://" in str(self.location):
            raise InputError(f"cannot write {self.location}: outputs must be on a file system")
        for source in (Path(name).expanduser().resolve() for name in self.inputs):
            if path.is_relative_to(source) or source.is_relative_to(path):
                raise InputError(
                    f"the output {self.location} overlaps the input {source}; choose another path"
                )
        if path.exists() and not (path.is_dir() and not any(path.iterdir())):
            if not self.replaceable(path, self.kind):
                raise InputError(
                    f"{self.location} exists and is not just a {self.kind} written by tnd, so it is never "
                    "replaced; choose another path"
                )
            if not self.overwrite:
                raise InputError(f"{self.location} exists; choose another path, or overwrite it")
        parent = next(folder for folder in path.parents if folder.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise InputError(f"cannot write {self.location}: {parent} is not a writable folder")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A path to write to, which takes the destination's place if the block ends without an error."""
        self.check()
        path = self.path
        path.parent.mkdir(parents=True, exist_ok=True)
        tag = uuid.uuid4().hex[:8]
        new, old = (path.with_name(f"{path.name}.{state}-{tag}") for state in ("partial", "replaced"))
        try:
            yield new
            self.check()  # the place may have been taken meanwhile
            if path.is_dir():
                path.rename(old)
            new.replace(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)
            for leftover in (new, old):
                _remove(leftover)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
