"""One worker's shard of the training rows, shuffled once and kept in memory or on its own disk.

Each part of the data is shuffled by itself. A window is a thin slice of every part, and a batch a thin
slice of a window, so every batch is spread over the whole table however that is sorted. The batch of a
step depends on the seed and the parts, and not on how the parts are dealt to workers.
"""

import math
import tempfile
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from tnd.engine.training.rows import WeightedRows, join
from tnd.engine.training.splits import DataPart
from tnd.errors import MemoryBudgetError

Split = Literal["training", "validation"]
Params = Any

_SPLIT, _WINDOW, _EPOCH = range(3)  # independent streams of random numbers from one seed


class TrainingObjective(Protocol):
    """What is minimised. Losses and gradients are sums over rows, so that workers' results add up."""

    def prepare(self, rows: WeightedRows) -> Any: ...

    def loss(self, params: Params, batch: Any) -> float: ...

    def gradient(self, params: Params, batch: Any) -> tuple[float, Params]: ...


@dataclass(frozen=True)
class Batching:
    """An epoch has `windows` × `steps_a_window` steps."""

    windows: int
    steps_a_window: int
    #: The validation loss is that of a fraction of this split: of the training rows if none are held out.
    validated_on: Split
    validated_fraction: float

    @property
    def steps(self) -> int:
        return self.windows * self.steps_a_window


def _worker_here() -> Any:
    from distributed import get_worker

    try:
        return get_worker()
    except ValueError:
        return None


class _Extent(NamedTuple):
    """Where one split of one part lies in a shard's file: its cells, and then any weights."""

    offset: int
    rows: int
    weighted: bool


