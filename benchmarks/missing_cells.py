"""The error in hidden cells of real data, beside TensorLy and a ridge that is tuned on those very cells.

python -m benchmarks.missing_cells FOLDER_OF_PUBLIC_DATA [DATA ...]
"""

import argparse
import logging
import warnings
from pathlib import Path

import numpy as np
import skimage.data
import tensorly as tl
import xarray as xr
from scipy.ndimage import gaussian_filter
from scipy.stats import gmean
from tensorly.decomposition import parafac, tucker

import tnd
from benchmarks.measuring import print_header, print_row


def variable(path, name=None):
    dataset = xr.load_dataset(path, decode_times=False)
    return dataset[name or max(dataset.data_vars, key=lambda each: dataset[each].size)].values.squeeze()


def alboran(folder):
    path = folder / "fields/alboran.nc"
    return variable(path, "SST")[:, variable(path, "mask") == 1]


def lognormal(folder):
    rng = np.random.default_rng(0)
    clean = tl.cp_to_tensor((None, [rng.lognormal(0, 1, (size, 3)) for size in (50, 40, 30)]))
    return clean * rng.lognormal(-0.045, 0.3, clean.shape)


#: Each with a rank that users would try.
DATA = {
    "serology": (lambda folder: tl.datasets.load_covid19_serology().tensor, 6),
    "IL-2": (lambda folder: tl.datasets.load_IL2data().tensor, 4),
    "amino acids": (lambda folder: np.load(folder / "amino_acids.npy"), 5),
    "alboran": (alboran, 3),
    "spikes": (lambda folder: variable(folder / "spikes.nc")[:, :, ::4], 6),
    "camera": (lambda folder: skimage.data.camera()[::2, ::2], 20),
    "coins": (lambda folder: skimage.data.coins(), 20),
    "chelsea": (lambda folder: skimage.data.chelsea()[::3, ::3], 10),
    "lognormal": (lognormal, 6),
    "trefht": (lambda folder: variable(folder / "fields/trefht.nc")[::3, ::2, ::2], 6),
    "t_in_Celsius": (lambda folder: variable(folder / "fields/t_in_Celsius_1.nc")[::2, ::2, ::3], 6),
    "hgt": (lambda folder: variable(folder / "fields/hgt.nc")[:, ::2, ::2], 6),
    "humidity": (
        lambda folder: variable(folder / "fields/rectilinear_grid_3D.nc", "rhumidity")[:, ::3, ::4],
        6,
    ),
    "wind": (lambda folder: variable(folder / "eraint_uvz.nc", "v")[..., ::6, ::8].reshape(6, 41, 60), 4),
    "faces": (lambda folder: skimage.data.lfw_subset()[:100], 6),
}
METHODS = ("svd", "cp", "tucker", "tt")
PATTERNS = ("10%", "80%", "fibres", "clouds", "blocks")


