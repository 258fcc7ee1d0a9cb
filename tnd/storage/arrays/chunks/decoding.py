"""From the stored bytes of one chunk to its values."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, BinaryIO

import numcodecs
import numpy as np
import zstandard

from tnd.kernels.boxes import Box, Shape, extent, slab, split, within
from tnd.storage.arrays.readable import copy_into

# Small enough to stay in the cache between decoding and copying.
_PIECE_BYTES = 2**20
_BLOSC_HEADER = 16


@dataclass(frozen=True)
class Coding:
    """How each chunk of an array is stored."""

    shape: Shape
    dtype: np.dtype
    #: The modes from the slowest in storage to the fastest.
    order: tuple[int, ...]
    #: Configurations of numcodecs' codecs, in the order in which they were applied.
    codecs: Sequence[dict[str, Any]] = ()

    @cached_property
    def stored_shape(self) -> Shape:
        return tuple(self.shape[mode] for mode in self.order)

    @cached_property
    def is_c_order(self) -> bool:
        return self.order == tuple(range(len(self.order)))

    @property
    def is_streamed(self) -> bool:
        """Whether a chunk is decoded piece by piece, and never held whole."""
        return self.is_c_order and [codec["id"] for codec in self.codecs] == ["zstd"]


@dataclass(frozen=True)
class _ReusedBuffer:
    """A file that is read into one buffer. On dask's workers, each new megabyte costs 256 page faults."""

    file: Any
    buffer: np.ndarray

    def read(self, size: int) -> memoryview:
        return self.buffer.data[: self.file.readinto(self.buffer[:size])]


class Decoder:
    """Decodes chunk after chunk on one thread, with the same buffers."""

    def __init__(self, coding: Coding) -> None:
        self._coding, self._shape = coding, coding.stored_shape
        self._nbytes = math.prod(self._shape) * coding.dtype.itemsize
        names = [codec["id"] for codec in coding.codecs]
        # Unlike numcodecs, zstandard decodes a stream, and keeps its tables from chunk to chunk.
        self._zstd = zstandard.ZstdDecompressor() if names == ["zstd"] else None
        self._packed = np.empty(_PIECE_BYTES if self._zstd else 0, np.uint8)
        self._codecs = [] if self._zstd else [numcodecs.get_codec(dict(c)) for c in reversed(coding.codecs)]
        # A piece of a transposed chunk is thin where the result is contiguous, which is slow to copy.
        in_pieces = coding.is_c_order or not names
        self._piece = slab(self._shape, _PIECE_BYTES // coding.dtype.itemsize) if in_pieces else self._shape
        self._scratch = np.empty(0 if self._codecs else math.prod(self._piece), coding.dtype)

    def decode(self, stored: BinaryIO, part: Box, out: np.ndarray) -> None:
        """Copy `part` of the chunk to `out`."""
        if not self._coding.is_c_order:
            part, out = tuple(part[mode] for mode in self._coding.order), out.transpose(self._coding.order)
        if self._codecs:
            copy_into(out, self._whole(stored.read())[part])
        elif self._zstd is None:
            self._require_size(stored.seek(0, io.SEEK_END))
            self._from_stream(stored, part, out)
        else:
            packed: Any = _ReusedBuffer(stored, self._packed)
            stream = self._zstd.stream_reader(packed, _PIECE_BYTES, read_across_frames=True, closefd=False)
            self._from_stream(stream, part, out)
            # Only at the end does zstd verify its checksum.
            self._require_size(stream.seek(self._nbytes) + len(stream.read(1)))

    def _require_size(self, nbytes: int) -> None:
        if nbytes != self._nbytes:
            raise ValueError(f"it holds too {'few' if nbytes < self._nbytes else 'many'} values")

    def _whole(self, content: Any) -> np.ndarray:
        for codec in self._codecs:
            if isinstance(
                codec, numcodecs.Blosc
            ):  # it trusts its header's length, and would read past the end
                packed = memoryview(content)
                if packed.nbytes < max(_BLOSC_HEADER, int.from_bytes(packed[12:16], "little")):
                    raise ValueError("it is cut short")
            content = codec.decode(content)
        values = np.frombuffer(content, np.uint8)
        self._require_size(values.size)
        return values.view(self._coding.dtype).reshape(self._shape)

    def _from_stream(self, stream: Any, part: Box, out: np.ndarray) -> None:
        if out.shape == self._shape and out.dtype == self._coding.dtype and out.flags.c_contiguous:
            self._fill(stream, 0, out)
        elif self._piece == self._shape:
            copy_into(out, self._fill(stream, 0, self._scratch.reshape(self._shape))[part])
        else:
            for overlap in split(part, self._piece):
                piece = self._piece_around(overlap)
                start = int(np.ravel_multi_index([side.start for side in piece], self._shape))
                values = self._scratch[: math.prod(extent(piece))].reshape(extent(piece))
                self._fill(stream, start, values)
                copy_into(out[within(overlap, part)], values[within(overlap, piece)])

    def _fill(self, stream: Any, start: int, values: np.ndarray) -> np.ndarray:
        stream.seek(start * values.itemsize)
        if stream.readinto(values.reshape(-1).view(np.uint8)) != values.nbytes:
            raise ValueError("it holds too few values")
        return values

    def _piece_around(self, box: Box) -> Box:
        starts = (side.start - side.start % size for side, size in zip(box, self._piece, strict=True))
        sides = zip(starts, self._piece, self._shape, strict=True)
        return tuple(slice(start, min(start + size, end)) for start, size, end in sides)
