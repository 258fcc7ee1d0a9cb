"""Frames of any type, and other libraries' arrays, as tensors."""

from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import h5py
import jax.numpy as jnp
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import scipy.sparse
import xarray as xr

import tnd
from tests.support.stores import budget
from tnd.storage.objects import as_labelled

FRAME = pd.DataFrame(
    {"a": [1, np.nan, 3], "b": [0.5, 1.5, 2.5], "c": [1, 0, 1]}, pd.Index(list("zyx"), name="id")
)


class Foreign:
    """A frame that offers nothing but Arrow's interface."""

    columns = None

    def __init__(self, table):
        self._table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self._table.__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize("memory", ["1GiB", "64B"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.astype({"c": bool}),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype({"a": "category", "b": pd.SparseDtype(float), "c": "boolean"}),
        lambda frame: frame.assign(b=frame.b.map(Decimal)),
        lambda frame: frame.reset_index(),
        lambda frame: pa.table(frame),
        lambda frame: pa.table(frame.reset_index().assign(b=list(map(Decimal, frame.b)))),
        lambda frame: dd.from_pandas(frame.convert_dtypes(), npartitions=2, sort=False),
        lambda frame: dd.from_pandas(frame.reset_index(), npartitions=2),
    ],
)
def test_numeric_frames(convert, memory):
    with budget(memory):
        xr.testing.assert_identical(as_labelled(convert(FRAME)).compute(), xr.DataArray(FRAME))


def test_arrows_interface():
    table = pa.table({"id": pa.array(FRAME.index, pa.string_view()), **FRAME.to_dict("list")})
    xr.testing.assert_identical(as_labelled(Foreign(table)), xr.DataArray(FRAME))
    assert tnd.open_table(Foreign(table)).columns == ("id", "a", "b", "c")
    with budget("64B"), pytest.raises(tnd.MemoryBudgetError, match="write it as Parquet"):
        as_labelled(table.to_reader())


def test_a_dask_frame_stays_lazy():
    values = np.random.default_rng(0).random((60, 3))
    frame = dd.from_dask_array(da.from_array(values, (20, 3)), columns=list("abc"))
    assert as_labelled(frame).chunks == ((20, 20, 20), (3,))
    np.testing.assert_array_equal(as_labelled(frame["b"]), values[:, 1])
    np.testing.assert_allclose(tnd.svd(frame, 2).s, np.linalg.svd(values).S[:2])


@pytest.mark.parametrize("memory", ["1GiB", "64B"])
def test_arrays_of_open_files(memory):
    values = np.ma.masked_greater(np.arange(24.0).reshape(4, 6), 21)
    with netCDF4.Dataset("x.nc", "w") as file, h5py.File("x.h5", "w") as other, budget(memory):
        dims = [file.createDimension(*pair) for pair in zip("tx", values.shape, strict=True)]
        file.createVariable("v", "f8", dims, fill_value=-9)[:] = values
        x, y = as_labelled(file["v"]), as_labelled(other.create_dataset("v", data=values.data, chunks=(2, 3)))
        assert (x.dims, x.chunks is None, y.chunks is None) == (("t", "x"), *[memory == "1GiB"] * 2)
        np.testing.assert_array_equal(x, values.filled(np.nan))
        np.testing.assert_array_equal(y, values.data)


@pytest.mark.parametrize("kinds", [{}, {1: "float32"}])
def test_an_index_that_has_a_number_for_a_name(kinds):
    frame = pd.DataFrame([["x", 0.5, 1.0], ["y", 2.0, 3.0]]).set_index(0).astype(kinds)
    xr.testing.assert_equal(as_labelled(frame), xr.DataArray(frame.rename_axis(None)))


def test_a_dense_tensor_that_counts_its_nonzeros():
    class Tensor:  # as pyttb's
        data, shape, nnz = np.eye(2), (2, 2), 2

    np.testing.assert_array_equal(as_labelled(Tensor()), np.eye(2))


def test_other_arrays():
    assert as_labelled(xr.Variable(("t", "x"), np.eye(2))).dims == ("t", "x")
    np.testing.assert_array_equal(as_labelled(jnp.eye(2, dtype=jnp.bfloat16)), np.eye(2))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (FRAME.assign(note="text"), "column 'note' of the frame holds .* not numbers"),
        (pd.DataFrame({"site": ["a", "a"], "v": 1}), "column 'site' .* repeats its labels"),
        (scipy.sparse.csr_array(np.eye(2)), r"scipy.csr_array .* call its toarray\(\)"),
        (pyarrow.dataset.dataset(pa.table(FRAME)), r"pyarrow.InMemoryDataset .* call its to_table\(\)"),
        ({"a": 1}, "cannot use a dict"),
    ],
)
def test_anything_else_is_named(x, message):
    with pytest.raises(tnd.InputError, match=message):
        tnd.svd(x, 1)
