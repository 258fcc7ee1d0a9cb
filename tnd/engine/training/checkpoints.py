"""Saves a training run's state as it goes, so that a killed run goes on from its last check of the loss."""

import time
from collections.abc import Callable
from typing import Any

import dask
import jax
import numpy as np

from tnd.engine import checkpoint
from tnd.engine.training.loop import Learner, TrainingSchedule, TrainingState, train

# Checks can be milliseconds apart, so the state is saved this many times less often than would be allowed.
_SAVING_MARGIN = 5
_STOP_REASONS = (None, "converged", "epochs")


def _arrays(state: TrainingState) -> list[np.ndarray]:
    counts = [state.step, state.checks_without_gain, state.cuts, _STOP_REASONS.index(state.stop_reason)]
    losses = [state.best_loss, state.loss_at_last_gain, *state.history]
    return [np.array(counts), np.array(losses), *map(np.asarray, jax.tree.leaves(_trees(state)))]


def _trees(state: TrainingState) -> tuple[Any, Any, Any]:
    return state.params, state.moments, state.best


def _restored(arrays: list[np.ndarray], like: TrainingState) -> TrainingState:
    step, checks, cuts, stop = arrays[0].tolist()
    best_loss, at_gain, *history = arrays[1].tolist()
    trees: tuple[Any, Any, Any] = jax.tree.unflatten(jax.tree.structure(_trees(like)), arrays[2:])
    return TrainingState(*trees, step, best_loss, at_gain, checks, cuts, tuple(history), _STOP_REASONS[stop])


def train_with_checkpoints(
    learner: Callable[..., Learner], first: TrainingState, schedule: TrainingSchedule, label: str, key: Any
) -> TrainingState:
    """The last state of `train`. `key` is whatever else besides the data decides the run's course."""
    journal = checkpoint.current()
    name = f"training-{dask.base.tokenize(_arrays(first), schedule, key)}"
    stored = journal.load(name)
    state = saved = _restored(stored, first) if stored else first
    nbytes = sum(array.nbytes for array in _arrays(state))
    since = time.perf_counter()
    try:
        for state in train(learner, saved, schedule, label):
            if journal.is_due((time.perf_counter() - since) / _SAVING_MARGIN, nbytes):
                journal.save(name, _arrays(saved := state))
                since = time.perf_counter()
    finally:  # also on a termination signal, and at the end, since another start may follow
        if state is not saved:
            journal.save(name, _arrays(state))
    return state
