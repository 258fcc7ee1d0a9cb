"""Lets zarr read and write at a URL."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from zarr.abc.store import Store
from zarr.storage import FsspecStore

from tnd.errors import InputError
from tnd.storage.files.retries import Backoff, ForbiddenError
from tnd.storage.files.urls import CONNECTIONS, ZARR_METADATA, Url


def zarr_store(location: Path | Url | Store, complete: bool = False) -> Path | Store:
    return UrlStore(location, complete=complete) if isinstance(location, Url) else location


class UrlStore(FsspecStore):
    """It retries through transient errors, and is pickled as its URL: each worker finds its credentials.

    With `complete`, every chunk is known to have been written, so an absent one is an error.
    """

    def __init__(self, url: Url, read_only: bool = False, complete: bool = False) -> None:
        filesystem, path = url.filesystem()
        if "s3" in filesystem.protocol:
            # Left alone, s3fs asks for each chunk's size first, and opens only ten connections.
            pool = {"max_pool_connections": CONNECTIONS, **filesystem.config_kwargs}
            filesystem, _ = url.filesystem(asynchronous=True, max_concurrency=1, config_kwargs=pool)
        elif filesystem.async_impl:
            filesystem, _ = url.filesystem(asynchronous=True)
        else:
            filesystem = AsyncFileSystemWrapper(filesystem, asynchronous=True)
        super().__init__(filesystem, read_only, path)
        self.url, self.complete = url, complete

    @cached_property
    def supports_listing(self) -> bool:  # type: ignore[override]
        return self.url.is_listable

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.read_only, self.complete)

    def __repr__(self) -> str:
        return str(self.url)

    def with_read_only(self, read_only: bool = False) -> Self:
        return type(self)(self.url, read_only, self.complete)

    async def _retried(self, request: Callable[..., Awaitable[Any]], key: str, *arguments: Any) -> Any:
        backoff = Backoff(f"{self.url}/{key}".rstrip("/"))
        while True:
            try:
                result = await request(key, *arguments)
            except Exception as error:
                failure = error
            else:
                backoff.answered()
                return result
            await asyncio.sleep(backoff.after(failure))

    async def _listed(self, listing: Callable[[str], AsyncIterator[str]], prefix: str) -> AsyncIterator[str]:
        async def whole(prefix: str) -> list[str]:
            return [key async for key in listing(prefix)]

        for key in await self._retried(whole, prefix):
            if key and not key.endswith("/"):  # a console's mark of a folder
                yield key

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        is_metadata = key.rpartition("/")[2] in ZARR_METADATA
        try:
            found = await self._retried(super().get, key, prototype, byte_range)
        except ForbiddenError:
            if is_metadata and not self.supports_listing:
                return None
            raise
        if found is None and self.complete and not is_metadata:
            raise InputError(f"{self.url} is damaged: {key} is missing")
        return found

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> Any:
        return await asyncio.gather(*(self.get(key, prototype, span) for key, span in key_ranges))

    async def exists(self, key: str) -> bool:
        return await self._retried(super().exists, key)

    async def set(self, key: str, value: Any, byte_range: Any = None) -> None:
        if isinstance(self.fs, AsyncFileSystemWrapper):
            (self.url / key).parent.mkdir()
        await self._retried(super().set, key, value, byte_range)

    async def delete(self, key: str) -> None:
        await self._retried(super().delete, key)

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self._listed(super().list_dir, prefix)

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self._listed(super().list_prefix, prefix)
