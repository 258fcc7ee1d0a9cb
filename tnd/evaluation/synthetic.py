"""Synthetic tensors of known CP rank, of any size."""

import math

import numpy as np
import xarray as xr

from tnd.errors import InputError
from tnd.evaluation.holdout import ScatteredCells
from tnd.kernels.boxes import Aligned, Box, grow, split, within
from tnd.kernels.cp import expand
from tnd.kernels.preparation import Modelled
from tnd.models.tensor.base import Expansion
from tnd.options.data import GenerateOptions
from tnd.storage.arrays.labelled import default_dims, labelled

_NOISE_CELLS = 2**18


class _Planted(Expansion):
    """A CP tensor plus noise. That is drawn for fixed boxes, so no value depends on how it is read."""

    def __init__(self, options: GenerateOptions) -> None:
        rng = np.random.default_rng(options.seed)
        factors = [rng.standard_normal((size, options.rank)) for size in options.shape]
        energy = np.prod([factor.T @ factor for factor in factors], axis=0).sum()
        self.deviation = options.noise * math.sqrt(energy / math.prod(options.shape))
        self.seed = options.seed
        # Another seed than a fit's, which would hold out just these cells.
        self.observed = ScatteredCells(options.shape, options.missing, options.seed + 2**32)
        parts = [Aligned(factor.astype(options.dtype), (mode,)) for mode, factor in enumerate(factors)]
        weights = np.ones(options.rank, options.dtype)
        super().__init__(options.shape, weights.dtype, Modelled(expand, [Aligned(weights), *parts]))
        self.units = (grow([1] * self.ndim, self.shape, _NOISE_CELLS, evenly=True),)

    def read(self, box: Box) -> np.ndarray:
        values = super().read(box)
        (unit,) = self.units
        for part in split(box, unit) if self.deviation else ():
            corner = [side.start - side.start % size for side, size in zip(part, unit, strict=True)]
            noise = np.random.default_rng([self.seed, 1, *corner]).standard_normal(unit, self.dtype)
            whole_unit = tuple(slice(start, None) for start in corner)
            values[within(part, box)] += self.deviation * noise[within(part, whole_unit)]
        return np.where(self.observed[box], values, np.nan) if self.observed.fraction else values


def generate(options: GenerateOptions) -> xr.DataArray:
    dims = tuple(map(str, options.dims or default_dims(len(options.shape))))
    if len(dims) != len(options.shape):
        raise InputError(f"dims has {len(dims)} names, but shape has {len(options.shape)} sizes")
    return labelled(_Planted(options), dims, "synthetic")
