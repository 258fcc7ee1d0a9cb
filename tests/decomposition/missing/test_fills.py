"""Fills are judged on cells that the fit has not seen."""

from unittest import mock

import numpy as np
import pytest
import skimage.data
import tensorly as tl
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import tnd
from tests.support.oracles import error, masked_cp_error, planted
from tests.support.stores import FITS
from tnd.decomposition.missing.bayesian_cp import BayesianCp

each_model = pytest.mark.parametrize("method", ["svd", "hooi", "tt", "cp"])
few = settings(max_examples=3)


def scattered(shape, share, seed=0):
    return np.random.default_rng(seed).random(shape) < share


def hidden_error(fit, x, gone, truth=None, **options):
    """Beside that of the observed mean."""
    partial, truth = np.where(gone, np.nan, x), x if truth is None else truth
    filled = fit(partial, **options).reconstruct().values
    gone = gone & ~np.isnan(filled)  # an index that was never observed
    return np.linalg.norm((filled - truth)[gone]) / np.linalg.norm((np.nanmean(partial) - truth)[gone])


@pytest.mark.parametrize(("share", "rank", "bound"), [(0.2, 5, 0.7), (0.5, 5, 0.7), (0.8, 20, 1.0)])
def test_a_photograph_of_stars_is_filled_better_than_by_its_mean(share, rank, bound):
    x = skimage.data.hubble_deep_field()[:100, :100].mean(2)
    assert hidden_error(tnd.svd, x, scattered(x.shape, share), rank=rank) < bound


def blocks(shape, seed):
    """Boxes of a quarter of each side, over a third of the cells."""
    rng, gone, sides = np.random.default_rng(seed), np.zeros(shape, bool), np.floor_divide(shape, 4)
    while gone.mean() < 1 / 3:
        corner = rng.integers(shape - sides + 1)
        gone[tuple(map(slice, corner, corner + sides))] = True
    return gone


@pytest.mark.parametrize(("name", "bound"), [("camera", 0.97), ("coins", 0.8)])
def test_blocks_of_a_photograph_are_filled_better_than_by_its_mean(name, bound):
    x = getattr(skimage.data, name)()[::4, ::4].astype(float)
    assert np.mean([hidden_error(tnd.svd, x, blocks(x.shape, seed), rank=10) for seed in range(1, 5)]) < bound


def test_the_held_out_error_is_that_within_blocks_and_not_that_of_scattered_cells():
    x = skimage.data.coins()[::3, ::3].astype(float)
    reported, found = [], []
    for seed in range(4):
        gone = blocks(x.shape, seed)
        model = tnd.svd(np.where(gone, np.nan, x), 12)
        reported.append(model.summary()["held_out_error"])
        found.append(error(x[gone], model.reconstruct().values[gone]))
    assert np.mean(reported) == pytest.approx(np.mean(found), rel=0.2)


@pytest.mark.parametrize("seed", [1, 3, 5])
def test_a_block_in_which_a_cp_model_goes_astray_is_filled_by_tuckers_own_rounds(seed):
    """A full core has a high CP rank, whose components can diverge where no cell shows them."""
    rng, shape = np.random.default_rng(seed), (20, 18, 16)
    factors = [rng.standard_normal((size, 4)) for size in shape]
    truth = tl.tucker_to_tensor((rng.standard_normal((4, 4, 4)), factors))
    gone = np.zeros(shape, bool)
    gone[:14, :13, :11] = True
    x = truth + 0.03 * truth.std() * rng.standard_normal(shape)
    assert hidden_error(tnd.tucker, x, gone, truth, rank=4) < 0.1


