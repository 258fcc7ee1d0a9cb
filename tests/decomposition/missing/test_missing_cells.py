"""Fits around missing cells."""

import dask.array as da
import numpy as np
import pytest
import tensorly as tl
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorly.decomposition import parafac

import tnd
from tests.support.oracles import at_most, error, masked_cp_error, planted
from tests.support.stores import FITS, assert_same_parts, budget, counted, stored

each_model = pytest.mark.parametrize("method", ["svd", "hooi", "tt", "cp"])


def hidden(x, share, seed=0):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def observed_error(x, model):
    seen = ~np.isnan(x)
    return error(x[seen], model.reconstruct().values[seen])


@pytest.mark.parametrize("method", FITS)
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_hidden_cells_come_back(method, dtype):
    x = planted((12, 10, 8), 2, dtype=dtype)
    partial = hidden(x, 0.2)
    model = FITS[method](partial, rank=2)
    np.testing.assert_allclose(model.reconstruct(), x, atol=1e-6)
    assert model.summary()["missing_cells"] == np.isnan(partial).sum()


@each_model
@pytest.mark.parametrize("pattern", ["20%", "80%", "block", "fibres"])
def test_noisy_data_is_completed_to_below_its_noise(method, pattern):
    clean, x = planted((90, 70, 60), 3), planted((90, 70, 60), 3, 0.1, np.float32)
    if pattern == "block":
        x[10:50, 20:50, :40] = np.nan
    elif pattern == "fibres":
        x[np.random.default_rng(0).random((90, 70)) < 0.4] = np.nan
    else:
        x = hidden(x, int(pattern[:2]) / 100)
    model = FITS[method](x, rank=3)
    assert model.info.stop_reason == "converged"
    assert model.info.relative_error == pytest.approx(observed_error(x, model), rel=1e-4)
    assert model.relative_error(x) == pytest.approx(model.info.relative_error, rel=1e-4)
    gone = np.isnan(x)
    assert error(clean[gone], model.reconstruct().values[gone]) < (0.07 if method == "svd" else 0.02)


@pytest.fixture
def ocean():
    x = xr.DataArray(planted((40, 12, 14), 3, 0.05) + 15, dims=("time", "lat", "lon"))
    x[:, :5, :6] = x[:, 9, 11] = x[:, 11] = np.nan
    return x.transpose("lat", "time", "lon")


def test_svd_with_land_is_the_svd_without_it(ocean):
    model = tnd.svd(ocean, rank=3, rows="time", center=True)
    sea = ocean.stack(place=["lat", "lon"]).dropna("place")
    u, s, vh = np.linalg.svd(sea - sea.mean("time"), full_matrices=False)
    np.testing.assert_allclose(model.s, s[:3])
    np.testing.assert_allclose(np.abs(model.u), np.abs(u[:, :3]), atol=1e-10)
    patterns = model.vh.stack(place=["lat", "lon"]).dropna("place")
    np.testing.assert_allclose(np.abs(patterns), np.abs(vh[:3]), atol=1e-10)


@each_model
def test_what_was_never_observed_stays_nan_and_survives_a_save(method, ocean, tmp_path):
    land = ocean.isnull().copy()
    land[:, 7] = True
    partial = ocean.copy(data=hidden(ocean.where(~land).values, 0.1))
    FITS[method](partial, rank=4, **({"rows": "time"} if method == "svd" else {})).save(tmp_path / "m.zarr")
    model = tnd.load_model(tmp_path / "m.zarr")
    xr.testing.assert_equal(model.reconstruct().isnull().compute(), land)
    filled = model.impute(partial).compute()
    xr.testing.assert_equal(filled.where(partial.notnull()), partial)
    xr.testing.assert_equal(filled.isnull(), land)
    assert float(abs(filled - ocean).max()) < 1
    if method in ("cp", "hooi"):
        assert model.factors["time"].isnull().any("time").all()
        assert np.flatnonzero(model.factors["lat"].isnull()[:, 0]).tolist() == [11]


def test_places_that_are_empty_by_chance_are_filled():
    x = planted((12, 50, 50), 2)
    partial = hidden(x, 0.7)
    assert np.isnan(partial).all(axis=0).any()
    np.testing.assert_allclose(tnd.cp(partial, rank=2, land=0).reconstruct(), x, atol=1e-6)


@each_model
def test_max_error_counts_the_observed_cells(method):
    x = hidden(planted((50, 40, 30), 4, 0.1), 0.3)
    model = FITS[method if method != "cp" else "sthosvd"](x, max_error=0.12)
    assert observed_error(x, model) <= 0.12
    assert np.min(model.rank) == 4


