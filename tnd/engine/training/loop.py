"""The training loop: synchronous steps on a pool's summed gradient, until the validation loss stalls.

A step is θ ← θ − rate · d, where d is the batch's mean gradient, as it is (SGD) or clipped and rescaled by
Adam (Kingma and Ba, ICLR 2015). At step t of T, after c cuts, the rate is

    schedule.rate · 0.3^c · min(1, (t + 1) / warm-up) · (1 + cos(π t / T)) / 2,

without the last two factors unless it anneals. A check measures the validation loss and keeps the best θ.
A killed run goes on from its last saved check.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, Self

import dask
import jax
import numpy as np
import optax

from tnd.engine import checkpoint, progress
from tnd.engine.training.pools import WorkerPool
from tnd.engine.training.shards import Params
from tnd.errors import InputError

_RATE_CUT = 0.3
_WARM_UP_STEPS = 10  # Adam's first estimates of the gradient's size are rough
# Checks can be milliseconds apart, so the state is saved this many times less often than would be allowed.
_SAVING_MARGIN = 5
_STOP_REASONS = (None, "converged", "epochs")


@dataclass(frozen=True, kw_only=True)
class TrainingSchedule:
    optimizer: Literal["adam", "sgd"] = "adam"
    rate: float = 0.01
    steps: int
    anneal: bool = True
    #: The steps between two checks.
    interval: int
    #: After so many checks without a relative gain of `tol`, the rate is cut; after `cuts` cuts, it stops.
    patience: int = 3
    cuts: int = 3
    tol: float
    #: Whether each batch is all the rows and none are held out, so that a check can use the step's own loss.
    checks_batch_loss: bool = False
    #: Parameters from before this step are no result, and their loss is no reason to stop.
    least_steps: int = 0


@dataclass(frozen=True)
class TrainingState:
    """All that a run needs to go on: batches follow from the seed and `step` alone."""

    params: Params
    moments: Any
    best: Params
    step: int = 0
    best_loss: float = math.inf
    loss_at_last_gain: float = math.inf
    checks_without_gain: int = 0
    cuts: int = 0
    history: tuple[float, ...] = ()
    stop_reason: str | None = None

    def to_arrays(self) -> list[np.ndarray]:
        counts = [self.step, self.checks_without_gain, self.cuts, _STOP_REASONS.index(self.stop_reason)]
        losses = [self.best_loss, self.loss_at_last_gain, *self.history]
        return [*map(np.asarray, [counts, losses, *jax.tree.leaves((self.params, self.moments, self.best))])]

    def restored(self, arrays: list[np.ndarray]) -> Self:
        """The state of the same run that `to_arrays` made these of."""
        step, checks, cuts, stop = arrays[0].tolist()
        best_loss, at_gain, *history = arrays[1].tolist()
        structure = jax.tree.structure((self.params, self.moments, self.best))
        trees: tuple[Any, Any, Any] = jax.tree.unflatten(structure, arrays[2:])
        return type(self)(*trees, step, best_loss, at_gain, checks, cuts, tuple(history), _STOP_REASONS[stop])


@cache
def _optimizer(name: str) -> tuple[Any, Any]:
    """The compiled functions that make the first moments, and that take a step."""
    # A row that the model nearly rules out has a huge gradient, which would stall Adam for long after.
    clipped = optax.chain(optax.zero_nans(), optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))
    transform = clipped if name == "adam" else optax.identity()

    def update(params: Params, moments: Any, gradients: Sequence[Params], weight: float, rate: float) -> Any:
        mean = jax.tree.map(lambda *parts: sum(parts) / weight, *gradients)
        direction, moments = transform.update(mean, moments)
        return jax.tree.map(lambda value, change: value - rate * change, params, direction), moments

    return jax.jit(transform.init), jax.jit(update)


def mean_loss(answers: Sequence[Any]) -> float:
    """The loss a row, from each shard's (weight, loss, …), or None where it had no rows."""
    weights, losses, *_ = zip(*filter(None, answers), strict=True)
    return sum(losses) / sum(weights)


