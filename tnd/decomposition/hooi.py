"""HOOI in few passes: iterate on a small core in memory, and read the data only to improve its bases."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tnd.decomposition import compression
from tnd.decomposition.compression import Compression
from tnd.decomposition.hooi_sweeps import random_factors, sweep
from tnd.decomposition.hosvd import Ranks, Tucker, planned
from tnd.decomposition.problem import negligible, remaining_gain, report_error
from tnd.engine.source import Source
from tnd.kernels.linalg import adjoint, left_singular, orthonormal, rank_within, squared_norm, unfold, widen
from tnd.kernels.tucker import Factors, expand, project, without
from tnd.options.decomposition import DecompositionOptions

_CORE_SWEEPS = 200
# A large core gets fewer sweeps between passes: about this many cells are visited in all.
_CORE_WORK = 2e7


@dataclass(frozen=True)
class _Fit:
    core: np.ndarray
    factors: dict[int, np.ndarray]
    error: float
    settled: bool


def _fit_core(source: Source, core: np.ndarray, outside: float, start: Factors, tol: float) -> _Fit:
    """HOOI in memory, on a core that lacks the energy `outside`."""
    factors, modes = dict(start), tuple(start)
    windows = [modes[: len(modes) // 2], modes[len(modes) // 2 :]]
    energy, errors, settled = squared_norm(core), [], False
    for _ in range(int(np.clip(_CORE_WORK / core.size, 4, _CORE_SWEEPS))):
        small = sweep(lambda bases: project(core, bases), factors, windows)
        errors.append(max(energy - squared_norm(small), 0.0))
        enough = negligible(source, outside + errors[-1], tol) + 1e-14 * energy
        if len(errors) > 2 and (settled := remaining_gain(errors, 1) <= enough):
            break
    return _Fit(small, factors, squared_norm(core - expand(small, factors)), bool(settled))


def _singular_start(core: np.ndarray, ranks: Mapping[int, int]) -> dict[int, np.ndarray]:
    return {mode: left_singular(unfold(core, (mode,)), rank)[0] for mode, rank in ranks.items()}


def _truncated_start(core: np.ndarray, modes: list[int], allowed: float) -> dict[int, np.ndarray]:
    """Singular vectors, less the last ones that save the most parameters for their share of `allowed`."""
    vectors = {mode: left_singular(unfold(core, (mode,)))[0] for mode in modes}
    energies = np.abs(project(core, vectors)) ** 2
    while True:
        last = {mode: float(energies.take(-1, mode).sum()) for mode in modes if energies.shape[mode] > 1}
        fitting = [mode for mode, energy in last.items() if energy <= allowed]
        if not fitting:
            return {mode: vectors[mode][:, : energies.shape[mode]] for mode in modes}
        mode = min(fitting, key=lambda m: last[m] * energies.shape[m])
        allowed -= last[mode]
        energies = energies[(slice(None),) * mode + (slice(-1),)]


def _start(core: np.ndarray, ranks: Ranks, allowed: Callable[[], float], outside: float) -> Factors:
    if None in ranks.values():
        return _truncated_start(core, list(ranks), allowed() - outside)
    return _singular_start(core, planned(core.shape, ranks))


def dense_hooi(
    source: Source,
    ranks: Ranks,
    allowed: Callable[[], float],
    start: Factors | None,
    options: DecompositionOptions,
) -> Tucker:
    """For a small tensor, which is its own core."""
    tensor, errors = source.dense(), []
    factors = start or _start(tensor, ranks, allowed, 0.0)
    for _ in range(options.max_iter):
        fit = _fit_core(source, tensor, 0.0, factors, options.tol / 100)
        factors = fit.factors
        errors.append(fit.error)
        if fit.settled:
            break
    return Tucker(fit.core, fit.factors, errors, "converged" if fit.settled else "max_iter")


def _ranks_for(compressed: Compression, allowed: float) -> dict[int, int]:
    """Ranks that each mode needs at least, judging by the spectra of the projections."""
    ranks = {}
    for mode in compressed.bases:
        energies = left_singular(compressed.matrix(mode))[1]
        ranks[mode] = rank_within(energies, allowed / (compressed.source.energy or 1) * energies.sum())
    return ranks


def _roomy(source: Source, ranks: Mapping[int, int]) -> dict[int, int]:
    """Widths for ranks that are still a guess."""
    wanted = {mode: math.ceil(1.5 * rank) + 6 for mode, rank in ranks.items()}
    return compression.affordable(source, wanted, compression.narrow(source, ranks))


def _updates(compressed: Compression, fit: _Fit) -> dict[int, _Fit]:
    """For each mode, the model after the exact HOOI update of that mode's full-size factor."""
    factors = {mode: compressed.bases[mode] @ small for mode, small in fit.factors.items()}
    updates = {}
    for mode, old in factors.items():
        projection = project(compressed.projections[mode], without(fit.factors, mode))
        matrix = unfold(projection, (mode,))
        new, _ = left_singular(matrix, old.shape[1])
        before, after = (squared_norm(matrix - basis @ (adjoint(basis) @ matrix)) for basis in (old, new))
        updates[mode] = _Fit(
            project(projection, {mode: new}), {**factors, mode: new}, after - before, fit.settled
        )
    return updates


