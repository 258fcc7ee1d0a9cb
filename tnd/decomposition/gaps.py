"""Fits the observed cells of a tensor with gaps, with any solver.

Each round, the solver takes one step on `model + step · residual`, where the residual is zero in the gaps.
A step of 1 is plain imputation. The step 1 / rate makes up for scattered gaps at once, and momentum speeds
up gaps in blocks. Both are cut back when the error rises.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tnd.decomposition.census import Census
from tnd.decomposition.problem import (
    Problem,
    Solution,
    choose_route,
    negligible,
    next_rank,
    remaining_gain,
    report_error,
)
from tnd.engine.source import Source, Term
from tnd.errors import MemoryBudgetError
from tnd.kernels.linalg import double, eps, left_singular

_SEARCH_TOL, _SETTLED = 1e-2, 6
# On exact data the error falls by a steady factor a pass, and further digits are not worth theirs.
_CLOSE_ENOUGH = 1e-11
_PRIVATE_LEVERAGE = 0.7


def term(problem: Problem, solution: Solution, weight: float = 1.0) -> Term:
    if not all(isinstance(part.array, np.ndarray) for part in solution.parts):
        raise MemoryBudgetError(
            "with missing cells, every factor must fit in memory; give more, or lower the rank"
        )
    return weight, problem.model_type.expander([part.modes for part in solution.parts]), solution.parts


def fit_observed(problem: Problem, source: Source, census: Census, start: Term, tol: float) -> Solution:
    """By rank. The solution's errors are those of the guesses along the way."""
    step = longest = 1.0 if problem.penalised else 1 / census.rate
    streak, span, reached = 0, 1, max(eps(source.result_dtype), _CLOSE_ENOUGH) ** 2 * census.energy
    guess: Sequence[Term] = [start]
    source.complete(guess, step)
    source.resume = {}
    route = choose_route(problem, source, [])
    best = latest = route.solve()
    best_guess = guess = [term(problem, latest)]
    errors: list[float] = []
    reason, repeating = "max_iter", False
    for _ in range(problem.options.sweeps - 1):
        source.complete(guess, step)
        found = route.solve()
        error = source.guess_error + latest.penalty
        enough = negligible(source, error, tol)
        if errors and not repeating and error > errors[-1]:
            if error - errors[-1] < enough / 10 or (step == 1 and len(guess) == 1):
                latest, reason = best, "converged"
                break
            # Momentum overshoots now and then; if it did so at once, or had no part, the step is too long.
            step = max(1.0, 0.6 * step) if streak < _SETTLED else step
            guess, latest, streak, repeating = best_guess, best, 0, True
            continue
        errors += [] if repeating else [error]
        report_error(source, error * source.energy / (census.energy or 1))
        best, best_guess, previous, latest = latest, guess, latest, found
        if error <= reached or (len(errors) > 2 * span and remaining_gain(errors, span) < enough):
            reason = "converged"
            break
        slow = len(errors) > 3 and errors[-2] - errors[-1] > 0.4 * (errors[-3] - errors[-2])
        streak, span = (streak + 1, 4) if (slow or streak) and not repeating else (0, span)
        step, repeating = step if repeating else min(longest, 1.02 * step), False
        push = streak / (streak + 3)
        guess = [term(problem, latest, 1 + push), *([term(problem, previous, -push)] if push else [])]
    source.resume = None
    return replace(latest, errors=[*errors, errors[-1] if errors else 0.0], stop_reason=reason, exact=False)


def _has_private_directions(solution: Solution) -> bool:
    """Whether all factors, or all but one, have a direction that is nearly a single row's own."""
    private = []
    for part in solution.parts:
        if part.modes:
            matrix = part.array.reshape(math.prod(part.array.shape[: len(part.modes)]), -1)
            vectors, _ = left_singular(double(matrix))
            private.append(np.max(np.sum(np.abs(vectors) ** 2, axis=1)) > _PRIVATE_LEVERAGE)
    return sum(private) >= max(1, len(private) - 1)


def fit_observed_at_rank(problem: Problem, source: Source, census: Census) -> Solution:
    """With rank to spare, a row gets a component of its own, which keeps the first guess in that row's gaps.

    So where that may have happened, the fit is done again from a guess that lower ranks have made.
    """
    tol, start = problem.options.tol, census.guess
    direct = fit_observed(problem, source, census, start, tol)
    if not (problem.may_restart and _has_private_directions(direct)):
        return direct
    for stage in problem.lower_ranks():
        start = term(stage, fit_observed(stage, source, census, start, _SEARCH_TOL))
    if start is census.guess:
        return direct
    staged = fit_observed(problem, source, census, start, tol)
    # The direct fit may be ahead by the noise that its parameters can take up, and by no more.
    overfit = min(sum(part.array.size for part in direct.parts) / census.observed, 0.05)
    return staged if staged.errors[-1] <= (1 + overfit) * direct.errors[-1] + source.floor else direct


def fit_observed_within(problem: Problem, source: Source, census: Census) -> Solution:
    """By error: raise the rank until the bound is met, then trim it on the completed tensor.

    With a step of 1, an error on the completed tensor bounds that on the observed cells.
    """
    assert problem.max_error is not None
    start, rank = census.guess, 1
    errors: list[float] = []
    while True:
        staged = problem.with_rank(rank)
        solution = fit_observed(staged, source, census, start, _SEARCH_TOL)
        start, errors = term(staged, solution), [*errors, solution.errors[-1]]
        if errors[-1] <= 0.95 * problem.max_error**2 * census.energy or not problem.allows_above(rank):
            break
        rank = next_rank(rank)
    source.complete([start])
    source.survey()
    bound = problem.max_error
    problem.max_error = bound * math.sqrt(census.energy / source.energy) if source.energy else bound
    trimmed = choose_route(problem, source, []).solve()
    problem.max_error = bound
    return replace(trimmed, errors=[*errors, trimmed.errors[-1]], exact=False)
