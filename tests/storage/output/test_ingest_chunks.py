"""The chunks that ingest chooses."""

import numpy as np
import pytest
import xarray as xr
import zarr

import tnd
from tests.support.stores import budget, counted, stored
from tnd.engine.tensors.cache import layout_of
from tnd.engine.tensors.writing import chunk_shape
from tnd.storage.arrays.file_arrays import VariableArray
from tnd.storage.arrays.labelled import default_dims
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.arrays.readable import lazy_array


def test_ingest_merges_small_chunks_and_reads_each_once(tmp_path):
    values = np.random.default_rng(0).random((600, 64, 64))
    x, reads = counted(tmp_path / "slices", values, (1, 64, 64))
    copy = tnd.ingest(x, tmp_path / "x.zarr")
    assert set(reads.values()) == {1}
    assert zarr.open_array(tmp_path / "x.zarr/values").chunks == (300, 64, 64)
    np.testing.assert_array_equal(copy, values)


@pytest.mark.parametrize("shape", [(3,) * 14 + (2,) * 6, (330, 320, 310), (26,) * 6, (10**7, 100)])
def test_default_chunks_need_little_padding(shape):
    x = xr.Variable(default_dims(len(shape)), np.broadcast_to(np.float32(1), shape))
    lazy = lazy_array(VariableArray(x, None))
    for data in (x.data, OpenArray.of(lazy).data, 2 * lazy):
        chunk = chunk_shape(layout_of(data), list(x.dims), None)
        assert np.prod(np.ceil(np.divide(shape, chunk)) * chunk) < 1.15 * x.size
        assert 2**22 < 4 * np.prod(chunk) <= 2**25


@pytest.mark.parametrize("cluster", [False, True])
def test_ingest_turns_slices_into_pencils(tmp_path, cluster, request):
    values = np.random.default_rng(0).random((200, 64, 64))
    x = stored(tmp_path / "slices", values, (10, 64, 64))
    if cluster:
        request.getfixturevalue("client")
    with budget(values.nbytes):
        np.testing.assert_array_equal(tnd.ingest(x, tmp_path / "x.zarr", chunks=(200, 7, 7)), values)
