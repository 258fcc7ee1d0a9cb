"""The sheets of the four decompositions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from tnd.errors import InputError
from tnd.kernels.boxes import others
from tnd.kernels.linalg import double
from tnd.plots import panels
from tnd.plots.sheet import Panel, Sheet, literal

Components = int | Sequence[int] | None

_MOST_DIMS = 12
_CORE_CELLS = 2**20


def _chosen(components: Components, rank: int, default: int) -> list[int]:
    """The numbers of the components to show: the leading ones for a count, or those in a list."""
    wanted = np.asarray(default if components is None else components)
    if wanted.dtype.kind in "iu" and wanted.ndim == 0 and wanted > 0:
        return list(range(min(int(wanted), rank)))
    if wanted.dtype.kind in "iu" and wanted.ndim == 1 and 0 <= wanted.min() <= wanted.max() < rank:
        return wanted.tolist()
    raise InputError(
        f"components cannot be {components!r}: give a count, or a list of numbers from 0 to {rank - 1}"
    )


def _factor(array: xr.DataArray, numbers: list[int], name: str = "Factor") -> list[Panel]:
    rank = array.shape[1]
    shown = [number for number in numbers if number < rank]
    title = f"{name} of {literal(array.dims[0], 24)}"
    title += f" ({len(shown)} of {rank})" if len(shown) < rank else ""
    return [partial(panels.curves, array=array[:, shown], title=title, numbers=shown)] if shown else []


def _convergence(model: Any) -> list[Panel]:
    info = model.info
    # Methods that go once from dim to dim record the error after each, which rises.
    by_dim = info.method.endswith(("hosvd", "tt-svd")) and not model.was_filled
    if len(info.history) < 2 or by_dim or info.method.endswith("truncated"):
        return []
    return [partial(panels.convergence, info=info, measure="relative error")]


def _title(model: Any, method: str) -> str:
    title = method + (f" of {model.labels.name}" if model.labels.name is not None else "")
    if isinstance(model.rank, int) or len(model.rank) <= 6:
        title += f", rank {model.rank}"
    error = model.info.relative_error
    return title + (f", relative error {error:.3g}" if error is not None else "")


def _by_dim(model: Any, method: str, spectrum: Panel, factors: list[Panel]) -> Sheet:
    title = _title(model, method) + (f" (the first {_MOST_DIMS} dims)" if len(factors) > _MOST_DIMS else "")
    shown = [*factors[:_MOST_DIMS], spectrum, *_convergence(model)]
    return Sheet(title, shown, 2 if len(shown) <= 6 else 3)


def svd(model: Any, components: Components = None) -> Sheet:
    shares = 100 * model.explained_variance_ratio.values
    spectrum = partial(panels.spectrum, lines={"": shares}, title="Explained share (%)")
    values = partial(panels.spectrum, lines={"": model.s.values}, title="Singular values")
    numbers = _chosen(components, model.rank, 4)
    titles = [f"Pattern {number} ({shares[number]:.3g}%)" for number in numbers]
    left = panels.patterns(model.vh[numbers].transpose(..., model.s.dims[0]), titles, numbers)
    right = panels.patterns(model.scores[..., numbers], [f"Scores {number}" for number in numbers], numbers)
    shown = [panel for pair in zip(left, right, strict=True) for panel in pair]
    return Sheet(_title(model, "SVD"), [*shown, spectrum, *(_convergence(model) or [values])])


def cp(model: Any, components: Components = None) -> Sheet:
    numbers = _chosen(components, model.rank, 6)
    factors = [panel for factor in model.factors.values() for panel in _factor(factor, numbers)]
    weights = partial(panels.spectrum, lines={"": model.weights.values}, title="Weights")
    return _by_dim(model, "CP", weights, factors)


def _slice_norms(array: xr.Variable, axis: int) -> xr.Variable:
    energies = abs(array).astype(np.float64) ** 2
    return energies.sum([array.dims[other] for other in others(array.ndim, (axis,))], min_count=1) ** 0.5


def tucker(model: Any, components: Components = None) -> Sheet:
    factors = model.factors
    core = model.core.variable
    numbers = _chosen(components, max((factor.shape[1] for factor in factors.values()), default=1), 4)
    shown: list[Panel] = []
    for mode, dim in enumerate(model.dims):
        if dim in factors:
            shown += _factor(factors[dim], numbers)
        else:
            norms = model.labels.put_on(_slice_norms(core, mode))
            shown.append(partial(panels.pattern, array=norms, title=f"Core's norm along {literal(dim, 24)}"))
    spectra = {dim: _slice_norms(core, model.dims.index(dim)).values for dim in factors}
    spectrum = partial(panels.spectrum, lines=spectra, title="Norms of the core's slices")
    return _by_dim(model, "Tucker", spectrum, shown) if spectra else Sheet(_title(model, "Tucker"), shown)


def _bond_spectra(cores: Sequence[xr.DataArray]) -> list[np.ndarray]:
    """The singular values of each unfolding of a train whose cores, but for the last, are orthonormal."""
    spectra = []
    carried = np.ones((1, 1))
    for core in reversed(cores[1:]):
        left, size, right = core.shape
        triangle = np.zeros((0, left))
        step = max(1, _CORE_CELLS // (left * right))
        for start in range(0, size, step):
            block = np.nan_to_num(double(np.asarray(core.data[:, start : start + step]))) @ carried
            triangle = np.asarray(np.linalg.qr(np.vstack([triangle, block.reshape(left, -1).T]), mode="r"))
        spectra.append(np.linalg.svd(carried := triangle.T, compute_uv=False))
    return spectra[::-1]


def tt(model: Any, components: Components = None) -> Sheet:
    first, *inner, last = cores = model.cores
    numbers = _chosen(components, max(model.rank[0], model.rank[-1]), 4)
    shown = _factor(first[0], numbers, "Core")
    for core in inner:
        norms = model.labels.put_on(_slice_norms(core.variable, 1))
        title = f"Core of {literal(core.dims[1], 24)}: norm of each slice"
        shown.append(partial(panels.pattern, array=norms, title=title))
    shown += _factor(last[..., 0].T, numbers, "Core")
    spectra = {f"bond {bond}": values for bond, values in enumerate(_bond_spectra(cores), 1)}
    spectrum = partial(panels.spectrum, lines=spectra, title="Singular values at each bond")
    return _by_dim(model, "Tensor train", spectrum, shown)
