"""Higher-order orthogonal iteration. De Lathauwer, De Moor and Vandewalle, 2000.

The model is X ≈ G ×ₙ Uₙ, with orthonormal factors Uₙ of shape (size, rank) and the core G = X ×ₙ Uₙᴴ, so its
squared error is ‖X‖² − ‖G‖². A sweep makes each Uₙ in turn the leading left singular vectors of X projected
on the other factors. It takes the modes in windows: one projection of X serves all the modes of a window.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from tnd.decomposition.convergence import negligible, remaining_gain, report_error
from tnd.decomposition.tucker.hosvd import Tucker, project_source, projection_spec
from tnd.engine.passes import PassSpec
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Modes, Shape
from tnd.kernels.linalg import double, gaussian, left_singular, orthonormal, squared_norm, unfold
from tnd.kernels.tucker import Factors, project, without

#: Says from the squared errors so far whether an iteration has converged.
StopRule = Callable[[list[float]], bool]


def window_choices(modes: Modes, size: Callable[[Modes], int]) -> Iterator[list[Modes]]:
    """Ways to cut the modes into runs: in two at first, then with the largest run cut again each time."""
    windows = [modes]
    while any(len(window) > 1 for window in windows):
        divisible = (n for n, window in enumerate(windows) if len(window) > 1)
        number = max(divisible, key=lambda n: size(windows[n]))
        window = windows[number]
        cut = min(range(1, len(window)), key=lambda cut: max(size(window[:cut]), size(window[cut:])))
        windows = [*windows[:number], window[:cut], window[cut:], *windows[number + 1 :]]
        yield windows


def window_spec(order: int, ranks: Mapping[int, int], window: Modes) -> PassSpec:
    return projection_spec(order, {mode: rank for mode, rank in ranks.items() if mode not in window})


def update_window(
    projected: np.ndarray,
    factors: dict[int, np.ndarray],
    ranks: Mapping[int, int],
    leading: Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]] = left_singular,
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Update the factors of the modes in `ranks`, in place, given the projection on all the others.

    Returns the core, and the energies that each new factor was chosen by.
    """
    spectra = {}
    for mode, rank in ranks.items():
        rest = {m: factors[m].astype(projected.dtype) for m in ranks if m != mode}
        projection = double(project(projected, rest))
        factors[mode], spectra[mode] = leading(unfold(projection, (mode,)), rank)
    return project(projection, {mode: factors[mode]}), spectra


def sweep(
    project_on: Callable[[Factors], np.ndarray], factors: dict[int, np.ndarray], windows: Sequence[Modes]
) -> np.ndarray:
    """Update each factor once, in place, and return the core."""
    for window in windows:
        ranks = {mode: factors[mode].shape[1] for mode in window}
        core, _ = update_window(project_on(without(factors, *window)), factors, ranks)
    return core


def random_factors(
    shape: Shape, ranks: Mapping[int, int], dtype: np.dtype, rng: np.random.Generator
) -> Factors:
    return {mode: orthonormal(gaussian(rng, (shape[mode], rank), dtype)) for mode, rank in ranks.items()}


def hooi_fits(
    cores: Iterable[np.ndarray], factors: Factors, energy: Callable[[], float], has_converged: StopRule
) -> Iterator[Tucker]:
    """The fit after each step of an iteration that updates `factors` in place, and gives their cores."""
    errors = []
    for core in cores:
        errors.append(max(energy() - squared_norm(core), 0.0))
        yield Tucker(core, dict(factors), list(errors), "converged" if has_converged(errors) else "max_iter")


def is_level(enough: Callable[[float], float], errors: list[float]) -> bool:
    """Whether sweeps have no more to gain than `enough(error)`."""
    return len(errors) > 2 and bool(remaining_gain(errors, 1) <= enough(errors[-1]))


def streamed_fits(
    source: Source, cores: Iterable[np.ndarray], factors: Factors, has_converged: StopRule
) -> Iterator[Tucker]:
    """`hooi_fits` for steps that are passes."""
    for fit in hooi_fits(cores, factors, lambda: source.energy, has_converged):
        report_error(source, fit.errors[-1])
        yield fit
        source.promote_if_close(fit.errors[-1])


def hooi_sweeps(source: Source, start: Factors, windows: Sequence[Modes], tol: float) -> Iterator[Tucker]:
    """The fit after each sweep over the data."""
    factors = dict(start)

    def swept() -> list[np.ndarray]:
        return [sweep(partial(project_source, source), factors, windows), *factors.values()]

    def cores() -> Iterator[np.ndarray]:
        while True:
            core, *updated = source.condensed(list(factors.values()), swept)
            factors.update(zip(list(factors), updated, strict=True))
            yield core

    def enough(error: float) -> float:
        return negligible(source, error, tol) + source.floor * tol

    return streamed_fits(source, cores(), factors, partial(is_level, enough))
