"""Chooses a CP rank. All ranks and starts are fitted to one compressed copy of the training cells.

A fit at the highest rank fills the gaps and gives the bases. Unless the gaps are even, each pass then refills
them for every rank at once, until their errors settle. A last pass measures them all.
"""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from toolz import partition

from tnd.decomposition.convergence import negligible
from tnd.decomposition.cp.als import alternate
from tnd.decomposition.cp.core import CORE_SWEEPS, SPAN, Core, opening_starts, search
from tnd.decomposition.cp.problem import CpProblem
from tnd.decomposition.method import Fit, open_source
from tnd.decomposition.missing.filling import term
from tnd.decomposition.problem import Solution
from tnd.decomposition.tucker import compression
from tnd.decomposition.tucker.compression import Compression
from tnd.decomposition.tucker.hosvd import project_source
from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.plan import Plan
from tnd.engine.tensors.projection import project_samples
from tnd.engine.tensors.residuals import measure_residuals, relative_error
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.evaluation.diagnostics import core_consistency, factor_match, suggest
from tnd.evaluation.holdout import ScatteredCells, kept_slices
from tnd.kernels.block_statistics import zero_missing
from tnd.kernels.boxes import Aligned, slab, split, whole
from tnd.kernels.cp import expand
from tnd.kernels.linalg import adjoint, double, orthonormal, squared_norm, widen
from tnd.kernels.preparation import Adjustment, Completion
from tnd.kernels.tucker import project
from tnd.labels.tensor import Labels
from tnd.models.decompositions.base import Decomposition
from tnd.models.tensor.preprocessing import for_new_samples
from tnd.options.decomposition import CpOptions, DecompositionOptions, SelectRankOptions
from tnd.plots.markup import notebook_view
from tnd.storage.arrays.opened import OpenArray

_MOST_REFILLS, _SETTLED, _TIE = 30, 0.01, 1e-5
# Any step below 2 converges, whatever the pattern of the gaps.
_LONGEST_STEP = 1.8
_SAMPLING_ERROR = 0.002
_CACHED_CELLS = 2**17


@dataclass(frozen=True, repr=False)
class RankSelection:
    #: For each rank: error, held_out_error, core_consistency and agreement.
    table: pd.DataFrame
    suggested: int
    #: For each rank, a model for each start, best first. They were fitted to the training cells only.
    models: dict[int, list[Decomposition]]

    def summary(self) -> dict[str, Any]:
        return {"suggested": self.suggested, **self.table.reset_index().to_dict("list")}  # type: ignore[dict-item]

    def __repr__(self) -> str:
        return f"<tnd.RankSelection: rank {self.suggested} suggested>\n{self.table}"

    def _repr_html_(self) -> str:
        rows = self.table.reset_index().to_dict("records")
        return notebook_view("tnd.RankSelection", {"suggested": self.suggested}, rows)

    def plot(self) -> Any:
        """A figure of the errors, the core consistency and the agreement against rank."""
        from tnd.plots.summaries import rank_choice

        return rank_choice(self.summary()).figure()


def _problem(labels: Labels, options: SelectRankOptions, rank: int, **changes: Any) -> CpProblem:
    shared = {
        name: getattr(options, name) for name in (*DecompositionOptions.model_fields, "nonnegative", "starts")
    }
    problem = CpProblem(labels, CpOptions.parse({**shared, "rank": rank, **changes}))
    problem.may_shorten = False
    return problem


def _prepare(x: Any, options: SelectRankOptions) -> tuple[Fit, Adjustment | None]:
    source, labels = open_source(x)
    hiding = None
    if options.validation:
        if options.split_by is None:
            hiding = ScatteredCells(labels.shape, options.validation, options.seed).kept
        else:
            hiding = Adjustment(
                "observed", kept_slices(labels, options.split_by, options.validation, options.seed)
            )
        source.adjust([hiding])
        source.show_missing()
    # This fit only has to span the data and fill its gaps, so it can be rough.
    rough = {"starts": 2, "tol": max(options.tol, 1e-2), "max_iter": options.max_iter or 12}
    fit = Fit(_problem(labels, options, max(options.ranks), **rough), source)
    if (
        hiding is not None
        and options.split_by is not None
        and fit.preprocessor.varies_along(*hiding.values.modes)
    ):
        raise InputError(
            f"center, scale or dim_weights differ along {options.split_by!r}, so held-out slices would have "
            "none; split by another dim"
        )
    return fit, hiding


