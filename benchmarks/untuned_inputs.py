"""Inputs unlike those of the main table, each at a usual size and at ten times that."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import tnd

FOUR = ("svd", "tucker", "tt", "cp")
FEATURES = ("ingest", "reconstruct", "slice", "evaluate", "transform", "select-rank", "report")


def planted(shape, rank, seed, **options):
    return tnd.generate(shape=shape, rank=rank, noise=0.1, seed=seed, **options)


def slowly_decaying(shape, rank, seed):
    """2ᵏ components of weight 0.62ᵏ, for k up to 7."""
    return sum(0.62**k * tnd.generate(shape=shape, rank=2**k, seed=seed + k) for k in range(8))


def counts(shape, rank, seed):
    return (30000 + 300 * planted(shape, rank - 1, seed)).clip(0, 65535).astype(np.uint16)


def complex_valued(shape, rank, seed):
    return planted(shape, rank // 2, seed) + np.complex64(1j) * planted(shape, rank // 2, seed + 1)


def positive(shape, rank, seed):
    squares = sum(tnd.generate(shape=shape, rank=1, seed=seed + k) ** 2 for k in range(rank))
    return squares + 0.1 * planted(shape, 1, seed + rank) ** 2


def with_missing_cells(shape, rank, seed):
    return planted(shape, rank, seed, missing=0.2)


def as_zarr(x, path):
    tnd.ingest(x, path)


def as_packed(x, path):
    packing = {"dtype": "int16", "scale_factor": np.float32(0.01), "_FillValue": -32768}
    x.rename("x").to_dataset().to_zarr(path, encoding={"x": packing}, consolidated=False)


def as_fortran(x, path):
    out = np.lib.format.open_memmap(path, "w+", x.dtype, x.shape, fortran_order=True)
    x.data.store(out, lock=False)


def as_netcdf(x, path):
    x.rename("x").to_netcdf(path)


@dataclass(frozen=True)
class Case:
    usual: tuple[int, ...]
    large: tuple[int, ...]
    jobs: tuple[str, ...] = FOUR
    rank: int = 16
    make: Callable = planted
    write: Callable = as_zarr
    suffix: str = ".zarr"
    options: dict = field(default_factory=dict)


_CUBES = (330, 320, 310), (710, 690, 670)
CASES = {
    "tall": Case((10**6, 100), (10**7, 100), ("svd",)),
    "wide": Case((100, 10**6), (100, 10**7), ("svd",)),
    "square": Case((6325, 6325), (20000, 20000), ("svd",)),
    "order 4": Case((76,) * 4, (135,) * 4),
    "order 5": Case((32,) * 5, (50,) * 5, rank=8),
    "order 6": Case((18,) * 6, (26,) * 6, rank=6),
    "order 20": Case((3,) * 8 + (2,) * 12, (3,) * 14 + (2,) * 6, ("tt",), rank=8),
    "a dim of 3": Case((3200, 3200, 3), (10000, 10000, 3)),
    "rank 2": Case(*_CUBES, rank=2),
    "rank 128": Case(*_CUBES, rank=128),
    "slow decay": Case(*_CUBES, make=slowly_decaying),
    "uint16": Case(*_CUBES, make=counts),
    "packed int16": Case(*_CUBES, write=as_packed),
    "complex": Case(*_CUBES, make=complex_valued),
    "Fortran order": Case(*_CUBES, write=as_fortran, suffix=".npy"),
    "NetCDF": Case(*_CUBES, write=as_netcdf, suffix=".nc"),
    "a fifth missing": Case(*_CUBES, make=with_missing_cells),
    "non-negative": Case(*_CUBES, ("tucker", "cp"), 8, positive, options={"nonnegative": True}),
    "features": Case(*_CUBES, FEATURES, rank=6),
}


def store(name: str, size: str, folder: Path, seed: int) -> Path:
    case = CASES[name]
    path = folder / f"{name.replace(' ', '-')}-{size}-{seed}{case.suffix}"
    if not path.exists():
        case.write(case.make(getattr(case, size), case.rank, seed), path)
    return path
