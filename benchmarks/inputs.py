"""The benchmark inputs, written once as zarr stores with the default codec."""

from pathlib import Path

import numpy as np
import zarr


def _planted(factors, noise, dtype, rng):
    first, second, third = (factor.astype(dtype) for factor in factors)
    x = (first @ (second[:, None] * third).reshape(-1, first.shape[1]).T).reshape([len(f) for f in factors])
    deviation = noise * np.sqrt(np.prod([f.T @ f for f in factors], axis=0).sum() / x.size)
    for plane in x:
        plane += float(deviation) * rng.standard_normal(plane.shape, dtype)
    return x


def planted(rng):
    """CP rank 16 with Gaussian factors and 10% noise."""
    factors = [rng.standard_normal((size, 16)) for size in (1024, 512, 512)]
    return _planted(factors, 0.1, np.float32, rng), (128, 256, 256)


def collinear(rng):
    """CP rank 16 with every pair of factor columns at cosine 0.9, and 1% noise."""
    mixing = np.linalg.cholesky(0.9 + 0.1 * np.eye(16)).T
    factors = [np.linalg.qr(rng.standard_normal((256, 16))).Q @ mixing for _ in range(3)]
    return _planted(factors, 0.01, np.float64, rng), (128, 128, 128)


def smooth(rng):
    """The sum of 1 / (1 + distance) to four random points of the unit cube."""
    x = np.zeros((128,) * 4, np.float32)
    axes = np.meshgrid(*[np.linspace(0, 1, 128, dtype=np.float32)] * 4, indexing="ij", sparse=True)
    for point in rng.random((4, 4), np.float32):
        x += 1 / (1 + np.sqrt(sum((axis - centre) ** 2 for axis, centre in zip(axes, point, strict=True))))
    return x, (32, 64, 64, 64)


def pines(rng):
    """The Indian Pines hyperspectral image (Baumgardner, Biehl and Landgrebe, 2015)."""
    from tensorly.datasets import load_indian_pines

    return np.asarray(load_indian_pines().tensor, np.float64), (37, 37, 200)


def pines_hidden(rng):
    """The same with 20% of the cells missing."""
    values, chunks = pines(rng)
    return np.where(rng.random(values.shape) < 0.2, np.nan, values), chunks


INPUTS = {make.__name__: make for make in (planted, collinear, smooth, pines, pines_hidden)}


def store(name: str, folder: Path, seed: int) -> Path:
    path = folder / f"{name}-{seed}.zarr"
    if not path.exists():
        values, chunks = INPUTS[name](np.random.default_rng(seed))
        zarr.create_array(path.with_suffix(".partial"), data=values, chunks=chunks, overwrite=True)
        path.with_suffix(".partial").rename(path)
    return path