def plan(x: Any, options: SelectRankOptions) -> Plan:
    return _prepare(x, options)[0].plan


def _is_well_sampled(solution: Solution, rate: float) -> bool:
    """Whether scattered gaps hide just their share of each component that is large beside the error."""
    weights, *factors = (part.array for part in solution.parts)
    concentration = np.prod([np.sum(np.abs(factor) ** 4, axis=0) for factor in factors], axis=0)
    importance = weights**2 / (weights**2 + solution.errors[-1] + 1e-300)
    return bool(np.max(importance * np.sqrt(concentration * (1 - rate) / rate)) <= _SAMPLING_ERROR)


def _fill(fit: Fit) -> tuple[Solution, bool]:
    """Fit the highest rank and fill the gaps from it. Says whether that one filling serves every rank."""
    source, missing, problem = fit.source, fit.missing, fit.problem
    if missing is None or not missing.needs_filling:
        return fit.solve(), True
    if missing.is_even_for(vars(problem.options)["rank"] * max(source.shape)):
        solution = fit.solve()
        if _is_well_sampled(solution, missing.rate):
            # The longer step makes up for the gaps, so that the core leans towards no model.
            source.complete([term(problem, solution)], 1 / missing.rate)
            return solution, True
    problem.may_restart = True  # or else spare components may keep the first guess in the gaps
    solution = fit.solve()
    source.complete([term(problem, solution)])
    return solution, False


def _compress(fit: Fit, rng: np.random.Generator) -> tuple[np.ndarray, dict[int, np.ndarray], bool]:
    """The core, its bases, and whether its filling serves every rank."""
    source = fit.source
    fit.adjust()
    solution, serves = _fill(fit)
    factors = {mode: part.array for mode, part in enumerate(solution.parts[1:])}
    ranks = dict.fromkeys(factors, len(solution.parts[0].array))
    bases = {mode: orthonormal(factor) for mode, factor in factors.items()}
    if compression.is_cheap(source, narrow := compression.narrow(source, ranks)):
        seen = Compression.take(
            source, {mode: widen(basis, narrow[mode], rng) for mode, basis in bases.items()}
        )
        bases = {
            m: seen.next_basis(m, [bases[m]], width, rng)
            for m, width in compression.wide(source, ranks).items()
        }
    return double(project_source(source, bases)), bases, serves


def _refilled_kernel(step: float, order: int, block: np.ndarray, *operands: np.ndarray) -> Sums:
    bases, completion = dict(enumerate(operands[:order])), Completion(((1.0, expand, order + 1),), step)
    cores, errors = [], []
    for model in partition(order + 1, operands[order:]):
        completed, error = completion.apply(block, iter(model))
        cores.append(project(completed, bases))
        errors.append(error)
    return [*cores, np.array(errors)]


def _refilled(fit: Fit, core: Core, solutions: list[Solution]) -> tuple[list[Core], np.ndarray]:
    """One pass gives each solution a core whose gaps it has filled, and its error on the observed cells."""
    assert fit.missing is not None
    source = fit.source
    source.show_missing()
    operands = [Aligned(basis, (mode,)) for mode, basis in core.bases.items()]
    operands += [part for solution in solutions for part in solution.parts]
    spec = PassSpec([*[Total((), core.tensor.shape)] * len(solutions), Total((), (len(solutions),))])
    kernel = partial(_refilled_kernel, min(1 / fit.missing.rate, _LONGEST_STEP), source.order)
    *tensors, errors = source.run(Pass(kernel, operands, spec))
    return [replace(core, tensor=tensor) for tensor in tensors], errors


