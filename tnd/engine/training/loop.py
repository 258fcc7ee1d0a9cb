"""The training loop: synchronous steps on a team's merged gradient, until the watched loss stops falling."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import jax
import numpy as np
import optax

from tnd.engine import progress
from tnd.engine.training.pools import Team
from tnd.engine.training.shards import Params
from tnd.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Schedule:
    optimizer: Literal["adam", "sgd"] = "adam"
    rate: float = 0.01
    steps: int
    #: Whether the rate falls to zero over `steps`, along a cosine.
    anneal: bool = True
    #: The steps between two looks at the loss.
    interval: int
    #: After so many looks without a gain of `tol`, the rate is cut; after `cuts` cuts, training stops.
    patience: int = 3
    cuts: int = 3
    tol: float
    #: Whether each batch is all the rows that are watched, so that its own loss serves.
    watches_batch: bool
    #: Parameters from before this step are no result, and their loss is no reason to stop.
    least_steps: int = 0


@dataclass(frozen=True)
class State:
    """All that a run needs to go on: batches follow from the seed and `step` alone."""

    params: Params
    moments: Any
    best: Params
    step: int = 0
    best_loss: float = math.inf
    #: The loss at the last gain, the looks since then, and the cuts so far.
    mark: float = math.inf
    stale: int = 0
    cuts: int = 0
    history: tuple[float, ...] = ()
    stop_reason: str | None = None


_CUT = 0.3
_WARM_UP_STEPS = 10


@cache
def _optimizer(name: str) -> tuple[Any, Any]:
    # A row that the model nearly rules out has a huge gradient, which would stall Adam for long after.
    steadied = optax.chain(optax.zero_nans(), optax.clip_by_global_norm(1.0), optax.scale_by_adam(b2=0.99))
    transform = steadied if name == "adam" else optax.identity()

    def update(params: Params, moments: Any, gradients: list[Params], weight: float, rate: float) -> Any:
        mean = jax.tree.map(lambda *parts: sum(parts) / weight, *gradients)
        direction, moments = transform.update(mean, moments)
        return jax.tree.map(lambda value, change: value - rate * change, params, direction), moments

    return jax.jit(transform.init), jax.jit(update)


def mean_loss(answers: Sequence[Any]) -> float:
    """From each share's (weight, loss, …), or None where it had no rows."""
    weights, losses, *_ = zip(*filter(None, answers), strict=True)
    return sum(losses) / sum(weights)


class Learner:
    """Takes steps from a state, and leaves that as it was. Each step sends and updates all parameters."""

    def __init__(self, team: Team, state: State, schedule: Schedule) -> None:
        self.team, self.params, self.moments = team, state.params, state.moments
        self._optimizer = schedule.optimizer

    def step(self, step: int, rate: float) -> float:
        """Returns the batch's loss before the step."""
        if not (answers := list(filter(None, self.team.ask("gradient", self.params, step)))):
            return math.nan
        weights, _, gradients = zip(*answers, strict=True)
        update = _optimizer(self._optimizer)[1]
        params, self.moments = update(self.params, self.moments, list(gradients), float(sum(weights)), rate)
        self.params = jax.tree.map(np.asarray, params)
        return mean_loss(answers)

    def watched_loss(self) -> float:
        return mean_loss(self.team.ask("watched_loss", self.params))


def first_state(params: Params, schedule: Schedule) -> State:
    return State(params, _optimizer(schedule.optimizer)[0](params), params)


def _rate(schedule: Schedule, step: int, cuts: int) -> float:
    rate = schedule.rate * _CUT**cuts
    if schedule.anneal:
        rate *= min(1, (step + 1) / min(_WARM_UP_STEPS, schedule.steps / 4))
        rate *= (1 + math.cos(math.pi * step / schedule.steps)) / 2
    return rate


def _judge(state: State, params: Params, loss: float, schedule: Schedule) -> State:
    """Note the loss of `params`, and decide whether to cut the rate or to stop."""
    if not math.isfinite(loss):
        raise InputError(f"training diverged by step {state.step}; lower learning_rate")
    state = replace(state, history=(*state.history, loss))
    if state.step < schedule.least_steps:
        return state
    if loss < state.best_loss:
        state = replace(state, best=params, best_loss=loss)
    if loss + schedule.tol * abs(loss) < state.mark:
        state = replace(state, mark=loss, stale=0)
    elif state.stale + 1 < schedule.patience:
        state = replace(state, stale=state.stale + 1)
    elif state.cuts < schedule.cuts:
        state = replace(state, stale=0, cuts=state.cuts + 1)
    else:
        return replace(state, stop_reason="converged")
    return replace(state, stop_reason="epochs") if state.step >= schedule.steps else state


def train(
    team: Team,
    state: State,
    schedule: Schedule,
    label: str = "training",
    learner: Callable[[Team, State, Schedule], Learner] = Learner,
) -> Iterator[State]:
    """Yield the state after each look at the loss. The last has a `stop_reason`; `best` is the result."""
    report = progress.current()
    report.begin(label, schedule.steps, "steps")
    while state.stop_reason is None:
        learning, stop = learner(team, state, schedule), min(state.step + schedule.interval, schedule.steps)
        for step in range(state.step, stop):
            judged = learning.params
            loss = learning.step(step, _rate(schedule, step, state.cuts))
            report.advance(1)
        if not schedule.watches_batch:
            judged, loss = learning.params, learning.watched_loss()
        state = replace(state, params=learning.params, moments=learning.moments, step=stop)
        state = _judge(state, judged, loss, schedule)
        report.note(f"loss {loss:.5g}")
        yield state
