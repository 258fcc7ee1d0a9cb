"""Views of a tensor. Solvers ask one for passes, and never learn where the data lives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import dask.array as da
import numpy as np

from tnd.budget import Resources, thread_resources
from tnd.cluster.resources import current_resources
from tnd.engine import checkpoint
from tnd.engine.passes import Pass, PassSpec, Sums, Total, position
from tnd.engine.tensors.cache import working_dtype
from tnd.engine.tensors.executor import Executor
from tnd.engine.tensors.schedule import Layout, Schedule, schedule_pass
from tnd.kernels.block_statistics import safe_range
from tnd.kernels.boxes import Aligned, Box, Modes, Shape, cells, whole
from tnd.kernels.linalg import cancellation_floor
from tnd.kernels.preparation import Adjustment, Modelled, Preparation, Rescale
from tnd.storage.arrays.opened import OpenArray, checked

# Up to this size, exact dense algorithms are quicker than passes.
_SMALL_CELLS = 2**18
_STATISTICS = PassSpec([Total(), Total(merge=np.maximum)])
# Masking and filling take this many more temporary arrays of a tile's size.
_MISSING_SCRATCH = 4
# A copy of the tensor is made only if it leaves twice as much room for the solver.
_AMPLE_COPIES = 3


@dataclass
class _Arithmetic:
    """What a view's passes have found out. It changes the rounding of later ones, and not their meaning."""

    dtype: np.dtype
    rescale: Rescale
    energy: float | None = None
    #: Whether the energy was measured in this type.
    is_measured: bool = False


