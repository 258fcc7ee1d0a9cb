"""The tensor as solvers see it: they ask for passes, and never learn where the data lives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import format_bytes

from tnd.cluster.resources import Resources, current_resources, thread_resources
from tnd.engine import checkpoint, execution, progress
from tnd.engine.execution import Data
from tnd.engine.passes import Demand, Pass, Sums, Total, position
from tnd.engine.schedule import Layout, Schedule, schedule_pass
from tnd.errors import MemoryBudgetError
from tnd.kernels.boxes import Aligned, Box, Modes, cells, extent, others, whole
from tnd.kernels.linalg import cancellation_floor
from tnd.kernels.preparation import Preparation, Rescale
from tnd.kernels.survey import safe_range
from tnd.storage.readable import Readable, contiguous_unit, lazy_array, readables_behind

# A tensor this small is quicker to fit on the driver than to send passes to a cluster.
_GATHER_BYTES = 16 * 2**20
_SMALL_CELLS = 2**18
_SURVEY = Demand([Total(), Total(merge=np.maximum)])


def working_dtype(dtype: np.dtype) -> np.dtype:
    if dtype.kind == "c":
        return np.dtype(np.complex64 if dtype.itemsize == 8 else np.complex128)
    return np.dtype(np.float32 if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else np.float64)


def layout_of(data: Data) -> Layout:
    itemsize = data.dtype.itemsize
    if isinstance(data, da.Array):
        return Layout("graph", data.shape, itemsize, (tuple(map(max, data.chunks)),), data.chunks)
    if isinstance(data, Readable):
        return Layout("store", data.shape, itemsize, data.units)
    if data.flags.c_contiguous:
        return Layout("memory", data.shape, itemsize)
    return Layout(
        "store", data.shape, itemsize, (contiguous_unit(data.shape, data.dtype, data.flags.f_contiguous),)
    )


def direct(data: Data) -> Data:
    """The `Readable` behind a dask array that does nothing but read it; otherwise `data`."""
    return readables_behind(data).get(data.name, data) if isinstance(data, da.Array) else data


class Source:
    """Solvers see the data in working precision, centred, and rescaled where its magnitude is extreme."""

    def __init__(self, data: Data, resources: Resources | None = None) -> None:
        self._original = self._data = direct(data)
        self._name = data.name if isinstance(data, da.Array) else None
        self.shape, self.order = tuple(data.shape), len(data.shape)
        self.size = math.prod(self.shape)
        in_process = isinstance(data, np.ndarray)
        self.resources = resources or (thread_resources() if in_process else current_resources())
        self.layout = layout_of(self._data)
        self.result_dtype = working_dtype(data.dtype)
        self.mean: Aligned | None = None
        self._preparation = Preparation(self.result_dtype)
        self._energy: float | None = None
        self._surveyed = False
        self._rescaling = self._reporting = True
        self.will_keep = False
        #: The driver's peak while it reads data to keep.
        self.loading_bytes = 0
        self._cells_read = self._cells_visited = 0
        self._streaming = (self.layout, self.resources)

    @property
    def dtype(self) -> np.dtype:
        return self._preparation.dtype

    @property
    def passes(self) -> int:
        """Full reads of the original data."""
        return max(1, math.ceil(self._cells_read / self.size))

    @property
    def is_kept(self) -> bool:
        """Whether further passes cost no reads."""
        return self.layout.kind == "memory" or self.layout.resident > 0

    @property
    def energy(self) -> float:
        """The squared norm. It rides along on a pass, so ask after one."""
        if self._energy is None:
            self._survey()
        assert self._energy is not None
        return self._energy

    def _survey(self) -> None:
        if not self._surveyed:
            self.run(Pass(_nothing, [], Demand()))

    @property
    def floor(self) -> float:
        """Below this, the energy minus a model's energy says nothing about the error."""
        return cancellation_floor(self.dtype) * self.energy

    @property
    def rescale(self) -> Rescale:
        """From the data's units to those that solvers see."""
        return self._preparation.rescale

    def widen_to(self, dtype: np.dtype | type) -> None:
        """From now on, compute in a type that also holds `dtype`."""
        if (wide := np.promote_types(self.dtype, dtype)) != self.dtype:
            # The energy stays usable, and the next pass measures it more exactly.
            self._preparation, self._surveyed = replace(self._preparation, dtype=wide), False

    def promote(self) -> None:
        self.widen_to(np.float64)

    def promote_if_close(self, error_energy: float) -> None:
        """Promote if an error of about this size would drown in rounding."""
        if error_energy < 3 * self.floor:
            self.promote()

    def _prepare(self, **changes: Any) -> None:
        self._preparation = replace(self._preparation, **changes)
        self._energy, self._surveyed = None, False

    def mean_demand(self, modes: Modes) -> Demand:
        return Demand([Total(others(self.order, modes))])

    def center(self, modes: Modes, mean: np.ndarray | None = None) -> None:
        """Subtract the mean over `modes` from now on. Unless it is given, that takes one pass."""
        if mean is None:
            (sums,) = self.run(Pass(partial(_sum, modes), [], self.mean_demand(modes)))
            mean = np.asarray(self.rescale.undo(sums / cells(self.shape, modes)), self.result_dtype)
        self.mean = Aligned(mean, others(self.order, modes))
        self._prepare(centred=modes)

    def schedule(self, demand: Demand, region: Box | None = None) -> Schedule:
        if self.mean is not None:
            demand = replace(demand, held=demand.held + self.mean.array.nbytes)
        return schedule_pass(self.layout, Demand.join([demand, _SURVEY]), self.dtype, self.resources, region)

    def fits(self, demand: Demand, region: Box | None = None) -> bool:
        return self.schedule(demand, region).fits

    def can_span(self, demand: Demand) -> bool:
        """Whether blocks can span the demand's modes, and still keep all threads busy."""
        if self.layout.kind == "graph" and self.layout.resident:
            # Joining kept blocks would send them between workers.
            return all(len(self.layout.chunks[mode]) == 1 for mode in demand.spanning) and self.fits(demand)
        spanned, free = self.schedule(demand), self.schedule(replace(demand, spanning=()))
        busy = [
            min(len(each.all_runs), each.threads_each * self.resources.workers) for each in (spanned, free)
        ]
        thin = math.prod(spanned.tile) < 16 * cells(self.shape, demand.spanning) < self.size
        return spanned.fits and busy[0] >= busy[1] and not thin

    def keep_if_room(self, demands: Callable[[], Sequence[Demand]]) -> None:
        """Arrange to read the data once and keep it, if that leaves room for the passes."""
        self._stream()
        if self.layout.kind == "memory":
            return
        nbytes = self.layout.nbytes
        if self.resources.client is None or nbytes <= _GATHER_BYTES:
            self.layout = Layout("memory", self.shape, self.layout.itemsize, resident=nbytes)
            self.resources = self.resources if self.resources.client is None else thread_resources()
        else:
            self.layout = replace(layout_of(self._in_blocks()), resident=nbytes)
        layout, resources = self._streaming
        loading = schedule_pass(replace(layout, resident=nbytes), _SURVEY, self.dtype, resources)
        self.will_keep = loading.fits and all(map(self.fits, demands()))
        if self.will_keep:
            self.loading_bytes = loading.driver_bytes
        else:
            self._stream()

    def _stream(self) -> None:
        self._data, (self.layout, self.resources) = self._original, self._streaming

    def _in_blocks(self) -> da.Array:
        layout, resources = self._streaming
        edges = schedule_pass(layout, _SURVEY, self.dtype, resources).edges
        chunks = tuple(tuple(np.diff(cuts).tolist()) for cuts in edges)
        if isinstance(self._original, Readable):
            return lazy_array(self._original, chunks)
        return da.asarray(self._original).rechunk(chunks)

    def _keep(self) -> None:
        self.will_keep = False
        self._cells_read += self.size
        layout, resources = self._streaming
        if self.layout.kind == "graph":
            self._data = self._in_blocks().persist()
            return
        progress.current().begin("reading", layout.nbytes)
        data = self._original if resources.client is None else self._in_blocks()
        self._data = execution.load(
            data, schedule_pass(replace(layout, resident=layout.nbytes), _SURVEY, self.dtype, resources)
        )

    def run(self, work: Pass, region: Box | None = None) -> Sums:
        """The totals of one pass over the tensor, or over only a `region` of it."""
        if self.will_keep:
            self._keep()
        # The survey needs every cell; in memory it is quicker on contiguous tiles than on a pass's own.
        if (region is not None or self.layout.kind == "memory") and work.kernel is not _nothing:
            self._survey()
        schedule = self.schedule(work.demand, region)
        if not schedule.fits and self.layout.resident:
            self._stream()  # the ranks have grown into the room that the data took
            schedule = self.schedule(work.demand, region)
        require_room(schedule)
        surveying = not self._surveyed
        operands = [position(self.order), self.mean or Aligned(None), *map(self._cast, work.operands)]
        kernel = partial(self._preparation.run, work.kernel, surveying)
        demand = Demand.join([work.demand, _SURVEY]) if surveying else work.demand
        visited = math.prod(extent(schedule.region))
        label = f"pass {self._cells_visited // self.size + 1}" if self._reporting else "finishing"
        progress.current().begin(label, visited * self.layout.itemsize)
        prepared = Pass(kernel, operands, demand)
        execute = partial(execution.execute, self._data, prepared, schedule)
        sums = checkpoint.current().totals(self._name, prepared, schedule, execute)
        self._cells_visited += visited if work.kernel is not _nothing else 0
        self._cells_read += 0 if self.is_kept or isinstance(self._data, np.ndarray) else visited
        if not surveying:
            return sums
        *sums, energy, magnitude = sums
        low, high = safe_range(self.dtype)
        if self._rescaling and magnitude and not low <= magnitude <= high:
            self._prepare(rescale=self.rescale.towards_one(float(magnitude)))
            return self.run(work)
        self._energy, self._surveyed = float(energy), True
        return sums

    def _cast(self, operand: Aligned) -> Aligned:
        if not isinstance(operand.array, np.ndarray):
            return operand
        return replace(operand, array=np.ascontiguousarray(operand.array, self.dtype))

    def dense_demand(self) -> Demand:
        return Demand(held=6 * self.size * np.promote_types(self.dtype, np.float64).itemsize)

    @property
    def is_small(self) -> bool:
        """Whether exact dense algorithms are the quickest."""
        return self.size <= _SMALL_CELLS and self.layout.kind == "memory" and self.fits(self.dense_demand())

    def dense(self) -> np.ndarray:
        """The whole of a small tensor, in double precision."""
        self.promote()
        self._survey()
        return self._preparation.apply(self._data, self.mean.array if self.mean else None)

    def derived(self, array: np.ndarray) -> "Source":
        """A source for something computed from this one, in the same units."""
        resources = self.resources if self.resources.client is None else thread_resources()
        source = Source(np.ascontiguousarray(array), resources)
        source.result_dtype, source._rescaling, source._reporting = self.result_dtype, False, False
        return source

    def contract_lazily(self, modes: Modes, matrix: np.ndarray) -> Any:
        """The data summed against `matrix` over `modes`: a result too large for the driver."""
        prepared = self._preparation.apply(self._in_blocks(), self.mean.array if self.mean else None)
        axes = (list(modes), list(range(len(modes))))
        return da.tensordot(prepared, da.from_array(matrix.astype(self.dtype), chunks=-1), axes)

    def slabs(self, demand: Demand, modes: Modes) -> list[Box]:
        """Parts of the tensor, cut only across `modes`, for each of which the demand fits if it can."""
        edges = self.schedule(demand).edges

        def cut(box: Box) -> list[Box]:
            inner = {m: [e for e in edges[m] if box[m].start < e < box[m].stop] for m in modes}
            mode = max(modes, key=lambda m: len(inner[m]))
            if not inner[mode] or self.fits(demand, box):
                return [box]
            middle = inner[mode][len(inner[mode]) // 2]
            sides = (slice(box[mode].start, middle), slice(middle, box[mode].stop))
            return [part for side in sides for part in cut((*box[:mode], side, *box[mode + 1 :]))]

        return cut(whole(self.shape))


def require_room(schedule: Schedule) -> None:
    if schedule.fits:
        return
    resources = schedule.resources
    if resources.client is not None and schedule.worker_bytes > resources.worker_memory:
        need, have, where = schedule.worker_bytes, resources.worker_memory, "on each worker, which can spare"
    else:
        need, have, where = schedule.driver_bytes, resources.driver_memory, "and the budget is"
    block = math.prod(schedule.block) * schedule.layout.itemsize
    advice = "store the data in smaller chunks" if 8 * block > need > have > 2**20 else "lower the rank"
    raise MemoryBudgetError(
        f"this needs {format_bytes(need)} {where} {format_bytes(have)}; {advice}, or give more memory "
        "(--memory, or dask's tnd.memory)"
    )


def _nothing(block: np.ndarray) -> Sums:
    return []


def _identity(block: np.ndarray) -> Sums:
    return [block]


def _sum(modes: Modes, block: np.ndarray) -> Sums:
    return [np.asarray(block.sum(axis=modes, dtype=np.promote_types(block.dtype, np.float64)))]
