"""When an iteration stops, and the momentum that speeds it up. Errors here are squared errors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from tnd.engine import progress
from tnd.engine.tensors.residuals import relative_error
from tnd.engine.tensors.source import Source
from tnd.kernels.linalg import eps, squared_norm

# Gains that do not slow would promise an endless fall, so each is taken to be at most this share of the last.
_SLOWEST_RATE = 0.98
# However quickly the gains slow, this share of the last one may still be to come.
_LEAST_TO_COME = 0.1


class _Round(Protocol):
    @property
    def converged(self) -> bool: ...


Round = TypeVar("Round", bound=_Round)


def first_converged(rounds: Iterable[Round], limit: int) -> Round:
    """The first round that has converged, or else the last that the limit allows."""
    return next(found for number, found in enumerate(rounds, 1) if found.converged or number >= limit)


def worst(stop_reasons: Iterable[str]) -> str:
    return min(stop_reasons, key=["max_iter", "converged", "exact"].index)


def report_error(source: Source, error: float) -> None:
    progress.current().note(f"error {relative_error(error, source.energy):.6g}")


def error_after_projection(source: Source, projected: np.ndarray, estimate: float) -> float:
    """The squared error once the source is replaced by its projection, or `estimate` if that cancels."""
    lost = source.energy - squared_norm(projected)
    return max(lost, 0.0) if max(lost, estimate) >= source.floor else estimate


def remaining_gain(errors: Any, span: int) -> Any:
    """How much further the error will fall: the geometric series that goes on from the last two spans."""
    earlier = errors[-1 - 2 * span] - errors[-1 - span]
    later = np.abs(errors[-1 - span] - errors[-1])
    rate = later / np.maximum(earlier, later / _SLOWEST_RATE + 1e-300)
    return later * np.maximum(rate / (1 - rate), _LEAST_TO_COME)


def negligible(source: Source, error: Any, tol: float) -> Any:
    """The gain that is not worth another iteration: `tol` of the error's root, plus rounding."""
    rounding = (eps(source.result_dtype) / 2) ** 2 + (5 * eps(float)) ** 2
    return 2 * tol * error + rounding * source.energy


def momentum_weight(streak: Any) -> Any:
    """Nesterov's weight, after so many steps without a restart."""
    return streak / (streak + 3)


class Momentum:
    """Sweeps from `x + momentum_weight · (x − previous x)`. Mitchell, Ye and De Sterck, 2020.

    A sweep that this made worse is undone, and the momentum restarts from nothing. `sweep` takes arrays to
    new ones and their error. Where it gives several errors, they are those of independent fits along the
    arrays' first axis, each with a momentum of its own.
    """

    def __init__(self, start: Sequence[np.ndarray], enabled: bool = True) -> None:
        self.arrays = self._previous = list(start)
        self.error: Any = None
        self._enabled = enabled
        self._streak: Any = np.zeros(())

    def step(self, sweep: Callable[[list[np.ndarray]], tuple[list[np.ndarray], Any]]) -> bool:
        """Take one sweep, and say whether all of it was kept."""
        ahead = self.arrays
        if self._streak.any():
            weight = momentum_weight(self._streak)
            pairs = zip(ahead, self._previous, strict=True)
            ahead = [x + _per_fit(weight, x) * (x - old) for x, old in pairs]
        proposed, error = sweep(ahead)
        undone = False
        if self.error is None or not self._enabled:
            self._streak = np.zeros(np.shape(error))
        else:
            worse = (error > self.error) & (self._streak > 0)
            if undone := bool(worse.any()):
                pairs = zip(self.arrays, proposed, strict=True)
                proposed = [np.where(_per_fit(worse, old), old, new) for old, new in pairs]
                error = np.where(worse, self.error, error)
            self._streak = np.where(worse, 0, self._streak + 1)
        self._previous, self.arrays = self.arrays, proposed
        self.error = error
        return not undone

    def keep(self, fits: np.ndarray) -> None:
        """Go on with only these of several fits."""
        self.arrays = [array[fits] for array in self.arrays]
        self._previous = [array[fits] for array in self._previous]
        self.error = self.error[fits]
        self._streak = self._streak[fits]


def _per_fit(values: np.ndarray, array: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (array.ndim - 1))