@dataclass(frozen=True, eq=False)
class Source:
    """A view of a tensor: its cells after some adjustments, in working precision, and rescaled if extreme."""

    executor: Executor
    result_dtype: np.dtype
    _arithmetic: _Arithmetic
    adjustments: tuple[Adjustment, ...] = ()
    #: Whether NaN in the data is a missing cell and no error, and whether kernels may see it.
    allows_missing: bool = False
    has_missing: bool = False

    @classmethod
    def of(cls, array: OpenArray, resources: Resources | None = None) -> Self:
        in_process = isinstance(array.values, np.ndarray)
        executor = Executor(array, resources or (thread_resources() if in_process else current_resources()))
        dtype = working_dtype(array.values.dtype)
        return cls(executor, dtype, _Arithmetic(dtype, Rescale()))

    def derived(self, array: np.ndarray) -> "Source":
        """A source for something computed from this one, in the same units."""
        resources = self.resources if self.resources.client is None else thread_resources()
        executor = Executor(OpenArray(np.ascontiguousarray(array)), resources, is_derived=True)
        return Source(executor, self.result_dtype, _Arithmetic(working_dtype(array.dtype), self.rescale))

    def _view(self, *adjustments: Adjustment, **changes: Any) -> Self:
        arithmetic = _Arithmetic(self.dtype, self.rescale)
        return replace(self, _arithmetic=arithmetic, adjustments=(*self.adjustments, *adjustments), **changes)

    def adjusted(self, *adjustments: Adjustment) -> Self:
        return self._view(*adjustments) if adjustments else self

    def masked(self) -> Self:
        """NaN is a missing cell, and kernels see it."""
        return self._view(allows_missing=True, has_missing=True)

    def completed(self, fill: Modelled, stretch: float = 1.0) -> Self:
        """Missing cells have the fill's values; see `Adjustment.stretch`."""
        step = Adjustment("fill", Aligned(fill, tuple(range(self.order))), stretch)
        return self._view(step, has_missing=fill.has_missing)

    def zero_filled(self) -> Self:
        zeros = Adjustment("fill", Aligned(np.zeros(())))
        return self._view(zeros, has_missing=False) if self.has_missing else self

    def materialised(self) -> "Source":
        """The same cells as an array of their own, where memory is ample, so that no pass adjusts them."""
        self.executor.fill_cache()
        nbytes = self.size * self.dtype.itemsize
        if self.layout.kind != "memory" or not self.fits(PassSpec(held=_AMPLE_COPIES * nbytes)):
            return self
        values = np.empty(self.shape, self.dtype)
        preparation, operands = self._preparation()
        kernel = partial(_store, values, replace(preparation, rescale=Rescale()))
        work = Pass(kernel, [position(self.order), *operands], PassSpec())
        self.executor.run(work, self.schedule(work.spec))
        left = self.resources.driver_memory - self.layout.cached_bytes - nbytes
        source = Source.of(OpenArray(values), replace(self.resources, worker_memory=left, driver_memory=left))
        return replace(
            source, result_dtype=self.result_dtype, _arithmetic=_Arithmetic(self.dtype, self.rescale)
        )

    @property
    def origin(self) -> OpenArray:
        return self.executor.origin

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def order(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> Layout:
        return self.executor.cache.layout

    @property
    def resources(self) -> Resources:
        return self.executor.cache.resources

    @property
    def is_kept(self) -> bool:
        return self.executor.cache.is_kept

    @property
    def dtype(self) -> np.dtype:
        return self._arithmetic.dtype

    @property
    def rescale(self) -> Rescale:
        """From the adjusted data's units to those that kernels see. It is known after a pass."""
        return self._arithmetic.rescale

    @property
    def energy(self) -> float:
        """The squared norm. It rides along on a pass, so ask after one."""
        if self._arithmetic.energy is None:
            self._measure()
        assert self._arithmetic.energy is not None
        return self._arithmetic.energy

    @property
    def norm(self) -> float:
        """In the adjusted data's own units."""
        root = math.sqrt(self.energy)  # before the rescale, which its pass may change
        return self.rescale.undo(root)

    def _measure(self) -> None:
        if not self._arithmetic.is_measured:
            self.run(Pass(_nothing, [], PassSpec()))

    @property
    def floor(self) -> float:
        """Below this, the energy minus a model's energy says nothing about the error."""
        return cancellation_floor(self.dtype) * self.energy

    def promote(self, dtype: np.dtype | type = np.float64) -> None:
        """From now on, compute in a type that also holds `dtype`."""
        if (wide := np.promote_types(self.dtype, dtype)) != self.dtype:
            # The energy stays usable, and the next pass measures it more exactly.
            self._arithmetic.dtype = wide
            self._arithmetic.is_measured = False

    def promote_if_close(self, error_energy: float) -> None:
        """Promote if an error of about this size would drown in rounding."""
        if error_energy < 3 * self.floor:
            self.promote()

    def _preparation(self) -> tuple[Preparation, list[Aligned]]:
        """What happens to each block first, and the operands that this takes."""
        steps = tuple((step.kind, step.values.modes, step.stretch) for step in self.adjustments)
        rescale = Rescale() if self.executor.is_derived else self.rescale
        preparation = Preparation(self.dtype, steps, rescale, self.allows_missing, self.has_missing)
        return preparation, [step.values for step in self.adjustments]

    def schedule(self, spec: PassSpec, region: Box | None = None) -> Schedule:
        held = sum(step.values.array.size for step in self.adjustments)
        fills = [
            step.values.array for step in self.adjustments if step.kind == "fill" and self.resources.client
        ]
        own = replace(
            _STATISTICS,
            held=held * self.dtype.itemsize,
            scratch=_MISSING_SCRATCH * self.allows_missing,
            sent=[Total((), (fill.size,), wide=False) for fill in fills],
        )
        arguments = self.layout, PassSpec.join([spec, own]), self.dtype, self.resources
        if region is None or region == whole(self.shape):
            return self.executor.schedule_pass(*arguments)
        return schedule_pass(*arguments, region)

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
        self.executor.cache.keep_if(lambda: all(map(self.fits, specs())))

    def run(self, work: Pass, region: Box | None = None) -> Sums:
        """The totals of one pass over the tensor, or over only a `region` of it."""
        self.executor.fill_cache()
        # The statistics need every cell; in memory they are quicker on contiguous tiles than on a pass's own.
        apart = region is not None or (self.layout.kind == "memory" and not self.allows_missing)
        if apart and work.kernel is not _nothing:
            self._measure()
        if self.resources.client is not None:
            work = replace(work, spec=work.spec_on_cluster())
        schedule = self.schedule(work.spec, region)
        if not schedule.fits and self.layout.cached_bytes:
            self.executor.cache.stream()  # the ranks have grown into the room that the data took
            schedule = self.schedule(work.spec, region)
        arithmetic, measuring = self._arithmetic, not self._arithmetic.is_measured
        preparation, operands = self._preparation()
        prepared = Pass(
            partial(preparation.run, work.kernel, measuring),
            [position(self.order), *operands, *map(self._cast, work.operands)],
            PassSpec.join([work.spec, _STATISTICS]) if measuring else work.spec,
            work.prelude and partial(preparation.run, work.prelude, False),
        )
        sums = self.executor.run(prepared, schedule, not (self.is_kept and work.kernel is _nothing))
        if not measuring:
            return sums
        *sums, energy, magnitude = sums
        low, high = safe_range(self.dtype)
        if magnitude and not (low <= magnitude <= high or self.executor.is_derived):
            arithmetic.rescale = self.rescale.towards_one(float(magnitude))
            return self.run(work)
        arithmetic.energy = float(energy)
        arithmetic.is_measured = True
        return sums

    def _cast(self, operand: Aligned) -> Aligned:
        if not isinstance(operand.array, np.ndarray) or operand.array.dtype.kind in "biu":
            return operand
        return replace(operand, array=np.asarray(operand.array, self.dtype, order="C"))

    def condensed(self, start: Sums, compute: Callable[[], Sums]) -> Sums:
        """What `compute` makes of `start` by passes. Checkpoints keep that in place of their totals."""
        if not self._arithmetic.is_measured:  # the statistics must ride on a pass, or be replayed with it
            return compute()
        before = self.executor.counts.copy()

        def counted() -> Sums:
            return [*compute(), self.executor.counts - before]

        *results, counts = checkpoint.current().condensed(
            self.origin, (start, self.energy, self.dtype), counted
        )
        self.executor.counts = before + counts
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
        self._measure()
        return _prepared(*self._preparation(), self.executor.cache.data, whole(self.shape))

    def contract_lazily(self, modes: Modes, matrix: np.ndarray) -> Any:
        """The data summed against `matrix` over `modes`: a result too large for the driver."""
        prepare = partial(_prepared_chunk, *self._preparation())
        prepared = checked(self.executor.cache.in_blocks(), self.origin.stamps).map_blocks(
            prepare, meta=np.empty((0,) * self.order, self.dtype)
        )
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


def _store(out: np.ndarray, preparation: Preparation, raw: np.ndarray, box: Box, *operands: Any) -> Sums:
    out[box] = preparation.apply(raw, iter(operands))
    return []


def _prepared(preparation: Preparation, operands: list[Aligned], raw: Any, box: Box) -> np.ndarray:
    return preparation.apply(raw, (operand.take(box) for operand in operands))


def _prepared_chunk(
    preparation: Preparation, operands: list[Aligned], raw: Any, block_info: Any = None
) -> np.ndarray:
    return _prepared(
        preparation, operands, raw, tuple(slice(*ends) for ends in block_info[0]["array-location"])
    )
