"""CP at several ranks and from several starts, all on one compressed copy of a completed tensor."""

from dataclasses import replace

import numpy as np

from tnd.decomposition.cp.als import alternate
from tnd.decomposition.cp.core import CORE_SWEEPS, SPAN, Core, opening_starts, search
from tnd.decomposition.cp.problem import CpProblem
from tnd.decomposition.problem import Solution, Solved
from tnd.decomposition.tucker import compression
from tnd.decomposition.tucker.compression import Compression
from tnd.decomposition.tucker.hosvd import project_source
from tnd.evaluation.diagnostics import core_consistency, factor_match
from tnd.kernels.linalg import adjoint, double, orthonormal, squared_norm, widen


def compress(problem: CpProblem, solved: Solved, tol: float) -> Core:
    """The solved tensor's core, in bases that hold the solution's factors."""
    source, rng = solved.source, np.random.default_rng(problem.options.seed)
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
    return Core(source, tensor, bases, outside, problem.constraints(source), tol / 10)


def fit_starts(problem: CpProblem, core: Core, known: Solution | None) -> list[Solution]:
    """A solution for each start, best first. The first is `cp`'s own, which may be `known` already."""
    rng = np.random.default_rng([problem.options.seed, problem.components])
    starts = opening_starts(problem.first_starts(core.source, rng), core, "svd")
    if known is None and problem.starts > 1:
        # The other starts stay independent, to show whether they agree with this one.
        best = search(core, starts, rng).factors
        starts = [np.concatenate([new[:1], old[:-1]]) for new, old in zip(best, starts, strict=True)]
    result = alternate(core.objective, starts, 2 * CORE_SWEEPS, SPAN, momentum=True, race=False)
    full = replace(result, factors=core.full(result.factors))
    solutions = [
        replace(problem.canonical(core.source, full, start), errors=[core.outside + error])
        for start, error in enumerate(result.final_errors)
    ]
    return solutions if known is None else [known, *solutions[:-1]]


def diagnose(core: Core, solutions: list[Solution]) -> dict[str, float]:
    best, *rest = ([part.array for part in each.parts] for each in solutions)
    factors = [adjoint(core.bases[mode]) @ factor for mode, factor in enumerate(best[1:])]
    return {
        "core_consistency": core_consistency(core.tensor, best[0], factors),
        "agreement": float(np.median([factor_match(best, other) for other in rest])) if rest else np.nan,
    }