def test_shrinking_that_a_sample_chose_holds_for_the_whole_photograph(monkeypatch):
    x = skimage.data.coins()[::2, ::2].astype(float)
    gone = blocks(x.shape, 4)
    from_all_cells = hidden_error(tnd.svd, x, gone, rank=6)
    monkeypatch.setattr("tnd.decomposition.missing.sample._SAMPLE_CELLS", x.size // 3)
    assert hidden_error(tnd.svd, x, gone, rank=6) < min(1.1 * from_all_cells, 1)


@each_model
def test_heavy_tails_at_twice_the_rank(method):
    rng = np.random.default_rng(0)
    truth = np.einsum("ir,jr,kr->ijk", *(rng.lognormal(0, 1, (size, 3)) for size in (50, 40, 30)))
    x = truth * rng.lognormal(-0.045, 0.3, truth.shape)
    assert hidden_error(FITS[method], x, scattered(x.shape, 0.5), truth, rank=6) < 0.4


@each_model
def test_serology_with_most_cells_hidden_and_its_held_out_error(method):
    x = np.asarray(tl.datasets.load_covid19_serology().tensor)
    gone = scattered(x.shape, 0.6)
    model = FITS[method](np.where(gone, np.nan, x), rank=6)
    found = error(x[gone], model.reconstruct().values[gone])
    assert found < 0.52
    assert model.summary()["held_out_error"] == pytest.approx(found, rel=0.15)


@pytest.mark.parametrize("center", [None, "time"])
def test_a_cloudy_sea_stays_plausible(public_data, center):
    data = xr.load_dataset(public_data / "fields/alboran.nc", decode_times=False)
    sea = data.SST.where(data["mask"] == 1)[:, ::2, ::2]
    filled = tnd.svd(sea, 5, center=center).reconstruct().compute()
    assert sea.min() - 1 < filled.min() < filled.max() < sea.max() + 1


@pytest.mark.parametrize(("shape", "offset", "share"), [((30, 30, 30), 5, 0.99), ((200, 100), 280, 0.97)])
def test_a_few_cells_on_an_offset_are_filled_as_well_as_by_their_mean(shape, offset, share):
    x = planted(shape, 2, 0.05) + offset
    assert hidden_error(tnd.svd, x, scattered(shape, share, seed=1), rank=2) < 1.02


@pytest.mark.parametrize("options", [{}, {"scale": 0}], ids=str)
@pytest.mark.parametrize("unit", [1e-200, 1e-6, 1e200])
def test_a_fill_does_not_depend_on_the_units(monkeypatch, unit, options):
    monkeypatch.setattr("tnd.decomposition.missing.sample._SAMPLE_CELLS", 3000)
    x = planted((20, 18, 16), 2, 0.05) + 3
    x[5:15, 4:12, 4:12] = x[:, 0, 0] = np.nan  # the second has no scale of its own
    ours, plain = (tnd.tucker(x * each, 3, **options).reconstruct() / each for each in (unit, 1))
    np.testing.assert_allclose(ours, plain, atol=1e-4)


def test_slices_of_zeros_leave_the_fill_as_good():
    x, gone = planted((20, 18, 16), 2, 0.05), blocks((20, 18, 16), 0)
    without = hidden_error(tnd.cp, x[..., 4:], gone[..., 4:], rank=2)
    x[..., :4] = gone[..., :4] = 0
    with mock.patch.object(BayesianCp, "model", autospec=True, side_effect=BayesianCp.model) as spy:
        assert hidden_error(tnd.cp, x, gone, rank=2) < 1.1 * without
    assert spy.call_args.args[0].precision < 1e8  # that of the noise is 400


def test_the_mean_is_fitted_with_the_model():
    anomalies = planted((40, 30, 30), 3)
    anomalies -= anomalies.mean(0)
    x = 280 + anomalies + 0.01 * anomalies.std() * np.random.default_rng(1).standard_normal(anomalies.shape)
    gone = scattered(x.shape, 0.3)
    assert hidden_error(tnd.cp, x, gone, 280 + anomalies, rank=3, center=0) < 0.004
    assert tnd.tucker(np.where(gone, np.nan, x), max_error=0.05, center=0).rank == (3, 3, 3)


@pytest.mark.parametrize("method", ["hooi", "tt"])
@pytest.mark.parametrize("pattern", ["cells", "fibres"])
def test_exact_data_of_a_high_cp_rank_comes_back(method, pattern):
    rng, shape = np.random.default_rng(0), (24, 22, 20)
    x = tl.tucker_to_tensor((rng.standard_normal((6, 6, 6)), [rng.standard_normal((n, 6)) for n in shape]))
    gone = np.broadcast_to(scattered(shape if pattern == "cells" else (24, 1, 20), 0.2), shape)
    assert hidden_error(FITS[method], x, gone, rank=6) < 1e-6


def test_with_few_cells_missing_the_error_is_that_of_least_squares():
    clean, x = planted((40, 30, 20), 3), planted((40, 30, 20), 3, 0.2)
    x[scattered(x.shape, 0.02)] = np.nan
    assert tnd.cp(x, 3).info.relative_error < 1.001 * masked_cp_error(x, clean, 3)


@each_model
@few
@given(seed=st.integers(0, 99))
def test_one_missing_cell_changes_nothing(method, seed):
    x = planted((40, 35, 30), 30, 0.1, seed=seed)  # of many like components, each fit keeps only a few
    partial = x.copy()
    partial.flat[401 * seed] = np.nan
    whole, completed = (FITS[method](each, rank=4).info.relative_error for each in (x, partial))
    assert completed == pytest.approx(whole, rel=1e-3)


@each_model
def test_a_stated_default_equals_the_default(method):
    x = planted((20, 18, 16), 2, 0.01)
    x[4:14, 3:12, 2:10] = np.nan
    stated = FITS[method](x, rank=4, max_iter=50, seed=0, land=True)
    xr.testing.assert_equal(stated.reconstruct(), FITS[method](x, rank=4).reconstruct())


@pytest.mark.parametrize("method", ["svd", "hooi", "cp"])
@few
@given(dims=st.permutations("abc"), seed=st.integers(0, 99))
def test_transposing_commutes_with_fitting(method, dims, seed):
    x = xr.DataArray(planted((20, 16, 12), 2, 0.1, seed=seed), dims=list("abc"))
    x = x.where(~scattered(x.shape, 0.4, seed) & ~scattered((1, 16, 12), 0.1, seed))
    options = {"rank": 2, **({"rows": "a"} if method == "svd" else {})}
    first, second = (FITS[method](each, **options).reconstruct() for each in (x, x.transpose(*dims)))
    xr.testing.assert_allclose(first, second.transpose(*x.dims), atol=0.01)


def test_only_what_is_missing_at_every_time_is_land_unless_the_user_says_otherwise():
    clean = planted((8, 30, 25), 2)
    band = np.abs(np.arange(30)[:, None] - np.arange(25)) < 3
    x = xr.DataArray(np.where(band, np.nan, clean), dims=("sample", "emission", "excitation"))
    timed = x.rename(sample="time")
    for data, options in ((x, {}), (timed, {"land": False})):
        np.testing.assert_allclose(tnd.cp(data, 2, **options).impute(data), clean, atol=1e-6)
    for data, options in ((timed, {}), (x, {"land": "sample"})):
        xr.testing.assert_equal(tnd.cp(data, 2, **options).impute(data).isnull().compute(), data.isnull())
