"""Reads boxes of a zarr array.

zarr's general pipeline copies each chunk twice and schedules it on an event loop. The usual layout, one
compressor and no filter, is decoded here straight into place, which takes under half the time.
"""

import asyncio
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numcodecs
import numpy as np
import zarr
from toolz import partition_all
from zarr.codecs import BloscCodec, BytesCodec, ZstdCodec
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from tnd.errors import InputError
from tnd.kernels.boxes import Box, extent, split, within
from tnd.storage.readable import Readable

_CONCURRENT_REQUESTS = 32
_DECOMPRESSORS = {ZstdCodec: numcodecs.Zstd, BloscCodec: numcodecs.Blosc}
_UNWRITTEN = np.frombuffer(bytes.fromhex("9d3c71e5a8f2460bd7194ec3b65f028a"), np.uint8)


class ZarrArray(Readable):
    """With `complete`, every chunk is known to have been written, so an absent one is an error."""

    def __init__(self, array: zarr.Array, path: str | None, complete: bool = False) -> None:
        self.array, self.path, self.complete = array, path, complete
        self.shape, self.dtype = array.shape, array.dtype.newbyteorder("=")
        self.units = (array.shards, array.chunks) if array.shards else (array.chunks,)

    @cached_property
    def _decompressors(self) -> list[Any] | None:
        """No codec or one, or None where the layout needs zarr's own pipeline."""
        metadata: Any = self.array.metadata
        if metadata.zarr_format == 2:
            codecs = [metadata.compressor] if metadata.compressor else []
            plain = not metadata.filters and metadata.order == "C" and self.array.dtype.isnative
            return codecs if plain and all(type(c) in _DECOMPRESSORS.values() for c in codecs) else None
        first, *rest = metadata.codecs
        plain = isinstance(first, BytesCodec) and first.to_dict().get("configuration") != {"endian": "big"}
        if plain and np.little_endian and len(rest) <= 1 and all(type(c) in _DECOMPRESSORS for c in rest):
            return [_DECOMPRESSORS[type(codec)]() for codec in rest]
        return None

    def absent_chunks(self) -> int:
        if not self.array.store.supports_listing:
            return 0
        grid = [math.ceil(size / step) for size, step in zip(self.shape, self.units[0], strict=True)]
        stored = set(sync(self._stored_keys()))
        return sum(self._location(index).path not in stored for index in np.ndindex(*grid))

    async def _stored_keys(self) -> list[str]:
        prefix = f"{self.array.path}/" if self.array.path else ""
        return [key async for key in self.array.store.list_prefix(prefix)]

    def _location(self, index: tuple[int, ...]) -> Any:
        return self.array.store_path / self.array.metadata.encode_chunk_key(index)

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(extent(box), self.dtype)
        self.read_into(box, out)
        return out

    def read_into(self, box: Box, out: np.ndarray) -> None:
        try:
            if self._decompressors is None:
                out[...] = self.array[box]
            else:
                self._decode_chunks(box, out)
        except InputError:
            raise
        except (RuntimeError, ValueError, EOFError) as error:
            where = ", ".join(f"{side.start}:{side.stop}" for side in box)
            raise InputError(f"{self.array.store_path} has a damaged chunk in [{where}]: {error}") from error

    def _decode_chunks(self, box: Box, out: np.ndarray) -> None:
        chunks = self.array.chunks
        scratch = np.empty(chunks, self.dtype)
        for part, index, stored in self._fetch(box):
            target = out[within(part, box)]
            if stored is None:
                if self.complete:
                    raise InputError(f"chunk {self._location(index)} is missing: the store is damaged")
                target[...] = self.array.fill_value or 0
            elif target.shape == chunks and target.flags.c_contiguous and target.dtype == self.dtype:
                self._decode(stored.as_numpy_array(), target)
            else:
                self._decode(stored.as_numpy_array(), scratch)
                corner = tuple(slice(i * size, None) for i, size in zip(index, chunks, strict=True))
                target[...] = scratch[within(part, corner)]

    def _fetch(self, box: Box) -> Iterator[tuple[Box, tuple[int, ...], Any]]:
        """Each chunk's part of the box, its index and its stored bytes, requested a batch at a time."""
        chunks, prototype = self.array.chunks, default_buffer_prototype()
        at_once = max(1, min(_CONCURRENT_REQUESTS, math.prod(extent(box)) // math.prod(chunks)))

        async def get(indices: list[tuple[int, ...]]) -> list[Any]:
            return await asyncio.gather(*(self._location(index).get(prototype) for index in indices))

        for parts in partition_all(at_once, split(box, chunks)):
            indices = [tuple(side.start // size for side, size in zip(p, chunks, strict=True)) for p in parts]
            yield from zip(parts, indices, sync(get(indices)), strict=True)

    def _decode(self, stored: np.ndarray, chunk: np.ndarray) -> None:
        raw = chunk.reshape(-1).view(np.uint8)
        if not self._decompressors:
            raw[:] = stored.view(np.uint8).reshape(raw.shape)
            return
        # The codecs accept a buffer that is too large, so check that they filled it to the end.
        tail = raw[-len(_UNWRITTEN) :] if raw.size >= len(_UNWRITTEN) else None
        if tail is None:
            raw[:] = np.frombuffer(self._decompressors[0].decode(stored), np.uint8).reshape(raw.shape)
            return
        tail[:] = _UNWRITTEN
        self._decompressors[0].decode(stored, out=raw)
        if np.array_equal(tail, _UNWRITTEN):
            raise ValueError("it holds too few values")
