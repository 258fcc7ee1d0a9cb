"""Reads boxes of a zarr array.

zarr's general pipeline copies each chunk twice and schedules it on an event loop, which takes over twice as
long as decoding it straight into place. So only unusual codecs go through it.
"""

import math
import os
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from typing import Any, BinaryIO

import numcodecs
import numpy as np
import zarr

from tnd.errors import InputError
from tnd.kernels.boxes import Box, Shape, split
from tnd.storage.arrays.chunks.absent import UNKNOWN
from tnd.storage.arrays.chunks.array import ChunkedArray, chunk_grid
from tnd.storage.arrays.chunks.decoding import Coding
from tnd.storage.arrays.chunks.fetching import ByteRange, fetch, is_local, submit
from tnd.storage.arrays.readable import contiguous_unit, native
from tnd.storage.files.locations import locate

#: Codecs of format 3 that numcodecs decodes without their settings, and those that are its own.
_STANDARD = {"zstd", "gzip", "blosc", "crc32c"}
_NUMCODECS = {f"numcodecs.{n}" for n in ("blosc", "bz2", "gzip", "lz4", "lzma", "shuffle", "zlib", "zstd")}
#: The offset of an absent chunk in the index of a shard.
_ABSENT = 2**64 - 1
#: Codecs make no chunk larger than this many times its values, plus these bytes.
_MAX_GROWTH, _MAX_HEADERS = 32, 2**16


def _numcodecs_of(array: zarr.Array) -> list[dict[str, Any]]:
    codecs: Any = (*array.filters, *array.compressors)
    return [codec.get_config() for codec in codecs]


def _coding(shape: Shape, dtype: np.dtype, codecs: Sequence[dict[str, Any]]) -> Coding | None:
    """The coding that codecs of format 3 describe, or None if only zarr can decode one of them."""
    order, steps = tuple(range(len(shape))), []
    for codec in codecs:
        name, settings = codec["name"], codec.get("configuration", {})
        if name == "transpose":
            order = tuple(order[mode] for mode in settings["order"])
        elif name == "bytes":
            dtype = dtype.newbyteorder(">" if settings.get("endian") == "big" else "<")
        elif name in _STANDARD:
            steps.append({"id": name})
        elif name in _NUMCODECS:
            steps.append({**settings, "id": name.removeprefix("numcodecs.")})
        else:
            return None
    return Coding(shape, dtype, order, steps)


