"""Alternating least squares for CP, on several starts at once. Kolda and Bader, 2009, section 3.4.

The model is X ≈ Σᵣ a₁[r] ∘ … ∘ a_N[r], and each factor aₙ has shape (starts, rank, size of mode n).
A sweep solves, for each mode n in turn, the normal equations

    (Γₙ + ridge · I) aₙ = Mₙ

where Γₙ is the elementwise product of the other factors' Gram matrices, and Mₙ is the MTTKRP: X summed
against the other factors. The modes of a window share one product with X. Non-negative modes take HALS steps.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tnd.decomposition.convergence import Momentum, remaining_gain
from tnd.kernels.boxes import Modes
from tnd.kernels.cp import contract_inside, normal_matrix, row_gram, unit_rows
from tnd.kernels.least_squares import damped_solve, hals

Starts = list[np.ndarray]
# A start leaves the race if this many times its remaining gain would not bring it level with the best.
_CATCH_UP = 20


def stacked(factor: np.ndarray) -> np.ndarray:
    return factor.reshape(-1, factor.shape[-1])


@dataclass(frozen=True)
class Constraints:
    nonnegative: frozenset[int]
    #: In the data's units, whose `exponent()` is known only after the first pass.
    ridge: float
    exponent: Callable[[], int]
    order: int

    @property
    def weight(self) -> float:
        """The ridge in the solver's units."""
        return self.ridge and self.ridge * 2.0 ** np.clip(self.exponent() * (2 - 2 / self.order), -1000, 1000)

    def penalised(self, normal: np.ndarray) -> np.ndarray:
        return normal + self.weight * np.eye(normal.shape[-1]) if self.ridge else normal

    def update(self, mode: int, normal: np.ndarray, mttkrp: np.ndarray, factor: np.ndarray) -> np.ndarray:
        if mode in self.nonnegative:
            return hals(normal, mttkrp, factor)
        return factor + damped_solve(normal, mttkrp - normal @ factor)

    def sized(self, starts: Starts, energy: float) -> Starts:
        """Starts of about the data's size: a penalty or a constraint would crush ones that are far off."""
        rows = unit_rows(starts)[1]
        sizes = np.prod([row_gram(factor) for factor in rows], axis=0).sum(axis=(1, 2)).real
        scale = (energy / np.maximum(sizes, 1)) ** (0.5 / self.order) if energy else np.ones(len(sizes))
        return [factor * scale[:, None, None] for factor in rows]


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
    constraints: Constraints
    #: For modes whose factors are at full size while the tensor is in these bases' coordinates.
    bases: Mapping[int, np.ndarray]
    #: `Source.condensed`, where sweeps are passes.
    condensed: Callable[[Starts, Callable[[], Starts]], Starts] = lambda start, compute: compute()


@dataclass(frozen=True)
class CpFit:
    #: The best start first.
    factors: Starts
    #: The lowest squared error, with any penalty, after each sweep.
    errors: list[float]
    converged: bool
    final_errors: list[float]
    #: How far off the last error may be, where factors reach beyond the bases that the data was projected on.
    uncertainty: float = 0.0


def sweep(objective: Objective, start: Starts) -> tuple[Starts, np.ndarray]:
    """The factors after one sweep, and each start's squared error with any penalty."""
    *factors, explained = objective.condensed(start, lambda: _updated(objective, start))
    errors = objective.errors(factors, explained)
    constraints = objective.constraints
    if not constraints.ridge:
        return factors, errors
    # The penalty is least when a component's vectors are equally long, which sweeps alone reach slowly.
    weights, units = unit_rows(factors)
    lengths = weights ** (1 / len(factors))
    penalty = constraints.weight * len(factors) * np.sum(lengths**2, axis=1)
    return [unit * lengths[..., None] for unit in units], errors + penalty


def _updated(objective: Objective, start: Starts) -> list[np.ndarray]:
    """The factors after one sweep, and then what each start explains."""
    factors = list(start)
    grams = [row_gram(factor) for factor in start]
    constraints, bases = objective.constraints, objective.bases

    def projected(mode: int) -> np.ndarray:
        return stacked(factors[mode]) @ bases[mode] if mode in bases else stacked(factors[mode])

    for window in objective.windows:
        contracted = objective.contract(
            window, [projected(mode) for mode in range(len(factors)) if mode not in window]
        )
        for position, mode in enumerate(window):
            mttkrp = contract_inside(contracted, [projected(m) for m in window], position)
            mttkrp = (mttkrp @ bases[mode].T if mode in bases else mttkrp).reshape(factors[mode].shape)
            normal = normal_matrix(grams, mode)
            factors[mode] = constraints.update(mode, constraints.penalised(normal), mttkrp, factors[mode])
            grams[mode] = row_gram(factors[mode])
        del contracted
    count = len(mttkrp)
    inner = np.vecdot(factors[mode].reshape(count, -1), mttkrp.reshape(count, -1))
    explained = 2 * inner.real - (normal * grams[mode]).sum(axis=(1, 2)).real
    return [*factors, explained]


def alternate(
    objective: Objective, starts: Starts, max_sweeps: int, span: int, momentum: bool, race: bool = True
) -> CpFit:
    """Sweep until each start has converged or, in a `race`, cannot catch up, judging by `2·span` sweeps."""
    count = len(starts[0])
    final = [factor.copy() for factor in starts]
    final_errors = np.full(count, np.inf)
    converged = np.zeros(count, bool)
    active = np.arange(count)
    fits = Momentum(starts, momentum)
    history: list[np.ndarray] = []
    best: list[float] = []
    for number in range(1, max_sweeps + 1):
        fits.step(partial(sweep, objective))
        final_errors[active] = errors = fits.error
        best.append(float(final_errors.min()))
        # Until there is an earlier span to compare with, the gains are taken not to slow.
        history = [*(history[-2 * span :] or [errors] * span), errors]
        leaving = np.full(len(active), number == max_sweeps)
        if number > span and (number - 1) % span == 0:
            remaining = remaining_gain(history, span)
            enough = objective.enough(errors)
            # An error that is lost in rounding looks level at once, while sweeps still gain digits.
            is_judged = (number > 2 * span) | (errors > enough)
            converged[active] = (np.minimum(remaining, errors) < enough) & is_judged
            leaving |= converged[active]
            if race:
                leaving |= errors - _CATCH_UP * remaining > best[-1]
                # Once one start is as good as can be told, the others have nothing to add.
                leaving |= (converged[active] & (errors <= enough)).any()
        if leaving.any():
            for result, factor in zip(final, fits.arrays, strict=True):
                result[active[leaving]] = factor[leaving]
            if leaving.all():
                break
            fits.keep(~leaving)
            history = [errors[~leaving] for errors in history]
            active = active[~leaving]
    # Among starts that tie, take the first, so that rounding does not choose.
    tied = final_errors <= best[-1] + objective.enough(np.array(best[-1]))
    order = np.argsort(np.where(tied, -1, final_errors), kind="stable")
    best[-1] = float(final_errors[order[0]])
    return CpFit(
        [factor[order] for factor in final], best, bool(converged[order[0]]), final_errors[order].tolist()
    )
