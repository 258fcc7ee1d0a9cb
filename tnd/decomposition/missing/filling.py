"""Fits the observed cells of a tensor with gaps, with any solver.

Each round, the solver takes one step on `model + step · residual`, where the residual is zero in the gaps.
A step of 1 is plain imputation. The step 1 / rate makes up for scattered gaps at once, and momentum speeds
up what is left. Both are cut back when the error rises. That suits gaps that fall on all rows alike. For
others these rounds only give a start, from which each row is fitted to its own observed cells.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tnd.decomposition.convergence import momentum_weight, negligible, remaining_gain, report_error
from tnd.decomposition.missing.pattern import MissingPattern
from tnd.decomposition.missing.rows import RowFitter, has_small_rows
from tnd.decomposition.problem import Problem, Solution, choose_route, next_rank
from tnd.engine.tensors.source import Source, Term
from tnd.errors import MemoryBudgetError
from tnd.kernels.linalg import double, eps, left_singular

_SEARCH_TOL, _SETTLED, _LONG_SPAN = 1e-2, 6, 4
_PRIVATE_LEVERAGE, _CELL_LEVERAGE = 0.7, 0.03
# Sweeps by rows have a long tail, in which the model changes only in the gaps.
_ROW_LENIENCE = 3
_SLIVER = 0.04
# A component that is observed far less than the cells are may be fitting the first guess.
_SEEN_ENOUGH = 0.6


def term(problem: Problem, solution: Solution, weight: float = 1.0) -> Term:
    if not all(isinstance(part.array, np.ndarray) for part in solution.parts):
        raise MemoryBudgetError(
            "with missing cells, every factor must fit in memory; give more, or lower the rank"
        )
    return weight, problem.model_type.expander([part.modes for part in solution.parts]), solution.parts


def _unknowns(solution: Solution) -> int:
    return max(part.array.size for part in solution.parts)


def _fill_and_refit(
    problem: Problem, source: Source, missing: MissingPattern, start: Term, tol: float, patient: bool
) -> tuple[Solution, bool]:
    """The solution, whose errors are those of the guesses along the way, and whether the gaps held it up.

    Unless `patient`, the rounds end as soon as they do.
    """
    step = longest = 1.0 if problem.penalised else 1 / missing.rate
    # After a quick fall, uneven gaps leave a slow one that a few rounds do not show.
    span = 1 if missing.scattered or tol >= _SEARCH_TOL else _LONG_SPAN
    streak, reached = 0, missing.close_enough(source)
    guess: Sequence[Term] = [start]
    source.complete(guess, step)
    source.resume = {}
    route = choose_route(problem, source, [])
    best = latest = route.solve()
    best_guess = guess = [term(problem, latest)]
    errors: list[float] = []
    reason, repeating, held_up = "max_iter", False, not missing.scattered
    uneven = not missing.is_even_for(_unknowns(latest))
    patient = patient or not has_small_rows(latest.parts)
    for _ in range(problem.options.sweeps - 1):
        source.complete(guess, step)
        found = route.solve()
        error = source.guess_error + latest.penalty
        enough, judged = negligible(source, error, tol), bool(errors) and not repeating
        # Too long a step can swing between two fits that are equally bad, which looks like convergence.
        promised = missing.rate * (step**2 * source.guess_error - found.errors[-1])
        swinging = judged and step > 1 and max(errors[-1] - error, enough) < (promised - source.floor) / 20
        if swinging or (judged and error > errors[-1]):
            held_up = uneven
            if (not swinging and error - errors[-1] < enough / 10) or (step == 1 and len(guess) == 1):
                latest, reason = best, "converged"
                break
            # Momentum overshoots now and then; if it did so at once, or had no part, the step is too long.
            step = max(1.0, 0.6 * step) if streak < _SETTLED else step
            guess, latest, streak, repeating = best_guess, best, 0, True
            continue
        errors += [] if repeating else [error]
        report_error(source, error * source.energy / (missing.energy or 1))
        best, best_guess, previous, latest = latest, guess, latest, found
        # A step on scattered gaps gains what it promises. If that is a sliver, no pass needs to show it.
        coming = abs(promised) + 10 * eps(source.dtype) * missing.energy
        foreseen = missing.scattered and found.exact and span == 1 and not held_up and len(errors) > 1
        if (
            error <= reached
            or (foreseen and coming < 5 * enough and abs(promised) < _SLIVER * (errors[-2] - error))
            or (len(errors) > 2 * span and remaining_gain(errors, span) < enough)
        ):
            reason = "converged"
            break
        slow = len(errors) > 3 and errors[-2] - errors[-1] > 0.4 * (errors[-3] - errors[-2])
        held_up = held_up or (slow and uneven)
        if slow and uneven and not patient:
            break
        streak, span = (streak + 1, _LONG_SPAN) if (slow or streak) and not repeating else (0, span)
        step, repeating = step if repeating else min(longest, 1.02 * step), False
        push = momentum_weight(streak)
        guess = [term(problem, latest, 1 + push), *([term(problem, previous, -push)] if push else [])]
    source.resume = None
    errors.append(errors[-1] if errors else 0.0)
    held_up = held_up and errors[-1] > 0 and not problem.penalised
    return replace(latest, errors=errors, stop_reason=reason, exact=False), held_up


class _Attempt(NamedTuple):
    solution: Solution
    #: If so, it is only rough, and in no canonical form.
    by_rows: bool
    #: Whether another start might end elsewhere.
    doubtful: bool


def _fit_observed(
    problem: Problem, source: Source, missing: MissingPattern, start: Term, tol: float
) -> _Attempt:
    tol = tol if missing.scattered or problem.penalised else max(tol, _SEARCH_TOL)
    solution, held_up = _fill_and_refit(problem, source, missing, start, tol, problem.penalised)
    if not held_up:
        return _Attempt(solution, False, not missing.scattered)
    fitter = RowFitter(problem, source, missing)
    solution = fitter.fit(solution, _SEARCH_TOL)
    hidden = fitter.least_seen < _SEEN_ENOUGH * missing.observed / source.size
    return _Attempt(solution, True, hidden or not missing.is_ample_for(_unknowns(solution)))


def _finished(problem: Problem, source: Source, missing: MissingPattern, rough: Solution) -> Solution:
    """Converge row by row, and let the solver give its own form to the tensor that this completes."""
    options, kind, fitted = problem.options, problem.model_type.kind, rough
    small = has_small_rows(rough.parts)
    if small and options.tol < _SEARCH_TOL:
        fitted = RowFitter(problem, source, missing).fit(rough, _ROW_LENIENCE * options.tol, _LONG_SPAN - 1)
    guess = term(problem, fitted)
    # A non-negative Tucker model's rows were fitted without their bounds.
    if not small or (kind == "tucker" and vars(options)["nonnegative"]):
        return _fill_and_refit(problem, source, missing, guess, options.tol, patient=True)[0]
    if kind == "cp":
        start = {"init": [part.array for part in fitted.parts[1:]], "starts": 1}
        problem = type(problem)(problem.labels, options.model_copy(update=start))
    source.complete([guess])
    found, errors = choose_route(problem, source, []).solve(), [*fitted.errors, fitted.errors[-1]]
    return replace(found, errors=errors, stop_reason=fitted.stop_reason, exact=False)


def _parameters(solution: Solution) -> int:
    return sum(part.array.size for part in solution.parts)


def _has_private_directions(solution: Solution, missing: MissingPattern) -> bool:
    """Whether some direction is nearly one fibre's own or, with few observations, much of it one cell's."""
    leverages = []
    for part in solution.parts:
        if part.modes:
            matrix = part.array.reshape(math.prod(part.array.shape[: len(part.modes)]), -1)
            vectors, _ = left_singular(double(matrix))
            leverages.append(np.max(np.sum(np.abs(vectors) ** 2, axis=1)))
    private = sum(leverage > _PRIVATE_LEVERAGE for leverage in leverages)
    spiky = math.prod(leverages) > _CELL_LEVERAGE and not missing.is_ample_for(_unknowns(solution))
    return spiky or private >= max(1, len(leverages) - 1)


def fit_observed_at_rank(problem: Problem, source: Source, missing: MissingPattern) -> Solution:
    """A weak or spare component can settle on the first guess, in a block of gaps or in a few of them.

    So where that may have happened, the fit is done again from a guess that lower ranks have made.
    """
    tol, start = problem.options.tol, missing.guess
    best, by_rows, doubtful = _fit_observed(problem, source, missing, start, tol)
    if problem.may_restart and (doubtful or _has_private_directions(best, missing)):
        for stage in problem.lower_ranks():
            start = term(stage, _fit_observed(stage, source, missing, start, _SEARCH_TOL).solution)
    if start is not missing.guess:
        staged, staged_by_rows, _ = _fit_observed(problem, source, missing, start, tol)
        # The direct fit may be ahead by the noise that its parameters can take up, and by no more.
        overfit = min(_parameters(best) / missing.observed, 0.05)
        if staged.errors[-1] <= (1 + overfit) * best.errors[-1] + source.floor:
            best, by_rows = staged, staged_by_rows
    return _finished(problem, source, missing, best) if by_rows else best


def fit_observed_within(problem: Problem, source: Source, missing: MissingPattern) -> Solution:
    """By error: raise the rank until the bound is met, then trim it on the completed tensor.

    With a step of 1, an error on the completed tensor bounds that on the observed cells.
    """
    assert problem.max_error is not None
    start, rank, allowed = missing.guess, 1, 0.95 * problem.max_error**2 * missing.energy
    errors: list[float] = []
    while True:
        staged = problem.with_rank(rank)
        solution, held_up = _fill_and_refit(staged, source, missing, start, _SEARCH_TOL, patient=False)
        if held_up and has_small_rows(solution.parts):
            solution = RowFitter(staged, source, missing).fit(solution, _SEARCH_TOL)
        start, errors = term(staged, solution), [*errors, solution.errors[-1]]
        if errors[-1] <= allowed or not problem.allows_above(rank):
            break
        rank = next_rank(rank)
    source.complete([start])
    source.survey()
    bound = problem.max_error
    problem.max_error = bound * math.sqrt(missing.energy / source.energy) if source.energy else bound
    trimmed = choose_route(problem, source, []).solve()
    problem.max_error = bound
    if _parameters(trimmed) > _parameters(solution):  # it shared the error evenly among dims or bonds
        refitted = choose_route(staged, source, []).solve()
        trimmed = refitted if refitted.errors[-1] <= allowed else trimmed
    return replace(trimmed, errors=[*errors, trimmed.errors[-1]], exact=False)
