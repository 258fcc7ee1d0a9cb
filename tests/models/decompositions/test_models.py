"""Results: their labels, their form, their lazy parts, and what survives a save."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tnd
from tests.support.coordinates import DAYS, UNUSUAL
from tests.support.oracles import error, planted
from tests.support.stores import FITS, assert_same_parts
from tnd.models.tensor.base import Expansion

each_model = pytest.mark.parametrize("method", ["svd", "hooi", "tt", "cp"])


@pytest.fixture
def field():
    coords = {
        "time": xr.date_range("2000-01-01", periods=12),
        "lat": np.linspace(-60, 60, 7),
        "site": list("abcde"),
    }
    x = xr.DataArray(planted((12, 7, 5), 3, 0.1) + 4, coords, name="t2m", attrs={"units": "K"})
    return x.assign_coords(height=(("lat", "site"), x.values[0]), run=3)


@each_model
def test_reconstruction_and_residual_carry_the_labels(method, field):
    model = FITS[method](field, rank=3, center="time")
    modelled = model.reconstruct()
    assert modelled.chunks is not None
    xr.testing.assert_identical(modelled.copy(data=field.values), field)
    xr.testing.assert_allclose(model.residual(field), field - modelled)
    xr.testing.assert_allclose(model.mean, field.mean("time"))
    expected = error(field - field.mean("time"), modelled - field.mean("time"))
    assert model.relative_error(field) == pytest.approx(expected) == model.info.relative_error
    assert model.info.details["rms_error"] == pytest.approx(float(np.sqrt(((field - modelled) ** 2).mean())))
    assert all(word in repr(model) for word in (type(model).__name__, "time: 12", "relative error"))


def test_the_parts_multiply_out_by_name(field):
    svd, tucker = tnd.svd(field, 3, rows=["site", "time"]), tnd.tucker(field, {"time": 3, "site": 2})
    train, cp = tnd.tt(field, (3, 2)), tnd.cp(field, 3)
    assert (svd.u.dims, svd.vh.dims) == (("time", "site", "component"), ("component", "lat"))
    assert tucker.core.dims == ("time_component", "lat", "site_component")
    assert [core.shape for core in train.cores] == [(1, 12, 3), (3, 7, 2), (2, 5, 1)]
    for model, parts in (
        (svd, [svd.scores, svd.vh]),
        (tucker, [tucker.core, *tucker.factors.values()]),
        (train, train.cores),
        (cp, [cp.weights, *cp.factors.values()]),
    ):
        inner = {dim for part in parts for dim in part.dims} - set(field.dims)
        product = xr.dot(*parts, dim=sorted(inner)).transpose(*field.dims)
        np.testing.assert_allclose(product, model.reconstruct())
        assert product.indexes["time"].equals(field.indexes["time"])
    assert cp.compression_ratio == field.size / (3 + 3 * (12 + 7 + 5))


def test_pca_matches_the_covariance_matrix(field):
    model = tnd.svd(field, rank=4, rows="time", center=True)
    variances, patterns = np.linalg.eigh(np.cov(field.values.reshape(12, -1).T))
    np.testing.assert_allclose(model.explained_variance_ratio, variances[:-5:-1] / variances.sum())
    np.testing.assert_allclose(
        np.abs(model.vh.values.reshape(4, -1) @ patterns[:, :-5:-1]), np.eye(4), atol=1e-10
    )
    np.testing.assert_allclose(model.scores.var("time", ddof=1), variances[:-5:-1])


def test_centring_keeps_small_anomalies_on_a_large_mean():
    anomalies = planted((300, 40, 30), 4, 0.1)
    x = (anomalies + 1e4).astype(np.float32)
    exact = x.astype(float) - x.astype(float).mean(0)
    expected = np.linalg.svd(exact.reshape(300, -1), compute_uv=False)[:4]
    np.testing.assert_allclose(tnd.svd(x, rank=4, center=True).s, expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", [float, complex])
def test_components_are_sorted_and_signs_are_fixed(dtype):
    x = planted((12, 7, 5), 3, 0.1, dtype)
    svd, tucker, cp = tnd.svd(x, 3), tnd.tucker(x, 3), tnd.cp(x, 3)
    for factor in (
        svd.u,
        tucker.factors["dim_1"],
        tucker.factors["dim_2"],
        cp.factors["dim_1"],
        cp.factors["dim_2"],
    ):
        peaks = factor.values[np.abs(factor.values).argmax(0), range(3)]
        np.testing.assert_allclose(peaks, np.abs(peaks))
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1)
    for sizes in (svd.s, cp.weights, np.linalg.norm(tucker.core.values, axis=(0, 2))):
        assert np.isrealobj(sizes)
        assert np.all(np.diff(sizes) < 0)
    flipped = tnd.cp(-x, 3)
    np.testing.assert_allclose(flipped.factors["dim_0"], -cp.factors["dim_0"], atol=1e-3)


@each_model
def test_a_slice_of_a_reconstruction_computes_only_that_slice(method, monkeypatch):
    model = FITS[method](planted((120, 110, 100), 2), rank=2)
    cells, read = [], Expansion.read
    monkeypatch.setattr(
        Expansion, "read", lambda self, box: cells.append((part := read(self, box)).size) or part
    )
    assert model.reconstruct().isel(dim_0=17, dim_2=slice(5, 9)).values.shape == (110, 4)
    assert sum(cells) == 440


@each_model
def test_new_data_is_matched_by_name_and_label(method, field):
    model = FITS[method](field, rank=2)
    shuffled = field.transpose("site", "time", "lat").isel(site=[3, 1, 0, 4, 2], lat=slice(None, None, -1))
    assert model.relative_error(shuffled) == pytest.approx(model.info.relative_error)
    assert model.relative_error(field.values) == pytest.approx(model.info.relative_error)
    xr.testing.assert_allclose(model.residual(shuffled), model.residual(field))
    for other, message in (
        (field.assign_coords(site=list("abcdz")), "lacks the model's label e along 'site'"),
        (field.isel(time=slice(5)), "'time' has size 5"),
        (field.rename(lat="y"), "has dims"),
    ):
        with pytest.raises(tnd.InputError, match=message):
            model.relative_error(other)


def test_evaluate(field):
    model = tnd.tucker(field, rank=2)
    residual, measures = field - model.reconstruct().compute(), tnd.evaluate(model, field, along="time")
    assert float(measures.largest_error) == pytest.approx(float(abs(residual).max()))
    assert float(measures.rms_error) == pytest.approx(float(np.sqrt((residual**2).mean())))
    assert float(measures.compression_ratio) == model.compression_ratio
    rest = ["lat", "site"]
    xr.testing.assert_allclose(
        measures.relative_error_along, np.sqrt((residual**2).sum(rest) / (field**2).sum(rest))
    )
    xr.testing.assert_allclose(measures.largest_error_along, abs(residual).max(rest))


def round_trip(x, path, method="hooi", **options):
    model = FITS[method](x, rank=2, **options)
    model.save(path)
    loaded = tnd.load_model(path)
    assert_same_parts(model, loaded, 0)
    xr.testing.assert_identical(loaded.reconstruct().compute(), model.reconstruct().compute())
    xr.testing.assert_identical(loaded.reconstruct().copy(data=x.values), x)
    return model, loaded


@each_model
@pytest.mark.parametrize("dtype", ["f4", "c16"])
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_a_saved_model_loads_whole_and_opens_in_plain_xarray(method, dtype, field, tmp_path):
    model, loaded = round_trip(field.astype(dtype), tmp_path / "m.zarr", method, center="time", seed=5)
    assert (type(loaded), loaded.info, loaded.rank) == (type(model), model.info, model.rank)
    plain = xr.open_zarr(tmp_path / "m.zarr")
    np.testing.assert_array_equal(plain["mean"], model.mean)
    assert plain.indexes["time"].equals(field.indexes["time"])
    assert plain.attrs["tnd"]["info"]["options"]["seed"] == 5


COORDINATES = UNUSUAL | {
    "categories of numbers": pd.CategoricalIndex([3, 1, 2, 3]),
    "bins": pd.cut(range(4), 4),
    "interval of dates": pd.interval_range(DAYS[0], periods=4, closed="left"),
    "time zone": DAYS.tz_localize("Europe/Berlin"),
    "bool": [True, False, True, False],
    "with nan": [0.0, np.nan, 2.0, -9999.0],
}


@pytest.mark.parametrize("name", COORDINATES)
def test_unusual_coordinates_survive_a_save(name, tmp_path):
    x = xr.DataArray(planted((4, 3), 2), {"a": COORDINATES[name]}, ("a", "b"))
    _, loaded = round_trip(x, tmp_path / "m.zarr")
    assert loaded.reconstruct().indexes["a"].dtype == x.indexes["a"].dtype
    assert loaded.relative_error(x) < 1e-12


def test_a_stacked_dim_survives_a_save(field, tmp_path):
    _, loaded = round_trip(field.stack(place=["lat", "site"]), tmp_path / "m.zarr", "svd")
    assert loaded.vh.unstack().dims == ("component", "lat", "site")


def test_unusual_attributes_survive_a_save_as_strict_json(field, tmp_path):
    field.attrs = {
        "a": 1 + 2j,
        "b": np.nan,
        "c": np.arange(3),
        "d": b"\0",
        "e": {1: "x"},
        "f": np.datetime64("2020"),
    }
    field.lat.attrs = {"units": "days since never", "scale_factor": 2.0, "limit": np.inf}
    round_trip(field, tmp_path / "m.zarr")
    json.loads((tmp_path / "m.zarr/zarr.json").read_text(), parse_constant=pytest.fail)


@each_model
def test_the_datas_names_may_be_tnds_own(method, tmp_path):
    dims = ("component", "bond_1", "core")
    coords = {"s": ("core", [1, 2, 3]), "weights": 1, "mean": 2, "core_component": 3}
    round_trip(xr.DataArray(planted((4, 5, 3), 2), coords, dims), tmp_path / "m.zarr", method, center=0)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (xr.DataArray(np.ones((2, 2)), {"c": ("a", [{1}, {2}])}, ("a", "b")), "set labels"),
        (xr.DataArray(np.ones((2, 2)), dims=("m/s", "b")), "cannot store the name 'm/s'"),
    ],
)
def test_labels_that_cannot_be_saved_are_refused_before_the_fit(x, message):
    with pytest.raises(tnd.InputError, match=message):
        tnd.svd(x.copy(data=np.full((2, 2), np.inf)), rank=1)


def test_results_are_not_packed_like_their_input(tmp_path):
    packing = {"dtype": "i2", "scale_factor": 0.1, "_FillValue": -1}
    xr.DataArray(np.full((30, 20), 3000.0), name="v").to_netcdf(tmp_path / "x.nc", encoding={"v": packing})
    with xr.open_dataarray(tmp_path / "x.nc") as x:
        model = tnd.svd(x, rank=1)
    model.save(tmp_path / "m.zarr")
    assert float(xr.open_zarr(tmp_path / "m.zarr").s[0]) == pytest.approx(3000 * 600**0.5)
    (2 * model.reconstruct()).to_netcdf(tmp_path / "y.nc")
    np.testing.assert_allclose(tnd.open_tensor(tmp_path / "y.nc"), 6000)
