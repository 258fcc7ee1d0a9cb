"""Where a tensor's values are while it is fitted: streamed from their origin, or read once and kept."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from tnd.budget import Resources, thread_resources
from tnd.engine import progress
from tnd.engine.passes import PassSpec, Total
from tnd.engine.tensors import execution
from tnd.engine.tensors.expressions import with_reductions_done
from tnd.engine.tensors.schedule import Layout, Schedule, require_room, schedule_pass
from tnd.storage.arrays.opened import Data
from tnd.storage.arrays.readable import Readable, contiguous_unit, lazy_array, readables_behind

# A tensor this small is quicker to fit on the driver than to send passes to a cluster.
_GATHER_BYTES = 16 * 2**20


def working_dtype(dtype: np.dtype) -> np.dtype:
    if dtype.kind == "c":
        return np.dtype(np.complex64 if dtype.itemsize == 8 else np.complex128)
    return np.dtype(np.float32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else np.float64)


def layout_of(data: Data) -> Layout:
    itemsize = data.dtype.itemsize
    if isinstance(data, da.Array):
        decoded = max((store.decoded_bytes for store in readables_behind(data).values()), default=0)
        units = (tuple(map(max, data.chunks)),)
        return Layout("graph", data.shape, itemsize, units, data.chunks, decoded_bytes=decoded)
    if isinstance(data, Readable):
        return Layout("store", data.shape, itemsize, data.units, decoded_bytes=data.decoded_bytes)
    if data.flags.c_contiguous:
        return Layout("memory", data.shape, itemsize)
    return Layout(
        "store", data.shape, itemsize, (contiguous_unit(data.shape, data.dtype, data.flags.f_contiguous),)
    )


def ready_to_read(data: Data, resources: Resources) -> Any:
    """For work that reads by itself, and not in passes: what could not be read in the budget is refused."""
    if not isinstance(data, np.ndarray):
        require_room(schedule_pass(layout_of(data), PassSpec([Total()]), data.dtype, resources))
    return with_reductions_done(data, resources)[0]


class Cache:
    """`data` and `layout` say how the next pass gets the values."""

    def __init__(self, data: Data, resources: Resources) -> None:
        self._origin = self.data = data
        self.layout, self.resources = self._streaming = layout_of(self.data), resources
        self._pending = self._is_reduced = False
        #: The driver's peak while it reads data to keep.
        self.loading_bytes = 0

    @property
    def is_kept(self) -> bool:
        """Whether further passes cost no reads."""
        return self.layout.kind == "memory" or self.layout.cached_bytes > 0

    def _reading(self, cached_bytes: int = 0) -> Schedule:
        layout, resources = self._streaming
        dtype = working_dtype(self._origin.dtype)
        return schedule_pass(
            replace(layout, cached_bytes=cached_bytes), PassSpec([Total()]), dtype, resources
        )

    def keep_if(self, passes_fit: Callable[[], bool]) -> None:
        """Arrange to keep the data from the first pass on, if the passes still fit beside it."""
        if self.is_kept and not self._pending:
            return
        self.stream()
        nbytes = self.layout.nbytes
        if self.resources.client is None or nbytes <= _GATHER_BYTES:
            self.layout = Layout("memory", self.layout.shape, self.layout.itemsize, cached_bytes=nbytes)
            self.resources = self.resources if self.resources.client is None else thread_resources()
        else:
            self.layout = replace(layout_of(self.in_blocks()), cached_bytes=nbytes)
        loading = self._reading(nbytes)
        if loading.fits and passes_fit():
            self._pending, self.loading_bytes = True, loading.driver_bytes
        else:
            self.stream()

    def stream(self) -> None:
        self.data = self._origin
        self.layout, self.resources = self._streaming
        self._pending = False

    def fill(self) -> int:
        """Do the reads that come before any pass, and say how many there were."""
        reductions = 0
        if not self._is_reduced:
            self._origin, reductions = with_reductions_done(self._origin, self._streaming[1])
            self.data, self._is_reduced = self._origin, True
        if not self._pending:
            return reductions
        self._pending = False
        if self.layout.kind == "graph":
            self.data = self.in_blocks().persist()
        else:
            progress.current().begin("reading", self.layout.nbytes)
            reading = self._reading(self.layout.nbytes)
            self.data = execution.load(
                self._origin if reading.resources.client is None else self.in_blocks(), reading
            )
        return reductions + 1

    def in_blocks(self) -> da.Array:
        """The origin as a dask array whose chunks are blocks."""
        chunks = tuple(tuple(np.diff(cuts).tolist()) for cuts in self._reading().edges)
        if isinstance(self._origin, Readable):
            return lazy_array(self._origin, chunks)
        return da.asarray(self._origin).rechunk(chunks)
