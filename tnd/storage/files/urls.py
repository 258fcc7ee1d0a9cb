"""Places on object stores and other fsspec file systems. Every request is retried through passing errors."""

import asyncio
import errno
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import PurePosixPath
from pkgutil import resolve_name
from typing import Any, BinaryIO, Literal, NamedTuple, Self
from urllib.parse import urlsplit

import dask.config

from tnd.errors import InputError, TndError, install_command

#: How many requests to one server can be under way at a time.
CONNECTIONS = 64
_RETRY_SECONDS, _TIDYING_SECONDS = 120, 2
_FIRST_PAUSE, _LOGGED_PAUSE, _LONGEST_PAUSE = 1 / 16, 1 / 4, 5.0
#: What the server said about the place, and not a failure to ask it.
_ANSWERS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "generation", "mtime", "LastModified", "modify", "created")
_LASTING = (ValueError, TypeError, NotImplementedError, ImportError)


class StorageError(TndError):
    """A server stays out of reach. It is no `OSError`, so that nothing takes it for an absent file."""


class Patience:
    """The pauses between the tries of one request."""

    def __init__(self, url: object) -> None:
        self._url, self._pause, self._started = url, _FIRST_PAUSE, time.monotonic()

    def after(self, error: Exception) -> float:
        """The seconds to wait before the next try. It raises where another try is of no use."""
        if isinstance(error, (*_ANSWERS, TndError)):
            raise error
        status = getattr(error, "status", None)
        if (
            isinstance(error, PermissionError)
            or "Credentials" in type(error).__name__
            or status in (401, 403)
        ):
            raise InputError(
                f"no access to {self._url}: {error}; credentials come from the environment"
            ) from error
        limit = float(dask.config.get("tnd.retry-seconds", _RETRY_SECONDS))
        lasting = isinstance(error, _LASTING) or getattr(error, "errno", None) == errno.EINVAL
        if lasting or time.monotonic() - self._started > limit:
            raise StorageError(f"a request to {self._url} failed: {error}") from error
        if self._pause == _LOGGED_PAUSE:
            logging.getLogger("tnd").info("a request to %s failed; trying again", self._url)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return self._pause


@contextmanager
def tidying() -> Iterator[None]:
    """For clearing up: it neither waits long for a server that is down, nor hides the error before it."""
    with dask.config.set({"tnd.retry-seconds": _TIDYING_SECONDS}), suppress(TndError, OSError):
        yield


