"""Writes a tensor to zarr or NetCDF in bounded memory."""

import logging
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr

from tnd.budget import Resources, thread_resources
from tnd.cluster.resources import current_resources
from tnd.engine import progress
from tnd.engine.passes import Pass, PassSpec, Sums, position
from tnd.engine.tensors import execution
from tnd.engine.tensors.cache import layout_of, ready_to_read
from tnd.engine.tensors.expressions import BoxByBox, held_within, with_reductions_done
from tnd.engine.tensors.schedule import Layout, Schedule, block_bytes, require_room, schedule_pass
from tnd.errors import InputError, unknown_name
from tnd.kernels.boxes import Box, Shape, grow, slab
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.arrays.readable import Readable
from tnd.storage.files.locations import Location
from tnd.storage.files.url_store import zarr_store
from tnd.storage.formats import netcdf_output
from tnd.storage.output import saved
from tnd.storage.output.destination import Destination
from tnd.storage.output.unfinished import resume_key, unfinished

_CHUNK_BYTES = 16 * 2**20
_COPIES = 8  # of a slab of NetCDF, while it is computed and written
_LARGEST_CHUNK = 2**31 - 1  # what the compressors can take

ChunkSizes = Sequence[int] | Mapping[str, int] | None

log = logging.getLogger("tnd")


def write_netcdf(x: xr.DataArray, destination: Destination, chunks: ChunkSizes, history: str) -> None:
    """One process writes, since the format allows no more. `history` says where the values come from."""
    array = OpenArray.of(x)
    data, destination = array.data, destination.made_from(array.stamps)
    resources = replace(thread_resources(), threads_each=1)
    limit = min(_CHUNK_BYTES, resources.driver_memory // _COPIES) / x.dtype.itemsize
    chunk = None if chunks is None else chunk_shape(layout_of(data), x.dims, chunks)
    step = grow(chunk, x.shape, limit) if chunk else slab(x.shape, limit)
    data = ready_to_read(data, resources)

    def read(box: Box) -> np.ndarray:
        with held_within(resources.driver_memory):
            values = np.asarray(data[box])
        progress.current().advance(values.nbytes)
        return values

    progress.current().begin("writing", x.nbytes)
    netcdf_output.write_netcdf(x.rename(_variable_name(x)), destination, step, read, chunk, history)


def write_zarr(
    x: xr.DataArray, destination: Destination, chunks: ChunkSizes = None, history: str = ""
) -> None:
    """Each task writes whole chunks."""
    opened = OpenArray.of(x)
    data, destination = opened.data, destination.made_from(opened.stamps)
    layout = layout_of(data)
    resources = thread_resources() if isinstance(data, np.ndarray) else current_resources()
    chunk = chunk_shape(layout, x.dims, chunks)
    schedule = _schedule(layout, chunk, data.dtype, resources)
    require_room(schedule)
    name = _variable_name(x)

    def write(array: Location, written: np.ndarray | None = None) -> None:
        source, _ = with_reductions_done(data, resources)
        if isinstance(source, da.Array) and any(map(operator.lt, schedule.block, source.chunksize)):
            source = BoxByBox(source) if resources.client is None else source
        source = source if written is None else _Remaining(source, chunk, written)
        progress.current().begin("writing", layout.nbytes)
        work = Pass(partial(_write, array), [position(x.ndim)], PassSpec())
        execution.execute(source, work, schedule)

    def store(fill: Callable[[Location], None]) -> None:
        record, dataset = {"variable": name, "name": x.name}, x.to_dataset(name=name)
        dataset.attrs = {"history": history} if history else {}
        with destination.staged_store() as staging:
            saved.write(staging, dataset, "tensor", record, {name: chunk}, lambda _: fill(staging / name))

    if not (x.ndim and (key := resume_key(data, chunk))):
        store(write)
        return
    destination.check()
    with destination.held(), unfinished(destination.path, key, data, chunk) as earlier:  # type: ignore[arg-type]
        if count := np.count_nonzero(earlier.written):
            log.info("going on from %d of %d chunks", count, earlier.written.size)

        def finish(array: Location) -> None:
            write(earlier.store, earlier.written)
            earlier.hand_over(array)

        store(finish)


class _Remaining(Readable):
    """A block whose chunks are all written is not read, and comes as an empty array."""

    def __init__(self, source: Readable, chunk: Shape, written: np.ndarray) -> None:
        self._source, self._chunk, self._written = source, chunk, written
        self.shape, self.dtype, self.units = source.shape, source.dtype, source.units

    def read(self, box: Box) -> np.ndarray:
        sides = zip(box, self._chunk, strict=True)
        if self._written[tuple(slice(s.start // size, math.ceil(s.stop / size)) for s, size in sides)].all():
            return np.empty((0,) * self.ndim, self.dtype)
        return self._source.read(box)


def _variable_name(x: xr.DataArray) -> str:
    variable = x.name if isinstance(x.name, str) and x.name.isidentifier() else "values"
    while variable in x.coords or variable in x.dims:
        variable += "_"
    return variable


def chunk_shape(layout: Layout, dims: Sequence[Any], chunks: ChunkSizes) -> Shape:
    """By default, the source's own chunks merged up to a good size, so that each is read once."""
    limit = _CHUNK_BYTES // layout.itemsize
    unit = list(layout.unit(2 * limit)) if layout.units else [1] * len(dims)
    while math.prod(unit) > 2 * limit:
        longest = unit.index(max(unit))
        unit[longest] = math.ceil(unit[longest] / 2)
    sizes = dict(zip(map(str, dims), grow(unit, layout.shape, limit, evenly=True), strict=True))
    if isinstance(chunks, Mapping):
        for dim in chunks.keys() - sizes.keys():
            raise unknown_name("dim", dim, dims)
        sizes |= chunks
    elif chunks is not None:
        if len(chunks) != len(dims):
            raise InputError(f"chunks has {len(chunks)} sizes, but the tensor has {len(dims)} dims")
        sizes = dict(zip(dims, chunks, strict=True))
    chunk = tuple(map(min, sizes.values(), layout.shape))
    if math.prod(chunk) * layout.itemsize > _LARGEST_CHUNK:
        raise InputError(f"chunks of {chunk} would take 2 GiB or more each; choose smaller ones")
    return chunk


def _schedule(layout: Layout, chunk: Shape, dtype: np.dtype, resources: Resources) -> Schedule:
    """Blocks of whole output chunks that cover whole input chunks too, where memory allows."""
    limit = block_bytes(resources) / layout.itemsize
    unit = layout.unit(2 * limit) if layout.units else chunk
    covering = [size * math.ceil(stored / size) for size, stored in zip(chunk, unit, strict=True)]
    regular = replace(layout, chunks=())

    def attempt(block: Sequence[int], limit: float) -> Schedule:
        return schedule_pass(regular, PassSpec(), dtype, resources, block=grow(block, layout.shape, limit))

    schedule = attempt(covering, limit)
    if schedule.fits:
        return schedule
    # Input chunks are decoded more than once now, so make the blocks as large as will fit.
    limit = resources.worker_memory / resources.threads_each / layout.itemsize
    while not (schedule := attempt(chunk, limit)).fits and limit > math.prod(chunk):
        limit /= 2
    return schedule


def _write(path: Location, block: np.ndarray, box: Box) -> Sums:
    if block.size:
        zarr.open_array(zarr_store(path), mode="r+").with_config({"write_empty_chunks": True})[box] = block
    return []
