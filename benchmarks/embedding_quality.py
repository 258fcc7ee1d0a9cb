"""What default embeddings recover from shuffled photographs, a noisy one and planted blocks.

python -m benchmarks.embedding_quality [CASE ...]      astronaut, camera, coffee, chelsea, noisy, blocks

A photograph is scaled to 0…1, its rows and columns are shuffled, and 20% of its pixels are seen. Masked CP
gets its best rank and ridge, chosen on the unseen pixels themselves. The photographs are scikit-image's.
"""

import sys

import numpy as np
import skimage.data
import xarray as xr
from scipy.stats import spearmanr
from sklearn.metrics import adjusted_rand_score

import tnd

DIMS = ("row", "column", "rgb")


def rms(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(errors**2)))


def ridge_cp(x: np.ndarray, seen: np.ndarray, rank: int, ridge: float, sweeps: int = 15) -> np.ndarray:
    """CP of the seen pixels around their mean colour, by alternating ridge regressions."""
    mean, rng = x[seen].mean(axis=0), np.random.default_rng(0)
    known, mask = (x - mean) * seen[..., None], seen.astype(float)
    rows, columns, colours = (rng.normal(size=(size, rank)) * 0.3 for size in x.shape)

    def grams(mask: np.ndarray, factor: np.ndarray) -> np.ndarray:
        return (mask @ (factor[:, :, None] * factor[:, None]).reshape(len(factor), -1)).reshape(
            -1, rank, rank
        )

    def solved(gram: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.linalg.solve(gram + ridge * np.eye(rank), right[..., None])[..., 0]

    for _ in range(sweeps):
        mixed = colours.T @ colours
        rows = solved(grams(mask, columns) * mixed, (known.transpose(0, 2, 1) @ columns * colours).sum(1))
        gram, right = grams(mask.T, rows), known.transpose(1, 2, 0) @ rows
        columns = solved(gram * mixed, (right * colours).sum(1))
        colours = solved(
            np.einsum("jrs,jr,js->rs", gram, columns, columns), (right * columns[:, None]).sum(0)
        )
    return mean + np.einsum("ir,jr,cr->ijc", rows, columns, colours, optimize=True)


def photograph(name: str) -> None:
    rng, image = np.random.default_rng(1), getattr(skimage.data, name)() / 255
    shuffles = [rng.permutation(size) for size in image.shape[:2]]
    x, seen = np.atleast_3d(image[np.ix_(*shuffles)]), rng.random(image.shape[:2]) < 0.2
    model = tnd.fit_embedding(xr.DataArray(np.where(seen[..., None], x, np.nan), dims=DIMS))
    error = rms((model.reconstruct().values - x)[~seen])
    choices = [(rank, ridge) for rank in (16, 32, 64) for ridge in (1, 3, 8)]
    peer, best = min((rms((ridge_cp(x, seen, *choice) - x)[~seen]), choice) for choice in choices)
    print(f"{name}: {model.info.seconds:.0f} s, {model.info.details['steps']} steps; RMSE {error:.4f}")
    print(f"  masked CP {peer:.4f} at rank and ridge {best}; the embedding is {1 - error / peer:.0%} lower")
    for dim, truth in zip(DIMS, shuffles, strict=False):
        order, near = truth[model.ordering(dim)], truth[model.neighbours(dim, 10)["position"].values]
        print(
            f"  {dim}: 10 nearest within 5: {np.mean(abs(near - truth[:, None]) <= 5):.3f}, "
            f"Spearman {abs(spearmanr(order, np.arange(len(order)))[0]):.3f}, "
            f"consecutive within 5: {np.mean(abs(np.diff(order)) <= 5):.3f}"
        )


def noisy() -> None:
    clean = skimage.data.astronaut() / 255
    x = clean + np.random.default_rng(1).normal(scale=0.1, size=clean.shape)
    model = tnd.fit_embedding(xr.DataArray(x, dims=DIMS))
    errors = rms(x - clean), rms(model.reconstruct().values - clean)
    print(f"noisy: {model.info.seconds:.0f} s; RMSE to the clean image {errors[0]:.4f} -> {errors[1]:.4f}")


def blocks() -> None:
    rng, counts = np.random.default_rng(1), (5, 4, 3)
    groups = [rng.integers(count, size=size) for count, size in zip(counts, (60, 50, 40), strict=True)]
    x = rng.normal(size=counts)[np.ix_(*groups)] + rng.normal(size=(60, 50, 40))
    model = tnd.fit_embedding(np.where(rng.random(x.shape) < 0.5, x, np.nan))
    found = [model.clusters(mode, count) for mode, count in enumerate(counts)]
    print(
        f"blocks: {model.info.seconds:.0f} s; adjusted Rand index", *map(adjusted_rand_score, groups, found)
    )


if __name__ == "__main__":
    for case in sys.argv[1:] or ["astronaut", "camera", "coffee", "chelsea", "noisy", "blocks"]:
        {"noisy": noisy, "blocks": blocks}.get(case, lambda name=case: photograph(name))()
