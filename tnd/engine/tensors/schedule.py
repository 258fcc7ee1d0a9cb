"""Cuts one pass into blocks and runs of blocks, and counts its memory. It needs shapes only."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from dask.utils import format_bytes

from tnd.budget import MORE_MEMORY, Resources
from tnd.engine.passes import PassSpec
from tnd.errors import MemoryBudgetError
from tnd.kernels.boxes import Box, Grid, Shape, cells, extent, grow, slab, whole
from tnd.storage.arrays.readable import BLOCK_BYTES, best_unit

# Several runs a thread even out the load.
_RUNS_PER_THREAD = 4
# Blocks cover the preferred modes only if that leaves this many cells along the others.
_SHORTEST_RUN = 256
# Where nothing is read, blocks may be small enough that a second product finds them in the cache.
_CACHED_BYTES = 16 * 2**20
# A thread holds a block as stored and as decoded, and a few temporary arrays of a tile's size.
_BLOCK_COPIES, _TILE_COPIES = 2, 3
# dask's scheduler reads a little ahead, and copies chunks to join them.
_GRAPH_BLOCK_COPIES = 4
# A unit is decoded whole: as stored, as it is unpacked piece by piece, and joined.
_DECODING_COPIES = 3
# The driver factorizes totals, which takes copies.
_DRIVER_COPIES = 4


@dataclass(frozen=True)
class Layout:
    """How a tensor is held: as one array in memory, in a store that tasks read, or as a dask graph."""

    kind: Literal["memory", "store", "graph"]
    shape: Shape
    itemsize: int
    units: tuple[Shape, ...] = ()
    #: The chunk sizes of a dask array, which may be uneven.
    chunks: tuple[tuple[int, ...], ...] = ()
    #: Bytes of the budget that the data itself takes, over all workers.
    cached_bytes: int = 0
    #: The size of what a read decodes, however few of its cells are wanted.
    decoded_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def unit(self, limit: float) -> Shape:
        return best_unit(self.units, limit)


@dataclass(frozen=True)
class Schedule:
    layout: Layout
    spec: PassSpec
    dtype: np.dtype
    resources: Resources
    block: Shape
    tile: Shape
    #: The number of runs to aim for, and how many of them one worker works on at a time.
    run_count: int
    threads_each: int
    region: Box

    @cached_property
    def edges(self) -> list[list[int]]:
        """Where blocks start and end along each mode."""
        edges = []
        for mode, (side, size) in enumerate(zip(self.region, self.block, strict=True)):
            if self.layout.chunks:
                cuts = _merge_chunks(self.layout.chunks[mode], size)
            else:
                cuts = list(range(0, side.stop, size))
            edges.append([side.start, *(cut for cut in cuts if side.start < cut < side.stop), side.stop])
        return edges

    def blocks(self, box: Box) -> Grid:
        sides = zip(self.edges, box, strict=True)
        return Grid([cuts[bisect_left(cuts, s.start) : bisect_right(cuts, s.stop)] for cuts, s in sides])

    def read_bytes(self, box: Box) -> int:
        return self.spec.reads * math.prod(extent(box)) * self.layout.itemsize

    def total_bytes(self, box: Box) -> int:
        return self.spec.nbytes(extent(box), self.dtype)

    def sent_bytes(self, box: Box) -> int:
        return sum(operand.nbytes(extent(box), self.dtype) for operand in self.spec.sent)

    def halves(self, box: Box) -> tuple[Box, ...]:
        """The most even cut of `box` between blocks that repeats little of the totals and operands."""
        best: tuple[float, tuple[Box, ...]] = (math.inf, ())
        interim = self.spec.interim
        for mode, cuts in enumerate(self.blocks(box).cuts):
            if len(cuts) > 2 and (interim is None or mode in interim.modes):
                low, middle, high = cuts[0], cuts[len(cuts) // 2], cuts[-1]
                sides = slice(low, middle), slice(middle, high)
                pair = tuple((*box[:mode], side, *box[mode + 1 :]) for side in sides)
                traffic = sum(self.total_bytes(half) + self.sent_bytes(half) for half in pair)
                cost = (1 + traffic) * max(middle - low, high - middle) / (high - low)
                best = min(best, (cost, pair), key=lambda candidate: candidate[0])
        return best[1]

    def runs(self, box: Box, count: int) -> list[Box]:
        halves = self.halves(box) if count > 1 else ()
        return [run for half in halves for run in self.runs(half, (count + 1) // 2)] or [box]

    @cached_property
    def all_runs(self) -> list[Box]:
        return self.runs(self.region, self.run_count)

    @cached_property
    def run_total_bytes(self) -> int:
        return sum(map(self.total_bytes, self.all_runs))

    @property
    def result_ratio(self) -> float:
        """The size of a tile's results, as a multiple of its own."""
        return self.spec.nbytes(self.tile, self.dtype) / (math.prod(self.tile) * self.dtype.itemsize)

    @property
    def _decoding_bytes(self) -> int:
        layout = self.layout
        return layout.decoded_bytes and (
            _DECODING_COPIES * layout.decoded_bytes + math.prod(self.block) * layout.itemsize
        )

    @property
    def worker_bytes(self) -> int:
        """The peak on one worker, without what the driver does with the totals."""
        layout, block_cells = self.layout, math.prod(self.block)
        copies = {"memory": 0, "store": _BLOCK_COPIES, "graph": _GRAPH_BLOCK_COPIES}[layout.kind]
        reading = copies * block_cells * layout.itemsize
        if layout.kind == "store" and self.block != layout.units[-1]:
            reading += math.prod(layout.units[-1]) * layout.itemsize
        reading = max(reading, self._decoding_bytes)
        computing = (_TILE_COPIES + self.spec.scratch) * math.prod(self.tile) * self.dtype.itemsize
        if not self.spec.totals:
            computing = _BLOCK_COPIES * block_cells * layout.itemsize  # it writes, and encodes
        pieces = 2 * self.spec.nbytes(self.tile, self.dtype)
        if self.spec.interim:
            pieces += 2 * self.spec.interim.nbytes(self.block, self.dtype)
        shared = (self.run_total_bytes + layout.cached_bytes) // self.resources.workers
        sent = sum(map(self.sent_bytes, self.all_runs)) // self.resources.workers
        sent = min(sent, self.sent_bytes(self.region))
        return min(self.threads_each, len(self.all_runs)) * (reading + computing + pieces) + shared + sent

    @property
    def driver_bytes(self) -> int:
        """The driver's peak; without a cluster it includes the threads' work."""
        totals = self.total_bytes(self.region)
        solving = _DRIVER_COPIES * totals + self.spec.held
        if self.resources.client is not None:
            return solving
        return max(solving + self.layout.cached_bytes, self.worker_bytes + 2 * totals + self.spec.held)

    @cached_property
    def fits(self) -> bool:
        resources = self.resources
        return self.worker_bytes <= resources.worker_memory and self.driver_bytes <= resources.driver_memory


