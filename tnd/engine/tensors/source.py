"""The tensor as solvers see it: they ask for passes, and never learn where the data lives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from tnd.budget import Resources, thread_resources
from tnd.cluster.resources import current_resources
from tnd.engine import checkpoint, progress
from tnd.engine.passes import Pass, PassSpec, Sums, Total, position
from tnd.engine.tensors import execution
from tnd.engine.tensors.cache import Cache, working_dtype
from tnd.engine.tensors.schedule import Layout, Schedule, require_room, schedule_pass
from tnd.kernels.block_statistics import safe_range
from tnd.kernels.boxes import Aligned, Box, Modes, cells, extent, whole
from tnd.kernels.linalg import cancellation_floor
from tnd.kernels.preparation import Adjustment, Completion, Expand, Preparation, Rescale
from tnd.storage.arrays.opened import OpenArray

_SMALL_CELLS = 2**18
_SURVEY = PassSpec([Total(), Total(merge=np.maximum), Total()])
_GAP_SCRATCH = 4
#: A weight, an expansion and its parts.
Term = tuple[float, Expand, Sequence[Aligned]]


class Source:
    """Solvers see the data in working precision, adjusted, rescaled if it is extreme, and without gaps."""

    def __init__(self, array: OpenArray, resources: Resources | None = None) -> None:
        data = array.data
        in_process = isinstance(data, np.ndarray)
        self.cache = Cache(data, resources or (thread_resources() if in_process else current_resources()))
        self.origin = array
        self.shape, self.order, self.size = tuple(data.shape), len(data.shape), math.prod(data.shape)
        self.result_dtype = working_dtype(data.dtype)
        self.adjustments: tuple[Adjustment, ...] = ()
        #: While the gaps are filled anew between runs of a solver: what each run leaves for the next.
        self.resume: dict[Any, Any] | None = None
        #: The squared error of the completion's guess on the observed cells, known after a pass.
        self.guess_error = 0.0
        self._guess: Sequence[Aligned] = ()
        self._preparation = Preparation(self.result_dtype)
        self._energy: float | None = None
        self._inherited: Rescale | None = None
        self._surveyed = self._is_derived = False
        self._cells_read = self._cells_visited = 0

    @property
    def dtype(self) -> np.dtype:
        return self._preparation.dtype

    @property
    def layout(self) -> Layout:
        return self.cache.layout

    @property
    def resources(self) -> Resources:
        return self.cache.resources

    @property
    def is_kept(self) -> bool:
        return self.cache.is_kept

    @property
    def has_missing(self) -> bool:
        return self._preparation.has_missing

    @property
    def passes(self) -> int:
        """Full reads of the original data."""
        return max(1, math.ceil(self._cells_read / self.size))

    @property
    def energy(self) -> float:
        """The squared norm. It rides along on a pass, so ask after one."""
        if self._energy is None:
            self.survey()
        assert self._energy is not None
        return self._energy

    def survey(self) -> None:
        """Bring the energy up to date, by a pass if none has done so."""
        if not self._surveyed:
            self.run(Pass(_nothing, [], PassSpec()))

    @property
    def floor(self) -> float:
        """Below this, the energy minus a model's energy says nothing about the error."""
        return cancellation_floor(self.dtype) * self.energy

    @property
    def rescale(self) -> Rescale:
        """From the adjusted data's units to those that solvers see."""
        return self._inherited or self._preparation.rescale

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

    def adjust(self, adjustments: Sequence[Adjustment]) -> None:
        """From now on, apply these in place of any earlier ones."""
        self.adjustments = tuple(adjustments)
        self._prepare(steps=tuple((step.kind, step.values.modes) for step in adjustments))

    def show_missing(self) -> None:
        """From now on NaN is no error, and kernels see it."""
        self._guess = ()
        self._prepare(has_missing=True, completion=None)

    def complete(self, guess: Sequence[Term], step: float = 1.0) -> None:
        """From now on kernels see the sum of the terms in the gaps; see `Completion`."""
        self._guess = [part for _, _, parts in guess for part in parts]
        terms = tuple((weight, expand, len(parts)) for weight, expand, parts in guess)
        self._preparation = replace(self._preparation, has_missing=True, completion=Completion(terms, step))
        self._surveyed = False  # until the next pass, the last energy serves as an estimate

    def _preparing(self) -> list[Aligned]:
        return [*(step.values for step in self.adjustments), *map(self._cast, self._guess)]

    def schedule(self, spec: PassSpec, region: Box | None = None) -> Schedule:
        arrays = [*(step.values.array for step in self.adjustments), *(part.array for part in self._guess)]
        held = self.dtype.itemsize * sum(array.size for array in arrays)
        own = replace(_SURVEY, held=held, scratch=_GAP_SCRATCH * self.has_missing)
        return schedule_pass(self.layout, PassSpec.join([spec, own]), self.dtype, self.resources, region)

    def fits(self, spec: PassSpec, region: Box | None = None) -> bool:
        return self.schedule(spec, region).fits

    def can_span(self, spec: PassSpec) -> bool:
        """Whether blocks can span the spec's modes, and still keep all threads busy."""
        if self.layout.kind == "graph" and self.layout.cached_bytes:
            # Joining kept blocks would send them between workers.
            return all(len(self.layout.chunks[mode]) == 1 for mode in spec.spanning) and self.fits(spec)
        spanned, free = self.schedule(spec), self.schedule(replace(spec, spanning=()))
        busy = [
            min(len(each.all_runs), each.threads_each * self.resources.workers) for each in (spanned, free)
        ]
        thin = math.prod(spanned.tile) < 16 * cells(self.shape, spec.spanning) < self.size
        return spanned.fits and busy[0] >= busy[1] and not thin

    def can_reread(self, spec: PassSpec) -> bool:
        """Whether tasks can read their strips twice, and still share the work about evenly."""
        if self.layout.kind != "store":
            return False
        schedule, threads = self.schedule(spec), self.resources.threads
        longest = max(map(schedule.read_bytes, schedule.all_runs))
        turns = math.ceil(len(schedule.all_runs) / threads)
        even = turns * longest * threads <= 1.25 * schedule.read_bytes(schedule.region)
        return even and schedule.threads_each == self.resources.threads_each and schedule.fits

    def keep_if_room(self, specs: Callable[[], Sequence[PassSpec]]) -> None:
        """Arrange to read the data once and keep it, if that leaves room for the passes."""
        self.cache.keep_if(lambda: all(map(self.fits, specs())))

    def run(self, work: Pass, region: Box | None = None) -> Sums:
        """The totals of one pass over the tensor, or over only a `region` of it."""
        self._cells_read += self.size * self.cache.fill()
        # The survey needs every cell; in memory it is quicker on contiguous tiles than on a pass's own.
        apart = region is not None or (self.layout.kind == "memory" and not self.has_missing)
        if apart and work.kernel is not _nothing:
            self.survey()
        if self.resources.client is not None:
            work = replace(work, spec=work.spec_on_cluster())
        schedule = self.schedule(work.spec, region)
        if not schedule.fits and self.layout.cached_bytes:
            self.cache.stream()  # the ranks have grown into the room that the data took
            schedule = self.schedule(work.spec, region)
        require_room(schedule)
        surveying, data = not self._surveyed, self.cache.data
        operands = [position(self.order), *self._preparing(), *map(self._cast, work.operands)]
        spec = PassSpec.join([work.spec, _SURVEY]) if surveying else work.spec
        prelude = work.prelude and partial(self._preparation.run, work.prelude, False)
        prepared = Pass(partial(self._preparation.run, work.kernel, surveying), operands, spec, prelude)
        visited = spec.reads * math.prod(extent(schedule.region))
        label = "finishing" if self._is_derived else f"pass {self._cells_visited // self.size + 1}"
        progress.current().begin(label, visited * self.layout.itemsize)
        self._cells_visited += 0 if self.is_kept and work.kernel is _nothing else visited
        self._cells_read += 0 if self.is_kept or isinstance(data, np.ndarray) else visited
        execute = partial(execution.execute, data, prepared, schedule)
        sums = checkpoint.current().totals(self.origin, prepared, schedule.region, execute)
        if not surveying:
            return sums
        *sums, energy, magnitude, guess_error = sums
        low, high = safe_range(self.dtype)
        # What was computed from the data, a guess included, is in units that must not change.
        if magnitude and not (low <= magnitude <= high or self._is_derived or self._guess):
            self._prepare(rescale=self.rescale.towards_one(float(magnitude)))
            return self.run(work)
        self._energy, self.guess_error, self._surveyed = float(energy), float(guess_error), True
        return sums

    def _cast(self, operand: Aligned) -> Aligned:
        if not isinstance(operand.array, np.ndarray) or operand.array.dtype.kind in "biu":
            return operand
        return replace(operand, array=np.asarray(operand.array, self.dtype, order="C"))

    def condensed(self, start: Sums, compute: Callable[[], Sums]) -> Sums:
        """What `compute` makes of `start` by passes. Checkpoints keep that in place of their totals."""
        if not self._surveyed:  # the survey must ride on a pass, or be replayed with it
            return compute()
        before = np.array([self._cells_read, self._cells_visited])

        def counted() -> Sums:
            return [*compute(), np.array([self._cells_read, self._cells_visited]) - before]

        asked = (start, self._energy, self.dtype)
        *results, counts = checkpoint.current().condensed(self.origin, asked, counted)
        self._cells_read, self._cells_visited = (before + counts).tolist()
        return results

    def dense_spec(self) -> PassSpec:
        return PassSpec(held=6 * self.size * np.promote_types(self.dtype, np.float64).itemsize)

    @property
    def is_small(self) -> bool:
        """Whether exact dense algorithms are the quickest."""
        return self.size <= _SMALL_CELLS and self.layout.kind == "memory" and self.fits(self.dense_spec())

    def dense(self) -> np.ndarray:
        """The whole of a small tensor, in double precision."""
        self.promote()
        self.survey()
        return _prepared(self._preparation, self._preparing(), self.cache.data, whole(self.shape))

    def derived(self, array: np.ndarray) -> "Source":
        """A source for something computed from this one, in the same units."""
        resources = self.resources if self.resources.client is None else thread_resources()
        source = Source(OpenArray(np.ascontiguousarray(array)), resources)
        source.result_dtype, source._is_derived, source._inherited = self.result_dtype, True, self.rescale
        return source

    def contract_lazily(self, modes: Modes, matrix: np.ndarray) -> Any:
        """The data summed against `matrix` over `modes`: a result too large for the driver."""
        prepare = partial(_prepared_chunk, self._preparation, self._preparing())
        prepared = self.cache.in_blocks().map_blocks(prepare, meta=np.empty((0,) * self.order, self.dtype))
        axes = (list(modes), list(range(len(modes))))
        return da.tensordot(prepared, da.from_array(matrix.astype(self.dtype), chunks=-1), axes)

    def slabs(self, spec: PassSpec, modes: Modes) -> list[Box]:
        """Parts of the tensor, cut only across `modes`, for each of which the spec fits if it can."""
        edges = self.schedule(spec).edges

        def cut(box: Box) -> list[Box]:
            inner = {m: [e for e in edges[m] if box[m].start < e < box[m].stop] for m in modes}
            mode = max(modes, key=lambda m: len(inner[m]))
            if not inner[mode] or self.fits(spec, box):
                return [box]
            middle = inner[mode][len(inner[mode]) // 2]
            sides = (slice(box[mode].start, middle), slice(middle, box[mode].stop))
            return [part for side in sides for part in cut((*box[:mode], side, *box[mode + 1 :]))]

        return cut(whole(self.shape))


def _nothing(block: np.ndarray) -> Sums:
    return []


def _prepared(preparation: Preparation, operands: list[Aligned], raw: Any, box: Box) -> np.ndarray:
    return preparation.apply(raw, (operand.take(box) for operand in operands))[0]


def _prepared_chunk(
    preparation: Preparation, operands: list[Aligned], raw: Any, block_info: Any = None
) -> np.ndarray:
    return _prepared(
        preparation, operands, raw, tuple(slice(*ends) for ends in block_info[0]["array-location"])
    )
