"""Takes a fit from the user's tensor to a labelled model: plan, adjust, solve, and vouch for the error."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tnd.decomposition.missing.filling import fit_observed_at_rank, fit_observed_within
from tnd.decomposition.missing.pattern import MissingPattern, find_missing
from tnd.decomposition.preprocessing import Preprocessor
from tnd.decomposition.problem import Problem, Solution, choose_route
from tnd.engine.blas import single_threaded_blas
from tnd.engine.tensors.plan import Plan
from tnd.engine.tensors.residuals import measure_residuals, relative_error
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned
from tnd.kernels.linalg import cancellation_floor, eps
from tnd.kernels.preparation import Adjustment
from tnd.labels.tensor import Labels, take_labels
from tnd.models.base import FitInfo
from tnd.models.decompositions.base import Decomposition
from tnd.options.decomposition import DecompositionOptions

# A fit whose measured error misses max_error is done again with a tighter bound.
_ATTEMPTS, _TIGHTENING = 3, 0.8
# With totals up to this size, the driver's own algebra gains nothing from threads.
_LIGHT_BYTES = 32 * 2**20
log = logging.getLogger("tnd")


def open_source(x: Any) -> tuple[Source, Labels]:
    data, labels = take_labels(x)
    if len(labels.dims) < 2:
        raise InputError(f"a decomposition needs two or more dims, and this tensor has {len(labels.dims)}")
    labels.check_saveable()
    return Source(data), labels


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
        if absent := sum(store.absent_chunks() for store in fit.source.origin.stores.values()):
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
        #: Masks that hold cells out. They are no part of the model.
        self._hiding = source.adjustments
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
        self.is_light = max(spec.nbytes(source.shape, source.dtype) for spec in specs) <= _LIGHT_BYTES
        self.missing: MissingPattern | None = None

    def adjust(self) -> None:
        """Learn the preprocessing, and count the missing cells if the source shows any."""
        source, problem = self.source, self.problem
        source.adjust(self._hiding)
        self.preprocessor.learn(source)
        if source.has_missing:
            self.missing = find_missing(source, problem.factor_modes(), problem.fibre_modes())

    def solve(self) -> Solution:
        problem, source, missing = self.problem, self.source, self.missing
        if missing is None or not missing.needs_filling:
            if missing is not None:
                source.complete([])
            return self.route.solve()
        if problem.max_error is not None:
            return fit_observed_within(problem, source, missing)
        return fit_observed_at_rank(problem, source, missing)

    def run(self) -> Decomposition:
        self.adjust()
        max_error = self.problem.max_error
        for _ in range(_ATTEMPTS):
            solution = self.solve()
            model = self.finish(
                solution, *self._errors(solution, max_error), self.energy, self.source.adjustments
            )
            error = model.info.relative_error or 0.0
            if max_error is None or error <= max_error:
                return model
            self.problem.max_error = (self.problem.max_error or 0) * _TIGHTENING * max_error / error
        dtype = self.source.result_dtype
        raise InputError(f"max_error {max_error:g} cannot be met in {dtype}: the error stays at {error:.2g}")

    @property
    def energy(self) -> float:
        """Of the observed cells."""
        return self.missing.energy if self.missing and self.missing.needs_filling else self.source.energy

    def _errors(self, solution: Solution, max_error: float | None) -> tuple[float, float]:
        """The relative error, and the RMS error in the data's units."""
        source = self.source
        error = float(relative_error(max(solution.errors[-1], 0), self.energy))
        other_units = any(step.kind in ("scale", "weights") for step in source.adjustments)
        if solution.exact and not other_units and not _may_have_cancelled(error, max_error, source):
            count = self.missing.observed if self.missing else source.size
            return error, source.rescale.undo(error * math.sqrt(self.energy / count))
        if source.has_missing:
            source.show_missing()
        parts = self.as_result(solution.parts)
        measured = measure_residuals(
            source, self.problem.model_type.expander([p.modes for p in parts]), parts
        )
        return float(measured.relative), float(measured.rms)

    def as_result(self, parts: list[Aligned]) -> list[Aligned]:
        """In the adjusted data's own units and type."""
        source, scale_part = self.source, self.problem.model_type.scale_part
        arrays = [part.array for part in parts]
        arrays[scale_part] = (
            source.rescale.undo(arrays[scale_part]) if self.energy else 0 * arrays[scale_part]
        )
        real = np.finfo(source.result_dtype).dtype
        with np.errstate(over="ignore"):
            arrays = [
                a.astype(source.result_dtype if a.dtype.kind == "c" else real, copy=False) for a in arrays
            ]
        if isinstance(arrays[scale_part], np.ndarray) and not np.isfinite(arrays[scale_part]).all():
            raise InputError(
                f"the tensor's norm overflows {source.result_dtype}; scale it down, or use a wider type"
            )
        return [Aligned(array, part.modes) for array, part in zip(arrays, parts, strict=True)]

    def finish(
        self,
        solution: Solution,
        error: float,
        rms: float | None,
        energy: float,
        adjustments: Sequence[Adjustment],
    ) -> Decomposition:
        problem, source, missing = self.problem, self.source, self.missing
        details: dict[str, Any] = {"rms_error": rms, "norm": source.rescale.undo(math.sqrt(energy))}
        if missing:
            details["missing_cells"] = source.size - missing.observed
        if missing and missing.needs_filling:
            details["filled"] = True
        stopped = ["the fit stopped at max_iter before it had converged"] * (
            solution.stop_reason == "max_iter"
        )
        if warnings := [*stopped, *solution.warnings, *(missing.warnings if missing else ())]:
            details["warnings"] = warnings
        info = FitInfo(
            method=self.route.name,
            relative_error=error,
            passes=source.passes,
            seconds=0.0,
            stop_reason=solution.stop_reason,
            history=(*relative_error(np.maximum(solution.errors[:-1], 0), energy).tolist(), error),
            details=details,
            options=problem.options.record(),
        )
        masks = [Adjustment("observed", mask) for mask in (missing.masks if missing else ())]
        preprocessing = (*adjustments[len(self._hiding) :], *masks)
        return problem.model_type(problem.labels, self.as_result(solution.parts), preprocessing, info)


def _may_have_cancelled(error: float, max_error: float | None, source: Source) -> bool:
    """Whether the solver's figure, a difference of large sums, might be off by more than rounding."""
    if error < 300 * eps(source.result_dtype) and (source.is_kept or (max_error or 1) < 1e-5):
        return True  # rounding the parts to the result's type adds to the error
    # In double precision, single-precision data is measured to well within its own rounding.
    return error**2 < cancellation_floor(source.dtype) and source.dtype == source.result_dtype