def hooi(
    source: Source,
    ranks: Ranks,
    allowed: Callable[[], float],
    start: Factors | None,
    options: DecompositionOptions,
) -> Tucker:
    rng, by_error = np.random.default_rng(options.seed), None in ranks.values()
    sizes = planned(source.shape, ranks)
    if start is None:
        compressed = Compression.sketch(source, compression.narrow(source, sizes), rng)
        if by_error:
            widths = _roomy(source, _ranks_for(compressed, allowed()))
            bases = {mode: left_singular(compressed.matrix(mode), widths[mode])[0] for mode in ranks}
        else:
            bases, widths = compressed.first_bases(sizes, rng)
    else:
        widths = compression.wide(source, sizes)
        bases = {mode: widen(start[mode], widths[mode], rng) for mode in ranks}
    errors: list[float] = []
    while True:
        compressed = Compression.take(source, bases)
        outside = compressed.outside()
        if by_error and outside > allowed() and any(widths[mode] < source.shape[mode] for mode in ranks):
            needed = _ranks_for(compressed, allowed() / len(ranks))
            widths = _roomy(source, {m: max(widths[m], min(needed[m], 2 * widths[m])) for m in ranks})
            bases = {mode: left_singular(compressed.matrix(mode), widths[mode])[0] for mode in ranks}
            continue
        starts = [_start(compressed.core, ranks, allowed, outside)]
        if start is not None and not by_error:
            kept = {mode: orthonormal(adjoint(bases[mode]) @ start[mode]) for mode in ranks}
            starts = [kept, *starts] if errors else [kept]
        if (
            not by_error
            and len(starts) + len(errors) > 0
            and widths != compression.narrow(source, sizes)
            and len(errors) < 2
        ):
            # Without a gap in the spectrum there are many local optima, and the core is cheap to search.
            starts += [
                random_factors(source.derived(compressed.core), sizes, int(rng.integers(2**62)))
                for _ in range(2)
            ]
        fits = [_fit_core(source, compressed.core, outside, each, options.tol / 10) for each in starts]
        least = min(each.error for each in fits)
        fit = next(
            each
            for each in fits
            if each.error <= least + negligible(source, outside + least, options.tol / 10)
        )
        updates = _updates(compressed, fit)
        best = min(updates.values(), key=lambda update: update.error)
        errors.append(outside + fit.error + best.error)
        report_error(source, errors[-1])
        gain = -sum(update.error for update in updates.values())
        found = {mode: factor.shape[1] for mode, factor in fit.factors.items()}
        if by_error:
            converged = gain <= 0.05 * allowed() and all(
                found[m] < widths[m] or widths[m] == source.shape[m] for m in ranks
            )
            widths = {mode: max(widths[mode], width) for mode, width in _roomy(source, found).items()}
        else:
            converged = fit.settled and gain <= negligible(source, errors[-1], options.tol / 4)
            widths = widths if len(errors) == 1 else compression.wide(source, sizes)
        if converged or len(errors) >= options.max_iter:
            return Tucker(best.core, best.factors, errors, "converged" if converged else "max_iter")
        source.promote_if_close(errors[-1])
        start = {mode: bases[mode] @ fit.factors[mode] for mode in ranks}
        bases = {
            m: compressed.next_basis(m, [updates[m].factors[m], start[m]], widths[m], rng) for m in ranks
        }
