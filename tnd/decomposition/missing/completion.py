"""Fits a tensor with missing cells: fill them, and give the completed tensor to the ordinary solver.

The fill is the posterior mean of a Bayesian CP model. Where the observed cells are spread evenly and ample,
that posterior is tight, and the solver's own fit to `guess + (x − guess) / rate` is a far cheaper one.
While the solver's model predicts held-out cells better than its fill did, it becomes the next fill.
"""

import math
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tnd.decomposition.convergence import remaining_gain
from tnd.decomposition.missing.filler import Filler
from tnd.decomposition.missing.held_out import GridCells, HeldOut, in_shapes, scattered
from tnd.decomposition.missing.pattern import find_missing
from tnd.decomposition.preprocessing import Preprocessor, table_of, with_table
from tnd.decomposition.problem import Problem, Solved, as_result, solve
from tnd.engine.tensors.source import Source
from tnd.errors import MemoryBudgetError
from tnd.kernels.boxes import Aligned
from tnd.kernels.linalg import double, eps, left_singular
from tnd.kernels.preparation import Adjustment, Modelled

# Rounds go on while they lower the held-out error by this share.
_LEAST_GAIN, _MOST_ROUNDS = 0.01, 1000
# The errors within a cloud or a block go together, so it takes many of them to judge a fill.
_SHARE_IN_SHAPES = 1 / 3
# Rounds undo shrinking, unseen by scattered cells. So they must clearly beat the unshrunk fill.
_CLEAR_GAIN = 0.7
# A fit is tight if its error on held-out cells is at most this many times that on the others.
_TIGHT_ERROR = 1.25
# Above this leverage, a spare component may be keeping a missing cell at its first guess.
_TIGHT_LEVERAGE = 0.1
# That is harmless if such cells can add no more than this share to the missing cells' squared error.
_HARMLESS = 0.1
# Any stretch below 2 converges, whatever the pattern of the missing cells.
_SAFE_STRETCH = 1.8
# Held-out cells that are a smaller share of the observed ones change no fit enough to repeat it with them.
_NEGLIGIBLE_SHARE = 1e-3
# With an error bound the rank doubles. Below the second of these, a flat spectrum can hide the gain.
_FIRST_RANK, _TELLING_RANK = 4, 16


@dataclass(frozen=True)
class _Fill:
    #: Of the data less its observed mean.
    values: Modelled
    held_out_error: float
    stretch: float = 1.0
    #: What made it, unless that was the solver.
    filler: Filler | None = None
    #: The filler's, on cells that were held out in the shapes of the missing ones.
    error_in_shapes: float = math.nan


class _Rounds(NamedTuple):
    #: A fit to all but the held-out cells, and that fit as a fill.
    solved: Solved
    model: _Fill
    best_fill: _Fill


