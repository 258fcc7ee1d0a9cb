"""Finds the files behind an HDF5 dataset: through links, virtual datasets and external storage.

Left to itself, HDF5 gives the fill value for a source that it cannot find, and at a URL it takes every other
file for the one that is open.
"""

import os
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tnd.errors import InputError, library
from tnd.storage.files.locations import Location
from tnd.storage.formats.hdf5_file import filters_of, opened

#: As in HDF5 itself. More are a loop.
_MAX_LINKS = 16


class Target(NamedTuple):
    """Where a name leads."""

    file: Location
    name: str
    #: The files whose links lead there.
    through: tuple[Location, ...] = ()


class Sources(NamedTuple):
    """All that the library needs to read a dataset."""

    files: list[Location]
    filters: set[int]


def _find(name: str, home: Location, prefix: str) -> Location | None:
    """The file that `home` calls `name`, looked for in HDF5's order. A URL never leads to a local file."""
    given = PurePosixPath(name)
    relative = given.name if given.is_absolute() else name
    places: Sequence[Location] = [home.parent / relative]
    if isinstance(home, Path):
        listed = [Path(folder).absolute() for folder in os.environ.get(prefix, "").split(":") if folder]
        # HDF5 itself reads a virtual dataset's sources, later and perhaps from another working folder.
        working = [Path.cwd()] * (prefix == "HDF5_EXT_PREFIX")
        folders = [*listed, home.parent, *working, home.resolve().parent]
        places = [Path(name)] * given.is_absolute() + [folder / relative for folder in folders]
    return next((place for place in places if place.is_file()), None)


def follow(path: Location, name: str) -> Target:
    """Where `name` is, once no link to another file lies on its way. Nothing need be there."""
    target = Target(path, name.strip("/"))
    for _ in range(_MAX_LINKS):
        with opened(target.file) as file:
            if (further := _past_first_link(target, file)) is None:
                return target
        target = further
    raise InputError(f"the links to {name} in {path} go round in a circle")


def _past_first_link(target: Target, file: Any) -> Target | None:
    h5py = library("h5py", target.file)
    parts = PurePosixPath("/", target.name).parts[1:]
    group = file
    for depth, part in enumerate(parts):
        link = group.get(part, getlink=True) if isinstance(group, h5py.Group) else None
        if link is None:
            break
        if isinstance(link, h5py.HardLink):
            group = group[part]
            continue
        is_soft = isinstance(link, h5py.SoftLink)
        name = str(PurePosixPath("/", *parts[:depth] * is_soft, link.path, *parts[depth + 1 :])).strip("/")
        if is_soft:
            return target._replace(name=name)
        if (other := _find(link.filename, target.file, "HDF5_EXT_PREFIX")) is None:
            lost = target.file.parent / link.filename
            raise InputError(f"{target.name} in {target.file} links to {lost}, which does not exist")
        return Target(other, name, (*target.through, target.file))
    return None


def sources_of(path: Location, dataset: Any, depth: int = 0) -> Sources:
    """Of a dataset that lies in `path` itself. A source that is lost or too small is an error."""
    found = Sources([path], set(filters_of(dataset)))
    taking = f"{dataset.name} in {path} takes values from"
    if depth > _MAX_LINKS:
        raise InputError(f"{taking} itself")
    left = dataset.nbytes
    for name, offset, size in dataset.external or ():
        raw, used = Path(name).absolute(), min(size, left)
        found.files.append(raw)
        if isinstance(path, Path) and used and not (raw.is_file() and raw.stat().st_size >= offset + used):
            raise InputError(f"{taking} {raw}, which does not exist or is cut short")
        left -= used
    for (file, name), mappings in _mappings(path, dataset, taking).items():
        target = follow(file, name)
        with opened(target.file) as source_file:
            source = source_file.get(target.name)
            if not hasattr(source, "shape"):
                raise InputError(f"{taking} {name} in {file}, which has no such dataset")
            if not all(_fits(mapping, source) for mapping in mappings):
                raise InputError(f"{taking} {name} in {file}, whose shape {source.shape} does not fit")
            behind = sources_of(target.file, source, depth + 1)
        found.files.extend([*target.through, *behind.files])
        found.filters.update(behind.filters)
    if not isinstance(path, Path) and set(found.files) != {path}:
        raise InputError(f"{taking} other files, which HDF5 reads only from a file system; download them all")
    return found


def _mappings(path: Location, dataset: Any, taking: str) -> dict[tuple[Location, str], list[Any]]:
    """Those of a virtual dataset, by the file and the name of their source."""
    found: dict[tuple[Location, str], list[Any]] = {}
    for mapping in dataset.virtual_sources() if dataset.is_virtual else ():
        for source in _named_by(mapping, path, taking):
            found.setdefault(source, []).append(mapping)
    return found


def _named_by(mapping: Any, path: Location, taking: str) -> Iterator[tuple[Location, str]]:
    """With %b in a name, the sources are numbered, and end at the first that is absent."""
    is_numbered = "%b" in f"{mapping.file_name} {mapping.dset_name}".replace("%%", "")
    for number in count() if is_numbered else [0]:
        file_name, name = (
            "%".join(part.replace("%b", str(number)) for part in text.split("%%"))
            for text in (mapping.file_name, mapping.dset_name)
        )
        file = path if file_name == "." else _find(file_name, path, "HDF5_VDS_PREFIX")
        if number and not (file and _holds(file, name)):
            return
        if file is None:
            raise InputError(f"{taking} {path.parent / file_name}, which does not exist")
        yield file, name


def _holds(path: Location, name: str) -> bool:
    with opened(path) as file:
        return name in file


def _fits(mapping: Any, source: Any) -> bool:
    from h5py import h5s

    if any(_is_unlimited(space) for space in (mapping.vspace, mapping.src_space)):
        return True
    if mapping.src_space.get_select_type() == h5s.SEL_ALL:
        return bool(source.size == mapping.vspace.get_select_npoints())
    _, last = mapping.src_space.get_select_bounds()
    return len(last) == source.ndim and all(at < size for at, size in zip(last, source.shape, strict=True))


def _is_unlimited(space: Any) -> bool:
    from h5py import h5s

    is_regular = space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    return is_regular and any(h5s.UNLIMITED in sizes for sizes in space.get_regular_hyperslab())
