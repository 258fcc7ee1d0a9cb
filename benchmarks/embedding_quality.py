"""What default embeddings recover from shuffled photographs, a noisy one and planted blocks.

python -m benchmarks.embedding_quality [CASE ...]      a photograph's name, noisy or blocks; default: all

A photograph is scaled to 0…1, its rows and columns are shuffled, and 20% of its pixels are seen. Masked CP
gets its best rank and ridge, chosen on the unseen pixels themselves. The photographs are the samples of
scikit-image and scikit-learn. Each fit and reconstruction goes through the command line.
"""

import subprocess
import sys
import tempfile
import time

import numpy as np
import skimage.data
import xarray as xr
from scipy.stats import spearmanr
from sklearn.datasets import load_sample_image
from sklearn.metrics import adjusted_rand_score

import tnd

DIMS = ("row", "column", "rgb")
PHOTOGRAPHS = {
    **{name: getattr(skimage.data, name) for name in ("astronaut", "camera", "rocket", "coffee", "chelsea")},
    "motorcycle": lambda: skimage.data.stereo_motorcycle()[0],
    "china": lambda: load_sample_image("china.jpg"),
    "flower": lambda: load_sample_image("flower.jpg"),
}


def fitted(name: str, x: xr.DataArray):
    """The model and its values."""
    command = [sys.executable, "-m", "tnd"]
    with tempfile.TemporaryDirectory() as folder:
        data, model, whole = (f"{folder}/{each}.zarr" for each in ("data", "model", "whole"))
        tnd.ingest(x, data)
        started = time.perf_counter()
        subprocess.check_output([*command, "embed", data, "-o", model, "--quiet"])
        print(f"{name}: tnd embed took {time.perf_counter() - started:.0f} s")
        subprocess.check_output([*command, "reconstruct", model, "-o", whole, "--quiet"])
        return tnd.load_model(model), tnd.open_tensor(whole).values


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
    rng, image = np.random.default_rng(1), PHOTOGRAPHS[name]() / 255
    shuffles = [rng.permutation(size) for size in image.shape[:2]]
    x, seen = np.atleast_3d(image[np.ix_(*shuffles)]), rng.random(image.shape[:2]) < 0.2
    model, values = fitted(name, xr.DataArray(np.where(seen[..., None], x, np.nan), dims=DIMS))
    error = rms((values - x)[~seen])
    choices = [(rank, ridge) for rank in (16, 32, 64) for ridge in (1, 3, 8)]
    peer, best = min((rms((ridge_cp(x, seen, *choice) - x)[~seen]), choice) for choice in choices)
    print(f"  {model.info.details['steps']} steps; RMSE {error:.4f}")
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
    _, values = fitted("noisy", xr.DataArray(x, dims=DIMS))
    print(f"  RMSE to the clean image {rms(x - clean):.4f} -> {rms(values - clean):.4f}")


def blocks() -> None:
    rng, counts = np.random.default_rng(1), (5, 4, 3)
    groups = [rng.integers(count, size=size) for count, size in zip(counts, (60, 50, 40), strict=True)]
    x = rng.normal(size=counts)[np.ix_(*groups)] + rng.normal(size=(60, 50, 40))
    model, _ = fitted("blocks", xr.DataArray(np.where(rng.random(x.shape) < 0.5, x, np.nan)))
    found = [model.clusters(mode, count) for mode, count in enumerate(counts)]
    print("  adjusted Rand index", *map(adjusted_rand_score, groups, found))


if __name__ == "__main__":
    for case in sys.argv[1:] or [*PHOTOGRAPHS, "noisy", "blocks"]:
        {"noisy": noisy, "blocks": blocks}.get(case, lambda name=case: photograph(name))()
