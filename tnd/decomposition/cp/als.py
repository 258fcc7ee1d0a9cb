"""Alternating least squares for CP, on several starts at once. Kolda and Bader, 2009, section 3.4.

The model is X ≈ Σᵣ a₁[r] ∘ … ∘ a_N[r], and each factor aₙ has shape (starts, rank, size of mode n).
A sweep solves, for each mode n in turn, the normal equations

    (Γₙ + ridge · I + μ · diag Γₙ) aₙ = Mₙ

where Γₙ is the elementwise product of the other factors' Gram matrices, and Mₙ is the MTTKRP: X summed
against the other factors. The modes of a window share one product with X. Non-negative modes take HALS steps.

Least squares often has no best CP model: components grow and cancel without end, for ever smaller gains. So
with E the squared error, and w[r] a component's norm as a share of the tensor's, sweeps lower

    E · (1 + Σᵣ w[r]) ^ restraint

which takes μ[r] = restraint · E / (2 ‖X‖² · w[r] · (1 + Σᵣ w[r])). Growth must then pay for itself with a
share of the error, whatever the data's units and noise, and an exact fit stays exact.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from tnd.decomposition.convergence import Momentum, remaining_gain
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Modes, others
from tnd.kernels.cp import contract_inside, normal_matrix, row_gram, unit_rows
from tnd.kernels.least_squares import damped_solve, hals

Starts = list[np.ndarray]
# A start leaves the race if this many times its remaining gain would not bring it level with the best.
_CATCH_UP = 20
# The restraint takes weaker components to have about this w, so that it cannot crush them.
_LEAST_SHARE = 0.01


def component_energies(factors: Starts) -> np.ndarray:
    return reduce(np.multiply, (np.vecdot(factor, factor).real for factor in factors))


@dataclass(frozen=True)
class Constraints:
    nonnegative: frozenset[int]
    #: In the data's units.
    ridge: float
    restraint: float
    #: Its units and energy are known only after the first pass.
    source: Source

    @property
    def weight(self) -> float:
        """The ridge in the solver's units."""
        exponent = self.source.rescale.exponent * (2 - 2 / self.source.order)
        return self.ridge * 2.0 ** np.clip(exponent, -1000, 1000)

    def _shares(self, factors: Starts) -> np.ndarray:
        return np.sqrt(component_energies(factors) / (self.source.energy or 1) + _LEAST_SHARE**2)

    def surcharge(self, factors: Starts) -> np.ndarray:
        """The share by which the restraint raises the squared error."""
        return np.expm1(self.restraint * np.log1p(self._shares(factors).sum(axis=-1)))

    def damping(self, factors: Starts, error: np.ndarray | float) -> np.ndarray:
        """μ for each component, given the squared error."""
        shares = self._shares(factors)
        pull = self.restraint * np.maximum(error, 0) / (2 * (self.source.energy or 1))
        return (pull / (1 + shares.sum(axis=-1)))[..., None] / shares

    def penalised(self, normal: np.ndarray, damping: np.ndarray) -> np.ndarray:
        penalised = normal.copy()
        diagonal = np.einsum("...ii->...i", penalised)
        diagonal *= 1 + damping
        if self.ridge:
            diagonal += self.weight
        return penalised

    def update(self, mode: int, normal: np.ndarray, mttkrp: np.ndarray, factor: np.ndarray) -> np.ndarray:
        if mode in self.nonnegative:
            return hals(normal, mttkrp, factor)
        return factor + damped_solve(normal, mttkrp - normal @ factor)

    def sized(self, starts: Starts, energy: float) -> Starts:
        """Starts of about the data's size: a penalty or a constraint would crush ones that are far off."""
        rows = unit_rows(starts)[1]
        sizes = np.prod([row_gram(factor) for factor in rows], axis=0).sum(axis=(1, 2)).real
        scale = (energy / np.maximum(sizes, 1)) ** (0.5 / len(starts)) if energy else np.ones(len(sizes))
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
    #: The squared error that `errors` leaves out, and that no factor changes.
    outside: float = 0.0
    #: `Source.condensed`, where sweeps are passes.
    condensed: Callable[[Starts, Callable[[], Starts]], Starts] = lambda start, compute: compute()


@dataclass(frozen=True)
class CpFit:
    #: The best start first.
    factors: Starts
    #: The lowest squared error, with any penalty, after each sweep; the last has no restraint in it.
    errors: list[float]
    converged: bool
    final_errors: list[float]
    #: How far off the last error may be, where factors reach beyond the bases that the data was projected on.
    uncertainty: float = 0.0


def sweep(objective: Objective, before: np.ndarray | None, start: Starts) -> tuple[Starts, np.ndarray]:
    """The factors after one sweep, and each start's squared error with any penalty, which was `before`."""
    constraints, outside = objective.constraints, objective.outside
    damping = np.zeros(()) if before is None else constraints.damping(start, outside + before)
    *factors, explained = objective.condensed(start, lambda: _updated(objective, start, damping))
    errors = objective.errors(factors, explained)
    if not constraints.ridge:
        return factors, errors + (outside + errors) * constraints.surcharge(factors)
    # The penalty is least when a component's vectors are equally long, which sweeps alone reach slowly.
    weights, units = unit_rows(factors)
    lengths = weights ** (1 / len(factors))
    penalty = constraints.weight * len(factors) * np.sum(lengths**2, axis=1)
    return [unit * lengths[..., None] for unit in units], errors + penalty


def _updated(objective: Objective, start: Starts, damping: np.ndarray) -> list[np.ndarray]:
    """The factors after one sweep, and then what each start explains."""
    factors = list(start)
    grams = [row_gram(factor) for factor in start]
    constraints, bases = objective.constraints, objective.bases

    def projected(mode: int) -> np.ndarray:
        stacked = factors[mode].reshape(-1, factors[mode].shape[-1])
        return stacked @ bases[mode] if mode in bases else stacked

    for window in objective.windows:
        contracted = objective.contract(window, [projected(m) for m in others(len(factors), window)])
        for position, mode in enumerate(window):
            mttkrp = contract_inside(contracted, [projected(m) for m in window], position)
            mttkrp = (mttkrp @ bases[mode].T if mode in bases else mttkrp).reshape(factors[mode].shape)
            normal = normal_matrix(grams, mode)
            penalised = constraints.penalised(normal, damping)
            factors[mode] = constraints.update(mode, penalised, mttkrp, factors[mode])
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
        fits.step(partial(sweep, objective, fits.error))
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
    surcharge = objective.constraints.surcharge(final)
    final_errors = (final_errors - objective.outside * surcharge) / (1 + surcharge)
    best[-1] = float(final_errors[order[0]])
    ranked = [factor[order] for factor in final]
    return CpFit(ranked, best, bool(converged[order[0]]), final_errors[order].tolist())