_memory: ContextVar[dict[Any, Any] | None] = ContextVar("remembered", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """Opening a file asks several times what it is and how it begins. In here, that costs one request."""
    token = _memory.set({})
    try:
        yield
    finally:
        _memory.reset(token)


class FileStatus(NamedTuple):
    st_size: int
    #: It differs between any two contents of the file, or is empty where the server does not tell.
    version: str

    @classmethod
    def of(cls, info: dict[str, Any]) -> Self:
        told = (str(info[field]) for field in _VERSION_FIELDS if info.get(field))
        return cls(info["size"] or 0, next(told, ""))


@dataclass(frozen=True)
class Url:
    """The part of `pathlib.Path` that tnd needs. It holds only text, so no credential travels with it."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if "::" in re.sub(r"\[[^]]*]", "", text):
            raise InputError("chained URLs (with ::) are not supported; give one protocol")
        parts = urlsplit(text)
        if parts.password is not None or parts.query:
            raise InputError(
                f"a {parts.scheme}:// URL cannot hold a password or a query, since URLs are logged and "
                "saved; put credentials in the environment or in fsspec's configuration"
            )
        protocol, _, rest = text.partition("://")
        return cls(f"{protocol}://{'/' if rest.startswith('/') else ''}".lower()) / rest

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, relative: str) -> Self:
        protocol, _, rest = self.text.partition("://")
        names: list[str] = []
        for name in f"{rest}/{relative}".split("/"):
            if name == "..":
                names = names[:-1] or names
            elif name not in ("", "."):
                names.append(name)
        return type(self)(f"{protocol}://{'/' if rest.startswith('/') else ''}{'/'.join(names)}")

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        return self / ".."

    def with_name(self, name: str) -> Self:
        return self.parent / name

    @property
    def is_listable(self) -> bool:
        return not self.text.startswith(("http://", "https://"))

    def filesystem(self, **options: Any) -> tuple[Any, str]:
        import fsspec

        try:
            return fsspec.url_to_fs(self.text, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            advice = f"; {install_command('s3')}" if self.text.startswith("s3") else ""
            raise InputError(f"cannot use {self}: {error}{advice}") from error

    def request(self, action: Callable[[Any, str], Any]) -> Any:
        """The result of `action(filesystem, path)`, which must be safe to repeat."""
        patience = Patience(self)
        while True:
            try:
                return action(*self.filesystem())
            except Exception as error:
                time.sleep(patience.after(error))

    def _remembered(self, slot: object, ask: Callable[[], Any]) -> Any:
        if (memory := _memory.get()) is None:
            return ask()
        if memory.get(slot, (None,))[0] != self:
            memory[slot] = self, ask()
        return memory[slot][1]

    def _info(self) -> dict[str, Any]:
        return self._remembered(self, lambda: self.request(lambda fs, path: fs.info(path)))

    def beginning(self, size: int) -> bytes:
        """The first bytes, of which only the last file's are remembered."""
        return self._remembered("beginning", lambda: self.read_bytes(0, size))

    def _type(self) -> str | None:
        if not self.is_listable and self.suffix in ("", ".zarr"):
            return "directory"  # a web server does not tell
        try:
            return self._info()["type"]
        except FileNotFoundError:
            return None

    def exists(self) -> bool:
        return self._type() is not None

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def is_file(self) -> bool:
        return self._type() == "file"

    def iterdir(self) -> Iterator[Self]:
        names = self.request(lambda fs, path: [n for n in fs.ls(path, detail=False) if n.rstrip("/") != path])
        return (self / name.rstrip("/").rpartition("/")[2] for name in names)

    def files(self) -> dict[str, FileStatus]:
        """What the server tells of each file at or under this place, by its relative path."""

        def find(fs: Any, path: str) -> dict[str, FileStatus]:
            return {
                name[len(path) + 1 :]: FileStatus.of(info)
                for name, info in fs.find(path, detail=True).items()
            }

        return self.request(find)

    def stat(self) -> FileStatus:
        return FileStatus.of(self._info())

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return resolve_name("tnd.storage.files.url_files:UrlFile")(self)

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        content = self.request(lambda fs, path: fs.cat_file(path, start=start, end=end))
        if start is not None and end is not None and len(content) != end - start:
            raise StorageError(f"{self} changed while it was read, or its server cannot send a part of it")
        return content

    def write_bytes(self, content: bytes) -> None:
        self.parent.mkdir()
        self.request(lambda fs, path: fs.pipe_file(path, content))

    def mkdir(self) -> None:
        # Object stores have no folders, and there this call would create a mistyped bucket.
        self.request(lambda fs, path: fs.async_impl or fs.makedirs(path, exist_ok=True))

    def rmdir(self) -> None:
        """Remove the empty folders at and under this place, where there is such a thing."""

        def prune(fs: Any, path: str) -> None:
            found = {} if fs.async_impl else fs.find(path, withdirs=True, detail=True)
            if not fs.async_impl and all(info["type"] == "directory" for info in found.values()):
                for folder in sorted({path, *found}, reverse=True):
                    with suppress(OSError):
                        fs.rmdir(folder)

        self.request(prune)

    def each(self, method: str, *names: list[str]) -> None:
        """Call a method of the file system for many paths, side by side where it can."""
        from fsspec.asyn import sync
        from toolz import partition_all

        async def together(fs: Any, batch: tuple[tuple[str, ...], ...]) -> None:
            calls = (getattr(fs, f"_{method}")(*paths) for paths in batch)
            # All must end before any is tried again.
            for result in await asyncio.gather(*calls, return_exceptions=True):
                if isinstance(result, Exception):
                    raise result

        for batch in partition_all(32, zip(*names, strict=True)):
            self.request(
                lambda fs, _, batch=batch: (  # type: ignore[misc]
                    sync(fs.loop, together, fs, batch)
                    if fs.async_impl
                    else [getattr(fs, method)(*paths) for paths in batch]
                )
            )
