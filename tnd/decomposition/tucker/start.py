"""The bases in which HOOI and CP look for their start.

A sketch is cheap, but among many components of like strength it keeps any, and iteration stays with those.
The HOSVD keeps the strongest. Less memory makes it take more passes, and never gives poorer bases.
"""

import numpy as np

from tnd.decomposition.convergence import negligible
from tnd.decomposition.svd.krylov import Goal, leading_subspaces
from tnd.decomposition.svd.unfolding import Unfolding
from tnd.decomposition.tucker import compression
from tnd.decomposition.tucker.compression import CLEAN_GAP, Compression, Widths
from tnd.decomposition.tucker.sketched_sweeps import SketchedSweeps
from tnd.engine.passes import PassSpec
from tnd.engine.tensors.source import Source
from tnd.kernels.linalg import left_singular, squared_norm, unfold, widen
from tnd.kernels.tucker import project
from tnd.options.decomposition import DecompositionOptions

# A spectrum is flat if this share of the last wanted energy is left halfway through ample spare columns.
_FLAT = 0.25
# A start is improved anyway, so it gets few passes.
_FOR_A_START = {"max_iter": 4, "tol": 4e-4}


def starting_bases(
    source: Source, ranks: Widths, sketch: Compression | SketchedSweeps | None, options: DecompositionOptions
) -> dict[int, np.ndarray]:
    """The sketch's own `bases` if they are good enough, or else the HOSVD's with ample spare columns."""
    ranks = {mode: min(rank, source.shape[mode]) for mode, rank in ranks.items()}
    widths = compression.ample(source, ranks)
    if sketch is not None and _holds_the_strongest(source, sketch.core, ranks, widths, options.tol):
        return sketch.bases
    options = options.model_copy(update=_FOR_A_START)
    rng = np.random.default_rng(options.seed)
    jobs = [(Unfolding(source.shape, (mode,)), Goal(rank, float)) for mode, rank in ranks.items()]
    together = PassSpec.join([unfolding.left_spec(goal.width(unfolding)) for unfolding, goal in jobs])
    groups = [jobs] if source.fits(together) else [[job] for job in jobs]
    found = (subspace for group in groups for subspace in leading_subspaces(source, group, options))
    return {mode: widen(each.vectors, widths[mode], rng) for mode, each in zip(ranks, found, strict=True)}


def _holds_the_strongest(source: Source, core: np.ndarray, ranks: Widths, ample: Widths, tol: float) -> bool:
    """Whether each mode has a clean gap, a spectrum that falls within ample columns, or nothing to gain."""
    narrow = compression.narrow(source, ranks)
    vectors, without_gap = {}, []
    for mode, rank in ranks.items():
        vectors[mode], energies = left_singular(unfold(core, (mode,)), rank)
        width, size, halfway = core.shape[mode], source.shape[mode], (rank + ample[mode]) // 2
        # Any spectrum falls in the last few columns, which catch only parts of components.
        has_room = width >= min(ample[mode], halfway + narrow[mode] - rank) > narrow[mode]
        falls = has_room and energies[: halfway + 1][-1] <= _FLAT * energies[:rank][-1]
        if not (width == size or falls or compression.gap(energies, rank, size) <= CLEAN_GAP):
            without_gap.append(mode)
    kept = project(core, vectors)
    enough = negligible(source, max(source.energy - squared_norm(kept), 0.0), tol)
    return all(left_singular(unfold(kept, (mode,)))[1][-1] <= enough for mode in without_gap)