class Completer:
    def __init__(self, problem: Problem, preprocessor: Preprocessor, source: Source) -> None:
        """The preprocessing is learned from the observed cells. Each fill then corrects its mean."""
        self._problem = problem
        self._preprocessor = preprocessor
        self._source = source
        steps = preprocessor.learn(source)
        self._means = [step for step in steps if step.kind == "mean"]
        self._units = [step for step in steps if step.kind != "mean"]
        self._centred = source.adjusted(*self._means)
        self._pattern = find_missing(
            self._centred, problem.factor_modes(), problem.land, problem.options.seed
        )
        # On exact data the error falls by a steady factor a round, and further digits are not worth it.
        self._exact = max(5 * eps(source.result_dtype), 1e-9)

    def solve(self) -> Solved:
        problem = self._problem
        if self._pattern.rate == 1:
            return self._solve(problem, self._centred, None)[0]
        if problem.max_error is not None:
            fill = self._fill_for_bound
            solved, _ = self._solve(problem, self._centred, fill)
            return _judged(solved, fill.held_out_error, fill.error_in_shapes)
        solved, model, fill = self._fit(problem)
        if self._held_out.count > _NEGLIGIBLE_SHARE * self._pattern.observed:
            going_on = problem.starting_at(solved.solution)
            solved, _ = self._solve(going_on, self._centred, self._with_held_out(fill))
        return _judged(solved, model.held_out_error, fill.error_in_shapes)

    def _holding_out(self, cells: GridCells) -> HeldOut:
        return HeldOut(self._pattern.sample, cells, self._problem.factor_modes(), self._units)

    @cached_property
    def _held_out(self) -> HeldOut:
        return self._holding_out(scattered(self._pattern.sample, self._problem.options.seed))

    def _error(self, values: Modelled) -> float:
        return self._held_out.error(values[self._held_out.grid])

    def _solve(self, problem: Problem, source: Source, fill: _Fill | None) -> tuple[Solved, list[Adjustment]]:
        """The fit to the source as the fill completes it, and what it adds to the mean."""
        pattern = self._pattern
        unseen = [Adjustment("observed", mask) for mask in pattern.rows]
        corrections, means = [], self._means
        details: dict[str, Any] = {"missing_cells": source.size - pattern.observed}
        if fill is not None:
            values = replace(fill.values, adjustments=[*unseen, *fill.values.adjustments])
            source = source.completed(values, fill.stretch)
            corrections = self._preprocessor.corrections(source)
            means = list(map(_corrected, means, corrections))
            details["filled"] = True
        view = source.adjusted(*corrections, *self._units).zero_filled().materialised()
        observed = self._source.adjusted(*means, *self._units)
        if fill is not None and problem.max_error is not None:
            # The squared error on the completed tensor bounds that on the observed cells.
            problem = copy(problem)
            problem.max_error = (problem.max_error or 0) * min((observed.norm or 1) / (view.norm or 1), 1)
        solved = solve(problem, view)
        solution = replace(
            solved.solution,
            exact=solved.solution.exact and fill is None,
            warnings=[*solved.solution.warnings, *pattern.warnings],
        )
        steps = [*means, *self._units, *pattern.unfilled]
        return Solved(view, observed, solved.route, solution, steps, details), corrections

    def _fit(self, problem: Problem) -> _Rounds:
        pattern, held_out = self._pattern, self._held_out
        training = self._centred.adjusted(held_out.hiding)
        if pattern.is_ample_for(problem.unknowns() + sum(table_of(mean).size for mean in self._means)):
            stretch = 1 / pattern.rate
            found = self._rounds(problem, training, _Fill(pattern.guess, math.inf, stretch), stretch)
            if self._is_tight(found.model, problem.components):
                return found
        filler = self._filler(problem, held_out)
        unshrunk_error = held_out.error(filler.on_grid())
        if (shapes := in_shapes(pattern, _SHARE_IN_SHAPES, problem.options.seed)) is None:
            (filler, steps), error_in_shapes = filler.best_shrunk(), math.nan
        else:
            # So many cells cannot be spared from the fill itself, so a second filler tries how far to shrink.
            judges = self._holding_out(shapes)
            trial, steps = self._filler(problem, judges).best_shrunk()
            error_in_shapes = judges.error(trial.on_grid())
            for _ in range(steps):
                filler = filler.shrunk()
        values = filler.fill(training, has_new_cells=False)
        fill = _Fill(values, self._error(values), filler=filler, error_in_shapes=error_in_shapes)
        stretch = min(1 / pattern.rate, _SAFE_STRETCH)
        to_beat = _CLEAR_GAIN * unshrunk_error if steps else math.inf
        found = self._rounds(problem, training, fill, stretch, to_beat)
        if fill.held_out_error < _CLEAR_GAIN * found.model.held_out_error:
            # Either the rank is low, or the fill is so wrong that no model follows both it and the data.
            unaided = self._rounds(problem, training, _Fill(pattern.guess, math.inf), stretch)
            if _CLEAR_GAIN * unaided.model.held_out_error <= fill.held_out_error + self._exact:
                return unaided
        return found

    def _filler(self, problem: Problem, held_out: HeldOut) -> Filler:
        return Filler(
            problem, self._preprocessor, self._units, self._centred, held_out, self._pattern.observed
        )

    def _is_tight(self, model: _Fill, components: int) -> bool:
        error, pattern = model.held_out_error, self._pattern
        if (
            not error
            <= _TIGHT_ERROR * self._held_out.other_error(model.values[pattern.sample.grid]) + self._exact
        ):
            return False
        missing = pattern.observed * (1 / pattern.rate - 1)
        is_harmless = components * pattern.sample.crest**2 <= _HARMLESS * missing * error**2
        leverages = (_leverage(part) for part in model.values.parts if part.modes)
        return is_harmless or math.prod(leverages) <= _TIGHT_LEVERAGE

    def _rounds(
        self, problem: Problem, training: Source, fill: _Fill, stretch: float, to_beat: float = math.inf
    ) -> _Rounds:
        """The first round stands, unless a later model has a held-out error below `to_beat`."""
        found = None
        squares = []
        for _ in range(_MOST_ROUNDS):
            solved, corrections = self._solve(problem, training, fill)
            values = self._modelled(problem, solved, corrections)
            error = self._error(values)
            model = _Fill(values, error, stretch)
            squares.append(error**2)
            if found is None or error <= min((1 + _LEAST_GAIN) * fill.held_out_error, to_beat):
                found = _Rounds(solved, model, fill)
            if not error < (1 - _LEAST_GAIN) * fill.held_out_error:
                break
            if error < to_beat:
                found = _Rounds(solved, model, model)
            is_level = len(squares) > 2 and remaining_gain(squares, 1) < _LEAST_GAIN * squares[-1]
            if is_level or error <= self._exact:
                break
            fill, problem = model, problem.starting_at(solved.solution)
        assert found is not None
        return found

    def _modelled(self, problem: Problem, solved: Solved, corrections: list[Adjustment]) -> Modelled:
        parts = as_result(problem, solved.source, solved.solution)
        if not all(isinstance(part.array, np.ndarray) for part in parts):
            raise MemoryBudgetError(
                "with missing cells, every factor must fit in memory; give more, or lower the rank"
            )
        expand = problem.model_type.expander([part.modes for part in parts])
        return Modelled(expand, parts, [*corrections, *self._units])

    def _with_held_out(self, fill: _Fill) -> _Fill:
        if fill.filler is None:
            return fill
        return replace(fill, values=fill.filler.fill(self._centred, has_new_cells=True))

    @cached_property
    def _fill_for_bound(self) -> _Fill:
        """The best fill of ranks that double until one is as close as the bound, or none is closer."""
        problem, rank = self._problem, _FIRST_RANK
        best = self._fit(problem.with_rank(rank)).best_fill
        while best.held_out_error > (problem.max_error or 0) and problem.allows_above(rank):
            rank *= 2
            fill = self._fit(problem.with_rank(rank)).best_fill
            if fill.held_out_error < (1 - _LEAST_GAIN) * best.held_out_error:
                best = fill
            elif rank >= _TELLING_RANK:
                break
        return replace(self._with_held_out(best), stretch=1.0)


def _corrected(mean: Adjustment, correction: Adjustment) -> Adjustment:
    return with_table(mean, table_of(mean) + table_of(correction))


def _leverage(part: Aligned) -> float:
    """The largest of any of its rows."""
    vectors, _ = left_singular(double(part.array).reshape(math.prod(part.array.shape[: len(part.modes)]), -1))
    return float(np.max(np.sum(np.abs(vectors) ** 2, axis=1)))


def _judged(solved: Solved, scattered_error: float, error_in_shapes: float) -> Solved:
    error = float(np.fmax(scattered_error, error_in_shapes))
    return (
        solved if math.isnan(error) else replace(solved, details=solved.details | {"held_out_error": error})
    )
