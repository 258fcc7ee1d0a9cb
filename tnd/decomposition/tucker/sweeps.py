"""Plain HOOI sweeps. De Lathauwer, De Moor and Vandewalle, 2000.

A sweep takes the modes in windows. One projection on the factors outside a window serves all of its modes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tnd.decomposition.problem import negligible, remaining_gain, report_error
from tnd.decomposition.tucker.hosvd import Tucker, project_source, projection_spec
from tnd.engine.passes import PassSpec
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Modes, Shape
from tnd.kernels.linalg import double, gaussian, left_singular, orthonormal, squared_norm, unfold
from tnd.kernels.tucker import Factors, project, without


def window_choices(modes: Modes, size: Callable[[Modes], int]) -> Iterator[list[Modes]]:
    """Ways to cut the modes into runs: in two at first, then with the largest run cut again each time."""
    windows = [modes]
    while any(len(window) > 1 for window in windows):
        number = max(
            (n for n, window in enumerate(windows) if len(window) > 1), key=lambda n: size(windows[n])
        )
        window = windows[number]
        cut = min(range(1, len(window)), key=lambda cut: max(size(window[:cut]), size(window[cut:])))
        windows = [*windows[:number], window[:cut], window[cut:], *windows[number + 1 :]]
        yield windows


def window_spec(order: int, ranks: Mapping[int, int], window: Modes) -> PassSpec:
    return projection_spec(order, {mode: rank for mode, rank in ranks.items() if mode not in window})


def update_window(
    partial: np.ndarray,
    factors: dict[int, np.ndarray],
    ranks: Mapping[int, int],
    leading: Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]] = left_singular,
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Update the factors of the modes in `ranks`, in place, given the projection on all the others.

    Returns the core, and the energies that each new factor was chosen by.
    """
    spectra = {}
    for mode, rank in ranks.items():
        projection = double(
            project(partial, {m: factors[m].astype(partial.dtype) for m in ranks if m != mode})
        )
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


def hooi_sweeps(source: Source, start: Factors, windows: Sequence[Modes], tol: float) -> Iterator[Tucker]:
    """The fit after each sweep."""
    factors, errors = dict(start), []

    def swept() -> list[np.ndarray]:
        return [sweep(lambda bases: project_source(source, bases), factors, windows), *factors.values()]

    while True:
        core, *updated = source.condensed(list(factors.values()), swept)
        factors.update(zip(list(factors), updated, strict=True))
        errors.append(max(source.energy - squared_norm(core), 0.0))
        report_error(source, errors[-1])
        enough = negligible(source, errors[-1], tol) + source.floor * tol
        converged = len(errors) > 2 and remaining_gain(errors, 1) < enough
        yield Tucker(core, dict(factors), list(errors), "converged" if converged else "max_iter")
        source.promote_if_close(errors[-1])
