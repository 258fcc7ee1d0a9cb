"""Takes a fit from the user's tensor to a labelled model: plan, centre, solve, and vouch for the error."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tnd.decomposition.problem import Problem, Route, Solution
from tnd.engine.passes import Demand
from tnd.engine.plan import Plan
from tnd.engine.residuals import measure_residuals, relative_error
from tnd.engine.source import Source
from tnd.errors import InputError
from tnd.kernels.boxes import Aligned
from tnd.kernels.linalg import cancellation_floor, eps
from tnd.kernels.survey import BadCellError
from tnd.models.base import FitInfo
from tnd.models.decomposition import Decomposition
from tnd.models.labels import take_labels
from tnd.options.decomposition import DecompositionOptions
from tnd.storage.readable import readables_behind
from tnd.storage.tensors import paths_behind

_ATTEMPTS = 3


@dataclass(frozen=True)
class Method:
    problem_type: type[Problem]

    def plan(self, x: Any, options: DecompositionOptions) -> Plan:
        return self._prepare(x, options)[-1]

    def _prepare(self, x: Any, options: DecompositionOptions) -> tuple[Problem, Source, Route, Plan]:
        data, labels = take_labels(x)
        if len(labels.dims) < 2:
            raise InputError(
                f"a decomposition needs two or more dims, and this tensor has {len(labels.dims)}"
            )
        labels.check_saveable()
        problem, source = self.problem_type(labels, options), Source(data)
        if problem.max_error is not None and problem.max_error < 10 * eps(source.result_dtype):
            raise InputError(
                f"max_error {problem.max_error:g} is finer than {source.result_dtype} can hold; ask for "
                f"{11 * eps(source.result_dtype):.1e} or more, or use a wider type"
            )
        centring = [source.mean_demand(problem.centred())] if problem.centred() else []
        route = _choose_route(problem, source, centring)
        return (
            problem,
            source,
            route,
            Plan.make(source, route.name, [*route.demands(), *centring], route.passes + len(centring)),
        )

    def fit(self, x: Any, options: DecompositionOptions) -> Decomposition:
        started = time.perf_counter()
        problem, source, route, _ = self._prepare(x, options)
        try:
            if problem.centred():
                source.center(tuple(sorted(problem.centred())))
            solution, error = _solve(problem, source, route)
        except BadCellError as bad:
            raise problem.labels.explain(bad) from None
        norm = source.rescale.undo(math.sqrt(source.energy))
        details = {"rms_error": error * norm / math.sqrt(source.size), "norm": norm}
        stores = readables_behind(x).values()
        if absent := sum(store.absent_chunks() for store in stores):
            details["absent_chunks"] = absent
        info = FitInfo(
            method=route.name,
            relative_error=error,
            passes=source.passes,
            seconds=time.perf_counter() - started,
            stop_reason=solution.stop_reason,
            history=(*relative_error(np.array(solution.errors[:-1]), source.energy).tolist(), error),
            details=details,
            options=options.record(),
            inputs=paths_behind(x),
        )
        return problem.model_type(problem.labels, solution.parts, source.mean, info)


def _choose_route(problem: Problem, source: Source, centring: list[Demand]) -> Route:
    """The first route that fits, with the data kept if there is room; failing that, the most frugal."""
    for route in problem.routes(source):
        source.keep_if_room(lambda route=route: [*route.demands(), *centring])  # type: ignore[misc]
        if source.will_keep or all(map(source.fits, route.demands())):
            break
    return route


def _solve(problem: Problem, source: Source, route: Route) -> tuple[Solution, float]:
    """The solution in the data's units and type, and its relative error."""
    max_error = problem.max_error
    for _ in range(_ATTEMPTS):
        solution = route.solve()
        solution = replace(solution, parts=_as_result(solution.parts, problem.model_type.scale_part, source))
        error = float(relative_error(max(solution.errors[-1], 0), source.energy))
        if _must_measure(error, max_error, source):
            expand = problem.model_type.expander([part.modes for part in solution.parts])
            error = float(measure_residuals(source, expand, solution.parts).relative)
        if max_error is None or error <= max_error:
            return solution, error
        assert problem.max_error is not None
        problem.max_error *= 0.8 * max_error / error
    raise InputError(
        f"max_error {max_error:g} cannot be met in {source.result_dtype}: the error stays at {error:.2g}"
    )


def _must_measure(error: float, max_error: float | None, source: Source) -> bool:
    """Whether the solver's figure, a difference of large sums, might be off by more than rounding."""
    if error < 300 * eps(source.result_dtype) and (source.is_kept or (max_error or 1) < 1e-5):
        return True  # rounding the parts to the result's type adds to the error
    # In double precision, single-precision data is measured to well within its own rounding.
    return error**2 < cancellation_floor(source.dtype) and source.dtype == source.result_dtype


def _as_result(parts: list[Aligned], scale_part: int, source: Source) -> list[Aligned]:
    parts = list(parts)
    scale = source.rescale.undo(parts[scale_part].array)
    parts[scale_part] = replace(parts[scale_part], array=scale if source.energy else 0 * scale)
    real = np.finfo(source.result_dtype).dtype
    with np.errstate(over="ignore"):
        arrays = [
            p.array.astype(source.result_dtype if p.array.dtype.kind == "c" else real, copy=False)
            for p in parts
        ]
    if isinstance(arrays[scale_part], np.ndarray) and not np.isfinite(arrays[scale_part]).all():
        raise InputError(
            f"the tensor's norm overflows {source.result_dtype}; scale it down, or use a wider type"
        )
    return [Aligned(array, part.modes) for array, part in zip(arrays, parts, strict=True)]
