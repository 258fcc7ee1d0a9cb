"""Chooses a rank: fits each to the training cells, and measures it on the held-out ones.

A fill depends on the rank that it is made for, so each rank gets the fit that its own function gives. Only
where the training cells are even and ample do all ranks agree on a fill, and share the highest one's passes.
"""

import logging
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from tnd.decomposition import cp, svd, tt, tucker
from tnd.decomposition.cp.problem import CpProblem
from tnd.decomposition.method import Fit, finish, open_source
from tnd.decomposition.missing.pattern import find_missing
from tnd.decomposition.problem import Problem, Solution, Solved, solve
from tnd.engine.tensors.plan import Plan
from tnd.engine.tensors.residuals import Residuals, measure_each
from tnd.errors import InputError
from tnd.evaluation import cp_starts, holdout
from tnd.evaluation.diagnostics import suggest
from tnd.models.decompositions.base import Decomposition
from tnd.models.decompositions.svd import SvdModel
from tnd.models.decompositions.tt import TtModel
from tnd.options.decomposition import SelectRankOptions
from tnd.plots.markup import notebook_view

_METHODS = {"svd": svd.METHOD, "tucker": tucker.METHOD, "tt": tt.METHOD, "cp": cp.METHOD}
_STARTS = 5
log = logging.getLogger("tnd")


@dataclass(frozen=True, repr=False)
class RankSelection:
    #: For each rank: error and held_out_error; for CP also core_consistency and agreement.
    table: pd.DataFrame
    suggested: int
    #: For each rank, its model, or for CP one for each start, best first. They saw the training cells only.
    models: dict[int, list[Decomposition]]

    def summary(self) -> dict[str, Any]:
        figures = {"suggested": self.suggested, "model": self.models[self.suggested][0].kind}
        return {**figures, **self.table.reset_index().to_dict("list")}  # type: ignore[dict-item]

    def __repr__(self) -> str:
        return f"<tnd.RankSelection: rank {self.suggested} suggested>\n{self.table}"

    def _repr_html_(self) -> str:
        rows = self.table.reset_index().to_dict("records")
        return notebook_view("tnd.RankSelection", {"suggested": self.suggested}, rows)

    def plot(self) -> Any:
        """A figure of the table's columns against rank."""
        from tnd.plots.summaries import rank_choice

        return rank_choice(self.summary()).figure()


