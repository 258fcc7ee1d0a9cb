"""Non-negativity, ridge, and preprocessing."""

import numpy as np
import pytest
import tensorly as tl
import xarray as xr
from tensorly.datasets import load_IL2data
from tensorly.decomposition import non_negative_parafac_hals, non_negative_tucker_hals

import tnd
from tests.support.oracles import at_most, error, model_error, planted
from tests.support.stores import FITS


def positive(shape, rank, noise, seed=0):
    rng = np.random.default_rng(seed)
    x = tl.cp_to_tensor((None, [np.maximum(rng.standard_normal((size, rank)), 0) for size in shape]))
    return x + noise * np.sqrt(np.mean(x**2)) * rng.standard_normal(shape)


@pytest.mark.parametrize("method", ["cp", "als"])
@pytest.mark.parametrize(("shape", "planted_rank"), [((20, 18, 16), 4), ((80, 70, 60), 4), ((60, 50, 40), 9)])
def test_nonnegative_cp_is_as_good_as_tensorly(method, shape, planted_rank):
    x = positive(shape, planted_rank, 0.3)
    model = FITS[method](x, rank=4, nonnegative=True, starts=8)
    assert min(part.array.min() for part in model.parts) >= 0
    assert model.info.relative_error == pytest.approx(model_error(x, model))
    theirs = non_negative_parafac_hals(x, 4, init="random", random_state=0, n_iter_max=2000, tol=1e-8)
    assert at_most(model.info.relative_error, error(x, tl.cp_to_tensor(theirs)))


def test_only_the_named_dims_are_nonnegative():
    rng = np.random.default_rng(0)
    x = np.einsum("ir,jr,kr->ijk", rng.random((40, 3)), *rng.standard_normal((2, 30, 3)))
    model = tnd.cp(x, rank=3, nonnegative=["dim_0"])
    assert model.factors["dim_0"].min() >= 0 > model.factors["dim_1"].min()
    assert model_error(x, model) < 1e-5


@pytest.mark.parametrize("rank", [3, {"dim_0": 3, "dim_2": 3}])
def test_nonnegative_tucker_is_as_good_as_tensorly(rank):
    x = positive((30, 25, 20), 5, 0.1)
    model = tnd.tucker(x, rank=rank, nonnegative=True)
    assert min(part.array.min() for part in model.parts) >= 0
    assert model.info.relative_error == pytest.approx(model_error(x, model))
    theirs = non_negative_tucker_hals(x, [3, 3, 3], init="random", random_state=0, n_iter_max=60)
    assert at_most(model.info.relative_error, error(x, tl.tucker_to_tensor(theirs)))


@pytest.mark.parametrize("method", ["cp", "hooi"])
def test_nonnegative_fits_fill_missing_cells(method):
    x = positive((30, 25, 20), 3, 0)
    model = FITS[method](
        np.where(np.random.default_rng(1).random(x.shape) < 0.3, np.nan, x), rank=3, nonnegative=True
    )
    assert min(part.array.min() for part in model.parts) >= 0
    assert model_error(x, model) < 1e-3


@pytest.mark.parametrize("method", ["cp", "als"])
def test_ridge_reaches_a_stationary_point_of_its_objective(method):
    x, ridge = planted((20, 18, 16), 3, 0.2), 5.0
    model = FITS[method](x, rank=3, ridge=ridge, tol=1e-9)
    factors = [factor.values * model.weights.values ** (1 / 3) for factor in model.factors.values()]
    residual = x - model.reconstruct().values
    for mode, factor in enumerate(factors):
        gradient = tl.tenalg.unfolding_dot_khatri_rao(residual, (None, factors), mode)
        np.testing.assert_allclose(gradient, ridge * factor, atol=0.02 * ridge)
    assert model.info.relative_error == pytest.approx(np.linalg.norm(residual) / np.linalg.norm(x))


@pytest.mark.parametrize("method", ["cp", "als"])
def test_a_ridge_shrinks_as_much_with_missing_cells_as_without(method):
    x = planted((20, 18, 16), 3, 0.2)
    partial = np.where(np.random.default_rng(0).random(x.shape) < 0.2, np.nan, x)
    whole, completed = (FITS[method](each, rank=3, ridge=20.0) for each in (x, partial))
    assert whole.weights.sum() < 0.99 * FITS[method](x, rank=3).weights.sum()
    np.testing.assert_allclose(completed.weights, whole.weights, rtol=0.02)