class ZarrArray(ChunkedArray):
    """With `complete`, every chunk is known to have been written, so an absent one is an error."""

    def __init__(self, array: zarr.Array, path: str | None, complete: bool = False) -> None:
        self.array, self.store = array, array.store
        self.path = path
        if root := getattr(self.store, "root", None) or getattr(self.store, "url", None):
            # Its own folder, so that writing another variable to the group is no change of this one.
            self.paths = (str(locate(root) / array.path),)
        self.complete = complete
        self.shape, self.dtype = array.shape, native(array.dtype)
        try:
            self.chunks, shards = array.chunks, array.shards
        except NotImplementedError:
            raise InputError(f"{path} has chunks of several sizes; pass it as a dask array") from None
        self.units = (shards, self.chunks) if shards else (self.chunks,)
        if array.metadata.zarr_format == 2 and any(c["id"] == "pickle" for c in _numcodecs_of(array)):
            raise InputError(f"{path} holds pickled objects, which are never loaded")
        self._prefix = f"{array.path}/" if array.path else ""
        self._sharding: dict[str, Any] = {}
        self._index_coding: Any = None
        self.coding = self._find_coding() if self.ndim and self.dtype.kind in "biufc" else None
        if self.coding and not (self.coding.codecs or shards) and is_local(self.store):
            run = contiguous_unit(self.coding.stored_shape, self.dtype)
            self.units += (tuple(run[self.coding.order.index(mode)] for mode in range(self.ndim)),)

    def _find_coding(self) -> Coding | None:
        metadata: Any = self.array.metadata
        if metadata.zarr_format == 2:
            order = tuple(range(self.ndim))[:: -1 if metadata.order == "F" else 1]
            return Coding(self.chunks, self.array.dtype, order, _numcodecs_of(self.array))
        codecs = [codec.to_dict() for codec in metadata.codecs]
        if self.array.shards:
            self._sharding = codecs[0]["configuration"]
            codecs = self._sharding["codecs"]
            # A shard's index holds the offset and size of each chunk, and usually a checksum.
            shape = (*chunk_grid(self.units[0], self.chunks), 2)
            index = _coding(shape, np.dtype(np.uint64), self._sharding["index_codecs"])
            if index is None or index.codecs not in ([], [{"id": "crc32c"}]):
                return None
            self._index_coding = index
        return _coding(self.chunks, self.dtype, codecs)

    def storage(self) -> dict[str, Any]:
        is_known = self.complete or self.store.supports_listing
        absent = self.absent_chunks() if is_known else UNKNOWN
        return {"chunks": self.chunks, "shards": self.array.shards, "absent_chunks": absent}

    def absent_chunks(self) -> int:
        """Those that a listing shows to be absent."""
        if not self.store.supports_listing:
            return 0
        stored = self._local_keys() if is_local(self.store) else submit(self._listed_keys()).result()
        return sum(self._key(i) not in stored for i in np.ndindex(*chunk_grid(self.shape, self.units[0])))

    def _local_keys(self) -> set[str]:
        """zarr's own listing takes ten times as long, and misses the chunks behind a linked folder."""
        store: Any = self.store
        walk = os.walk(store.root / self._prefix, followlinks=True)
        folders = ((os.path.relpath(folder, store.root), names) for folder, _, names in walk)
        return {f"{folder}/{name}".removeprefix("./") for folder, names in folders for name in names}

    async def _listed_keys(self) -> set[str]:
        return {key async for key in self.store.list_prefix(self._prefix)}

    def _key(self, index: Shape) -> str:
        return self._prefix + self.array.metadata.encode_chunk_key(index)

    def read_by_library(self, box: Box) -> np.ndarray:
        if self._index_coding:
            # zarr takes a chunk past the end of its shard for absent, so read each shard's last wanted byte.
            corners = [[side.start for side in part] for part in split(box, self.chunks)]
            ranges = sorted(filter(None, self.ranges(np.floor_divide(corners, self.chunks).tolist())))
            ends = {key: ByteRange(key, start + (size or 0) - 1, 1) for key, start, size in ranges}
            deque(fetch(self.store, list(ends.values())), 0)
        return np.asarray(self.array[box])

    def fill_value(self, index: Shape) -> Any:
        if self.complete:
            raise EOFError(f"{self._key(index)} is missing")
        return 0 if self.array.fill_value is None else self.array.fill_value

    def ranges(self, indices: Sequence[Shape]) -> Sequence[ByteRange | None]:
        if not self._sharding:
            return [ByteRange(self._key(index)) for index in indices]
        outer, inner = np.divmod(indices, chunk_grid(self.units[0], self.chunks))
        shards, members = np.unique(outer, axis=0, return_inverse=True)
        keys = [self._key(tuple(shard)) for shard in shards.tolist()]
        ranges: list[ByteRange | None] = [None] * len(indices)
        with closing(fetch(self.store, list(map(self._range_of_index, keys)))) as streams:
            for shard, (key, stream) in enumerate(zip(keys, streams, strict=True)):
                numbers = np.flatnonzero(members.ravel() == shard)
                entries = [] if stream is None else self._index(stream)[tuple(inner[numbers].T)].tolist()
                for number, (start, size) in zip(numbers, entries, strict=False):
                    ranges[number] = None if start == _ABSENT else ByteRange(key, start, size)
        return ranges

    def _range_of_index(self, key: str) -> ByteRange:
        coding = self._index_coding
        size = math.prod(coding.shape) * 8 + 4 * len(coding.codecs)
        location = self._sharding["index_location"]
        return ByteRange(key, 0 if getattr(location, "value", location) == "start" else -size, size)

    def _index(self, stream: BinaryIO) -> np.ndarray:
        coding = self._index_coding
        content = numcodecs.CRC32C().decode(stream.read()) if coding.codecs else stream.read()
        index = np.frombuffer(content, coding.dtype).reshape(coding.stored_shape)
        index = index.transpose(np.argsort(coding.order))
        if not coding.codecs:  # without a checksum, any bytes at the end of a shard pass for its index
            sizes = index[(index != _ABSENT).any(axis=-1)][:, 1]
            most = _MAX_GROWTH * math.prod(self.chunks) * self.dtype.itemsize + _MAX_HEADERS
            if not np.all((sizes > 0) & (sizes <= most)):
                raise ValueError("the index of its shard makes no sense")
        return index
