"""Locations on object stores and other fsspec file systems.

universal-pathlib's paths do not serve: they take a file for absent after one 503, where these retry, and the
look-ups that open a file cost them seven requests to a web server instead of two.
"""

import io
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from toolz import partition_all

from tnd.errors import InputError, install_command
from tnd.storage.files.retries import StorageError, retried

#: How many requests to one server can be under way at a time.
CONNECTIONS = 64
#: Each waiting request takes memory, and a store can have millions of files.
_MAX_QUEUED = 1024
#: The least that a file asks for at once. Most headers fit in it.
_BUFFER_BYTES = 256 * 2**10
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "generation", "mtime", "LastModified", "modify", "created")

_lookups: ContextVar[dict[Any, Any] | None] = ContextVar("lookups", default=None)


@contextmanager
def cached_lookups() -> Iterator[None]:
    """Opening a file asks several times what it is and how it begins. In here, that costs one request."""
    token = _lookups.set({})
    try:
        yield
    finally:
        _lookups.reset(token)


class FileStatus(NamedTuple):
    st_size: int
    #: It differs between any two contents of the file, or is empty where the server does not tell.
    version: str

    @classmethod
    def of(cls, info: dict[str, Any]) -> Self:
        given = (str(info[field]) for field in _VERSION_FIELDS if info.get(field))
        return cls(info["size"] or 0, next(given, ""))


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
        return retried(self, lambda: action(*self.filesystem()))

    def _cached(self, slot: object, ask: Callable[[], Any]) -> Any:
        if (lookups := _lookups.get()) is None:
            return ask()
        if lookups.get(slot, (None,))[0] != self:
            lookups[slot] = self, ask()
        return lookups[slot][1]

    def _info(self) -> dict[str, Any]:
        return self._cached(self, lambda: self.request(lambda fs, path: fs.info(path)))

    def head(self, size: int) -> bytes:
        """The first bytes. Only those of the latest file are cached."""
        return self._cached("head", lambda: self.read_bytes(0, size))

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
        """What the server tells of each file at or under this URL, by its relative path."""
        found, path = self.request(lambda fs, path: (fs.find(path, detail=True), path))
        return {name[len(path) + 1 :]: FileStatus.of(info) for name, info in found.items()}

    def stat(self) -> FileStatus:
        return FileStatus.of(self._info())

    def open(self, mode: Literal["rb"]) -> "UrlFile":
        return UrlFile(self)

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
        """Remove the empty folders at and under this URL, where there is such a thing."""

        def prune(fs: Any, path: str) -> None:
            found = fs.find(path, withdirs=True, detail=True)
            if all(info["type"] == "directory" for info in found.values()):
                for folder in sorted({path, *found}, reverse=True):
                    with suppress(OSError):
                        fs.rmdir(folder)

        if not self.filesystem()[0].async_impl:
            self.request(prune)

    def each(self, method: str, *paths: list[str]) -> None:
        """Call a method of the file system for many paths, side by side where it can."""
        filesystem, _ = self.filesystem()

        def call(arguments: tuple[str, ...]) -> None:
            retried(self, lambda: getattr(filesystem, method)(*arguments))

        with ThreadPoolExecutor(CONNECTIONS // 2 if filesystem.async_impl else 1) as pool:
            for batch in partition_all(_MAX_QUEUED, zip(*paths, strict=True)):
                list(pool.map(call, batch))


class _Ranges(io.RawIOBase):
    """A file that makes one request for each read."""

    def __init__(self, url: Url) -> None:
        self._url, self._size = url, url.stat().st_size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        if stop <= self._position:
            return 0
        if self._position < _BUFFER_BYTES and len(buffer) <= _BUFFER_BYTES:
            content = self._url.head(min(_BUFFER_BYTES, self._size))[self._position : stop]
        else:
            content = self._url.read_bytes(self._position, stop)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


class UrlFile(io.BufferedReader):
    """Unlike fsspec's own files, it retries each request, and is pickled as its URL alone."""

    def __init__(self, url: Url) -> None:
        super().__init__(_Ranges(url), _BUFFER_BYTES)
        self.url = url

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self), (self.url,)
