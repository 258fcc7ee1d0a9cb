"""Saves a training run's state as it goes, so that a killed run goes on from its last look at the loss."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import dask
import jax
import numpy as np

from tnd.engine import checkpoint
from tnd.engine.training.loop import State

# Looks can be milliseconds apart, so the state is saved this many times less often than would be allowed.
_THRIFT = 5
_STOP_REASONS = (None, "converged", "epochs")


def _arrays(state: State) -> list[np.ndarray]:
    counts = [state.step, state.stale, state.cuts, _STOP_REASONS.index(state.stop_reason)]
    losses = [state.best_loss, state.mark, *state.history]
    return [np.array(counts), np.array(losses), *map(np.asarray, jax.tree.leaves(_trees(state)))]


def _trees(state: State) -> tuple[Any, Any, Any]:
    return state.params, state.moments, state.best


def _restored(arrays: list[np.ndarray], like: State) -> State:
    (step, stale, cuts, reason), (best_loss, mark, *history) = arrays[0].tolist(), arrays[1].tolist()
    params, moments, best = jax.tree.unflatten(jax.tree.structure(_trees(like)), arrays[2:])
    return State(
        params, moments, best, step, best_loss, mark, stale, cuts, tuple(history), _STOP_REASONS[reason]
    )


def last_state(train: Callable[[State], Iterator[State]], first: State, *problem: Any) -> State:
    """Where `train` ends. `problem` is whatever besides `first` and the data decides its course."""
    journal = checkpoint.current()
    name = f"training-{dask.base.tokenize(_arrays(first), problem)}"
    stored = journal.load(name)
    state = saved = _restored(stored, first) if stored else first
    nbytes = sum(array.nbytes for array in _arrays(state))
    since = time.perf_counter()
    try:
        for state in train(saved):
            if journal.is_due((time.perf_counter() - since) / _THRIFT, nbytes):
                journal.save(name, _arrays(saved := state))
                since = time.perf_counter()
    finally:  # also on a termination signal, and at the end, since another start may follow
        if state is not saved:
            journal.save(name, _arrays(state))
    return state
