"""Writes a tensor to NetCDF in bounded memory. One process writes, since the format allows no more."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from tnd.cluster.resources import memory_budget
from tnd.engine import progress
from tnd.engine.residence import direct, layout_of
from tnd.engine.writing import chunk_shape, variable_name
from tnd.kernels.boxes import Box, grow, slab
from tnd.storage.destination import Destination
from tnd.storage.netcdf_output import write_netcdf

_SLAB_BYTES = 16 * 2**20
_COPIES = 8  # of a slab, while it is computed and written


def write_tensor(
    x: xr.DataArray, destination: Destination, chunks: Sequence[int] | Mapping[str, int] | None = None
) -> None:
    data = direct(x.data)
    limit = min(_SLAB_BYTES, memory_budget() // _COPIES) / x.dtype.itemsize
    chunk = None if chunks is None else chunk_shape(layout_of(data), [str(dim) for dim in x.dims], chunks)
    step = grow(chunk, x.shape, limit) if chunk else slab(x.shape, limit)

    def read(box: Box) -> np.ndarray:
        values = np.asarray(data[box])
        progress.current().advance(values.nbytes)
        return values

    progress.current().begin("writing", x.nbytes)
    write_netcdf(x, variable_name(x), destination, step, read, chunk)