def _merge_chunks(chunks: tuple[int, ...], size: int) -> list[int]:
    cuts, end = [0], 0
    for chunk in chunks:
        if end + chunk - cuts[-1] > size and end > cuts[-1]:
            cuts.append(end)
        end += chunk
    return cuts


def block_bytes(resources: Resources) -> int:
    share = resources.worker_memory // resources.threads_each
    return min(BLOCK_BYTES, share // (3 * (_GRAPH_BLOCK_COPIES + _TILE_COPIES) // 2))


def _block_shape(layout: Layout, spec: PassSpec, limit: float, threads: int) -> Shape:
    # Give every thread some blocks, unless that makes them too small to be worth a task.
    limit = min(limit, max(math.prod(layout.shape) / (2 * threads), 2**18))
    if layout.kind == "memory":
        can_cover = _SHORTEST_RUN * cells(layout.shape, spec.preferred) <= limit
        return slab(layout.shape, limit, {*spec.spanning, *(spec.preferred if can_cover else ())})
    unit = layout.unit(2 * limit)
    spanned = [layout.shape[mode] if mode in spec.spanning else size for mode, size in enumerate(unit)]
    return grow(spanned, layout.shape, limit)


def schedule_pass(
    layout: Layout,
    spec: PassSpec,
    dtype: np.dtype,
    resources: Resources,
    region: Box | None = None,
    block: Shape | None = None,
) -> Schedule:
    """The fastest schedule that fits, or else the smallest. A given `block` reaches the kernel uncut."""
    region = region or whole(layout.shape)
    itemsize = dtype.itemsize if layout.kind == "memory" else layout.itemsize
    runs = _RUNS_PER_THREAD * resources.threads

    def within(limit: int) -> Schedule:
        shape = block or _block_shape(layout, spec, limit / itemsize, resources.threads)
        room = limit * _TILE_COPIES // (_TILE_COPIES + spec.scratch)
        inside = tuple(map(min, shape, extent(region)))
        tile = block or slab(inside, max(1, room // dtype.itemsize), spec.spanning)
        widest = Schedule(layout, spec, dtype, resources, shape, tile, runs, resources.threads_each, region)
        return _narrowed(widest)

    limit = min(block_bytes(resources), _CACHED_BYTES if layout.kind == "memory" else BLOCK_BYTES)
    schedule = within(limit)
    # At a high rank a block's results outweigh it, and adding them up takes longer than computing them.
    while block is None and layout.kind != "graph" and schedule.result_ratio > 1:
        larger = within(limit := 2 * limit)
        is_affordable = larger.fits and larger.threads_each >= schedule.threads_each
        if not is_affordable or larger.result_ratio > 0.9 * schedule.result_ratio:
            break
        schedule = larger
    return schedule


def _narrowed(schedule: Schedule) -> Schedule:
    """With fewer runs, and then fewer threads, until it fits."""
    resources = schedule.resources
    # More runs even out the load, but each repeats some of the totals.
    most = schedule.total_bytes(schedule.region) + schedule.layout.nbytes / 16
    while schedule.run_count > resources.threads and (not schedule.fits or schedule.run_total_bytes > most):
        schedule = replace(schedule, run_count=schedule.run_count // 2)
    while resources.client is None and schedule.threads_each > 1 and not schedule.fits:
        threads = schedule.threads_each // 2
        schedule = replace(schedule, run_count=threads, threads_each=threads)
    return schedule


def require_room(schedule: Schedule) -> None:
    if schedule.fits:
        return
    resources, layout = schedule.resources, schedule.layout
    if resources.client is not None and schedule.worker_bytes > resources.worker_memory:
        need, have, where = schedule.worker_bytes, resources.worker_memory, "on each worker, which can spare"
        more = "give the workers more memory (for a local cluster, --memory)"
    else:
        need, have, where = schedule.driver_bytes, resources.driver_memory, "and the budget is"
        more = MORE_MEMORY
    chunk = layout.decoded_bytes or math.prod(schedule.block) * layout.itemsize
    if 8 * chunk > need and chunk > 2**20:
        cause = f"the data is read in whole chunks of {format_bytes(chunk)}"
        advice = f"{cause}, so {more}, if only once to ingest it into smaller chunks"
    elif schedule.spec.totals:
        advice = f"{more}, or lower the rank, as a larger max_error does too"
    else:
        advice = f"{more}, or choose smaller chunks"
    raise MemoryBudgetError(f"this needs {format_bytes(need)} {where} {format_bytes(have)}; {advice}")
