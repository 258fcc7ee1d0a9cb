"""Steps on a network and a long table of vectors, at a cost that follows the batch and not the table.

A share says which vectors its next batch touches, gets those with the network, and returns their gradient.
The table and its optimiser state stay on the driver, so a share keeps nothing that a lost worker could lose.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from tnd.engine.training.loop import Learner, Schedule, State, mean_loss
from tnd.engine.training.pools import Team

_MOMENTUM, _MEMORY, _TINY = 0.9, 0.99, 1e-12
_ADAM = optax.scale_by_adam(_MOMENTUM, _MEMORY)


class Tabled(NamedTuple):
    """Parameters, or their gradient or moments."""

    network: Any
    vectors: np.ndarray


class Sent(NamedTuple):
    """What a share's objective gets: `vectors` are the rows `batch.touched` of the table."""

    network: np.ndarray
    vectors: np.ndarray
    step: int


@dataclass(frozen=True)
class Pace:
    """The vectors' rate as a multiple of the network's, and how far each shrinks at a rate of 1."""

    vector_rate: float
    network_decay: float
    vector_decay: float
    #: For each vector, the slope of a penalty on its length, as a multiple of the watched RMS error.
    penalties: np.ndarray


def first_sparse_state(params: Tabled) -> State:
    # Beside a vector's momentum stand its mean squared gradient and its own count of steps.
    rows, size = params.vectors.shape
    return State(params, Tabled(_ADAM.init(params.network), np.zeros((rows, size + 2), np.float32)), params)


@jax.jit
def _update_network(network: Any, moments: Any, gradients: list[Any], figures: Any) -> Any:
    weight, rate, decay = figures
    direction, moments = _ADAM.update(sum(gradients) / weight, moments)
    return network - rate * (direction + decay * network), moments


def _merged(touched: list[np.ndarray], gradients: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    if len(touched) == 1:
        return touched[0], gradients[0]
    rows, every = np.concatenate(touched), np.concatenate(gradients)
    order = np.argsort(rows, kind="stable")  # which is quick on sorted runs
    rows = rows[order]
    is_first = np.append(True, rows[1:] != rows[:-1])
    total, places = every.take(order[is_first], axis=0), np.cumsum(is_first) - 1
    repeats = np.flatnonzero(~is_first)
    while len(repeats):  # a round for each further share that has the row
        is_next = np.append(True, places[repeats[1:]] != places[repeats[:-1]])
        at, repeats = repeats[is_next], repeats[~is_next]
        _put(total, places[at], total.take(places[at], axis=0) + every.take(order[at], axis=0))
    return rows[is_first], total


def _put(table: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """`table[rows] = values`, several times faster as whole records."""
    record = f"V{table.shape[1] * table.itemsize}"
    table.view(record).put(rows, values.view(record))


class SparseLearner(Learner):
    """AdamW, in which a vector and its moments change only in the steps that touch it."""

    def __init__(self, team: Team, state: State, schedule: Schedule, pace: Pace) -> None:
        super().__init__(team, state, schedule)
        # Steps write in place, and the state may yet be saved, or be the best.
        self.params, self.moments = (
            Tabled(each.network, each.vectors.copy()) for each in (state.params, state.moments)
        )
        self._pace, self._touched = pace, team.ask("touched", state.step)
        self._error = np.float32(math.sqrt(state.history[-1]) if state.history else 1)

    def _sent(self, touched: np.ndarray, step: int) -> Sent:
        return Sent(self.params.network, self.params.vectors.take(touched, axis=0), step)

    def step(self, step: int, rate: float) -> float:
        touched = [rows for rows in self._touched if len(rows)]
        asked = [(self._sent(rows, step), step) for rows in self._touched]
        answers, self._touched = zip(*self.team.ask_each("gradient_and_next", asked), strict=True)  # type: ignore[assignment]
        if not touched:
            return math.nan
        weights, _, gradients = zip(*filter(None, answers), strict=True)
        figures = np.array([sum(weights), rate, self._pace.network_decay], np.float32)
        network, moments = _update_network(
            self.params.network, self.moments.network, [each.network for each in gradients], figures
        )
        self._update_vectors(*_merged(touched, [each.vectors for each in gradients]), rate)
        self.params = Tabled(np.asarray(network), self.params.vectors)
        self.moments = Tabled(moments, self.moments.vectors)
        return mean_loss(answers)

    def _update_vectors(self, rows: np.ndarray, gradient: np.ndarray, rate: float) -> None:
        vectors, moments = self.params.vectors.take(rows, axis=0), self.moments.vectors.take(rows, axis=0)
        gradient = gradient + (self._error * self._pace.penalties.take(rows))[:, None] * vectors
        momentum = _MOMENTUM * moments[:, :-2] + (1 - _MOMENTUM) * gradient
        squares = np.einsum("ij,ij->i", gradient, gradient) / gradient.shape[1]
        squares, steps = _MEMORY * moments[:, -2] + (1 - _MEMORY) * squares, moments[:, -1] + 1
        unbiased = np.sqrt(squares / (1 - _MEMORY**steps)) * (1 - _MOMENTUM**steps)
        rate *= self._pace.vector_rate
        vectors *= 1 - rate * self._pace.vector_decay
        vectors -= momentum * (rate / (unbiased + _TINY))[:, None]
        _put(self.params.vectors, rows, vectors)
        _put(self.moments.vectors, rows, np.column_stack([momentum, squares, steps]))

    def watched_loss(self) -> float:
        asked = [(self._sent(rows, 0),) for rows in self.team.ask("touched", None)]
        return mean_loss(self.team.ask_each("watched_loss", asked))