class Shard:
    """Holds `parts`, by their number in the whole table, and works on the slice `own` of their rows."""

    def __init__(self, parts: dict[int, DataPart], seed: int, memory: int, own: slice = slice(None)) -> None:
        self._parts, self._seed, self._memory, self._own = parts, seed, memory, own
        self._extents: dict[Split, dict[int, _Extent]] = {"training": {}, "validation": {}}
        self._file: Any = None

    def stage(self) -> dict[Split, tuple[int, float]]:
        """Read and shuffle the parts. Returns the rows and the weight of each split."""
        worker = _worker_here()
        folder = tempfile.gettempdir() if worker is None else worker.local_directory
        # The file has no name, so no copy of the user's rows outlives the process.
        self._file = tempfile.SpooledTemporaryFile(max(self._memory, 1), dir=folder)  # noqa: SIM115
        totals = dict.fromkeys(self._extents, (0, 0.0))
        for number, part in self._parts.items():
            splits = part.split(np.random.default_rng([self._seed, _SPLIT, number]), worker)
            for (split, extents), rows in zip(self._extents.items(), splits, strict=True):
                self._empty = rows.cells[:0].copy()
                extents[number] = _Extent(self._file.tell(), len(rows.cells), rows.weights is not None)
                try:
                    for values in (rows.cells, rows.weights) if len(rows.cells) else ():
                        self._file.write(b"" if values is None else np.ascontiguousarray(values).data)
                except OSError as error:
                    raise MemoryBudgetError(
                        f"the shuffled rows fit neither in memory nor in {folder} ({error.strerror}); "
                        "give more memory, or a larger scratch folder (TMPDIR, or a worker's local directory)"
                    ) from None
                own = rows.cut(self._own)
                totals[split] = (totals[split][0] + len(own.cells), totals[split][1] + own.weight)
        return totals

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _read(self, extent: _Extent, start: int, stop: int) -> WeightedRows:
        cells = np.empty((stop - start, self._empty.shape[1]), self._empty.dtype)
        weights = np.empty(stop - start) if extent.weighted else None
        row_bytes = cells.shape[1] * cells.itemsize
        for values, offset in ((cells, start * row_bytes), (weights, extent.rows * row_bytes + start * 8)):
            if values is not None and stop > start:
                self._file.seek(extent.offset + offset)
                self._file.readinto(values.data)
        return WeightedRows(cells, weights)

    def sample(self, split: Split, fraction: float) -> WeightedRows:
        """A random `fraction` of each part's rows."""
        heads = (
            self._read(e, 0, math.ceil(min(fraction, 1) * e.rows)) for e in self._extents[split].values()
        )
        return join([rows.cut(self._own) for rows in heads])

    def distinct(self, most: int) -> WeightedRows | None:
        """The training rows with repeats merged, or None if that leaves more than `most`."""
        merged = WeightedRows(self._empty)
        for extent in self._extents["training"].values():
            for start in range(0, extent.rows, 16 * most):
                rows = self._read(extent, start, min(start + 16 * most, extent.rows)).cut(self._own)
                merged = join([merged, rows]).distinct()
                if len(merged.cells) > most:
                    return None
        return merged

    def begin(self, objective: TrainingObjective, batching: Batching) -> None:
        self._objective, self._batching = objective, batching
        self._window: tuple[Any, WeightedRows, np.ndarray] | None = None
        self._latest: tuple[int, tuple[float, Any]] | None = None
        self._validation: tuple[float, Any] | None = None

    def batch(self, step: int) -> WeightedRows:
        steps = self._batching.steps_a_window
        epoch, turn = divmod(step // steps, self._batching.windows)
        if self._window is None or self._window[0] != (epoch, turn):
            self._window = None  # so that two windows are never in memory at once
            self._window = ((epoch, turn), *self._load_window(epoch, turn))
        _, rows, bounds = self._window
        return rows.cut(slice(*bounds[step % steps : step % steps + 2])).cut(self._own)

    def _load_window(self, epoch: int, turn: int) -> tuple[WeightedRows, np.ndarray]:
        """The window's rows in the order of their steps, and where each step starts."""
        windows, steps = self._batching.windows, self._batching.steps_a_window
        window = int(np.random.default_rng([self._seed, _EPOCH, epoch]).permutation(windows)[turn])
        slices, turns = [], []
        for number, extent in self._extents["training"].items():
            rows = self._read(extent, extent.rows * window // windows, extent.rows * (window + 1) // windows)
            rng = np.random.default_rng([self._seed, _WINDOW, number, epoch, window])
            dealt = (rng.permutation(len(rows.cells)) + rng.integers(steps)) % steps
            slices.append(rows)
            turns.append(dealt.astype(np.min_scalar_type(steps)))
        dealt = np.concatenate(turns)
        bounds = np.cumsum([0, *np.bincount(dealt, minlength=steps)])
        return join(slices).take(np.argsort(dealt, kind="stable")), bounds

    def _prepared(self, rows: WeightedRows) -> tuple[float, Any]:
        return rows.weight, self._objective.prepare(rows) if len(rows.cells) else None

    def _step_batch(self, step: int) -> tuple[float, Any]:
        step = step if self._batching.steps > 1 else 0
        if self._latest is None or self._latest[0] != step:
            self._latest = step, self._prepared(self.batch(step))
        return self._latest[1]

    def _validation_batch(self) -> tuple[float, Any]:
        if self._validation is None:
            rows = self.sample(self._batching.validated_on, self._batching.validated_fraction)
            self._validation = self._prepared(rows.distinct())
        return self._validation

    def gradient(self, params: Params, step: int) -> tuple[float, float, Params] | None:
        """The weight, the loss and the gradient of this shard of the step's batch, if it has any rows."""
        weight, batch = self._step_batch(step)
        return None if batch is None else (weight, *self._objective.gradient(params, batch))

    def validation_loss(self, params: Params) -> tuple[float, float] | None:
        weight, batch = self._validation_batch()
        return None if batch is None else (weight, self._objective.loss(params, batch))

    def touched(self, step: int | None) -> np.ndarray:
        """The vectors that the step's batch needs, or else the validation rows; see `sparse`."""
        _, batch = self._validation_batch() if step is None else self._step_batch(step)
        return np.empty(0, np.uint32) if batch is None else batch.touched

    def gradient_and_next(self, params: Params, step: int) -> tuple[Any, np.ndarray]:
        """This step's `gradient` and the next one's `touched`, in one round trip."""
        return self.gradient(params, step), self.touched(step + 1)
