"""One worker's share of the training rows, shuffled once and kept in memory or on its own disk.

Each part of the source is shuffled by itself. A window is a thin slice of every part, and a batch a thin
slice of a window, so every batch is spread over the whole table however that is sorted. The batch of a
step depends on the seed and the parts, and not on how the parts are dealt to workers.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from dask.delayed import Delayed

from tnd.errors import MemoryBudgetError

Split = Literal["training", "held out"]
Params = Any

_SPLIT, _WINDOW, _EPOCH = range(3)


class Rows(NamedTuple):
    cells: np.ndarray  # (rows, fields)
    weights: np.ndarray | None = None

    def take(self, index: np.ndarray) -> "Rows":
        return Rows(self.cells.take(index, axis=0), None if self.weights is None else self.weights[index])

    def cut(self, index: slice) -> "Rows":
        return Rows(self.cells[index], None if self.weights is None else self.weights[index])

    @property
    def weight(self) -> float:
        return len(self.cells) if self.weights is None else float(self.weights.sum())

    def distinct(self) -> "Rows":
        """Repeated rows merged, in a fixed order."""
        cells = np.ascontiguousarray(self.cells)
        records = cells.view(f"V{cells.shape[1] * cells.itemsize}").ravel()
        _, first, inverse = np.unique(records, return_index=True, return_inverse=True)
        return Rows(cells[first], np.bincount(inverse, self.weights, len(first)).astype(float))


def join(groups: Sequence[Rows]) -> Rows:
    cells = np.concatenate([rows.cells for rows in groups])
    if all(rows.weights is None for rows in groups):
        return Rows(cells)
    return Rows(
        cells, np.concatenate([np.ones(len(c)) if weights is None else weights for c, weights in groups])
    )


class Objective(Protocol):
    """What is minimised. Losses and gradients are sums over rows, so that workers' results add up."""

    def prepare(self, rows: Rows) -> Any: ...

    def loss(self, params: Params, batch: Any) -> float: ...

    def gradient(self, params: Params, batch: Any) -> tuple[float, Params]: ...


@dataclass(frozen=True)
class Source:
    """A part of the data, and the share of its rows to hold out."""

    part: Any
    #: From the part to its rows and, if groups are held out whole, each row's group as a number in [0, 1).
    load: Callable[[Any], tuple[Rows, np.ndarray | None]]
    held_out: float
    #: Whether the rows are taken as they are, all for training or all held out.
    whole: bool = False


@dataclass(frozen=True)
class Batching:
    """An epoch has `windows` × `steps_a_window` steps."""

    windows: int
    steps_a_window: int
    #: The rows whose loss is watched: a fraction of a split.
    watched: Split
    watched_fraction: float

    @property
    def steps(self) -> int:
        return self.windows * self.steps_a_window


def _split(source: Source, rng: np.random.Generator) -> tuple[Rows, Rows]:
    """A part's training and held-out rows, each in random order."""
    part = (
        source.part.compute(scheduler=_scheduler_here()) if isinstance(source.part, Delayed) else source.part
    )
    rows, groups = source.load(part)
    if source.whole:
        return (rows.cut(slice(0)), rows) if source.held_out else (rows, rows.cut(slice(0)))
    order = rng.permutation(len(rows.cells))
    if rows.weights is None and groups is None:
        shuffled, count = rows.take(order), round(source.held_out * len(order))
        return shuffled.cut(slice(count, None)), shuffled.cut(slice(count))
    if rows.weights is None and groups is not None:
        held = groups[order] < source.held_out
        return rows.take(order[~held]), rows.take(order[held])
    assert rows.weights is not None
    if groups is not None:
        aside = rows.weights * (groups < source.held_out)
    else:  # a row with a count stands for that many rows, and each is held out or not by itself
        whole, rest = np.divmod(rows.weights, 1)
        aside = rng.binomial(np.minimum(whole, 2**62).astype(np.int64), source.held_out)
        aside = aside + rest * (rng.random(len(rest)) < source.held_out)
    return _evened(rows.cells, rows.weights - aside, rng), _evened(rows.cells, aside, rng)


