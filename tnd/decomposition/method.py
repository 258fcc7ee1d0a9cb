"""Takes a fit from the user's tensor to a labelled model: plan, adjust, solve, and vouch for the error."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tnd.decomposition.missing.completion import Completer
from tnd.decomposition.preprocessing import Preprocessor
from tnd.decomposition.problem import Problem, Solved, as_result, choose_route, solve
from tnd.engine.blas import single_threaded_blas
from tnd.engine.tensors.plan import Plan
from tnd.engine.tensors.residuals import measure_residuals, relative_error
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.linalg import cancellation_floor, eps
from tnd.labels.tensor import Labels, take_labels
from tnd.models.base import FitInfo
from tnd.models.decompositions.base import Decomposition
from tnd.options.decomposition import DecompositionOptions
from tnd.storage.arrays.chunks.absent import count_absent

# A fit whose measured error misses max_error is done again with a tighter bound.
_ATTEMPTS, _TIGHTENING = 3, 0.8
# With totals up to this size, the driver's own algebra gains nothing from threads.
_LIGHT_BYTES = 32 * 2**20
_IF_KEPT = "more time and memory; more passes only if the data then no longer fits"
_IF_STREAMED = "more memory; 8 to 15 passes if they are scattered, and 15 to 50 or more if in blocks"
log = logging.getLogger("tnd")


def open_source(x: Any) -> tuple[Source, Labels]:
    data, labels = take_labels(x)
    if len(labels.dims) < 2:
        raise InputError(f"a decomposition needs two or more dims, and this tensor has {len(labels.dims)}")
    labels.check_saveable()
    return Source.of(data), labels


@dataclass(frozen=True)
class Method:
    problem_type: type[Problem]

    def plan(self, x: Any, options: DecompositionOptions) -> Plan:
        return self._prepare(x, options).plan

    def fit(self, x: Any, options: DecompositionOptions) -> Decomposition:
        started = time.perf_counter()
        fit = self._prepare(x, options)
        # After each call, BLAS's threads spin for a while on the cores that the next pass needs.
        with single_threaded_blas if fit.is_light else nullcontext():
            model = fit.problem.labels.allowing_missing(fit.source, fit.run)
        if absent := count_absent(fit.source.origin.stores.values()):
            model.info.details["absent_chunks"] = absent
        model.info = replace(
            model.info, seconds=time.perf_counter() - started, inputs=fit.source.origin.paths
        )
        for warning in model.info.details.get("warnings", ()):
            log.warning("%s", warning)
        return model

    def _prepare(self, x: Any, options: DecompositionOptions) -> "Fit":
        source, labels = open_source(x)
        return Fit(self.problem_type(labels, options), source)


class Fit:
    """Making one checks and plans everything, and reads nothing."""

    def __init__(self, problem: Problem, source: Source) -> None:
        self.problem, self.source = problem, source
        if problem.max_error is not None and problem.max_error < 10 * eps(source.result_dtype):
            raise InputError(
                f"max_error {problem.max_error:g} is finer than {source.result_dtype} can hold; ask for "
                f"{11 * eps(source.result_dtype):.1e} or more, or use a wider type"
            )
        self.preprocessor = Preprocessor(problem.labels, problem.options, problem.centred())
        learning = self.preprocessor.specs()
        self.route = choose_route(problem, source, learning)
        specs = [*self.route.specs(), *learning]
        self.plan = Plan.make(source, self.route.name, specs, self.route.passes + len(learning))
        if source.origin.values.dtype.kind in "fc":
            self.plan = replace(self.plan, if_cells_are_missing=_IF_KEPT if source.is_kept else _IF_STREAMED)
        self.is_light = max(spec.nbytes(source.shape, source.dtype) for spec in specs) <= _LIGHT_BYTES

    def solver(self, source: Source) -> Callable[[], Solved]:
        """Learn the preprocessing from the source, or from the view of it that shows missing cells."""
        if source.has_missing:
            return Completer(self.problem, self.preprocessor, source).solve
        steps = self.preprocessor.learn(source)
        view = source.adjusted(*steps)
        return lambda: replace(solve(self.problem, view, None if steps else self.route), preprocessing=steps)

    def run(self, source: Source) -> Decomposition:
        problem, solver = self.problem, self.solver(source)
        max_error = problem.max_error
        for _ in range(_ATTEMPTS):
            solved = solver()
            model = finish(problem, solved, *_errors(problem, solved, max_error))
            error = model.info.relative_error or 0.0
            if max_error is None or error <= max_error:
                return model
            problem.max_error = (problem.max_error or 0) * _TIGHTENING * max_error / error
        dtype = source.result_dtype
        raise InputError(f"max_error {max_error:g} cannot be met in {dtype}: the error stays at {error:.2g}")


def _errors(problem: Problem, solved: Solved, max_error: float | None) -> tuple[float, float, float]:
    """Over the observed cells: the relative error, the RMS error in the data's units, and the norm."""
    source, solution = solved.source, solved.solution
    error = float(relative_error(max(solution.errors[-1], 0), source.energy))
    other_units = any(step.kind in ("scale", "weights") for step in solved.preprocessing)
    if solution.exact and not other_units and not _may_have_cancelled(error, max_error, source):
        return error, error * source.norm / math.sqrt(solved.observed_cells), source.norm
    parts, observed = as_result(problem, source, solution), solved.observed
    observed.promote(source.dtype)
    measured = measure_residuals(observed, problem.model_type.expander([p.modes for p in parts]), parts)
    return float(measured.relative), float(measured.rms), observed.norm


def finish(problem: Problem, solved: Solved, error: float, rms: float | None, norm: float) -> Decomposition:
    source, solution = solved.source, solved.solution
    details = {"rms_error": rms, "norm": norm, **solved.details}
    stopped = ["the fit stopped at max_iter before it had converged"] * (solution.stop_reason == "max_iter")
    if warnings := [*stopped, *solution.warnings]:
        details["warnings"] = warnings
    info = FitInfo(
        method=solved.route,
        relative_error=error,
        passes=solved.observed.executor.passes,
        seconds=0.0,
        stop_reason=solution.stop_reason,
        history=(*relative_error(np.maximum(solution.errors[:-1], 0), source.energy).tolist(), error),
        details=details,
        options=problem.options.record(),
    )
    parts = as_result(problem, source, solution)
    return problem.model_type(problem.labels, parts, solved.preprocessing, info)


def _may_have_cancelled(error: float, max_error: float | None, source: Source) -> bool:
    """Whether the solver's figure, a difference of large sums, might be off by more than rounding."""
    if error < 300 * eps(source.result_dtype) and (source.is_kept or (max_error or 1) < 1e-5):
        return True  # rounding the parts to the result's type adds to the error
    # In double precision, single-precision data is measured to well within its own rounding.
    return error**2 < cancellation_floor(source.dtype) and source.dtype == source.result_dtype
