"""HOSVD and sequentially truncated HOSVD: each factor is the leading singular vectors of an unfolding.

HOSVD takes each Uₙ (size, rank) from X itself (De Lathauwer, De Moor and Vandewalle, 2000). ST-HOSVD takes it
from X projected on the factors before it, so the squared errors of its steps add up exactly (Vannieuwenhoven,
Vandebril and Meerbergen, 2012). In both, the core is X ×ₙ Uₙᴴ.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tnd.decomposition.convergence import error_after_projection, worst
from tnd.decomposition.svd.krylov import TYPICAL_RANK, Goal, leading_subspaces
from tnd.decomposition.svd.unfolding import Unfolding, gram_specs
from tnd.engine.passes import Pass, PassSpec, Total
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Aligned, Shape, others
from tnd.kernels.linalg import double
from tnd.kernels.tucker import Factors, from_front, project, projection_kernel
from tnd.options.decomposition import TuckerOptions

#: For each compressed mode, in the order of visiting, its rank; None where an error bound chooses it.
Ranks = Mapping[int, int | None]


@dataclass(frozen=True)
class Tucker:
    core: np.ndarray
    factors: dict[int, np.ndarray]
    errors: list[float]
    stop_reason: str

    @property
    def converged(self) -> bool:
        return self.stop_reason != "max_iter"


def planned(shape: Shape, ranks: Ranks) -> dict[int, int]:
    return {mode: rank or min(TYPICAL_RANK, shape[mode]) for mode, rank in ranks.items()}


def projection_spec(order: int, ranks: Mapping[int, int]) -> PassSpec:
    kept, modes = others(order, list(ranks)), tuple(sorted(ranks))
    total = Total(kept, tuple(ranks[mode] for mode in modes), wide=len(ranks) > 1)
    return PassSpec([total], preferred=modes if len(modes) == 1 else ())


def project_source(source: Source, bases: Factors) -> np.ndarray:
    """One pass: the tensor's coordinates in the bases."""
    return next(project_on_each(source, [bases]))


def project_on_each(source: Source, choices: Sequence[Factors]) -> Iterator[np.ndarray]:
    """`project_source` for each choice of bases: from one read, or when asked for, where the data is kept."""
    if source.is_small:
        return (project(source.dense(), bases) for bases in choices)
    kept, passes = [others(source.order, list(bases)) for bases in choices], []
    for bases, modes in zip(choices, kept, strict=True):
        spec = projection_spec(source.order, {mode: basis.shape[1] for mode, basis in bases.items()})
        operands = [Aligned(basis, (mode,)) for mode, basis in bases.items()]
        passes.append(Pass(partial(projection_kernel, tuple(bases), modes), operands, spec))
    sums = (source.run(work)[0] for work in passes) if source.is_kept else source.run(Pass.join(passes))
    return map(from_front, sums, kept)


def specs(source: Source, ranks: Ranks, sequential: bool) -> list[PassSpec]:
    sizes = planned(source.shape, ranks)
    needed = [projection_spec(source.order, sizes)]
    sketches = []
    for mode, rank in sizes.items():
        unfolding = Unfolding(source.shape, (mode,))
        width = Goal(rank, float).width(unfolding)
        needed += gram_specs(source, unfolding, width)
        sketches.append(unfolding.left_spec(width))
    return needed if sequential else [*needed, PassSpec.join(sketches)]


def hosvd(source: Source, ranks: Ranks, allowed: Callable[[], float], options: TuckerOptions) -> Tucker:
    jobs = [
        (Unfolding(source.shape, (mode,)), Goal(rank, allowed, 1 / len(ranks), values=True))
        for mode, rank in ranks.items()
    ]
    found = leading_subspaces(source, jobs, options)
    factors = {mode: subspace.basis for mode, subspace in zip(ranks, found, strict=True)}
    core = double(project_source(source, factors))
    error = error_after_projection(source, core, sum(each.error for each in found))
    return Tucker(core, factors, [error], worst([each.stop_reason for each in found]))


def sthosvd(source: Source, ranks: Ranks, allowed: Callable[[], float], options: TuckerOptions) -> Tucker:
    """The truncated tensor is kept as soon as it fits in memory; until then, each pass truncates anew."""
    factors: dict[int, np.ndarray] = {}
    pending: dict[int, np.ndarray] = {}
    whole = source
    estimate = 0.0
    errors, reasons = [], []
    for number, (mode, rank) in enumerate(ranks.items()):
        goal = Goal(rank, allowed, 1 / (len(ranks) - number), estimate)
        unfolding = Unfolding(source.shape, (mode,), dict(pending))
        (found,) = leading_subspaces(source, [(unfolding, goal)], options)
        factors[mode] = pending[mode] = found.basis
        estimate = found.error
        spec = projection_spec(source.order, {key: basis.shape[1] for key, basis in pending.items()})
        if len(factors) == len(ranks) or source.fits(spec):
            core = project_source(source, pending)
            estimate = error_after_projection(whole, core, estimate)
            source, pending = source.derived(core), {}
        errors.append(estimate)
        reasons.append(found.stop_reason)
    return Tucker(double(core), factors, errors, worst(reasons))