def _evened(cells: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Rows:
    """Heavy rows as several light ones, so that no batch hinges on whether it drew one of them."""
    copies = np.ceil(weights / (2 * weights[weights > 0].mean() if weights.any() else 1)).astype(np.intp)
    spread = Rows(cells, weights / np.maximum(copies, 1))
    return spread.take(rng.permutation(np.repeat(np.arange(len(weights)), copies)))


def _worker_here() -> Any:
    from distributed import get_worker

    try:
        return get_worker()
    except ValueError:
        return None


def _scheduler_here() -> Any:
    worker = _worker_here()
    return None if worker is None else worker.client


class _Stored(NamedTuple):
    offset: int
    rows: int
    weighted: bool


class Share:
    """Holds `sources`, by their number in the whole table, and works on every `lanes`-th of their rows."""

    def __init__(
        self, sources: dict[int, Source], seed: int, memory: int, lane: int = 0, lanes: int = 1
    ) -> None:
        self._sources, self._seed, self._memory = sources, seed, memory
        self._lane = slice(lane, None, lanes)
        self._stored: dict[Split, dict[int, _Stored]] = {"training": {}, "held out": {}}
        self._file: Any = None

    def stage(self) -> dict[Split, tuple[int, float]]:
        """Read and shuffle the parts. Returns the rows and the weight of each split."""
        worker = _worker_here()
        folder = tempfile.gettempdir() if worker is None else worker.local_directory
        # The file has no name, so no copy of the user's rows outlives the process.
        self._file = tempfile.SpooledTemporaryFile(max(self._memory, 1), dir=folder)  # noqa: SIM115
        totals = dict.fromkeys(self._stored, (0, 0.0))
        for number, source in self._sources.items():
            splits = _split(source, np.random.default_rng([self._seed, _SPLIT, number]))
            for split, rows in zip(self._stored, splits, strict=True):
                self._empty = rows.cells[:0].copy()
                self._stored[split][number] = _Stored(
                    self._file.tell(), len(rows.cells), rows.weights is not None
                )
                try:
                    for values in (rows.cells, rows.weights) if len(rows.cells) else ():
                        self._file.write(b"" if values is None else np.ascontiguousarray(values).data)
                except OSError as error:
                    raise MemoryBudgetError(
                        f"the shuffled rows fit neither in memory nor in {folder} ({error.strerror}); "
                        "give more memory, or a larger scratch folder (TMPDIR, or a worker's local directory)"
                    ) from None
                own = rows.cut(self._lane)
                totals[split] = (totals[split][0] + len(own.cells), totals[split][1] + own.weight)
        return totals

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _read(self, stored: _Stored, start: int, stop: int) -> Rows:
        cells = np.empty((stop - start, self._empty.shape[1]), self._empty.dtype)
        weights = np.empty(stop - start) if stored.weighted else None
        row_bytes = cells.shape[1] * cells.itemsize
        for values, offset in ((cells, start * row_bytes), (weights, stored.rows * row_bytes + start * 8)):
            if values is not None and stop > start:
                self._file.seek(stored.offset + offset)
                self._file.readinto(values.data)
        return Rows(cells, weights)

    def sample(self, split: Split, fraction: float) -> Rows:
        """A random `fraction` of each part's rows."""
        parts = self._stored[split].values()
        return join(
            [self._read(p, 0, int(np.ceil(min(fraction, 1) * p.rows))).cut(self._lane) for p in parts]
        )

    def distinct(self, most: int) -> Rows | None:
        """The training rows with repeats merged, or None if that leaves more than `most`."""
        merged = Rows(self._empty)
        for stored in self._stored["training"].values():
            for start in range(0, stored.rows, 16 * most):
                rows = self._read(stored, start, min(start + 16 * most, stored.rows)).cut(self._lane)
                merged = join([merged, rows]).distinct()
                if len(merged.cells) > most:
                    return None
        return merged

    def begin(self, objective: Objective, batching: Batching) -> None:
        self._objective, self._batching = objective, batching
        self._window: tuple[Any, Rows, np.ndarray] | None = None
        self._latest: tuple[int, tuple[float, Any]] | None = None
        self._watched: tuple[float, Any] | None = None

    def batch(self, step: int) -> Rows:
        windows, steps = self._batching.windows, self._batching.steps_a_window
        epoch, turn = divmod(step // steps, windows)
        if self._window is None or self._window[0] != (epoch, turn):
            self._window = None
            self._window = ((epoch, turn), *self._load_window(epoch, turn))
        _, rows, bounds = self._window
        return rows.cut(slice(*bounds[step % steps : step % steps + 2])).cut(self._lane)

    def _load_window(self, epoch: int, turn: int) -> tuple[Rows, np.ndarray]:
        """The window's rows in the order of their steps, and where each step starts."""
        windows, steps = self._batching.windows, self._batching.steps_a_window
        window = int(np.random.default_rng([self._seed, _EPOCH, epoch]).permutation(windows)[turn])
        slices, turns = [], []
        for number, stored in self._stored["training"].items():
            rows = self._read(stored, stored.rows * window // windows, stored.rows * (window + 1) // windows)
            rng = np.random.default_rng([self._seed, _WINDOW, number, epoch, window])
            dealt = (rng.permutation(len(rows.cells)) + rng.integers(steps)) % steps
            slices.append(rows)
            turns.append(dealt.astype(np.min_scalar_type(steps)))
        dealt = np.concatenate(turns)
        bounds = np.cumsum([0, *np.bincount(dealt, minlength=steps)])
        return join(slices).take(np.argsort(dealt, kind="stable")), bounds

    def _prepared(self, rows: Rows) -> tuple[float, Any]:
        return rows.weight, self._objective.prepare(rows) if len(rows.cells) else None

    def _step_batch(self, step: int) -> tuple[float, Any]:
        step = step if self._batching.steps > 1 else 0
        if self._latest is None or self._latest[0] != step:
            self._latest = step, self._prepared(self.batch(step))
        return self._latest[1]

    def _watched_batch(self) -> tuple[float, Any]:
        if self._watched is None:
            rows = self.sample(self._batching.watched, self._batching.watched_fraction)
            self._watched = self._prepared(rows.distinct())
        return self._watched

    def gradient(self, params: Params, step: int) -> tuple[float, float, Params] | None:
        """The weight, the loss and the gradient of this share of the step's batch, if it has any rows."""
        weight, batch = self._step_batch(step)
        return None if batch is None else (weight, *self._objective.gradient(params, batch))

    def watched_loss(self, params: Params) -> tuple[float, float] | None:
        weight, batch = self._watched_batch()
        return None if batch is None else (weight, self._objective.loss(params, batch))

    def touched(self, step: int | None) -> np.ndarray:
        """The vectors that the step's batch needs, or else the watched rows; see `training_sparse`."""
        _, batch = self._watched_batch() if step is None else self._step_batch(step)
        return np.empty(0, np.uint32) if batch is None else batch.touched

    def gradient_and_next(self, params: Params, step: int) -> tuple[Any, np.ndarray]:
        """Both in one round trip."""
        return self.gradient(params, step), self.touched(step + 1)
