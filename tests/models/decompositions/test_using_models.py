"""Truncating, and scoring new samples."""

import numpy as np
import pytest
import skimage.data
import xarray as xr
from scipy.optimize import nnls

import tnd
from tests.support.oracles import model_error, planted, smooth
from tests.support.stores import FITS

each_model = pytest.mark.parametrize("method", ["svd", "hooi", "tt", "cp"])


@pytest.mark.parametrize("method", ["svd", "hooi", "tt"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_truncating_is_nearly_as_good_as_fitting(method, dtype):
    x = planted((30, 25, 20), 0.6 ** np.arange(12), 0.01, dtype)
    model = FITS[method](x, rank=9)
    lower, looser = model.truncate(rank=3), model.truncate(max_error=0.1)
    assert (np.max(lower.rank), lower.dtype) == (3, dtype)
    assert lower.info.relative_error == pytest.approx(model_error(x, lower), rel=0.01)
    assert lower.info.relative_error <= 1.1 * FITS[method](x, rank=3).info.relative_error
    assert model.info.relative_error < model_error(x, looser) <= 0.1
    assert np.max(looser.rank) < 9


def test_what_cannot_be_truncated_says_why():
    x = smooth((9, 8, 7))
    for model, options, message in (
        (tnd.cp(x, 2), {"rank": 1}, "fit that rank instead"),
        (tnd.tucker(x, 2, nonnegative=True), {"rank": 1}, "non-negative"),
        (tnd.tucker(x, 2), {"rank": (3, 2, 2)}, "more than the model's rank"),
        (tnd.svd(x, 2), {"rank": 3}, "at most the model's 2"),
        (tnd.tt(x, 2), {"max_error": 1e-9}, "already"),
        (tnd.tt(np.where(x == x.max(), np.nan, x), 2), {"max_error": 0.5}, "give a rank"),
    ):
        with pytest.raises(tnd.InputError, match=message):
            model.truncate(**options)


@pytest.fixture
def series():
    coords = {"time": xr.date_range("2000", periods=15, freq="MS"), "site": list("abcdef")}
    return xr.DataArray(planted((6, 15, 7), 3, 0.1, complex) + 3, coords, ("site", "time", "depth"))


def patterns_of(model):
    if model.kind == "svd":
        return model.vh.values
    if model.kind == "cp":
        return np.einsum("ir,kr->rik", model.factors["site"], model.factors["depth"])
    if model.kind == "tucker":
        return np.einsum("arc,ia,kc->rik", model.core, model.factors["site"], model.factors["depth"])
    return np.einsum("xia,bky->abik", model.cores[0], model.cores[2])


@each_model
@pytest.mark.parametrize("missing", [False, True])
def test_transform_is_the_least_squares_projection(method, missing, series):
    training, new = series.isel(time=slice(10)), series.isel(time=slice(10, 15)).copy()
    model = FITS[method](training, rank=2, center="time", **({"rows": "time"} if method == "svd" else {}))
    if missing:
        new[2, 1:, 3:] = np.nan
    scores = model.transform(
        new.transpose("depth", "time", "site").isel(site=slice(None, None, -1)).chunk(depth=3)
    )
    assert scores.indexes["time"].equals(new.indexes["time"])
    design = patterns_of(model).reshape(-1, 42).T
    rows = (new - training.mean("time")).transpose("time", ...).values.reshape(5, 42)
    known = np.linalg.lstsq(
        design, (training - training.mean("time")).transpose("time", ...).values.reshape(10, 42).T
    )[0]
    variance = model.info.details["rms_error"] ** 2
    for row in rows:
        # The mean of a Gaussian with the covariance of the model's own samples, given the observed cells.
        gone, covariance = np.isnan(row), design @ known @ (design @ known).conj().T / 10
        seen = covariance[~gone][:, ~gone] + variance * np.eye(np.sum(~gone))
        row[gone] = covariance[gone][:, ~gone] @ np.linalg.solve(seen, row[~gone])
    expected = np.linalg.lstsq(design, rows.T)[0].T
    np.testing.assert_allclose(
        scores.transpose("time", ...).values.reshape(5, -1), expected, atol=1e-3 if missing else 1e-10
    )


def test_a_sample_with_few_observed_cells_gets_plausible_scores():
    photograph = skimage.data.camera()[::4, ::4].astype(float)
    model, new = tnd.svd(photograph[::2], 20), photograph[1::2]
    gone = np.random.default_rng(0).random(new.shape) < 0.84  # about as many cells as components are left
    filled = model.transform(np.where(gone, np.nan, new)).values @ model.vh.values
    assert np.std((filled - new)[gone]) < 0.5 * np.std(new)


@pytest.mark.parametrize("method", ["cp", "hooi"])
def test_a_nonnegative_model_gives_nonnegative_least_squares_scores(method):
    rng = np.random.default_rng(0)
    x = np.einsum("ir,jr,kr->ijk", *(rng.random((size, 3)) for size in (12, 9, 8)))
    model, new = FITS[method](x, rank=3, nonnegative=True), rng.random((6, 9, 8)) ** 8
    scores, (_, second, third) = model.transform(new), model.factors.values()
    core = model.core.values if method == "hooi" else np.einsum("ra,rb->rab", np.eye(3), np.eye(3))
    design = np.einsum("rab,ja,kb->jkr", core, second, third).reshape(72, 3)
    assert np.linalg.lstsq(design, new.reshape(6, 72).T)[0].min() < 0
    np.testing.assert_allclose(scores, [nnls(design, sample.ravel())[0] for sample in new], atol=1e-8)
    with pytest.raises(tnd.InputError, match="needs real samples"):
        model.transform(1j * new)


def test_transform_of_the_training_data_gives_the_scores(series):
    x = series.real.where((series.site != "c") | (series.depth > 2))
    model = tnd.svd(x, rank=2, rows="time", center="time.season", scale="time")
    xr.testing.assert_allclose(model.transform(x), model.scores)
    xr.testing.assert_allclose(model.transform(x.isel(time=[7, 3])), model.scores.isel(time=[7, 3]))
    assert model.transform(x.where(x.time != x.time[0]))[0].isnull().all()


def test_transform_refuses_what_the_model_cannot_know(series):
    model = tnd.cp(series.isel(time=slice(10)), rank=2, center="time.month")
    for new, dim, message in (
        (series, "time", "no mean for time.month = 11"),
        (series.assign_coords(site=list("abcdeX")), "time", "lacks the model's label f"),
        (series.isel(time=slice(10)), "site", "mean differs along 'site'"),
    ):
        with pytest.raises(tnd.InputError, match=message):
            model.transform(new, dim=dim)


def test_the_commands(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli(
        "generate", "--shape", "40,12,10", "--dims", "time,y,x", "--rank", 3, "--missing", 0.2, "-o", "x.zarr"
    )
    x = tnd.open_tensor("x.zarr")
    fitted = cli("svd", "x.zarr", "--rank", 3, "--scale", "time", "-o", "m.zarr")
    assert (
        fitted["missing_cells"]
        == cli("evaluate", "m.zarr", "x.zarr")["missing_cells"]
        == int(x.isnull().sum())
    )
    assert cli("transform", "m.zarr", "x.zarr", "-o", "scores.zarr")["dims"] == {"time": 40, "component": 3}
    np.testing.assert_allclose(tnd.open_tensor("scores.zarr"), tnd.load_model("m.zarr").scores, atol=1e-3)
    assert cli("truncate", "m.zarr", "--rank", 2, "-o", "low.zarr")["rank"] == 2
    assert (
        cli("cp", "x.zarr", "--rank", 2, "--nonnegative", "y,x", "--ridge", 0.1, "-o", "cp.zarr")["rank"] == 2
    )
    cli("impute", "m.zarr", "x.zarr", "-o", "filled.zarr")
    xr.testing.assert_allclose(tnd.open_tensor("filled.zarr"), tnd.load_model("m.zarr").impute(x))


def test_the_pipeline_steps(tmp_path):
    (tmp_path / "p.yaml").write_text("""
steps:
  data:   {do: generate, shape: [30, 12, 10], rank: 2, missing: 0.2, noise: 0.05}
  ranks:  {do: select-rank, input: data, ranks: 1-4}
  eofs:   {do: select-rank, input: data, model: svd, rows: dim_0, ranks: 1-4}
  fit:    {do: tucker, input: data, rank: 3, center: dim_0}
  low:    {do: truncate, model: fit, rank: 2}
  filled: {do: impute, model: low, input: data}
  scores: {do: transform, model: low, input: data}
""")
    results = tnd.run(tmp_path / "p.yaml")
    assert results["ranks"]["suggested"] == results["eofs"]["suggested"] == 2
    assert results["scores"].shape == (30, 2)
    filled = tnd.open_tensor(tmp_path / "runs/p/filled.zarr")
    assert filled.notnull().all()
    xr.testing.assert_equal(filled.where(results["data"].notnull()), results["data"])


@pytest.mark.parametrize("method", ["hooi", "tt"])
@pytest.mark.parametrize("scale", [1e18, 1e-25])
def test_transform_with_missing_cells_at_extreme_scales(method, scale):
    x = planted((36, 8, 9), 2, 0.1, np.float32)
    new = np.where(x > 2, np.nan, x)
    scaled = FITS[method](x * np.float32(scale), 2).transform(new * np.float32(scale))
    np.testing.assert_allclose(scaled, FITS[method](x, 2).transform(new), atol=1e-4)


def test_components_that_hold_nothing_score_zero():
    x = planted((36, 8, 9), 2, 0.1)
    assert not tnd.tucker(x, (6, 2, 2)).transform(x).values[:, 4:].any()


def test_truncating_reads_a_tuple_as_the_fit_does():
    model = tnd.tucker(planted((10, 8, 9), 5), dims=(2, 0), rank=(4, 5))
    assert model.truncate((2, 3)).rank == (3, 8, 2)


@pytest.mark.parametrize("method", ["hooi", "tt", "cp"])
def test_transform_of_the_training_data_is_its_least_squares_projection(method, series):
    model = FITS[method](series, rank=2, center="time")
    rows = (series - series.mean("time")).transpose("time", ...).values.reshape(15, 42)
    expected = np.linalg.lstsq(patterns_of(model).reshape(-1, 42).T, rows.T)[0].T
    scores = model.transform(series).transpose("time", ...).values.reshape(15, -1)
    np.testing.assert_allclose(scores, expected, atol=1e-10)


@pytest.mark.parametrize("method", ["hooi", "cp", "als"])
@pytest.mark.parametrize("missing", [0, 30])
def test_given_factors_are_left_unchanged(method, missing):
    x, rng = planted((12, 10, 8), 2, 0.1), np.random.default_rng(0)
    x[0].flat[:missing] = np.nan
    start = [rng.standard_normal((size, 2)) for size in x.shape]
    copies = [factor.copy() for factor in start]
    FITS[method](x, rank=2, init=start)
    assert all(map(np.array_equal, start, copies))


def test_a_model_of_the_wrong_kind_is_refused(refused):
    tnd.cp(smooth((9, 8, 7)), 2).save("cp.zarr")
    assert "kind cp; fit that rank instead" in refused("truncate", "cp.zarr", "--rank", 1, "-o", "low.zarr")
    assert tnd.CpModel.load("cp.zarr").rank == 2
    with pytest.raises(tnd.InputError, match="holds a model of the kind cp, not svd"):
        tnd.SvdModel.load("cp.zarr")
