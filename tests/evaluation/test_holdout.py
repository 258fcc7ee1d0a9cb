"""What is held out, and that no fit sees it."""

import numpy as np
import pytest
import xarray as xr

import tnd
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
