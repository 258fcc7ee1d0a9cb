"""Lets zarr read and write at a URL."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, Self

from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from zarr.abc.store import Store
from zarr.storage import FsspecStore, WrapperStore

from tnd.storage.files.retries import Backoff
from tnd.storage.files.urls import CONNECTIONS, Url


def zarr_store(location: Path | Url | Store) -> Path | Store:
    return UrlStore.at(location) if isinstance(location, Url) else location


def _tuning(filesystem: Any) -> dict[str, Any]:
    """Left alone, s3fs asks for each chunk's size before it gets it, and opens only ten connections."""
    if "s3" not in filesystem.protocol:
        return {}
    return {
        "max_concurrency": 1,
        "config_kwargs": {"max_pool_connections": CONNECTIONS, **filesystem.config_kwargs},
    }


class UrlStore(WrapperStore[FsspecStore]):
    """It retries through passing errors, and is pickled as its URL: each worker finds its own credentials."""

    def __init__(self, store: FsspecStore, url: Url) -> None:
        super().__init__(store)
        self.url = url

    @classmethod
    def at(cls, url: Url, read_only: bool = False) -> Self:
        filesystem, path = url.filesystem()
        if filesystem.async_impl:
            filesystem = url.filesystem(asynchronous=True, **_tuning(filesystem))[0]
        else:
            filesystem = AsyncFileSystemWrapper(filesystem, asynchronous=True)
        return cls(FsspecStore(filesystem, read_only, path), url)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).at, (self.url, self.read_only)

    def __str__(self) -> str:
        return str(self.url)

    __repr__ = __str__

    def with_read_only(self, read_only: bool = False) -> Self:
        return self.at(self.url, read_only)

    @property
    def supports_listing(self) -> bool:
        return self.url.is_listable

    async def _retried(self, request: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        backoff = Backoff(self.url)
        while True:
            try:
                return await request(*arguments)
            except Exception as error:
                await asyncio.sleep(backoff.after(error))

    async def _listed(self, listing: Callable[[str], AsyncIterator[str]], prefix: str) -> AsyncIterator[str]:
        async def whole() -> list[str]:
            return [key async for key in listing(prefix)]

        for key in await self._retried(whole):
            yield key

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return await self._retried(self._store.get, key, prototype, byte_range)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> Any:
        return await self._retried(self._store.get_partial_values, prototype, [*key_ranges])

    async def exists(self, key: str) -> bool:
        return await self._retried(self._store.exists, key)

    async def is_empty(self, prefix: str) -> bool:
        return await self._retried(self._store.is_empty, prefix)

    async def set(self, key: str, value: Any) -> None:
        if isinstance(self._store.fs, AsyncFileSystemWrapper):
            (self.url / key).parent.mkdir()
        await self._retried(self._store.set, key, value)

    async def set_if_not_exists(self, key: str, value: Any) -> None:
        if not await self.exists(key):
            await self.set(key, value)

    async def delete(self, key: str) -> None:
        await self._retried(self._store.delete, key)

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self._listed(self._store.list_dir, prefix)

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self._listed(self._store.list_prefix, prefix)
