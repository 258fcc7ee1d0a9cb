"""What is held out, and that no fit sees it."""

import numpy as np
import pytest
import xarray as xr

import tnd
from tests.support.holdout import select_with_training
from tests.support.oracles import planted
from tests.support.stores import assert_same_parts
from tnd.evaluation.holdout import ScatteredCells
from tnd.kernels.boxes import whole


def test_held_out_cells_never_enter_a_fit():
    x = planted((20, 18, 16), 2, 0.1)
    training = ScatteredCells(x.shape, 0.1, 0)[whole(x.shape)]
    first, second = (tnd.select_rank(y, ranks=[1, 2, 3], center=0) for y in (x, np.where(training, x, 100)))
    assert_same_parts(first.models[2][0], second.models[2][0], 0)
    residual, centred = x - first.models[2][0].reconstruct().values, x - first.models[2][0].mean.values
    for column, cells in (("error", training), ("held_out_error", ~training)):
        expected = np.linalg.norm(residual[cells]) / np.linalg.norm(centred[cells])
        assert first.table.loc[2, column] == pytest.approx(expected)


def test_whole_groups_are_held_out():
    x = xr.DataArray(
        planted((120, 9, 8), 2, 0.1),
        {"time": xr.date_range("2000", periods=120, freq="MS")},
        ("time", "y", "x"),
    )
    factor = tnd.select_rank(x, ranks=[1, 2, 3], split_by="time.year").models[2][0].factors["time"]
    assert sorted(factor[:, 0].isnull().groupby("time.year").sum().values) == [0] * 9 + [12]


def test_held_out_cells_fall_evenly_on_a_dim_whose_stride_is_near_the_masks_period():
    shape = (40, 512, 512)
    held = ~ScatteredCells(shape, 0.1, 0)[whole(shape)]
    for modes in ((0, 2), (0, 1), (0,)):
        counts = held.sum(modes)
        assert counts.var() < 1.3 * 0.09 * held.size / counts.size
    box = (slice(7, 9), slice(500, 512), slice(300, 512))
    np.testing.assert_array_equal(~ScatteredCells(shape, 0.1, 0)[box], held[box])


def _cloudy(shape):
    """A third of the places are land, and clouds of 8 × 8 hide a fifth of the rest."""
    clouds = np.random.default_rng(0).random((shape[0], shape[1] // 8, shape[2] // 8)) < 0.2
    x = np.where(np.kron(clouds, np.ones((1, 8, 8))), np.nan, planted(shape, 1, 0.1, np.float32))
    x[:, : shape[1] // 3] = np.nan
    return xr.DataArray(x, dims=("time", "lat", "lon"))


def _share_with_a_held_neighbour(held, mode):
    return (held & np.roll(held, 1, mode)).sum() / held.sum()


@pytest.mark.parametrize("shape", [(30, 48, 40), (50, 120, 104)], ids=["whole", "from a grid"])
def test_clouds_are_held_out_where_clouds_are_missing(shape):
    x = _cloudy(shape)
    _, training = select_with_training(x, model="svd", ranks=1)
    held = np.isnan(training) & x.notnull().values
    assert held.sum() / x.count() == pytest.approx(0.1, rel=0.1)
    along_time, *in_space = (_share_with_a_held_neighbour(held, mode) for mode in range(3))
    assert along_time < 0.5 < 0.7 < min(in_space)
    _, chunked = select_with_training(x.chunk(time=7, lon=33), model="svd", ranks=1)
    np.testing.assert_array_equal(chunked, training)
    _, reseeded = select_with_training(x, model="svd", ranks=1, seed=1)
    assert (np.isnan(reseeded) & held).sum() < 0.3 * held.sum()


@pytest.mark.parametrize("model", ["svd", "cp"])
def test_land_absent_times_and_scattered_cells_are_no_shapes_to_copy(model):
    x = xr.DataArray(planted((30, 20, 20), 1, 0.1), dims=("time", "lat", "lon"))
    x = x.where(np.random.default_rng(0).random(x.shape) > 0.1)
    x[:, 2:14, 3:15] = x[4:12] = np.nan
    _, training = select_with_training(x, model=model, ranks=1)
    np.testing.assert_array_equal(training, x.where(ScatteredCells(x.shape, 0.1, 0)[whole(x.shape)]))