class _Search:
    """Making one checks and plans everything, and reads nothing."""

    def __init__(self, x: Any, options: SelectRankOptions) -> None:
        self.x, self.options, self.started = x, options, time.perf_counter()
        self.data, self.labels = open_source(x)
        lowest = _METHODS[options.model].problem_type(self.labels, options.of_fit(min(options.ranks)))
        # Ranks above the highest that the shape allows are one and the same.
        self.problems = {each.components: each for each in map(lowest.with_rank, sorted(options.ranks))}
        self.split = None
        if options.validation and options.split_by:
            self.split = holdout.slices(self.labels, options.split_by, options.validation, options.seed)
        elif options.validation:
            self.split = holdout.scattered(self.labels.shape, options.validation, options.seed)
        self.highest = Fit(self.problems[max(self.problems)], self.data.masked() if self.split else self.data)
        if self.split and options.split_by and self.highest.preprocessor.varies_along(*self.split.modes):
            raise InputError(
                f"center, scale or dim_weights differ along {options.split_by!r}, so held-out slices would "
                "have none; split by another dim"
            )

    def run(self) -> RankSelection:
        options, top = self.options, self.highest.problem
        pattern = self.labels.allowing_missing(
            self.data.masked(), lambda view: find_missing(view, top.factor_modes(), top.land, options.seed)
        )
        if self.split or pattern.observed < self.data.size:
            self.data = self.data.masked()
        held = options.validation or 0.0
        shaped = None
        if held and options.split_by is None:
            shaped = holdout.like_missing(pattern, self.labels.shape, held, options.seed)
            pattern = replace(pattern, rate=(1 - held) * pattern.rate)
        self.split = shaped or self.split
        observed = round((1 - held) * pattern.observed)
        is_shared = not shaped and replace(pattern, observed=observed).is_ample_for(top.unknowns())
        models, rows = {}, {}
        for ranks in [list(self.problems)] if is_shared else [[rank] for rank in self.problems]:
            for rank, (found, row) in zip(ranks, self._judged(ranks), strict=True):
                models[rank], rows[rank] = found, row
        table = pd.DataFrame.from_dict(rows, "index").rename_axis("rank")
        # Generalised cross-validation: the training error, raised by the share of the cells that fits use up.
        spare = [max(1 - each.unknowns() / observed, 1e-9) for each in self.problems.values()]
        errors = table["held_out_error"] if held else table["error"] / spare
        if errors.isna().any():
            raise InputError("no observed cell could be held out; raise validation, or set it to 0")
        suggested = suggest(errors, table.get("core_consistency"))
        if rows[suggested].get("core_consistency", 100) < 0:
            log.warning("every rank has a negative core consistency; try lower ranks, or a Tucker model")
        return RankSelection(table, suggested, models)

    def _judged(self, ranks: list[int]) -> list[tuple[list[Decomposition], dict[str, float]]]:
        """For each of these ranks, from one fill: its models, and its row of the table."""
        solved, drafts, diagnoses = self._fitted([self.problems[rank] for rank in ranks])
        bests = [models[0] for models in drafts]
        expand = bests[0].expander([part.modes for part in bests[0].parts])
        parts = [model.parts for model in bests]
        trained = measure_each(solved.observed, expand, parts)
        held_out = [math.nan] * len(ranks)
        if self.split and self.options.split_by:
            held_out = holdout.slice_errors(self.x, self.split, bests, self.options.seed)
        elif self.split:
            view = self.split.held_out_of(self.data).adjusted(*solved.preprocessing)
            held_out = [float(each.relative) for each in measure_each(view, expand, parts)]
        for models, residuals in zip(drafts, trained, strict=True):
            self._record(models, residuals, solved.observed.norm)
        return [
            (models, {"error": float(residuals.relative), "held_out_error": error, **diagnosis})
            for models, residuals, error, diagnosis in zip(drafts, trained, held_out, diagnoses, strict=True)
        ]

    def _fitted(
        self, problems: list[Problem]
    ) -> tuple[Solved, list[list[Decomposition]], list[dict[str, float]]]:
        """The fit of the last problem; and for each problem its models, and what CP's diagnostics say."""
        options, top = self.options, problems[-1]
        training = self.split.training_of(self.data) if self.split else self.data
        if not isinstance(top, CpProblem):
            solved = Fit(top, training).solver(training)()
            model = _draft(top, solved, solved.solution)
            lower = [[_lowered(model, each, solved)] for each in problems[:-1]]
            return solved, [*lower, [model]], [{} for _ in problems]
        if is_shared := len(problems) > 1:
            # This fit only has to span the data and fill its missing cells, so it can be rough.
            top = _changed(top, starts=2, tol=max(options.tol, 1e-2), max_iter=options.max_iter or 12)
        top.may_shorten = False
        solved = Fit(top, training).solver(training)()
        core = cp_starts.compress(top, solved, options.tol)
        drafts, diagnoses = [], []
        for problem in (_changed(each, starts=options.starts or _STARTS) for each in problems):
            solutions = cp_starts.fit_starts(problem, core, None if is_shared else solved.solution)
            drafts.append([_draft(problem, solved, solution) for solution in solutions])
            diagnoses.append(cp_starts.diagnose(core, solutions))
        return solved, drafts, diagnoses

    def _record(self, models: list[Decomposition], best: Residuals, norm: float) -> None:
        """Give the models their errors on the training cells, from the measured ones of the best."""
        first = models[0].info.history[-1]
        for model in models:
            # A start is as far behind the best as it was on the completed tensor.
            error = math.sqrt(max(best.relative**2 + model.info.history[-1] ** 2 - first**2, 0))
            details = {name: value for name, value in model.info.details.items() if name != "held_out_error"}
            model.info = replace(
                model.info,
                relative_error=error,
                history=(error,),
                details=details | {"rms_error": float(best.rms * error / (best.relative or 1)), "norm": norm},
                passes=self.data.executor.passes,
                seconds=time.perf_counter() - self.started,
                inputs=self.data.origin.paths,
            )


def _changed(problem: Problem, **changes: Any) -> CpProblem:
    return CpProblem(problem.labels, problem.options.model_copy(update=changes))  # type: ignore[arg-type]


def _draft(problem: Problem, solved: Solved, solution: Solution) -> Decomposition:
    """A model with its error on the completed tensor."""
    error = math.sqrt(max(solution.errors[-1], 0) / (solved.source.energy or math.inf))
    return finish(problem, replace(solved, solution=solution), error, None, solved.source.norm)


def _lowered(model: Decomposition, problem: Problem, solved: Solved) -> Decomposition:
    """The fit of a lower rank. An SVD or a train holds it, but Tucker's best factors turn with the rank."""
    if isinstance(model, SvdModel | TtModel):
        return model.truncate(problem.components)
    own = solve(problem, solved.source)
    return _draft(problem, replace(solved, route=own.route), own.solution)


def plan(x: Any, options: SelectRankOptions) -> Plan:
    one = (search := _Search(x, options)).highest.plan
    # Filling the held-out cells takes about three fits, and finding and measuring cells three passes.
    fits = 3 + (len(search.problems) - 1) * (options.model == "tucker")
    passes = 1 if one.kept else 3 + fits * one.expected_passes
    note = one.if_cells_are_missing and f"perhaps a fit for each rank, with {one.if_cells_are_missing}"
    return replace(one, expected_passes=passes, if_cells_are_missing=note)


def select_rank(x: Any, options: SelectRankOptions) -> RankSelection:
    return _Search(x, options).run()
