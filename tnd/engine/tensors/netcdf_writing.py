"""Writes a tensor to NetCDF in bounded memory. One process writes, since the format allows no more."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from tnd.budget import memory_budget
from tnd.engine import progress
from tnd.engine.tensors.cache import layout_of
from tnd.engine.tensors.writing import chunk_shape, variable_name
from tnd.kernels.boxes import Box, grow, slab
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.formats.netcdf_output import write_netcdf
from tnd.storage.output.destination import Destination

_SLAB_BYTES = 16 * 2**20
_COPIES = 8  # of a slab, while it is computed and written


def write_tensor(
    x: xr.DataArray, destination: Destination, chunks: Sequence[int] | Mapping[str, int] | None = None
) -> None:
    data = OpenArray.of(x).data
    limit = min(_SLAB_BYTES, memory_budget() // _COPIES) / x.dtype.itemsize
    chunk = None if chunks is None else chunk_shape(layout_of(data), [str(dim) for dim in x.dims], chunks)
    step = grow(chunk, x.shape, limit) if chunk else slab(x.shape, limit)

    def read(box: Box) -> np.ndarray:
        values = np.asarray(data[box])
        progress.current().advance(values.nbytes)
        return values

    progress.current().begin("writing", x.nbytes)
    write_netcdf(x, variable_name(x), destination, step, read, chunk)
