"""Lazy expressions and giant chunks stay within the budget, or are refused with a remedy that works."""

import dask.array as da
import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tnd
from tests.support.stores import budget, counted, stored
from tnd.engine.tensors.expressions import held_within

SHAPE, CHUNKS = (240, 100, 120), (8, 100, 120)
VALUES = tnd.generate(shape=SHAPE, rank=3, noise=0.01, dtype="float64").values + 280
MONTHS = pd.date_range("2000-01-01", periods=SHAPE[0], freq="MS")


def dated(x):
    return x.rename(dim_0="time").assign_coords(time=MONTHS)


def standardised(x):
    anomaly = x - x.mean("time")
    return anomaly / anomaly.std("time")


ANOMALIES = {
    "mean": lambda x: x - x.mean("time"),
    "standardised": standardised,
    "seasonal": lambda x: x.groupby("time.month") - x.groupby("time.month").mean(),
}


@pytest.mark.parametrize("anomaly", ANOMALIES.values(), ids=ANOMALIES)
def test_an_anomaly_is_streamed_and_its_reductions_are_read_once(tmp_path, anomaly):
    x, reads = counted(tmp_path / "x.zarr", VALUES, CHUNKS)
    expected = anomaly(dated(xr.DataArray(VALUES))).values
    with budget(0.8 * VALUES.nbytes):
        model = tnd.svd(anomaly(dated(x)), rank=3)
    assert 1 < max(reads.values()) <= model.info.passes + 1
    np.testing.assert_allclose(
        model.s, np.linalg.svd(expected.reshape(SHAPE[0], -1), compute_uv=False)[:3], rtol=1e-4
    )


def test_an_anomaly_is_fitted_on_a_cluster(tmp_path, client):
    model = tnd.svd(standardised(dated(stored(tmp_path / "x.zarr", VALUES, CHUNKS))), rank=3)
    np.testing.assert_allclose(model.s, tnd.svd(standardised(dated(xr.DataArray(VALUES))), 3).s, rtol=1e-4)


def test_an_expression_that_holds_the_whole_tensor_is_stopped_and_the_advice_cures_it(tmp_path):
    x, reads = counted(tmp_path / "x.zarr", VALUES, CHUNKS)
    by_place = {"dim_0": 240, "dim_1": 4}
    with budget(0.6 * VALUES.nbytes):
        with pytest.raises(tnd.MemoryBudgetError, match=r"lazy expression.*ingest\(x, path, chunks"):
            tnd.svd(np.sqrt(x).chunk(by_place), rank=3)
        assert max(reads.values()) == 1
        model = tnd.svd(tnd.ingest(np.sqrt(x), tmp_path / "y.zarr", chunks=by_place), rank=3)
    np.testing.assert_allclose(model.s, tnd.svd(np.sqrt(VALUES), 3).s, rtol=1e-3)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: tnd.tucker(x, rank=2),
        lambda x: tnd.tucker(x[:10], rank=2),
        lambda x: tnd.ingest(x, "copy.zarr", chunks=CHUNKS),
    ],
    ids=["whole", "selection", "ingest"],
)
def test_a_giant_chunk_is_refused_until_it_has_been_ingested(tmp_path, work):
    x = stored(tmp_path / "x.zarr", VALUES, SHAPE, zarr_format=2, compressors=numcodecs.Zlib(0))
    with (
        budget(2.5 * VALUES.nbytes),
        pytest.raises(tnd.MemoryBudgetError, match=r"whole chunks of 21.*ingest"),
    ):
        work(x)
    with budget(6 * VALUES.nbytes):
        x = tnd.ingest(x, tmp_path / "y.zarr", chunks=CHUNKS)
    with budget(2.5 * VALUES.nbytes):
        work(x)


def test_an_embedding_refuses_a_giant_chunk(tmp_path):
    x = stored(tmp_path / "x.zarr", VALUES, SHAPE, zarr_format=2, compressors=numcodecs.Zlib(0))
    with budget(2.5 * VALUES.nbytes), pytest.raises(tnd.MemoryBudgetError, match="whole chunks"):
        tnd.fit_embedding(x)


def test_a_view_counts_only_for_the_memory_behind_it():
    x = da.from_array(VALUES[0], chunks=-1).map_blocks(np.sqrt)
    repeated = da.broadcast_to(x, (1000, *x.shape))
    with held_within(3 * x.nbytes):
        total = (repeated[0] + repeated[1]).compute(optimize_graph=False)
    np.testing.assert_allclose(total, 2 * np.sqrt(VALUES[0]))