class Learner:
    """Takes steps from a state, and leaves that as it was. Each step sends and updates all parameters."""

    def __init__(self, optimizer: str, pool: WorkerPool, state: TrainingState) -> None:
        self.pool = pool
        self.params, self.moments = state.params, state.moments
        self._update = _optimizer(optimizer)[1]

    def step(self, step: int, rate: float) -> float:
        """Returns the batch's loss before the step."""
        if not (answers := list(filter(None, self.pool.ask("gradient", self.params, step)))):
            return math.nan
        weights, _, gradients = zip(*answers, strict=True)
        params, self.moments = self._update(self.params, self.moments, gradients, float(sum(weights)), rate)
        self.params = jax.tree.map(np.asarray, params)
        return mean_loss(answers)

    def validation_loss(self) -> float:
        return mean_loss(self.pool.ask("validation_loss", self.params))


def first_state(params: Params, schedule: TrainingSchedule) -> TrainingState:
    return TrainingState(params, _optimizer(schedule.optimizer)[0](params), params)


def _rate(schedule: TrainingSchedule, step: int, cuts: int) -> float:
    rate = schedule.rate * _RATE_CUT**cuts
    if schedule.anneal:
        rate *= min(1, (step + 1) / min(_WARM_UP_STEPS, schedule.steps / 4))
        rate *= (1 + math.cos(math.pi * step / schedule.steps)) / 2
    return rate


def _checked(state: TrainingState, params: Params, loss: float, schedule: TrainingSchedule) -> TrainingState:
    """Note the loss of `params`, and decide whether to cut the rate or to stop."""
    if not math.isfinite(loss):
        raise InputError(f"training diverged by step {state.step}; lower learning_rate")
    state = replace(state, history=(*state.history, loss))
    if state.step < schedule.least_steps:
        return state
    if loss < state.best_loss:
        state = replace(state, best=params, best_loss=loss)
    if loss + schedule.tol * abs(loss) < state.loss_at_last_gain:
        state = replace(state, loss_at_last_gain=loss, checks_without_gain=0)
    elif state.checks_without_gain + 1 < schedule.patience:
        state = replace(state, checks_without_gain=state.checks_without_gain + 1)
    elif state.cuts < schedule.cuts:
        state = replace(state, checks_without_gain=0, cuts=state.cuts + 1)
    else:
        return replace(state, stop_reason="converged")
    return replace(state, stop_reason="epochs") if state.step >= schedule.steps else state


def _to_next_check(learner: Learner, state: TrainingState, schedule: TrainingSchedule) -> TrainingState:
    report = progress.current()
    stop = min(state.step + schedule.interval, schedule.steps)
    for step in range(state.step, stop):
        measured = learner.params
        loss = learner.step(step, _rate(schedule, step, state.cuts))
        report.advance(1)
    if not schedule.checks_batch_loss:
        measured, loss = learner.params, learner.validation_loss()
    report.note(f"loss {loss:.5g}")
    state = replace(state, params=learner.params, moments=learner.moments, step=stop)
    return _checked(state, measured, loss, schedule)


def train(
    learner: Callable[..., Learner], first: TrainingState, schedule: TrainingSchedule, label: str, key: Any
) -> TrainingState:
    """The last state, whose `best` is the result. `key` is whatever else but the data decides the course."""
    journal = checkpoint.current()
    name = f"training-{dask.base.tokenize(first.to_arrays(), schedule, key)}"
    stored = journal.load(name)
    state = saved = first.restored(stored) if stored else first
    nbytes = sum(array.nbytes for array in state.to_arrays())
    since = time.perf_counter()
    progress.current().begin(label, schedule.steps, "steps")
    try:
        while state.stop_reason is None:
            state = _to_next_check(learner(state), state, schedule)
            if journal.is_due((time.perf_counter() - since) / _SAVING_MARGIN, nbytes):
                journal.save(name, (saved := state).to_arrays())
                since = time.perf_counter()
    finally:  # also on a termination signal, and at the end, since another start may follow
        if state is not saved:
            journal.save(name, state.to_arrays())
    return state