@pytest.mark.parametrize(
    ("rank", "seed", "best"),
    [(3, 0, 0.262217), (4, 0, 0.238237), (5, 0, 0.211977), (6, 2, 0.195839), (8, 1, 0.165499)],
)
def test_components_that_would_diverge_are_held_at_little_cost(rank, seed, best):
    """`best` is TensorLy's best of five, with line search, after 1,500 sweeps or at a tol of 1e-9."""
    x = np.asarray(load_IL2data().tensor)
    x = np.where(np.isnan(x), np.nanmean(x), x)
    model = tnd.cp(x, rank=rank, seed=seed)
    assert model.info.relative_error == pytest.approx(model_error(x, model), rel=1e-9)
    assert at_most(model.info.relative_error, best)
    assert model.weights.max() < (3 if rank < 5 else 10) * np.linalg.norm(x)


def test_components_that_cancel_in_noiseless_data_are_found_exactly():
    rng = np.random.default_rng(0)
    factors = [rng.standard_normal((size, 1)) + 0.2 * rng.standard_normal((size, 2)) for size in (30, 25, 20)]
    x = tl.cp_to_tensor((np.array([1.0, -1.0]), factors))
    assert model_error(x, tnd.cp(x, rank=2)) < 1e-10


def test_degeneracy_and_an_early_stop_are_reported(caplog):
    a, b = np.linalg.qr(np.random.default_rng(0).standard_normal((10, 2))).Q.T
    x = sum(np.einsum("i,j,k->ijk", *vectors) for vectors in ((a, a, b), (a, b, a), (b, a, a)))
    assert any("degenerate" in text for text in tnd.cp(x, rank=2).summary()["warnings"])
    assert "degenerate" in caplog.text
    assert "warnings" not in tnd.cp(planted((10, 9, 8), 2), rank=2).summary()
    noise = np.random.default_rng(0).standard_normal((80, 70, 60))
    for method in ("svd", "hooi", "hosvd", "tt", "cp", "als"):
        assert "before it had converged" in FITS[method](noise, rank=3, max_iter=1).summary()["warnings"][0]


@pytest.fixture
def field():
    coords = {"time": xr.date_range("2000-01", periods=60, freq="MS"), "lat": np.linspace(-80, 80, 9)}
    x = xr.DataArray(planted((60, 9, 7), 3, 0.2), coords, ("time", "lat", "lon"))
    x = x * np.arange(1, 8) + 10 * np.sin(x.time.dt.month) + 280
    return x.assign_coords(width=("lon", np.arange(1.0, 8)))


@pytest.mark.parametrize("method", ["svd", "hooi", "tt", "cp"])
def test_preprocessing_is_applied_undone_and_saved(method, field, tmp_path):
    options = {
        "center": "time.month",
        "scale": ["time", "lat"],
        "dim_weights": {"lat": "coslat", "lon": "width"},
    }
    FITS[method](field.chunk(time=7), rank=3, **options).save(tmp_path / "m.zarr")
    model = tnd.load_model(tmp_path / "m.zarr")
    climatology = field.groupby("time.month").mean()
    anomalies = (field.groupby("time.month") - climatology).drop_vars("month")
    spread = np.sqrt((anomalies**2).mean(["time", "lat"]))
    factor = np.sqrt(np.cos(np.radians(field.lat)) * field.width) / spread
    plain = FITS[method](anomalies * factor, rank=3)
    xr.testing.assert_allclose(model.mean, climatology)
    xr.testing.assert_allclose(model.scale, spread)
    assert model.info.relative_error == pytest.approx(plain.info.relative_error, rel=1e-6)
    assert model.relative_error(field) == pytest.approx(model.info.relative_error)
    restored = (plain.reconstruct() / factor).groupby("time.month") + climatology
    np.testing.assert_allclose(model.reconstruct(), restored.transpose(*field.dims), rtol=1e-5)
    residual = field - model.reconstruct().compute()
    assert model.info.details["rms_error"] == pytest.approx(float(np.sqrt((residual**2).mean())))
    assert float(tnd.evaluate(model, field).largest_error) == pytest.approx(float(abs(residual).max()))


