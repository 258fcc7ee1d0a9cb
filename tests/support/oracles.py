"""Test tensors, and dense NumPy answers that share no code with tnd."""

from functools import partial

import numpy as np
import tensorly as tl
from tensorly.decomposition import parafac


def gaussian(rng, shape, dtype):
    """Standard normal values, complex if `dtype` is."""
    values = rng.standard_normal(shape)
    return values + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else values


def planted(shape, weights, noise=0.0, dtype=np.float64, seed=0):
    """A CP tensor with Gaussian factors. `weights` may be a rank."""
    rng = np.random.default_rng(seed)
    weights = np.ones(weights) if isinstance(weights, int) else np.asarray(weights)
    factors = [gaussian(rng, (size, len(weights)), dtype) for size in shape]
    x = tl.cp_to_tensor((weights.astype(factors[0].dtype), factors))
    errors = gaussian(rng, shape, dtype)
    return (x + noise * np.linalg.norm(x) / np.linalg.norm(errors) * errors).astype(dtype)


def smooth(shape, seed=0):
    """A tensor of no exact rank, whose singular values fall quickly."""
    axes = np.meshgrid(*(np.linspace(0, 1, size) for size in shape), indexing="ij", sparse=True)
    points = np.random.default_rng(seed).random((4, len(shape)))
    return sum(1 / (1 + np.sqrt(sum((a - c) ** 2 for a, c in zip(axes, p, strict=True)))) for p in points)


def wide(x):
    """In double precision."""
    return np.asarray(x).astype(np.promote_types(x.dtype, np.float64))


def error(x, modelled):
    """The relative error in the Frobenius norm."""
    x = wide(x)
    return np.linalg.norm(x - np.asarray(modelled)) / (np.linalg.norm(x) or 1)


def model_error(x, model):
    return error(x, model.reconstruct().values)


def left_vectors(x, mode):
    """The left singular vectors of a mode's unfolding, and its singular values."""
    triangle = np.linalg.qr(tl.unfold(x, mode).conj().T, mode="r")
    return np.linalg.svd(triangle.conj().T, full_matrices=False)[:2]


def project(x, factors):
    """Onto the span of each mode's factor."""
    for mode, factor in factors.items():
        x = tl.tenalg.mode_dot(tl.tenalg.mode_dot(x, factor.conj().T, mode), factor, mode)
    return x


def svd_error(x, rank):
    values = left_vectors(wide(x), 0)[1]
    return np.linalg.norm(values[rank:]) / np.linalg.norm(values)


def hosvd_error(x, rank):
    x = wide(x)
    return error(x, project(x, {mode: left_vectors(x, mode)[0][:, :rank] for mode in range(x.ndim)}))


def sthosvd_error(x, rank, order=None):
    truncated = wide(x)
    for mode in order or range(x.ndim):
        truncated = project(truncated, {mode: left_vectors(truncated, mode)[0][:, :rank]})
    return error(x, truncated)


def hooi_error(x, rank, sweeps=30):
    x = wide(x)
    factors = [left_vectors(x, mode)[0][:, :rank] for mode in range(x.ndim)]
    for mode in [*range(x.ndim)] * sweeps:
        rest = tl.tenalg.multi_mode_dot(x, [factor.conj().T for factor in factors], skip=mode)
        factors[mode] = left_vectors(rest, mode)[0][:, :rank]
    return error(x, project(x, dict(enumerate(factors))))


def tt_error(x, rank):
    rest, lost = wide(x).reshape(1, -1), 0.0
    for size in x.shape[:-1]:
        _, values, vh = np.linalg.svd(rest.reshape(len(rest) * size, -1), full_matrices=False)
        rest, lost = values[:rank, None] * vh[:rank], lost + np.sum(values[rank:] ** 2)
    return np.sqrt(lost) / np.linalg.norm(wide(x))


def cp_error(x, rank):
    """The best of five starts of TensorLy, each run until its error is level."""
    x, most = wide(x), 5000
    fit = partial(parafac, x, rank, most, "random", tol=1e-8, linesearch=True, return_errors=True)
    fits = [fit(random_state=seed) for seed in range(5)]
    assert all(len(errors) < most // 2 for _, errors in fits)
    return min(error(x, tl.cp_to_tensor(model)) for model, _ in fits)


def masked_cp_error(x, clean, rank):
    """Of least squares on the observed cells, row by row, starting from the clean tensor's own factors."""
    factors, seen = parafac(clean, rank, tol=1e-10).factors, ~np.isnan(x)
    errors = [np.inf]
    while len(errors) < 3 or errors[-2] - errors[-1] > 1e-8:
        for mode in range(x.ndim):
            design, rows = tl.tenalg.khatri_rao(factors, skip_matrix=mode), tl.unfold(x, mode)
            solved = [np.linalg.lstsq(design[~np.isnan(row)], row[~np.isnan(row)])[0] for row in rows]
            factors[mode] = np.array(solved)
        errors.append(error(x[seen], tl.cp_to_tensor((None, factors))[seen]))
    return errors[-1]


def at_most(found, best, dtype=np.float64):
    """The accuracy that tnd promises: 0.1% above the best, plus rounding."""
    return found <= 1.001 * best + 10 * np.finfo(dtype).eps