def hidden_cells(pattern, shape, rng):
    """A share of the cells; half of them as fibres along the last dim or as clouds; or a third in blocks."""
    if pattern == "clouds":
        widths = [0] * (len(shape) - 2) + [size / 20 for size in shape[-2:]]
        cover = gaussian_filter(rng.standard_normal(shape), widths, mode="wrap")
        return cover > np.median(cover)
    if pattern == "fibres":
        return np.broadcast_to(rng.random((*shape[:-1], 1)) < 0.5, shape)
    if pattern != "blocks":
        return rng.random(shape) < float(pattern.removesuffix("%")) / 100
    hidden, sides = np.zeros(shape, bool), [max(1, size // 4) for size in shape]
    while hidden.mean() < 1 / 3:
        corner = rng.integers(np.subtract(shape, sides) + 1)
        hidden[tuple(map(slice, corner, corner + sides))] = True
    return hidden


def ridge_fits(x, rank, sweeps=30):
    """CP by exact least squares on each row's observed cells, for several ridges."""
    seen, values, size = ~np.isnan(x), np.nan_to_num(x), np.sqrt(np.nanmean(x**2))
    for ridge in np.array([0.01, 0.1, 0.5, 2, 8]) * np.nanstd(x) / size:
        factors = [
            0.5 * np.random.default_rng(mode).standard_normal((n, rank)) for mode, n in enumerate(x.shape)
        ]
        for mode in [*range(x.ndim)] * sweeps:
            design = tl.tenalg.khatri_rao(factors, skip_matrix=mode)
            pairs = (design[:, :, None] * design[:, None]).reshape(len(design), -1)
            normals = (tl.unfold(seen, mode) @ pairs).reshape(-1, rank, rank) + ridge * np.eye(rank)
            factors[mode] = np.linalg.solve(normals, (tl.unfold(values, mode) @ design / size)[..., None])[
                ..., 0
            ]
            lengths = [np.linalg.norm(factor, axis=0) + 1e-100 for factor in factors]
            factors = [
                f * np.prod(lengths, 0) ** (1 / x.ndim) / n for f, n in zip(factors, lengths, strict=True)
            ]
        yield size * tl.cp_to_tensor((None, factors))


def tensorly_fit(x, rank, method):
    """Of five starts, the one with the lowest error on the observed cells."""
    seen = ~np.isnan(x)
    start, options = np.where(seen, x, np.nanmean(x)), {"mask": seen, "n_iter_max": 50}
    fits = []
    for seed in range(5):
        options |= {"init": "random" if seed else "svd", "random_state": seed}
        if method == "tucker":
            fits.append(tl.tucker_to_tensor(tucker(start, [min(rank, n) for n in x.shape], **options)))
        else:
            fits.append(tl.cp_to_tensor(parafac(start, rank, **options)))
    return min(fits, key=lambda fit: np.nansum((fit - x) ** 2))


def errors(truth, rank, pattern):
    """For each method: tnd's error in the hidden cells and then its peers', as shares of the mean's."""
    x = np.where(hidden_cells(pattern, truth.shape, np.random.default_rng(1)), np.nan, truth)
    ranks = {"svd": min(rank, len(x))} | dict.fromkeys(METHODS[1:] * (x.ndim > 2), rank)
    found = {}
    for method, each in ranks.items():
        ours = getattr(tnd, method)(x, each).reconstruct().values
        judged = np.isnan(x) & ~np.isnan(truth + ours)  # an index that was never observed is NaN
        given = x.reshape(len(x), -1) if method == "svd" else x

        def error(fit, judged=judged):
            return np.linalg.norm((fit.reshape(x.shape) - truth)[judged]) / np.linalg.norm(
                (np.nanmean(x) - truth)[judged]
            )

        found[method] = [error(ours)]
        if method != "tt":
            found[method].append(error(tensorly_fit(given, each, method)))
        if method in ("svd", "cp"):
            found[method].append(min(map(error, ridge_fits(given, each))))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("data", nargs="*", default=list(DATA), help=f"any of: {', '.join(DATA)}")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    peers = "tnd, TensorLy, ridge"
    print_header(
        "Data", "Rank", "Hidden", f"SVD: {peers}", f"CP: {peers}", "Tucker: tnd, TensorLy", "TT: tnd"
    )
    fits = []
    for name in arguments.data:
        load, usual = DATA[name]
        truth = np.asarray(load(arguments.folder), float)
        # The ranks take turns, so that each pattern meets low, usual and high ones.
        for turn, pattern in enumerate(PATTERNS, list(DATA).index(name)):
            if pattern == "fibres" and truth.ndim == 2:
                continue  # those would be whole rows
            rank = (2, usual, 2 * usual)[turn % 3]
            found = errors(truth, rank, pattern)
            print_row(
                name, rank, pattern, *(", ".join(f"{e:.2f}" for e in found.get(m, ())) for m in METHODS)
            )
            fits += found.values()
    ratios = np.array([ours / min(theirs) for ours, *theirs in fits if theirs])
    print(f"\nOf {len(fits)} fits, {sum(each[0] > 1 for each in fits)} are worse than the mean.")
    print(f"Of {len(ratios)} with a peer, {np.sum(ratios > 1.1)} are over 10% behind the better one.")
    print(f"The ratio to it is at most {ratios.max():.2f}, with a geometric mean of {gmean(ratios):.2f}.")


if __name__ == "__main__":
    main()