def _fit_ranks(
    fit: Fit, problems: dict[int, CpProblem], core: Core, refills: int, rng: np.random.Generator
) -> tuple[dict[int, Core], dict[int, list[Solution]]]:
    """For each rank, its core and a solution for each start, best first."""
    cores, starts = dict.fromkeys(problems, core), {}
    for rank, problem in problems.items():
        first = opening_starts(problem.first_starts(fit.source, rng), core, "svd")
        # One start is `cp`'s best; the others stay independent, to show whether they agree with it.
        best = search(core, first, rng).factors if len(first[0]) > 1 else first
        starts[rank] = [np.concatenate([new[:1], old[:-1]]) for new, old in zip(best, first, strict=True)]

    def solve(rank: int, sweeps: int) -> list[Solution]:
        result = alternate(cores[rank].objective, starts[rank], sweeps, SPAN, momentum=True, race=False)
        starts[rank], full = result.factors, replace(result, factors=core.full(result.factors))
        found = (
            problems[rank].canonical(fit.source, full, start) for start in range(len(result.final_errors))
        )
        return [replace(each, errors=[error]) for each, error in zip(found, result.final_errors, strict=True)]

    before = np.full(len(problems), np.inf)
    for number in range(refills):
        solutions = [solve(rank, CORE_SWEEPS // (10 if number else 3))[0] for rank in problems]
        refilled, errors = _refilled(fit, core, solutions)
        cores = dict(zip(problems, refilled, strict=True))
        if np.all(before - errors <= _SETTLED * errors + 1e-12 * fit.source.energy):
            break
        before = errors
    return cores, {rank: solve(rank, 2 * CORE_SWEEPS) for rank in problems}


def _errors_kernel(order: int, block: np.ndarray, training: np.ndarray, *parts: np.ndarray) -> Sums:
    """For the data and then for each model's residual: the energy in the training cells, and in the rest."""
    models, training = list(partition(order + 1, parts)), np.broadcast_to(training, block.shape)
    energies = np.zeros((len(models) + 1, 2))
    # In pieces that stay in the cache while every model visits them.
    for box in split(whole(block.shape), slab(block.shape, _CACHED_CELLS)):
        values = np.array(block[box], order="C")
        seen = ~np.isnan(values)
        masks = np.array([seen & training[box], seen & ~training[box]], values.real.dtype).reshape(2, -1)
        energies[0] += masks @ np.abs(zero_missing(values).ravel()) ** 2
        for number, (weights, *factors) in enumerate(models, 1):
            residual = expand(weights, *(factor[side] for factor, side in zip(factors, box, strict=True)))
            residual -= values
            residual *= residual.conj()
            energies[number] += masks @ residual.real.ravel()
    return [energies]


def _measure(
    source: Source, hiding: Adjustment | None, solutions: list[Solution]
) -> tuple[np.ndarray, np.ndarray]:
    """Each solution's squared error on the training cells, and its relative error on the others."""
    source.adjust([step for step in source.adjustments if step is not hiding])
    source.show_missing()
    training = Aligned(np.array(True))
    if hiding is not None:
        training = hiding.values if len(hiding.values.modes) > 1 else _along(hiding.values, source.order)
    operands = [training, *(part for solution in solutions for part in solution.parts)]
    spec = PassSpec([Total((), (len(solutions) + 1, 2))])
    (energies,) = source.run(Pass(partial(_errors_kernel, source.order), operands, spec))
    return energies[1:, 0], relative_error(energies[1:, 1], energies[0, 1]) * (
        1 if energies[0, 1] or not energies[0, 0] else np.nan
    )


def _measured(
    fit: Fit, hiding: Adjustment | None, solutions: dict[int, list[Solution]], each_start: bool
) -> tuple[dict[int, list[Solution]], list[float]]:
    """The solutions, best first, with their errors on the training cells; and each rank's held-out error."""
    chosen = [each for starts in solutions.values() for each in (starts if each_start else starts[:1])]
    figures = zip(*_measure(fit.source, hiding, chosen), strict=True)
    rate = fit.missing.rate if fit.missing and fit.missing.needs_filling else 1.0
    ranked, held_out = {}, []
    for rank, starts in solutions.items():
        errors, held = zip(*islice(figures, len(starts) if each_start else 1), strict=True)
        if not each_start:  # on even gaps, a start is as far behind as the observed share of the core shows
            errors = tuple(errors[0] + rate * (each.errors[0] - starts[0].errors[0]) for each in starts)
        # Among starts that tie, the first, so that rounding does not choose.
        tied = np.array(errors) <= min(errors) + negligible(fit.source, min(errors), _TIE)
        order = np.argsort(np.where(tied, -1, errors), kind="stable") if each_start else range(len(starts))
        ranked[rank] = [replace(starts[number], errors=[max(errors[number], 0.0)]) for number in order]
        held_out.append(held[order[0]])
    return ranked, held_out


def _along(mask: Aligned, order: int) -> Aligned:
    """A mask along one mode, shaped so that it broadcasts against a block."""
    return Aligned(mask.array.reshape(-1, *[1] * (order - 1 - mask.modes[0])), mask.modes)


def _slice_errors(x: Any, kept: Aligned, models: list[Decomposition], seed: int) -> list[float]:
    """Held-out slices get their scores from half of their cells, and are judged on the other half."""
    labels, (mode,) = models[0].labels, kept.modes
    slices = labels.aligned(x).isel({labels.dims[mode]: np.flatnonzero(~kept.array)})
    held = Labels.of(slices)
    source, halves = Source(OpenArray.of(slices)), ScatteredCells(held.shape, 0.5, seed)
    steps = for_new_samples(models[0].preprocessing, held, (mode,))
    source.show_missing()
    source.keep_if_room(lambda: [PassSpec([Total((mode,), (len(models[-1].parts[0].array) ** 2,))])])
    errors = []
    for model in models:
        parts = list(model.parts)
        source.adjust([*steps, halves.kept])
        parts[mode + 1] = Aligned(
            np.nan_to_num(project_samples(source, expand, parts, mode + 1, [])), (mode,)
        )
        source.adjust([*steps, halves.held])
        errors.append(float(measure_residuals(source, expand, parts).relative))
    return errors


def select_rank(x: Any, options: SelectRankOptions) -> RankSelection:
    started, ranks, rng = time.perf_counter(), sorted(set(options.ranks)), np.random.default_rng(options.seed)
    fit, hiding = _prepare(x, options)
    source, labels = fit.source, fit.problem.labels
    tensor, bases, serves = labels.allowing_missing(source, partial(_compress, fit, rng))
    outside, energy = max(source.energy - squared_norm(tensor), 0.0), fit.energy
    problems = {rank: _problem(labels, options, rank) for rank in ranks}
    core = Core(source, tensor, bases, outside, problems[ranks[0]].constraints(source), options.tol / 10)
    cores, solutions = _fit_ranks(fit, problems, core, 0 if serves else _MOST_REFILLS, rng)
    adjustments = source.adjustments
    solutions, held_out = _measured(fit, hiding, solutions, each_start=not serves)
    count = fit.missing.observed if fit.missing else source.size

    def finish(rank: int, solution: Solution) -> Decomposition:
        (error,) = solution.errors
        rms = None if options.scale or options.dim_weights else source.rescale.undo(math.sqrt(error / count))
        model = fit.finish(solution, float(relative_error(error, energy)), rms, energy, adjustments)
        seconds, record = time.perf_counter() - started, problems[rank].options.record()
        model.info = replace(model.info, inputs=source.origin.paths, seconds=seconds, options=record)
        return model

    models = {rank: [finish(rank, each) for each in starts] for rank, starts in solutions.items()}
    if hiding is not None and options.split_by is not None:
        held_out = _slice_errors(x, hiding.values, [starts[0] for starts in models.values()], options.seed)
    arrays = {
        rank: [[part.array for part in each.parts] for each in found] for rank, found in solutions.items()
    }
    columns = {
        "error": [starts[0].info.relative_error for starts in models.values()],
        "held_out_error": held_out if hiding else np.nan,
        "core_consistency": [
            core_consistency(
                cores[rank].tensor, weights, [adjoint(bases[mode]) @ f for mode, f in enumerate(factors)]
            )
            for rank, ((weights, *factors), *_) in arrays.items()
        ],
        "agreement": [
            np.median([factor_match(best, other) for other in rest]) if rest else np.nan
            for best, *rest in arrays.values()
        ],
    }
    table = pd.DataFrame(columns, pd.Index(ranks, name="rank"))
    judged = table["held_out_error" if hiding else "error"]
    if judged.isna().any():
        raise InputError("no observed cell could be held out; raise validation, or set it to none")
    return RankSelection(table, suggest(ranks, judged.tolist(), hiding is not None), models)
