"""HOOI in few passes: iterate on a small core in memory, and read the data only to improve its bases.

A round takes one `Compression` pass, runs HOOI on its core, and gets each factor's exact full-size update
from the projections. Each new basis holds the factor and that update, so a fixed point is one of plain HOOI.
With an error bound, the ranks are those of the core's trimmed HOSVD, and the bases grow until that is met.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np

from tnd.decomposition.convergence import first_converged, negligible, report_error
from tnd.decomposition.tucker import compression
from tnd.decomposition.tucker.compression import Compression
from tnd.decomposition.tucker.hosvd import Ranks, Tucker, planned
from tnd.decomposition.tucker.sketched_sweeps import SketchedSweeps
from tnd.decomposition.tucker.start import starting_bases
from tnd.decomposition.tucker.sweeps import hooi_fits, is_level, random_factors, sweep
from tnd.engine.tensors.source import Source
from tnd.kernels.linalg import adjoint, left_singular, orthonormal, rank_within, squared_norm, unfold, widen
from tnd.kernels.tucker import Factors, expand, project, singular_bases, trimmed_bases, without
from tnd.options.decomposition import TuckerOptions

_CORE_SWEEPS = 200
# In so many rounds the bases change enough for a new start to end elsewhere.
_SEARCHED_ROUNDS = 2
# A large core gets fewer sweeps between passes: about this many cells are visited in all.
_CORE_WORK = 2e7
# With an error bound, a gain below this share of it would not lower a rank.
_GAIN_WITHIN_BOUND = 0.05


@dataclass(frozen=True)
class _CoreFit:
    core: np.ndarray
    factors: dict[int, np.ndarray]
    error: float
    converged: bool


def _fit_core(source: Source, core: np.ndarray, outside: float, start: Factors, tol: float) -> _CoreFit:
    """HOOI in memory, on a core that lacks the energy `outside`."""
    factors, modes = dict(start), tuple(start)
    windows = [modes[: len(modes) // 2], modes[len(modes) // 2 :]]
    energy = squared_norm(core)

    def enough(error: float) -> float:
        return negligible(source, outside + error, tol) + 1e-14 * energy

    cores = (sweep(partial(project, core), factors, windows) for _ in count())
    fits = hooi_fits(cores, factors, lambda: energy, partial(is_level, enough))
    fit = first_converged(fits, int(np.clip(_CORE_WORK / core.size, 4, _CORE_SWEEPS)))
    return _CoreFit(fit.core, factors, squared_norm(core - expand(fit.core, factors)), fit.converged)


def _start(core: np.ndarray, ranks: Ranks, allowed: Callable[[], float], outside: float) -> Factors:
    if None in ranks.values():
        return trimmed_bases(core, list(ranks), allowed() - outside)
    return singular_bases(core, planned(core.shape, ranks))


def dense_hooi(
    source: Source, ranks: Ranks, allowed: Callable[[], float], start: Factors | None, options: TuckerOptions
) -> Tucker:
    """For a small tensor, which is its own core."""
    tensor, errors = source.dense(), []
    factors = start or _start(tensor, ranks, allowed, 0.0)
    for _ in range(options.rounds):
        fit = _fit_core(source, tensor, 0.0, factors, options.tol / 4)
        factors = fit.factors
        errors.append(fit.error)
        if fit.converged:
            break
    return Tucker(fit.core, fit.factors, errors, "converged" if fit.converged else "max_iter")


def _ranks_for(compressed: Compression, allowed: float) -> dict[int, int]:
    """Ranks that each mode needs at least, judging by the spectra of the projections."""
    ranks = {}
    for mode in compressed.bases:
        energies = left_singular(compressed.matrix(mode))[1]
        ranks[mode] = rank_within(energies, allowed / (compressed.source.energy or 1) * energies.sum())
    return ranks


def _widths_for(source: Source, ranks: Mapping[int, int]) -> dict[int, int]:
    """Widths for ranks that are still a guess."""
    wanted = {mode: math.ceil(1.5 * rank) + 6 for mode, rank in ranks.items()}
    return compression.affordable(source, wanted, compression.narrow(source, ranks))


def _updates(compressed: Compression, fit: _CoreFit) -> dict[int, _CoreFit]:
    """For each mode, the model after the exact HOOI update of that mode's full-size factor."""
    factors = {mode: compressed.bases[mode] @ small for mode, small in fit.factors.items()}
    updates = {}
    for mode, old in factors.items():
        projection = project(compressed.projections[mode], without(fit.factors, mode))
        matrix = unfold(projection, (mode,))
        new, _ = left_singular(matrix, old.shape[1])
        before, after = (squared_norm(matrix - basis @ (adjoint(basis) @ matrix)) for basis in (old, new))
        core = project(projection, {mode: new})
        updates[mode] = _CoreFit(core, {**factors, mode: new}, after - before, fit.converged)
    return updates


