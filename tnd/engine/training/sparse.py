"""Steps on a network and a long table of vectors, at a cost that follows the batch and not the table.

A shard says which vectors its next batch touches, gets those with the network, and returns their gradient.
The table and its optimiser state stay on the driver, so a shard keeps nothing that a lost worker could lose.

The optimiser is AdamW (Loshchilov and Hutter, ICLR 2019). A vector x of shape (rank,) changes only in the
steps that touch it, and keeps its own count t of those and a single second moment v:

    g = gradient + penalty · RMS validation error · x
    m ← β₁ m + (1 − β₁) g,    v ← β₂ v + (1 − β₂) mean(g²)
    x ← (1 − rate · decay) x − rate · m / ((1 − β₁ᵗ) √(v / (1 − β₂ᵗ)))
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from tnd.engine.training.loop import Learner, TrainingState, mean_loss
from tnd.engine.training.pools import WorkerPool

_BETA1, _BETA2, _EPSILON = 0.9, 0.99, 1e-12
_ADAM = optax.scale_by_adam(_BETA1, _BETA2)


class SparseParams(NamedTuple):
    """Parameters, or their gradient or moments."""

    network: Any
    vectors: np.ndarray


class TouchedParams(NamedTuple):
    """What a shard's objective gets: `vectors` are the rows `batch.touched` of the table."""

    network: np.ndarray
    vectors: np.ndarray
    step: int


@dataclass(frozen=True)
class AdamWSettings:
    """The vectors' rate as a multiple of the network's, and how far each shrinks at a rate of 1."""

    vector_rate: float
    network_decay: float
    vector_decay: float
    #: For each vector, the slope of a penalty on its length, as a multiple of the RMS validation error.
    penalties: np.ndarray


def first_sparse_state(params: SparseParams) -> TrainingState:
    rows, rank = params.vectors.shape
    moments = np.zeros((rows, rank + 2), np.float32)  # m, v and t
    return TrainingState(params, SparseParams(_ADAM.init(params.network), moments), params)


@jax.jit
def _update_network(network: Any, moments: Any, gradients: list[Any], scalars: Any) -> Any:
    weight, rate, decay = scalars
    direction, moments = _ADAM.update(sum(gradients) / weight, moments)
    return network - rate * (direction + decay * network), moments


def _summed_gradients(
    touched: list[np.ndarray], gradients: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that any shard touched, ascending, and the sum of the shards' gradients for each."""
    if len(touched) == 1:
        return touched[0], gradients[0]
    rows, every = np.concatenate(touched), np.concatenate(gradients)
    order = np.argsort(rows, kind="stable")  # which is quick on sorted runs
    rows = rows[order]
    is_first = np.append(True, rows[1:] != rows[:-1])
    total = every.take(order[is_first], axis=0)
    slots = np.cumsum(is_first) - 1
    repeats = np.flatnonzero(~is_first)
    while len(repeats):  # a round for each further shard that has the row
        is_next = np.append(True, slots[repeats[1:]] != slots[repeats[:-1]])
        at, repeats = repeats[is_next], repeats[~is_next]
        _put(total, slots[at], total.take(slots[at], axis=0) + every.take(order[at], axis=0))
    return rows[is_first], total


def _put(table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """`table[rows] = values`, several times faster as whole records."""
    record = f"V{table.shape[1] * table.itemsize}"
    table.view(record).put(rows, values.view(record))


class SparseLearner(Learner):
    """Each step sends and updates the network, and only the vectors that its batch touches."""

    def __init__(self, settings: AdamWSettings, pool: WorkerPool, state: TrainingState) -> None:
        self.pool = pool
        # Steps write in place, and the state may yet be saved, or be the best.
        self.params, self.moments = (
            SparseParams(each.network, each.vectors.copy()) for each in (state.params, state.moments)
        )
        self._settings = settings
        self._touched: Sequence[np.ndarray] = pool.ask("touched", state.step)
        self._error = np.float32(math.sqrt(state.history[-1]) if state.history else 1)

    def _for_shard(self, touched: np.ndarray, step: int) -> TouchedParams:
        return TouchedParams(self.params.network, self.params.vectors.take(touched, axis=0), step)

    def step(self, step: int, rate: float) -> float:
        touched = [rows for rows in self._touched if len(rows)]
        asked = [(self._for_shard(rows, step), step) for rows in self._touched]
        answers, self._touched = zip(*self.pool.ask_each("gradient_and_next", asked), strict=True)
        if not touched:
            return math.nan
        weights, _, gradients = zip(*filter(None, answers), strict=True)
        scalars = np.array([sum(weights), rate, self._settings.network_decay], np.float32)
        network, moments = _update_network(
            self.params.network, self.moments.network, [each.network for each in gradients], scalars
        )
        self._update_vectors(*_summed_gradients(touched, [each.vectors for each in gradients]), rate)
        self.params = SparseParams(np.asarray(network), self.params.vectors)
        self.moments = SparseParams(moments, self.moments.vectors)
        return mean_loss(answers)

    def _update_vectors(self, rows: np.ndarray, gradient: np.ndarray, rate: float) -> None:
        vectors, moments = self.params.vectors.take(rows, axis=0), self.moments.vectors.take(rows, axis=0)
        gradient = gradient + (self._error * self._settings.penalties.take(rows))[:, None] * vectors
        momentum = _BETA1 * moments[:, :-2] + (1 - _BETA1) * gradient
        squares = np.einsum("ij,ij->i", gradient, gradient) / gradient.shape[1]
        squares = _BETA2 * moments[:, -2] + (1 - _BETA2) * squares
        steps = moments[:, -1] + 1
        unbiased = np.sqrt(squares / (1 - _BETA2**steps)) * (1 - _BETA1**steps)
        rate *= self._settings.vector_rate
        vectors *= 1 - rate * self._settings.vector_decay
        vectors -= momentum * (rate / (unbiased + _EPSILON))[:, None]
        _put(self.params.vectors, rows, vectors)
        _put(self.moments.vectors, rows, np.column_stack([momentum, squares, steps]))

    def validation_loss(self) -> float:
        asked = [(self._for_shard(rows, 0),) for rows in self.pool.ask("touched", None)]
        return mean_loss(self.pool.ask_each("validation_loss", asked))
