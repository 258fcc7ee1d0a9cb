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
from tnd.redaction import without_secrets
from tnd.storage.files.retries import ANSWERS, MISUSES, ForbiddenError, StorageError, retried

#: How many requests to one server can be under way at a time.
CONNECTIONS = 64
#: Each waiting request takes memory, and a store can have millions of files.
_MAX_QUEUED = 1024
#: The least that a file asks for at once. Most headers fit in it.
_BUFFER_BYTES = 256 * 2**10
_VERSION_FIELDS = (
    *("ETag", "etag", "md5Hash", "generation", "mtime"),
    *("LastModified", "Last-Modified", "modify", "created"),
)
_ZARR_MARKS = ("zarr.json", ".zgroup", ".zarray")
#: Opening a store looks for each of these, and most are absent. So where nothing can be listed, a 403 means
#: that. For any other file it is an error, since a forbidden chunk would read as fill values.
ZARR_METADATA = (*_ZARR_MARKS, ".zattrs", ".zmetadata")

#: The buckets that a file system has been allowed to list.
_listable: set[tuple[Any, str]] = set()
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
        protocol, _, rest = text.partition("://")
        if without_secrets(text) != text:
            raise InputError(
                f"a URL ({protocol}://) cannot hold a password, a token or a query, since URLs are logged "
                "and saved; put credentials in the environment or in fsspec's configuration"
            )
        url = cls(f"{protocol}://{'/' if rest.startswith('/') else ''}".lower()) / rest
        if url._is_s3 and not rest.partition("/")[0]:  # its name may have colons, as an access point's has
            raise InputError(f"{text} names no valid bucket")
        if url._is_web:
            try:
                parts = urlsplit(text)
                server, _ = parts.hostname, parts.port
            except ValueError:
                server = None
            if not server:
                raise InputError(f"{text} names no valid server")
        return url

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
    def _is_web(self) -> bool:
        return self.text.startswith(("http://", "https://"))

    @property
    def _is_s3(self) -> bool:
        return self.text.startswith(("s3://", "s3a://"))

    @property
    def is_listable(self) -> bool:
        """A web server is not, and S3 is where its policy allows that."""
        if not self._is_s3:
            return not self._is_web
        filesystem, path = self.filesystem()
        bucket, key, _ = filesystem.split_path(path)
        if (filesystem, bucket) in _listable or self._may_list(bucket, ""):
            _listable.add((filesystem, bucket))
            return True
        return bool(key) and self._may_list(bucket, f"{key}/")

    def _may_list(self, bucket: str, prefix: str) -> bool:
        def ask() -> bool:
            query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", "MaxKeys": 1}
            try:
                self.request(lambda fs, _: fs.call_s3("list_objects_v2", **query, **fs.req_kw))
            except ForbiddenError:
                return False
            except FileNotFoundError:
                pass
            return True

        return self._cached((bucket, prefix), ask)

    def filesystem(self, **options: Any) -> tuple[Any, str]:
        import fsspec

        def connect() -> tuple[Any, str]:
            try:
                return fsspec.url_to_fs(self.text, use_listings_cache=False, **options)
            except (*MISUSES, *ANSWERS) as error:
                lacks_s3 = self._is_s3 and isinstance(error, ImportError)
                advice = f"; {install_command('s3')}" if lacks_s3 else ""
                raise InputError(f"cannot use {self}: {error}{advice}") from None

        # Some file systems log in at once. These two ask nothing yet, so nothing has answered.
        return connect() if self._is_web or self._is_s3 else retried(self, connect)

    def request(self, action: Callable[[Any, str], Any]) -> Any:
        """The result of `action(filesystem, path)`, which must be safe to repeat."""
        filesystem, path = self.filesystem()
        return retried(self, lambda: action(filesystem, path))

    def _cached(self, slot: object, ask: Callable[[], Any]) -> Any:
        if (lookups := _lookups.get()) is None:
            return ask()
        if lookups.get(slot, (None,))[0] != self:
            lookups[slot] = self, ask()
        return lookups[slot][1]

    def _info(self) -> dict[str, Any]:
        def ask(fs: Any, path: str) -> dict[str, Any]:
            try:
                return fs.info(path)
            except FileNotFoundError as error:
                # fsspec takes any failure of a web server for an absent file.
                cause = error.__cause__ if self._is_web else None
                failure = error if cause is None or getattr(cause, "status", None) == 404 else cause
            raise failure

        return self._cached(self, lambda: self.request(ask))

    def head(self, size: int) -> bytes:
        """The first bytes. Only those of the latest file are cached."""
        return self._cached("head", lambda: self.read_bytes(0, size))

    def _type(self) -> str | None:
        is_metadata = self.name in ZARR_METADATA
        # Without listings, the only folder that can be known is a zarr store.
        may_be_store = self.suffix in ("", ".zarr") and not is_metadata and not self.is_listable
        if may_be_store and any((self / name).is_file() for name in _ZARR_MARKS):
            return "directory"
        try:
            return self._info()["type"]
        except FileNotFoundError:
            return None
        except ForbiddenError:
            if is_metadata and not self.parent.is_listable:
                return None
            raise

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
        found, path = self.request(lambda fs, path: (_find(fs, path), path))
        # A console marks a folder with an empty object whose name ends in a slash.
        return {name[len(path) + 1 :]: FileStatus.of(info) for name, info in found.items() if name[-1] != "/"}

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
            retried(arguments[-1], lambda: getattr(filesystem, method)(*arguments))

        with ThreadPoolExecutor(CONNECTIONS // 2 if filesystem.async_impl else 1) as pool:
            for batch in partition_all(_MAX_QUEUED, zip(*paths, strict=True)):
                list(pool.map(call, batch))


def _find(fs: Any, path: str) -> dict[str, dict[str, Any]]:
    """Each file at or under a path. fsspec's general search would pass over a folder that it cannot list."""
    from fsspec import AbstractFileSystem

    if fs.async_impl or type(fs).find is not AbstractFileSystem.find:
        return fs.find(path, detail=True)
    try:
        pending = [fs.info(path) | {"name": path}]
    except FileNotFoundError:
        return {}
    found = {}
    while pending:
        name = (info := pending.pop())["name"].rstrip("/")
        if info["type"] == "directory":
            pending += [entry for entry in fs.ls(name, detail=True) if entry["name"].rstrip("/") != name]
        else:
            found[name] = info
    return found


class _Ranges(io.RawIOBase):
    """A file that makes one request for each read."""

    def __init__(self, url: Url) -> None:
        self._url, self._size = url, url._info()["size"]
        if self._size is None:
            raise InputError(f"the server of {url} does not tell its size; download it first")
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