def _leading_bases(compressed: Compression, ranks: Mapping[int, int]) -> dict[int, np.ndarray]:
    widths = _widths_for(compressed.source, ranks)
    return {mode: left_singular(compressed.matrix(mode), width)[0] for mode, width in widths.items()}


def _best_fit(compressed: Compression, outside: float, starts: list[Factors], tol: float) -> _CoreFit:
    """Among starts that tie, the first, so that rounding does not choose."""
    fits = [_fit_core(compressed.source, compressed.core, outside, start, tol) for start in starts]
    least = min(fit.error for fit in fits)
    tied = least + negligible(compressed.source, outside + least, tol)
    return next(fit for fit in fits if fit.error <= tied)


def hooi_rounds(
    source: Source, ranks: Ranks, allowed: Callable[[], float], start: Factors | None, options: TuckerOptions
) -> Iterator[Tucker]:
    """The fit after each pass."""
    rng = np.random.default_rng(options.seed)
    by_error = None in ranks.values()
    sizes = planned(source.shape, ranks)
    sketch = None
    sketched = start is None and not by_error
    sweeps = SketchedSweeps.if_light(source, sizes, rng) if sketched else None
    if sweeps and (sketch := sweeps.sketch_unless_clean()) is None:
        if sweeps.finds_clean_gaps():
            yield from sweeps.rounds(options.tol)
        start = {mode: factor[:, : sizes[mode]] for mode, factor in sweeps.bases.items()}
    if start is not None:
        bases = {m: widen(start[m], width, rng) for m, width in compression.wide(source, sizes).items()}
    else:
        sketch = sketch or Compression.sketch(source, compression.narrow(source, sizes), rng)
        if by_error:
            bases = _leading_bases(sketch, _ranks_for(sketch, allowed()))
        else:
            bases = sketch.first_bases(sizes, rng)
    compressed = Compression.take(source, bases)
    if sketched and (bases := starting_bases(source, sizes, compressed, options)) is not compressed.bases:
        start = {mode: bases[mode][:, : sizes[mode]] for mode in ranks}
        widths = compression.wide(source, sizes)
        compressed = Compression.take(source, {mode: bases[mode][:, : widths[mode]] for mode in ranks})
    errors: list[float] = []
    while True:
        bases = compressed.bases
        outside = compressed.outside(allowed() if by_error else 0.0)
        widths = {mode: basis.shape[1] for mode, basis in bases.items()}
        truncated = [mode for mode in ranks if widths[mode] < source.shape[mode]]
        if by_error and truncated and outside > allowed():
            needed = _ranks_for(compressed, allowed() / len(ranks))
            bases = _leading_bases(compressed, {m: max(w, min(needed[m], 2 * w)) for m, w in widths.items()})
            compressed = Compression.take(source, bases)
            continue
        starts: list[Factors] = []
        if start is not None and not by_error:
            starts.append({mode: orthonormal(adjoint(bases[mode]) @ start[mode]) for mode in ranks})
        if not starts or errors:
            starts.append(_start(compressed.core, ranks, allowed, outside))
        if len(errors) >= _SEARCHED_ROUNDS:
            # Sweeps barely leave a saddle, so a stronger component that enters the bases needs a new start.
            starts = [max(starts, key=lambda factors: squared_norm(project(compressed.core, factors)))]
        if not by_error and len(errors) < _SEARCHED_ROUNDS and widths != compression.narrow(source, sizes):
            # Without a gap in the spectrum there are many local optima, and the core is cheap to search.
            starts += [random_factors(compressed.core.shape, sizes, source.dtype, rng) for _ in range(2)]
        fit = _best_fit(compressed, outside, starts, options.tol / 10)
        updates = _updates(compressed, fit)
        best = min(updates.values(), key=lambda update: update.error)
        inside = fit.error + best.error
        errors.append(inside + compressed.outside(inside))
        report_error(source, errors[-1])
        gain = -sum(update.error for update in updates.values())
        found = {mode: factor.shape[1] for mode, factor in fit.factors.items()}
        if by_error:
            has_spare = all(found[mode] < widths[mode] for mode in truncated)
            converged = gain <= _GAIN_WITHIN_BOUND * allowed() and has_spare
            widths = {mode: max(widths[mode], width) for mode, width in _widths_for(source, found).items()}
        else:
            converged = fit.converged and gain <= negligible(source, errors[-1], options.tol / 4)
            widths = widths if len(errors) == 1 else compression.wide(source, sizes)
        yield Tucker(best.core, best.factors, list(errors), "converged" if converged else "max_iter")
        source.promote_if_close(errors[-1])
        start = {mode: bases[mode] @ fit.factors[mode] for mode in ranks}
        blocks = {mode: [updates[mode].factors[mode], start[mode]] for mode in ranks}
        bases = {mode: compressed.next_basis(mode, blocks[mode], widths[mode], rng) for mode in ranks}
        compressed = Compression.take(source, bases)
