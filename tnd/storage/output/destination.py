"""Where a result goes. Nothing is replaced until its replacement is whole, and nothing else is touched."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tnd.errors import InputError
from tnd.storage.files import changes, locations
from tnd.storage.files.changes import InputStamp
from tnd.storage.files.locations import Location, children, locate, overlap, resolved, stamp
from tnd.storage.files.retries import best_effort
from tnd.storage.files.scratch import Scratch
from tnd.storage.files.urls import Url
from tnd.storage.output import leases, replacement, saved

_ARRAY_FILE = re.compile(r"zarr\.json|c(/\d+)*")
#: Names that promise a file of another format.
_NOT_ZARR = re.compile(
    r"\.(nc4?|cdf|h5|hdf5?|mat|np[yz]|tiff?|png|[ct]sv|parquet|xlsx|json|html|pkl|pickle|zip)"
)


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
    arrays = marker.get("labels", {}).get("variables", ())
    files = (name.partition("/") for name in locations.files_under(path) if name != "zarr.json")
    return all(array in arrays and _ARRAY_FILE.fullmatch(rest) for array, _, rest in files)


def require_store_name(location: str | os.PathLike[str]) -> None:
    """Refuse to write a zarr store under a name such as m.nc."""
    if _NOT_ZARR.fullmatch(suffix := locate(location).suffix.lower()):
        raise InputError(
            f"this result is a zarr store, and no {suffix} file; end {location} in .zarr instead. "
            "Of a model, reconstruct (to_netcdf) writes NetCDF, and export (to_csv) writes CSV"
        )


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
    #: Digests of further inputs, by which they are known wherever they have been moved.
    digests: tuple[str, ...] = ()
    #: Of what is read while the result is written. If that changes, nothing is replaced.
    stamps: tuple[InputStamp, ...] = ()

    def made_from(self, stamps: Iterable[InputStamp]) -> Self:
        """The same, for a lazy result that reads these inputs."""
        new = [each for each in dict.fromkeys(stamps) if each not in self.stamps]
        places = (str(place) for each in new for place in each.places)
        return replace(
            self, inputs=tuple(dict.fromkeys([*self.inputs, *places])), stamps=(*self.stamps, *new)
        )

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
            if self._holds_input(found):
                raise InputError(f"{self.location} is data that the model was fitted to; choose another path")
            if not self.overwrite:
                raise InputError(f"{self.location} exists; choose another path, or overwrite it")

    def _holds_input(self, found: Location) -> bool:
        """Whether it is an input, or has one as an array or a file."""
        if not self.digests:
            return False
        places = [found, *(children(found) if found.is_dir() else ())]
        return not set(self.digests).isdisjoint(stamp(place, strict=False).digest for place in places)

    @contextmanager
    def leased(self) -> Iterator[Location]:
        """Inside this block, a rival run is refused. What killed ones left is removed first."""
        with leases.hold(self.path.with_name(f".{self.path.name}.claims"), self.location) as lease:
            replacement.clear_leftovers(self.path)
            yield lease

    def held(self) -> AbstractContextManager[Any]:
        """`leased`, unless this runs in a command or a pipeline that has seen to that."""
        return nullcontext() if leases.is_held() else self.leased()

    @contextmanager
    def staged_store(self) -> Iterator[Location]:
        """A location to write to, which replaces the destination if the block ends without an error."""
        self.check()
        changes.glance(self.stamps)
        path = self.path
        with self.held():
            replacement.finish(path)
            if isinstance(path, Path):
                path.parent.mkdir(parents=True, exist_ok=True)
            new = replacement.beside(path)
            try:
                with changes.watching():
                    changes.watch(self.stamps)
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
            with closing(Scratch(self.location)) as scratch:
                local = scratch / staging.name
                yield local
                names = [""] if local.is_file() else list(locations.files_under(local))
                locations.copy_files(local, staging, names)
