"""Notices that an input has changed since it was opened."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from pathlib import Path

from tnd.errors import InputError, TndError
from tnd.storage.files.listing import walk
from tnd.storage.files.locations import Location, Stamp, locate, stamp
from tnd.storage.files.urls import Url

#: Listing this many local files takes under a millisecond.
_FEW_FILES = 128
#: Glances at more take at most this share of the time.
_OVERHEAD = 0.05


class InputStamp:
    """The stamps of the files and folders that one input is read from, as of when it was opened.

    Of a large or remote store, opening stamps only the metadata. Its chunks follow before the first pass.
    """

    def __init__(self, places: Iterable[Location | str] = ()) -> None:
        self.places: list[Location] = []
        self._stamps: dict[Location, Stamp | None] = {}
        self._due = 0.0
        self.add(places)

    def add(self, places: Iterable[Location | str]) -> None:
        """Stamp those that are not stamped yet."""
        for place in map(locate, places):
            if place in self._stamps:
                continue
            self.places.append(place)
            if _is_long_to_list(place):
                self._stamps |= {file: _first_look(file) for file in _metadata(place)} | {place: None}
            else:
                self._stamps[place] = _first_look(place)
        files = sum(_FEW_FILES + 1 if then is None else then.files for then in self._stamps.values())
        is_quick = files <= _FEW_FILES and all(isinstance(place, Path) for place in self.places)
        self._quick = list(islice(self._stamps, None if is_quick else 1))

    @property
    def digests(self) -> list[str]:
        """They stay the same when the files are moved."""
        stamps = (self._stamps[place] for place in self.places)
        return [then.digest for then in stamps if then and then.digest and then.is_known]

    def check(self) -> None:
        """Raise if anything has changed."""
        self._compare(list(self._stamps))

    def glance(self) -> None:
        """A check for every pass or block: of many files, it looks at the first, and now and then at all."""
        if len(self._quick) == len(self._stamps) and None not in self._stamps.values():
            self.check()
        elif (started := time.time()) < self._due:
            self._compare(self._quick)
        else:
            self._due = started + 60  # so that other threads do not list as well
            try:
                self.check()
                for place in [place for place, then in self._stamps.items() if then is None]:
                    self._stamps[place] = _first_look(place)
            except BaseException:
                self._due = 0.0
                raise
            self._due = started + (time.time() - started) / _OVERHEAD

    def _compare(self, places: list[Location]) -> None:
        for place in places:
            if not ((then := self._stamps[place]) and _differs(then, now := _look(place))):
                continue
            if isinstance(place, Url) and not place.is_listable and not _is_steady(place, now):
                self._stamps[place] = then._replace(is_known=False)
                continue
            how = "changed" if now.digest else "been removed"
            problem = f"{place} has {how} since it was opened, and its old values are still needed"
            raise InputError(f"{problem}; start again once it is complete")


def _is_steady(place: Url, now: Stamp) -> bool:
    """Each machine behind a web address can have its own ETag, and some give the present as a file's time."""
    for _ in range(8):
        time.sleep(0.15)
        if _differs(now, _look(place)):
            return False
    return True


def _differs(then: Stamp, now: Stamp) -> bool:
    if then.is_known and now.is_known:
        return then.digest != now.digest
    return bool(then.nbytes and now.nbytes) and then.nbytes != now.nbytes


def _look(place: Location) -> Stamp:
    try:
        return stamp(place, strict=False)
    except (TndError, OSError):  # a server that is down fails the reads, if there are any left
        return Stamp(None, 0, is_known=False)


def _first_look(place: Location) -> Stamp:
    found = _look(place)
    if found.unreadable:  # zarr would take such a chunk for one that was never written
        raise InputError(found.unreadable)
    return found


def _is_long_to_list(place: Location) -> bool:
    if isinstance(place, Path):
        return place.is_dir() and any(islice(walk(place), _FEW_FILES, None))
    with suppress(InputError):  # a bucket that allows no listing
        return not place.is_file()
    return True


def _metadata(store: Location) -> list[Location]:
    with suppress(InputError):
        for name in ("zarr.json", ".zarray"):
            if (store / name).is_file():
                return [store / name]
    return []


_watched: ContextVar[dict[InputStamp, None] | None] = ContextVar("stamps", default=None)


def watch(stamps: Iterable[InputStamp]) -> None:
    """Note that the present work, if there is any, reads these inputs."""
    if (noted := _watched.get()) is not None:
        noted |= dict.fromkeys(stamps)


def watched() -> list[InputStamp]:
    return list(_watched.get() or ())


@contextmanager
def watching() -> Iterator[None]:
    """A piece of work, such as a fit. It ends with an error if an input that it read has changed by then."""
    if _watched.get() is not None:
        yield
        return
    token = _watched.set({})
    try:
        yield
    except Exception as error:
        # A change often shows first as damage, in a library's words.
        if isinstance(error, InputError) or not isinstance(error, TndError):
            check(watched())
        raise
    else:
        check(watched())
    finally:
        _watched.reset(token)


def check(stamps: Iterable[InputStamp]) -> None:
    for each in stamps:
        each.check()


def glance(stamps: Iterable[InputStamp]) -> None:
    for each in stamps:
        each.glance()
