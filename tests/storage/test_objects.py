"""Tensors that are given as objects, and the stores behind them."""

import os
import pickle
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import tnd
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.arrays.readable import Readable
from tnd.storage.objects import as_labelled

X = xr.DataArray(np.random.default_rng(0).random((8, 6, 5)), {"t": np.arange(8)}, ("t", "y", "x"), "v")


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "scipy", "zarr"])
def test_what_xarray_has_not_read_stays_lazy(engine):
    if engine == "zarr":
        X.to_zarr("data", zarr_format=2)
    else:
        X.to_netcdf("data", engine=engine)
    with xr.open_dataarray("data", engine=engine) as x:
        for part in (np.s_[:], np.s_[[1, 4], 2:]):
            lazy = as_labelled(x[part].T)
            assert isinstance(OpenArray.of(lazy).data, Readable)
            np.testing.assert_array_equal(lazy, X[part].T)
        assert isinstance(as_labelled(x.load()).data, np.ndarray)


@pytest.mark.parametrize("x", [X, X.T[::2], X[0, 0, 0], X.t, X.values, X[0].to_pandas(), np.float32(1)])
def test_what_is_in_memory_stays_there(x):
    assert isinstance(as_labelled(x).data, np.ndarray)


def test_masked_cells_of_a_dask_array_are_missing():
    masked = da.ma.masked_greater(da.from_array(X.values), 0.5)
    np.testing.assert_array_equal(as_labelled(masked), X.where(X <= 0.5))


def test_a_store_is_read_directly_only_while_nothing_is_computed_from_it():
    x = pickle.loads(pickle.dumps(tnd.ingest(X, "x.zarr")))
    assert isinstance(OpenArray.of(x).data, Readable)
    for derived in (x + 1, x[::-1], x.T):
        assert OpenArray.of(derived).data is derived.data
        assert OpenArray.of(derived).paths == OpenArray.of(x).paths != ()
    assert isinstance(OpenArray.of(x.persist()).data, da.Array)


WITH_QUERY_PLANNING = """
import dask, numpy as np, pytest, tnd
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.arrays.readable import Readable

x = tnd.open_tensor("x.zarr")
assert isinstance(OpenArray.of(x).data, Readable)
assert not isinstance(OpenArray.of(x[1:]).data, Readable)
with pytest.raises(tnd.InputError, match="overlaps the input"):
    tnd.ingest(x[1:] + 1, "x.zarr", overwrite=True)
np.save("s.npy", tnd.svd(x, 2, rows="t").s)

np.save("long.npy", np.random.default_rng(0).random((400_000, 16), "f4"))
tnd.svd("long.npy", 6).save("m.zarr")
for lazily in (lambda: tnd.svd("long.npy", 6), lambda: tnd.load_model("m.zarr")):
    with dask.config.set({"tnd.memory": "16MiB", "num_workers": 2}):
        with pytest.raises(tnd.MemoryBudgetError, match="query-planning"):
            lazily()
"""


def test_stores_are_found_under_dasks_query_planning():
    X.to_zarr("x.zarr", zarr_format=2)
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}  # read once, when dask is imported
    subprocess.run([sys.executable, "-c", WITH_QUERY_PLANNING], env=environment, check=True)
    np.testing.assert_allclose(np.load("s.npy"), np.linalg.svd(X.values.reshape(8, -1)).S[:2])