@pytest.mark.parametrize("method", ["svd", "hooi", "tt", "cp"])
def test_preprocessing_with_missing_cells_is_near_that_without(method, field, tmp_path):
    partial = field.where(np.random.default_rng(0).random(field.shape) > 0.05)
    options = {
        "center": "time.month",
        "scale": ["time", "lat"],
        "dim_weights": {"lat": "coslat", "lon": "width"},
    }
    FITS[method](partial.chunk(time=7), rank=3, **options).save(tmp_path / "m.zarr")
    model, whole = tnd.load_model(tmp_path / "m.zarr"), FITS[method](field, rank=3, **options)
    observed_mean = partial.groupby("time.month").mean()
    assert (model.mean - whole.mean).std() < 0.3 * (observed_mean - whole.mean).std()
    anomalies = partial.groupby("time.month") - observed_mean
    xr.testing.assert_allclose(model.scale, np.sqrt((anomalies**2).mean(["time", "lat"])))
    assert model.info.relative_error == pytest.approx(whole.info.relative_error, rel=0.02)
    assert model.relative_error(partial) == pytest.approx(model.info.relative_error)
    residual = partial - model.reconstruct().compute()
    assert model.info.details["rms_error"] == pytest.approx(float(np.sqrt((residual**2).mean())))
    assert float(tnd.evaluate(model, partial).largest_error) == pytest.approx(float(abs(residual).max()))


def test_poles_and_constant_cells_are_reconstructed():
    x = xr.DataArray(
        planted((30, 7, 5), 2, dtype="f4") + 280, {"lat": np.linspace(-90, 90, 7)}, ("time", "lat", "lon")
    )
    x[:, 3, 2] = 271.35
    model = tnd.svd(x, rank=2, center=True, scale="time", dim_weights="coslat")
    np.testing.assert_allclose(model.reconstruct(), x, atol=1e-2)


def test_a_cell_without_weight_is_not_reconstructed(field):
    model = tnd.tucker(field, rank=2, dim_weights={"lon": [1, 1, 0, 1, 1, 1, 1]})
    assert model.reconstruct().isnull().all(["time", "lat"]).values.nonzero()[0].tolist() == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"center": "time.mnth"}, "cannot group by 'time.mnth'"),
        ({"center": ["time.month", "time"]}, "both time.month and its dim"),
        ({"scale": "tme"}, "did you mean 'time'"),
        ({"dim_weights": {"lon": [1, 2]}}, "must be 7 numbers"),
        ({"dim_weights": {"lon": "wdth"}}, "neither coslat nor a coordinate"),
        ({"dim_weights": {"time": "coslat"}}, "coslat needs"),
        ({"nonnegative": "depth"}, "unknown dim 'depth'"),
        ({"ridge": -1}, "ridge cannot be"),
    ],
)
def test_bad_options_name_the_cause(field, options, message):
    with pytest.raises(tnd.InputError, match=message):
        tnd.cp(field, rank=2, **options)


def test_constant_cells_are_not_scaled_up_from_rounding():
    x = planted((365, 8, 9), 2, 0.1) + 280
    x[:, :3] = 271.35
    model = tnd.svd(x, 3, center=0, scale=0)
    assert np.abs(model.vh[:, :3]).max() < 1e-9


def test_constant_cells_come_back_in_the_units_of_the_data():
    x = planted((30, 8, 9), 2, 0.1)
    x[:, 3, 4] = 0
    assert error(x, 1e6 * tnd.tucker(1e-6 * x, 2, scale=0).reconstruct().values) < 0.7


def test_scaling_by_one_number(field):
    model = tnd.tt(field, 2, scale=field.dims)
    assert model.relative_error(field) == pytest.approx(tnd.tt(field, 2).info.relative_error)


def test_weights_follow_their_labels_and_errors_leave_out_cells_without_any(field):
    weights = field.lat.copy(data=np.arange(9.0)).to_series()
    model = tnd.svd(field, 2, dim_weights={"lat": weights[::-1]})
    assert model.s.equals(tnd.svd(field, 2, dim_weights={"lat": np.arange(9)}).s)
    assert model.info.details["rms_error"] == pytest.approx(
        float(np.sqrt((model.residual(field) ** 2).mean()))
    )
    with pytest.raises(tnd.InputError, match="along another dim"):
        tnd.svd(field.isel(lat=slice(7)), 2, dim_weights={"lat": "width"})
