"""Arrays that read one box at a time, and the dask arrays in front of them."""

import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode

from tnd.kernels.boxes import Box, Shape, extent, grow, slab, split, whole
from tnd.storage.files.changes import InputStamp

#: A block is large enough to outweigh the cost of a task, and a run that of a seek.
BLOCK_BYTES = 32 * 2**20
RUN_BYTES = 256 * 2**10
#: A square of this many values a side stays in the cache while it is transposed.
_TILE_SIDE = 128


class Provenance(NamedTuple):
    """The options and the files that a tensor was opened from."""

    options: dict[str, Any]
    files: tuple[str, ...]


class Readable(ABC):
    """An array that reads one box at a time. A task reads its own blocks from it, with no graph of chunks."""

    shape: Shape
    dtype: np.dtype
    #: The boxes that can be read without decoding anything twice, from best to smallest.
    units: tuple[Shape, ...]
    #: Where the data lives, so that no output replaces it.
    path: str | None = None
    #: Set where the values depend on nothing but files, so that an ingest of them can resume.
    provenance: Provenance | None = None

    @cached_property
    def paths(self) -> tuple[str, ...]:
        """All files and stores that are read. An array that reads several assigns this."""
        return (self.path,) if self.path else ()

    @cached_property
    def stamps(self) -> tuple[InputStamp, ...]:
        """The state of `paths`. An opener assigns this, so that it is as old as what was read so far."""
        return (InputStamp(self.paths),) if self.paths else ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def decoded_bytes(self) -> int:
        """The size of what a read decodes at once, however few of its cells are wanted."""
        return math.prod(self.units[-1]) * self.dtype.itemsize

    @abstractmethod
    def read(self, box: Box) -> np.ndarray: ...

    def read_into(self, box: Box, out: np.ndarray) -> None:
        out[...] = self.read(box)

    def storage(self) -> dict[str, Any]:
        """Facts about how the values are stored, for a summary."""
        return {}

    def __getitem__(self, key: Any) -> np.ndarray:
        # dask folds a later selection into this call; read only the box around it.
        key = key if isinstance(key, tuple) else (key,)
        key += (slice(None),) * (self.ndim - sum(index is not None for index in key))
        sizes = iter(self.shape)
        box: list[slice] = []
        inner: list[Any] = []
        for index in key:
            if index is None:
                inner.append(None)
                continue
            size = next(sizes)
            chosen = np.arange(*index.indices(size)) if isinstance(index, slice) else np.asarray(index) % size
            low, high = (int(chosen.min()), int(chosen.max()) + 1) if chosen.size else (0, 0)
            box.append(slice(low, high))
            inner.append(slice(None, None, index.step) if isinstance(index, slice) else chosen[()] - low)
        if any(side.start == side.stop for side in box):
            return np.empty([side.stop - side.start for side in box], self.dtype)[tuple(inner)]
        return np.asarray(self.read(tuple(box))[tuple(inner)])


class FillingReadable(Readable):
    """A `Readable` that can put its values straight into a part of a larger array."""

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(extent(box), self.dtype)
        self.read_into(box, out)
        return out

    @abstractmethod
    def read_into(self, box: Box, out: np.ndarray) -> None: ...


def contiguous_unit(shape: Shape, dtype: np.dtype, fortran: bool = False, nbytes: int = RUN_BYTES) -> Shape:
    """A run of bytes that is long enough to read efficiently from an unchunked array."""
    flip = slice(None, None, -1 if fortran else 1)
    return slab(shape[flip], nbytes // dtype.itemsize)[flip]


def copy_into(out: np.ndarray, values: np.ndarray) -> None:
    """`out[...] = values`. Between C and Fortran order, small tiles are several times quicker."""
    fastest = set() if out.nbytes <= RUN_BYTES // 2 else {_fastest_mode(out), _fastest_mode(values)}
    if len(fastest) < 2:
        out[...] = values
        return
    plane = [min(size, _TILE_SIDE) if mode in fastest else 1 for mode, size in enumerate(out.shape)]
    for tile in split(whole(out.shape), grow(plane, out.shape, RUN_BYTES // 2 // out.itemsize)):
        out[tile] = values[tile].copy("K")


def _fastest_mode(array: np.ndarray) -> int:
    return min(range(array.ndim), key=lambda mode: (array.shape[mode] == 1, abs(array.strides[mode])))


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def best_unit(units: tuple[Shape, ...], limit: float) -> Shape:
    """The first unit of at most `limit` cells, or else the smallest."""
    return next((unit for unit in units if math.prod(unit) <= limit), units[-1])


class _Leaf:
    """Stands for a `Readable` in a dask graph, and knows which dask array does nothing but read it."""

    def __init__(self, readable: Readable) -> None:
        self.readable = readable
        self.shape, self.dtype, self.ndim = readable.shape, readable.dtype, readable.ndim
        self.token = self.array_name = f"tnd-read-{uuid.uuid4().hex}"

    def __dask_tokenize__(self) -> str:
        return self.token

    def __getitem__(self, key: Any) -> np.ndarray:
        return self.readable[key]


def lazy_array(readable: Readable, chunks: Any = None) -> da.Array:
    # A smaller array gets smaller chunks, so that what is computed from it fits a small budget too.
    nbytes = math.prod(readable.shape) * readable.dtype.itemsize
    limit = min(max(nbytes // 64, 2**20), BLOCK_BYTES) // readable.dtype.itemsize
    chunks = chunks or grow(best_unit(readable.units, 2 * limit), readable.shape, limit, evenly=True)
    leaf = _Leaf(readable)
    array = da.from_array(leaf, chunks, name=leaf.token, meta=np.empty((0,) * leaf.ndim, leaf.dtype))
    leaf.array_name = array.name  # with array.query-planning, dask chooses its own
    return array


def readable_of(x: Any) -> Readable:
    """What a freshly opened tensor reads from."""
    return readables_behind(x.data)[x.data.name]


def readables_behind(array: Any) -> dict[str, Readable]:
    """Every `Readable` that a dask array draws on, by the name of the dask array in front of it."""
    return {leaf.array_name: leaf.readable for leaf in constants_behind(array) if isinstance(leaf, _Leaf)}


def constants_behind(array: Any) -> Iterator[Any]:
    """The objects that lie in a dask array's graph, among some of its tasks."""
    graph = array.__dask_graph__() if dask.is_dask_collection(array) else {}
    layers = [graph]
    if isinstance(graph, HighLevelGraph):  # the other layers hold only tasks, which are slow to list
        layers = [layer for layer in graph.layers.values() if layer.is_materialized()]
    return (node.value if isinstance(node, DataNode) else node for layer in layers for node in layer.values())
