"""Alternating least squares for CP, on several starts at once, in memory or over passes.

Factors have shape (starts, rank, size). Momentum with restarts follows Mitchell, Ye and De Sterck, 2020.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tnd.decomposition.problem import remaining_gain
from tnd.kernels.boxes import Modes
from tnd.kernels.cp import contract_inside

Starts = list[np.ndarray]
# Keeps a component that the others duplicate where it is, and changes no fixed point.
_DAMPING = 1e-13


def stacked(factor: np.ndarray) -> np.ndarray:
    return factor.reshape(-1, factor.shape[-1])


def normal_matrix(grams: Sequence[np.ndarray], mode: int) -> np.ndarray:
    product, *rest = (gram for other, gram in enumerate(grams) if other != mode)
    for gram in rest:
        product = product * gram
    return product


def row_gram(factor: np.ndarray) -> np.ndarray:
    return factor.conj() @ factor.mT


def damped_solve(normal: np.ndarray, target: np.ndarray) -> np.ndarray:
    damped = normal.copy()
    diagonal = np.einsum("...ii->...i", damped)
    diagonal += np.where(diagonal == 0, 1, _DAMPING * diagonal)
    return np.linalg.solve(damped, target)


def unit_rows(factors: Starts) -> tuple[np.ndarray, Starts]:
    """Each component's weight, and its factors at unit length."""
    lengths = [np.linalg.norm(factor, axis=-1, keepdims=True) for factor in factors]
    units = [
        np.where(length > 0, factor / np.where(length > 0, length, 1), factor.shape[-1] ** -0.5)
        for factor, length in zip(factors, lengths, strict=True)
    ]
    return np.prod(lengths, axis=0)[..., 0], units


@dataclass(frozen=True)
class Objective:
    """The tensor to fit, seen through what ALS needs of it."""

    #: `(window, stacked factors outside it) -> contract_outside(tensor, ...)`
    contract: Callable[[Modes, list[np.ndarray]], np.ndarray]
    windows: Sequence[Modes]
    #: `(factors, each start's 2⟨tensor, model⟩ − ‖model‖²) -> each start's squared error`
    errors: Callable[[Starts, np.ndarray], np.ndarray]
    #: The gain that is not worth going on for, given the squared error.
    enough: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Result:
    #: The best start first.
    factors: Starts
    #: The lowest squared error after each sweep.
    errors: list[float]
    converged: bool


def sweep(objective: Objective, start: Starts) -> tuple[Starts, np.ndarray]:
    factors, grams = list(start), [row_gram(factor) for factor in start]
    for window in objective.windows:
        partial = objective.contract(
            window, [stacked(f) for mode, f in enumerate(factors) if mode not in window]
        )
        for position, mode in enumerate(window):
            mttkrp = contract_inside(partial, [stacked(factors[m]) for m in window], position)
            mttkrp, normal = mttkrp.reshape(factors[mode].shape), normal_matrix(grams, mode)
            factors[mode] = factors[mode] + damped_solve(normal, mttkrp - normal @ factors[mode])
            grams[mode] = row_gram(factors[mode])
        del partial
    count = len(mttkrp)
    inner = np.vecdot(factors[mode].reshape(count, -1), mttkrp.reshape(count, -1))
    explained = 2 * inner.real - (normal * grams[mode]).sum(axis=(1, 2)).real
    return factors, objective.errors(factors, explained)


def alternate(objective: Objective, starts: Starts, max_sweeps: int, span: int, momentum: bool) -> Result:
    """Sweep until each start has converged or cannot catch up, judging by its last `2·span` sweeps."""
    final = [factor.copy() for factor in starts]
    final_errors, converged = np.full(len(starts[0]), np.inf), np.zeros(len(starts[0]), bool)
    active, streak = np.arange(len(starts[0])), np.zeros(len(starts[0]))
    factors = previous = starts
    history: list[np.ndarray] = []
    best: list[float] = []
    for number in range(1, max_sweeps + 1):
        push = (streak / (streak + 3))[:, None, None]
        ahead = [f + push * (f - p) for f, p in zip(factors, previous, strict=True)] if momentum else factors
        proposed, errors = sweep(objective, ahead)
        # A step that momentum made worse is undone, and the momentum starts from nothing.
        if momentum and history and (worse := (errors > history[-1]) & (streak > 0)).any():
            proposed = [
                np.where(worse[:, None, None], f, new) for f, new in zip(factors, proposed, strict=True)
            ]
            errors, streak = np.where(worse, history[-1], errors), np.where(worse, -1, streak)
        previous, factors, streak = factors, proposed, streak + (number > 1)
        streak = np.maximum(streak, 0)
        history = [*history[-2 * span :], errors]
        final_errors[active] = errors
        best.append(float(final_errors.min()))
        leaving = np.full(len(active), number == max_sweeps)
        if number > 2 * span and number % span == 0:
            remaining = remaining_gain(history, span)
            converged[active] = np.minimum(remaining, errors) < objective.enough(errors)
            hopeless = errors - 20 * remaining > best[-1]
            leaving |= converged[active] | hopeless
            # Once one start is as good as can be told, the others have nothing to add.
            leaving |= bool((converged[active] & (errors <= objective.enough(errors))).any())
        if leaving.any():
            for result, factor in zip(final, factors, strict=True):
                result[active[leaving]] = factor[leaving]
            factors, previous, history = (
                [array[~leaving] for array in group] for group in (factors, previous, history)
            )
            active, streak = active[~leaving], streak[~leaving]
            if not len(active):
                break
    # Among starts that tie, take the first, so that rounding does not choose.
    tied = final_errors <= best[-1] + objective.enough(np.array(best[-1]))
    order = np.argsort(np.where(tied, -1, final_errors), kind="stable")
    best[-1] = float(final_errors[order[0]])
    return Result([factor[order] for factor in final], best, bool(converged[order[0]]))