def test_masked_cp_is_no_worse_than_tensorly_on_the_kinetic_data():
    data = tl.datasets.load_kinetic()
    mask = ~np.asarray(data.missing_values_position, bool)
    theirs = tl.cp_to_tensor(parafac(np.where(mask, data.tensor, 0), 3, mask=mask, n_iter_max=150, tol=0))
    ours = tnd.cp(np.where(mask, data.tensor, np.nan), rank=3)
    assert ours.info.relative_error <= error(data.tensor[mask], theirs[mask])


def test_streamed_cp_with_missing_cells_takes_few_passes(tmp_path):
    x = hidden(planted((256, 160, 160), 6, 0.1, np.float32), 0.2)
    tensor, reads = counted(tmp_path, x, (32, 80, 80))
    with budget(0.7 * x.nbytes):
        model = tnd.cp(tensor, rank=6)
    assert 1 < max(reads.values()) == model.info.passes <= 12
    assert model.info.relative_error < 0.1


@each_model
@settings(max_examples=3)
@given(chunks=st.tuples(*[st.integers(15, 70)] * 3))
def test_chunking_does_not_change_a_fit_with_missing_cells(method, chunks):
    x = hidden(planted((70, 66, 60), [1, 0.5], 0.1), 0.3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tnd.engine.tensors.source.Source.keep_if_room", lambda self, specs: None)
        model = FITS[method](da.from_array(x, chunks), rank=2)
    assert_same_parts(FITS[method](x, rank=2), model, 1e-5)


def test_missing_cells_on_a_cluster(client, tmp_path):
    x = hidden(planted((150, 140, 130), [1, 0.5], 0.1), 0.3)
    model = tnd.tucker(stored(tmp_path, x, (50, 70, 65)), rank=2, center=0, scale=0)
    assert_same_parts(tnd.tucker(x, rank=2, center=0, scale=0), model, 1e-5)


def test_masked_arrays_are_missing_and_infinities_are_still_errors():
    x = planted((12, 10, 8), 2)
    masked = np.ma.masked_array(np.where(x > 2, 1e9, x), x > 2)
    assert tnd.cp(masked, rank=2).info.details["missing_cells"] == np.sum(x > 2)
    partial = hidden(x, 0.1)
    partial[11, 9, 7] = np.inf
    with pytest.raises(tnd.InputError, match="infinite value at dim_0=11"):
        tnd.cp(partial, rank=2)
    with pytest.raises(tnd.InputError, match="every cell is missing"):
        tnd.cp(x * np.nan, rank=2)


def test_explained_variance_with_missing_cells():
    x = planted((60, 40), [1, 0.6], 0.05)
    shares = tnd.svd(hidden(x, 0.5), 2).explained_variance_ratio
    np.testing.assert_allclose(shares, tnd.svd(x, 2).explained_variance_ratio, atol=0.01)


@pytest.mark.parametrize("rows", ["lat", ("month", "lat")])
def test_land_stays_nan_whatever_the_unfolding_and_the_calendar(ocean, rows):
    months = xr.date_range("2000", periods=40, freq="MS", calendar="noleap", use_cftime=True)
    x = ocean.rename(time="month").assign_coords(month=months)
    xr.testing.assert_equal(tnd.svd(x, 4, rows=rows).reconstruct().isnull().compute(), x.isnull())


@each_model
@pytest.mark.parametrize(("noise", "bound"), [(0, 1e-4), (0.1, 0.1)])
def test_spare_rank_does_not_spoil_the_fill(method, noise, bound):
    clean, x = planted((30, 25, 20), 2), hidden(planted((30, 25, 20), 2, noise), 0.2, seed=9)
    gone = np.isnan(x)
    assert error(clean[gone], FITS[method](x, rank=5).reconstruct().values[gone]) < bound


@pytest.mark.parametrize("rank", [(5, 4, 3), {"dim_0": 5, "dim_2": 4}])
def test_spare_tucker_ranks_that_differ(rank):
    x = planted((30, 25, 20), 2)
    np.testing.assert_allclose(tnd.tucker(hidden(x, 0.2, seed=9), rank=rank).reconstruct(), x, atol=1e-4)


def fading(shape, seed, weights=(1, 0.3, 0.09), noise=0.02):
    """The clean tensor, and the noisy one. Its weakest component is far below the first guess's error."""
    return planted(shape, weights, seed=seed), planted(shape, weights, noise, seed=seed)


def uneven(x, kind):
    rng, x = np.random.default_rng(1), x.copy()
    if kind == "block":
        x[tuple(slice(size // 5, 4 * size // 5) for size in x.shape)] = np.nan
    else:
        x[(np.linspace(0, 0.95, len(x)) > rng.random(x.shape).T).T] = np.nan
    return x


@each_model
@pytest.mark.parametrize("kind", ["block", "rows seldom seen"])
def test_unevenly_missing_cells_come_near_the_least_squares_fit(method, kind):
    clean, x = fading((60, 50) if method == "svd" else (20, 18, 16), seed=3)
    x = uneven(x, kind)
    model, gone = FITS[method](x, rank=3), np.isnan(x)
    assert observed_error(x, model) < 1.01 * masked_cp_error(x, clean, 3)
    assert error(clean[gone], model.reconstruct().values[gone]) < (0.2 if method == "svd" else 0.02)


@pytest.mark.parametrize(
    ("method", "options", "dtype"),
    [
        ("svd", {"rank": 4, "rows": (0, 2)}, np.complex128),
        ("hooi", {"rank": {0: 4, 2: 3}}, np.float32),
        ("tt", {"rank": 4}, np.complex64),
        ("cp", {"rank": 4}, np.float32),
        ("cp", {"rank": 4, "nonnegative": True}, np.float64),
    ],
)
def test_spare_rank_does_not_keep_the_first_guess_in_a_block(method, options, dtype):
    rng = np.random.default_rng(0)
    clean = tl.cp_to_tensor((None, [rng.random((size, 2)) ** 2 for size in (20, 18, 16)]))
    phases = np.exp(1j * np.arange(16)) if np.dtype(dtype).kind == "c" else 1
    x = uneven((phases * (clean + 0.002 * rng.standard_normal(clean.shape))).astype(dtype), "block")
    model, gone = FITS[method](x, **options), np.isnan(x)
    assert model.dtype == dtype
    assert error((phases * clean)[gone], model.reconstruct().values[gone]) < 0.05


def test_components_a_thousand_times_weaker_are_found():
    for seed in range(4):
        x = hidden(planted((30, 26, 22), (1, 0.03, 0.001), 1e-5, seed=seed), 0.5, seed)
        assert tnd.svd(x, 3).info.relative_error < 1e-5


def test_rows_whose_equations_do_not_fit_at_once_are_fitted_in_slabs_after_a_sample(tmp_path):
    clean, x = planted((40, 3000), 3), uneven(planted((40, 3000), 3, 0.05), "block")
    with budget("4MB"):
        tight = tnd.svd(stored(tmp_path, x, (40, 1000)), 3)
    roomy, gone = tnd.svd(x, 3), np.isnan(x)
    assert at_most(tight.info.relative_error, roomy.info.relative_error)
    assert error(clean[gone], tight.reconstruct().values[gone]) < 0.04


def test_slabs_of_rows_take_less_memory_than_the_maps_that_they_cut(tmp_path):
    x = uneven(planted((24, 70, 70), 3, 0.05), "block")
    with budget("6MB"):
        tight = tnd.svd(stored(tmp_path, x, (2, 70, 70)), 6)
    assert at_most(tight.info.relative_error, tnd.svd(x, 6).info.relative_error)


@pytest.mark.parametrize("method", ["svd", "hooi", "tt"])
def test_max_error_takes_the_rank_that_complete_data_takes(method):
    whole = fading((24, 20, 12, 10), seed=0, noise=0.01)[1]
    x = uneven(whole, "block")
    model = FITS[method](x, max_error=0.02)
    assert model.rank == FITS[method](whole, max_error=0.02).rank
    assert observed_error(x, model) <= 0.02


def test_a_bound_below_the_noise_is_met_on_every_observed_cell():
    x = hidden(planted((14, 12, 10), 2, 0.3), 0.3)
    assert observed_error(x, tnd.tucker(x, max_error=1e-3)) <= 1e-3


def test_a_streamed_tensor_with_unevenly_missing_cells_takes_few_passes(tmp_path):
    clean, x = planted((128, 96, 96), 3), uneven(planted((128, 96, 96), 3, 0.1), "block")
    tensor, reads = counted(tmp_path, x, (32, 48, 48))
    with budget(0.9 * x.nbytes):
        model = tnd.tucker(tensor, rank=3)
    assert 1 < max(reads.values()) == model.info.passes <= 40
    assert error(clean[np.isnan(x)], model.reconstruct().values[np.isnan(x)]) < 0.01


@each_model
@pytest.mark.parametrize("kind", ["scattered", "block"])
def test_the_reported_error_holds_at_a_millionth_and_the_input_is_unchanged(method, kind):
    x = planted((20, 18, 16), 2, 1e-6, np.float32)
    x = hidden(x, 0.2) if kind == "scattered" else uneven(x, kind)
    original = x.copy()
    model = FITS[method](x, rank=2)
    assert model.info.relative_error == pytest.approx(observed_error(x, model), rel=0.01)
    assert model.info.relative_error < 2e-6
    np.testing.assert_array_equal(x, original)


def test_chunks_and_a_cluster_do_not_change_a_bayesian_fill(client, monkeypatch):
    x = uneven(planted((24, 20, 18), 1, 0.1), "block")
    expected = tnd.cp(x, 1, max_iter=2)
    monkeypatch.setattr("tnd.engine.tensors.source.Source.keep_if_room", lambda self, specs: None)
    assert_same_parts(expected, tnd.cp(da.from_array(x, (13, 20, 7)), 1, max_iter=2), 1e-8)
