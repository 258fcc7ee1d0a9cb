"""Chooses a CP rank. All ranks and starts are fitted to one compressed copy of the training cells.

A fit at the highest rank fills the missing cells and gives the bases. A last pass measures every rank.
"""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from toolz import partition

from tnd.decomposition.cp.als import alternate
from tnd.decomposition.cp.core import CORE_SWEEPS, SPAN, Core, opening_starts, search
from tnd.decomposition.cp.problem import CpProblem
from tnd.decomposition.method import Fit, finish, open_source
from tnd.decomposition.problem import Solution, Solved
from tnd.decomposition.tucker import compression
from tnd.decomposition.tucker.compression import Compression
from tnd.decomposition.tucker.hosvd import project_source
from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.plan import Plan
from tnd.engine.tensors.residuals import measure_residuals, relative_error
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.evaluation.diagnostics import core_consistency, factor_match, suggest
from tnd.evaluation.holdout import ScatteredCells, kept_slices
from tnd.kernels.block_statistics import zero_missing
from tnd.kernels.boxes import Aligned, slab, split, whole
from tnd.kernels.cp import expand
from tnd.kernels.linalg import adjoint, double, orthonormal, squared_norm, widen
from tnd.kernels.preparation import Adjustment
from tnd.labels.tensor import Labels
from tnd.models.decompositions.base import Decomposition
from tnd.models.tensor.preprocessing import for_new_samples
from tnd.options.decomposition import CpOptions, DecompositionOptions, SelectRankOptions
from tnd.plots.markup import notebook_view
from tnd.storage.arrays.opened import OpenArray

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
        source = source.masked().adjusted(hiding)
    # This fit only has to span the data and fill its missing cells, so it can be rough.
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


def _compress(fit: Fit, rng: np.random.Generator, source: Source) -> tuple[Core, Solved]:
    """The completed tensor's core, and the fit at the highest rank that gave its bases."""
    problem, solved = fit.problem, fit.solver(source)()
    assert isinstance(problem, CpProblem)
    source = solved.source
    bases = {mode: orthonormal(part.array) for mode, part in enumerate(solved.solution.parts[1:])}
    ranks = dict.fromkeys(bases, problem.components)
    if compression.is_cheap(source, narrow := compression.narrow(source, ranks)):
        seen = Compression.take(
            source, {mode: widen(basis, narrow[mode], rng) for mode, basis in bases.items()}
        )
        bases = {
            m: seen.next_basis(m, [bases[m]], width, rng)
            for m, width in compression.wide(source, ranks).items()
        }
    tensor = double(project_source(source, bases))
    outside = max(source.energy - squared_norm(tensor), 0.0)
    return Core(source, tensor, bases, outside, problem.constraints(source), 0.0), solved


def _fit_rank(problem: CpProblem, core: Core, rng: np.random.Generator) -> list[Solution]:
    """A solution for each start, best first."""
    first = opening_starts(problem.first_starts(core.source, rng), core, "svd")
    # One start is `cp`'s best; the others stay independent, to show whether they agree with it.
    best = search(core, first, rng).factors if len(first[0]) > 1 else first
    starts = [np.concatenate([new[:1], old[:-1]]) for new, old in zip(best, first, strict=True)]
    result = alternate(core.objective, starts, 2 * CORE_SWEEPS, SPAN, momentum=True, race=False)
    full = replace(result, factors=core.full(result.factors))
    return [
        replace(problem.canonical(core.source, full, start), errors=[error])
        for start, error in enumerate(result.final_errors)
    ]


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


def _measure(solved: Solved, hiding: Adjustment | None, solutions: list[Solution]) -> np.ndarray:
    """For the data and then each solution's residual: the energy in the training cells, and in the rest."""
    source = replace(
        solved.observed.masked(), adjustments=tuple(s for s in solved.observed.adjustments if s is not hiding)
    )
    training = Aligned(np.array(True))
    if hiding is not None:
        training = hiding.values if len(hiding.values.modes) > 1 else _along(hiding.values, source.order)
    operands = [training, *(part for solution in solutions for part in solution.parts)]
    spec = PassSpec([Total((), (len(solutions) + 1, 2))])
    return source.run(Pass(partial(_errors_kernel, source.order), operands, spec))[0]


def _along(mask: Aligned, order: int) -> Aligned:
    """A mask along one mode, shaped so that it broadcasts against a block."""
    return Aligned(mask.array.reshape(-1, *[1] * (order - 1 - mask.modes[0])), mask.modes)


def _slice_errors(x: Any, kept: Aligned, models: list[Decomposition], seed: int) -> list[float]:
    """Held-out slices get their scores from half of their cells, and are judged on the other half."""
    labels, (mode,) = models[0].labels, kept.modes
    slices = labels.aligned(x).isel({labels.dims[mode]: np.flatnonzero(~kept.array)})
    held = Labels.of(slices)
    source, halves = Source.of(OpenArray.of(slices)), ScatteredCells(held.shape, 0.5, seed)
    steps = for_new_samples(models[0].preprocessing, held, (mode,))
    source = source.masked().adjusted(*steps)
    source.keep_if_room(lambda: [PassSpec([Total((mode,), (len(models[-1].parts[0].array) ** 2,))])])
    errors = []
    for model in models:
        parts = [Aligned(np.ones_like(model.parts[0].array)), *model.parts[1:]]
        scores = model.scores_of(source.adjusted(halves.kept), mode + 1)
        parts[mode + 1] = Aligned(np.nan_to_num(scores), (mode,))
        errors.append(float(measure_residuals(source.adjusted(halves.held), expand, parts).relative))
    return errors


def select_rank(x: Any, options: SelectRankOptions) -> RankSelection:
    started, ranks, rng = time.perf_counter(), sorted(set(options.ranks)), np.random.default_rng(options.seed)
    fit, hiding = _prepare(x, options)
    labels = fit.problem.labels
    core, solved = labels.allowing_missing(fit.source, partial(_compress, fit, rng))
    core, source = replace(core, tol=options.tol / 10), solved.source
    # The highest rank's own held-out error is not that of the others.
    solved = replace(solved, details={k: v for k, v in solved.details.items() if k != "held_out_error"})
    problems = {rank: _problem(labels, options, rank) for rank in ranks}
    solutions = {rank: _fit_rank(problem, core, rng) for rank, problem in problems.items()}
    (energy, held_energy), *energies = _measure(solved, hiding, [starts[0] for starts in solutions.values()])
    held_out = [
        float(relative_error(held, held_energy)) if held_energy or not energy else np.nan
        for _, held in energies
    ]
    count = solved.observed_cells

    def as_model(rank: int, solution: Solution, best_error: float) -> Decomposition:
        # A start is as far behind the best as the observed share of the core shows.
        error = max(best_error + (solution.errors[0] - solutions[rank][0].errors[0]) * count / source.size, 0)
        rms = None if options.scale or options.dim_weights else source.rescale.undo(math.sqrt(error / count))
        figures = float(relative_error(error, energy)), rms, source.rescale.undo(math.sqrt(energy))
        model = finish(problems[rank], replace(solved, solution=solution), *figures)
        model.info = replace(
            model.info, inputs=fit.source.origin.paths, seconds=time.perf_counter() - started
        )
        return model

    models = {
        rank: [as_model(rank, each, error) for each in starts]
        for (rank, starts), (error, _) in zip(solutions.items(), energies, strict=True)
    }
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
                core.tensor, weights, [adjoint(core.bases[mode]) @ f for mode, f in enumerate(factors)]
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
