"""An array whose chunks lie in the files of a store."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import closing
from itertools import product
from typing import Any

import numpy as np
from zarr.abc.store import Store

from tnd.errors import InputError, TndError
from tnd.kernels.boxes import Box, Shape
from tnd.redaction import redacted
from tnd.storage.arrays.chunks.decoding import Coding, Decoder
from tnd.storage.arrays.chunks.fetching import ByteRange, fetch, is_local
from tnd.storage.arrays.readable import FillingReadable


class ChunkedArray(FillingReadable):
    """Fetches and decodes chunks. A subclass says where they are, and what an absent one holds."""

    store: Store
    #: None where only the format's own library can decode the chunks.
    coding: Coding | None

    @abstractmethod
    def ranges(self, indices: Sequence[Shape]) -> Sequence[ByteRange | None] | None:
        """Where each of these chunks is, unless it is known to be absent. None leaves them to the library."""

    @abstractmethod
    def fill_value(self, index: Shape) -> Any:
        """What this absent chunk holds."""

    @abstractmethod
    def read_by_library(self, box: Box) -> np.ndarray: ...

    @property
    def decoded_bytes(self) -> int:
        is_streamed = self.coding and self.coding.is_streamed and is_local(self.store)
        return 0 if is_streamed and self.units[0] == self.units[-1] else super().decoded_bytes

    def read_into(self, box: Box, out: np.ndarray) -> None:
        try:
            if self.coding is None or not self._decode(self.coding, box, out):
                out[...] = self.read_by_library(box)
        except (TndError, MemoryError):
            raise
        except Exception as error:  # each codec has its own
            where = ", ".join(f"{side.start}:{side.stop}" for side in box)
            fault = "an unreadable" if isinstance(error, OSError) and error.errno else "a damaged"
            problem = redacted(f"{self.path or self.store} has {fault} chunk in [{where}]: {error}")
            # The error of a user's own store may show a signed URL.
            raise InputError(problem) from (error if is_local(self.store) else None)

    def _decode(self, coding: Coding, box: Box, out: np.ndarray) -> bool:
        # For each chunk: its index, its wanted part, and where that goes.
        overlaps = zip(*map(_overlaps, box, coding.shape), strict=True)
        indices, parts, targets = (list(product(*sides)) for sides in overlaps)
        if (ranges := self.ranges(indices)) is None:
            return False
        decoder = Decoder(coding)
        stored = sorted((span, number) for number, span in enumerate(ranges) if span is not None)
        absent = [number for number, span in enumerate(ranges) if span is None]
        at_once = max(1, out.size // math.prod(coding.shape))  # so they take no more memory than the box
        with closing(fetch(self.store, [span for span, _ in stored], at_once)) as streams:
            for (_, number), stream in zip(stored, streams, strict=True):
                if stream is None:
                    absent.append(number)
                else:
                    decoder.decode(stream, parts[number], out[targets[number]])
        for number in absent:
            out[targets[number]] = self.fill_value(indices[number])
        return True


def _overlaps(side: slice, size: int) -> tuple[range, list[slice], list[slice]]:
    """The chunks that a side of a box meets, and each overlap as counted in the chunk and in the box."""
    numbers = range(side.start // size, math.ceil(side.stop / size))
    ends = [(max(side.start, n * size), min(side.stop, (n + 1) * size)) for n in numbers]
    in_chunk = [slice(low % size, low % size + high - low) for low, high in ends]
    in_box = [slice(low - side.start, high - side.start) for low, high in ends]
    return numbers, in_chunk, in_box


def chunk_grid(shape: Shape, chunk: Shape) -> Shape:
    return tuple(math.ceil(size / step) for size, step in zip(shape, chunk, strict=True))
