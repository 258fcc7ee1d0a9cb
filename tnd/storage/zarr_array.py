"""Reads boxes of a zarr array.

zarr's general pipeline copies each chunk twice and schedules it on an event loop. The usual layout, at most
one compressor and no filter, is decoded here straight into place, which takes under half the time.
"""

import asyncio
import io
import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, BinaryIO

import numcodecs
import numpy as np
import zarr
import zstandard
from toolz import partition_all
from zarr.codecs import BloscCodec, BytesCodec, ZstdCodec
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import LocalStore

from tnd.errors import InputError
from tnd.kernels.boxes import Box, Shape, extent, slab, split, whole, within
from tnd.storage.readable import Readable, contiguous_unit

_CONCURRENT_REQUESTS = 32
# Small enough to stay in the cache between decoding and copying.
_PIECE_BYTES = 2**20


def _unpacked(stored: BinaryIO) -> Any:
    return stored


def _from_zstd(stored: BinaryIO) -> Any:
    return zstandard.ZstdDecompressor().stream_reader(stored, _PIECE_BYTES, read_across_frames=True)


def _from_blosc(stored: BinaryIO) -> Any:
    packed = stored.read()
    if len(packed) < 16 or int.from_bytes(packed[12:16], "little") > len(packed):
        raise ValueError("it is cut short")  # Blosc itself would read past the end
    return io.BytesIO(numcodecs.Blosc().decode(packed))


_DECODERS: dict[type, Callable[[BinaryIO], Any]] = {
    type(None): _unpacked,
    ZstdCodec: _from_zstd,
    numcodecs.Zstd: _from_zstd,
    BloscCodec: _from_blosc,
    numcodecs.Blosc: _from_blosc,
}


def _decoder(array: zarr.Array) -> Callable[[BinaryIO], Any] | None:
    """From a stored chunk to a stream of its values; None where the layout needs zarr's own pipeline."""
    metadata: Any = array.metadata
    if metadata.zarr_format == 2:
        plain = not metadata.filters and metadata.order == "C" and array.dtype.isnative
        return _DECODERS.get(type(metadata.compressor)) if plain else None
    first, *rest = metadata.codecs
    plain = isinstance(first, BytesCodec) and first.to_dict().get("configuration") != {"endian": "big"}
    if plain and np.little_endian and len(rest) <= 1:
        return _DECODERS.get(type(rest[0] if rest else None))
    return None


class ZarrArray(Readable):
    """With `complete`, every chunk is known to have been written, so an absent one is an error."""

    def __init__(self, array: zarr.Array, path: str | None, complete: bool = False) -> None:
        self.array, self.path, self.complete = array, path, complete
        self.shape = array.shape
        self.dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        self.chunks, self._decoder = array.chunks, _decoder(array)
        self.units = (array.shards, self.chunks) if array.shards else (self.chunks,)
        self._is_local = type(array.store) is LocalStore
        if self._is_local and self._decoder is _unpacked:
            self.units += (contiguous_unit(self.chunks, self.dtype),)

    def storage(self) -> dict[str, Any]:
        return {"chunks": self.chunks, "shards": self.array.shards, "absent_chunks": self.absent_chunks()}

    def absent_chunks(self) -> int:
        if not self.array.store.supports_listing:
            return 0
        grid = [math.ceil(size / step) for size, step in zip(self.shape, self.units[0], strict=True)]
        stored = set(sync(self._stored_keys()))
        return sum(self._key(index) not in stored for index in np.ndindex(*grid))

    async def _stored_keys(self) -> list[str]:
        return [key async for key in self.array.store.list_prefix(self._prefix)]

    @cached_property
    def _prefix(self) -> str:
        return f"{self.array.path}/" if self.array.path else ""

    def _key(self, index: Shape) -> str:
        return self._prefix + self.array.metadata.encode_chunk_key(index)

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(extent(box), self.dtype)
        self.read_into(box, out)
        return out

    def read_into(self, box: Box, out: np.ndarray) -> None:
        try:
            if self._decoder is None:
                out[...] = self.array[box]
                return
            for part, index, stored in self._fetch(box):
                if stored is not None:
                    corner = tuple(slice(i * size, None) for i, size in zip(index, self.chunks, strict=True))
                    with stored:
                        self._decode(self._decoder(stored), within(part, corner), out[within(part, box)])
                elif self.complete:
                    raise EOFError(f"{self._key(index)} is missing")
                else:
                    out[within(part, box)] = self.array.fill_value or 0
        except (RuntimeError, ValueError, EOFError, zstandard.ZstdError) as error:
            where = ", ".join(f"{side.start}:{side.stop}" for side in box)
            raise InputError(
                f"{self.path or self.array.store} has a damaged chunk in [{where}]: {error}"
            ) from error

    def _fetch(self, box: Box) -> Iterator[tuple[Box, Shape, BinaryIO | None]]:
        """Each chunk's part of the box, its index and its stored bytes, requested a batch at a time."""
        at_once = max(1, min(_CONCURRENT_REQUESTS, math.prod(extent(box)) // math.prod(self.chunks)))
        for parts in partition_all(at_once, split(box, self.chunks)):
            indices = [tuple(s.start // size for s, size in zip(p, self.chunks, strict=True)) for p in parts]
            keys = [self._key(index) for index in indices]
            stored = map(self._open_file, keys) if self._is_local else sync(self._request(keys))
            yield from zip(parts, indices, stored, strict=True)

    def _open_file(self, key: str) -> BinaryIO | None:
        try:
            return open(f"{self.array.store.root}/{key}", "rb")  # type: ignore[attr-defined]  # noqa: PTH123
        except FileNotFoundError:
            return None

    async def _request(self, keys: list[str]) -> list[BinaryIO | None]:
        prototype = default_buffer_prototype()
        found = await asyncio.gather(*(self.array.store.get(key, prototype) for key in keys))
        return [None if buffer is None else io.BytesIO(buffer.as_numpy_array()) for buffer in found]

    @cached_property
    def _piece(self) -> Shape:
        return slab(self.chunks, _PIECE_BYTES // self.dtype.itemsize)

    def _decode(self, stream: Any, part: Box, out: np.ndarray) -> None:
        """Copy `part` of a chunk from the stream of its values, one contiguous piece at a time."""
        scratch = np.empty(math.prod(self._piece), self.dtype)
        if extent(part) == self.chunks and out.flags.c_contiguous:
            pieces = [(whole(self.chunks), out)]
        else:
            pieces = [(overlap, out[within(overlap, part)]) for overlap in split(part, self._piece)]
        for overlap, target in pieces:
            direct = target is out
            piece = overlap if direct else self._piece_around(overlap)
            values = out if direct else scratch[: math.prod(extent(piece))].reshape(extent(piece))
            stream.seek(
                int(np.ravel_multi_index([side.start for side in piece], self.chunks)) * values.itemsize
            )
            if stream.readinto(values.reshape(-1).view(np.uint8)) != values.nbytes:
                raise EOFError("it holds too few values")
            if not direct:
                target[...] = values[within(overlap, piece)]
        # Reading on to the end also makes zstd verify its checksum.
        if all(side.stop == size for side, size in zip(piece, self.chunks, strict=True)) and stream.read(1):
            raise ValueError("it holds too many values")

    def _piece_around(self, box: Box) -> Box:
        starts = (side.start - side.start % size for side, size in zip(box, self._piece, strict=True))
        sides = zip(starts, self._piece, self.chunks, strict=True)
        return tuple(slice(start, min(start + size, end)) for start, size, end in sides)
