"""Inputs on which other libraries go wrong. Each runs small, and large enough for the few-pass routes."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import tnd
from tests.support.oracles import model_error, planted
from tests.support.stores import FITS, budget

EPS = np.finfo(float).eps
each_fit = pytest.mark.parametrize("method", FITS)


def graded_matrix(rows, columns):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.standard_normal((size, 60))).Q for size in (rows, columns))
    return u * 2.0 ** -np.arange(60) @ v.T


@each_fit
@pytest.mark.parametrize(("shape", "rank"), [((30, 20), 3), ((9, 8, 7), 2), ((90, 80, 70), 2)])
def test_complex_data_of_exact_rank(method, shape, rank):
    x = planted(shape, rank, dtype=complex)
    model = FITS[method](da.from_array(x, chunks=10 if x.size < 1000 else 40), rank=rank)
    assert model_error(x, model) < (1e-6 if method in ("cp", "als") else 1e-12)


@pytest.mark.parametrize("shape", [(100, 60), (1000, 600)])
@pytest.mark.parametrize("rank", [10, 30])
def test_singular_values_over_nine_decades(shape, rank):
    values = tnd.svd(graded_matrix(*shape), rank=rank).s
    np.testing.assert_allclose(values, 2.0 ** -np.arange(rank), rtol=0, atol=1e-12)


@pytest.mark.parametrize("shape", [(100, 60), (1000, 600)])
@pytest.mark.parametrize("scale", [1e18, 1e-18])
def test_extreme_scales_in_single_precision(shape, scale):
    x = graded_matrix(*shape).astype(np.float32)
    plain, scaled = tnd.svd(x, rank=10), tnd.svd(x * np.float32(scale), rank=10)
    assert scaled.u.dtype == scaled.s.dtype == scaled.vh.dtype == np.float32
    np.testing.assert_allclose(scaled.s / scale, plain.s, rtol=1e-4)
    np.testing.assert_allclose(scaled.u, plain.u, atol=1e-4)
    np.testing.assert_allclose(scaled.vh, plain.vh, atol=1e-4)


@each_fit
@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e30), ("f4", 1e-30), ("f8", 1e200), ("f8", 1e-200)])
def test_scale_does_not_change_the_error(method, dtype, scale):
    x = planted((80, 70, 60), 3, 0.1, dtype)
    scaled = x * x.dtype.type(scale)
    model, expected = FITS[method](scaled, rank=3), FITS[method](x, rank=3).info.relative_error
    assert model.info.relative_error == pytest.approx(expected, rel=1e-4)
    assert model.relative_error(scaled) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("method", ["svd", "hooi", "hosvd", "sthosvd", "tt"])
@pytest.mark.parametrize("size", [20, 70])
def test_a_tight_bound_is_met_at_any_scale(method, size):
    x = 1 / (1 + np.indices((size,) * 3).sum(axis=0))
    models = [FITS[method](x * scale, max_error=1e-10) for scale in (1, 1e-6)]
    assert model_error(x, models[0]) <= 1e-10
    assert model_error(x * 1e-6, models[1]) <= 1e-10
    assert models[0].rank == models[1].rank
    assert np.max(models[0].rank) < 20


@each_fit
@pytest.mark.parametrize("shape", [(2, 3, 4), (80, 70, 60)])
def test_all_ones_and_all_zeros(method, shape):
    ones, zeros = (FITS[method](np.full(shape, value), rank=2) for value in (1.0, 0.0))
    assert all(np.isfinite(part.array).all() for model in (ones, zeros) for part in model.parts)
    assert model_error(np.ones(shape), ones) <= (10 if np.prod(shape) < 100 else 1000) * EPS
    assert zeros.info.relative_error == 0
    assert not zeros.reconstruct().values.any()


@pytest.mark.parametrize("method", ["svd", "hooi", "hosvd", "sthosvd", "tt"])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_constant_data_by_error_has_rank_one(method, value):
    assert np.max(FITS[method](np.full((80, 70, 60), value), max_error=0.01).rank) == 1


@each_fit
@pytest.mark.parametrize("shape", [(10, 9, 8), (80, 70, 60)])
def test_integers_do_not_wrap(method, shape):
    x = np.random.default_rng(0).integers(100, 255, shape, np.uint8)
    model = FITS[method](x, rank=2)
    assert model.dtype == np.float32
    assert model.info.relative_error == pytest.approx(model_error(x.astype(float), model), rel=1e-4)
    assert model.info.relative_error == pytest.approx(
        FITS[method](x.astype(float), rank=2).info.relative_error, rel=1e-3
    )


@pytest.mark.parametrize(
    ("given", "computed"), [(bool, "f4"), ("i2", "f4"), ("f2", "f4"), ("i4", "f8"), (">f8", "f8")]
)
def test_result_types(given, computed):
    x = (planted((6, 5, 4), 2) > 0).astype(given)
    model = tnd.tt(x, rank=6)
    assert model.dtype == computed
    np.testing.assert_allclose(model.reconstruct(), x, atol=1e-5)


@each_fit
@pytest.mark.parametrize("shape", [(24, 3, 3, 24), (12, 1, 9), (200, 3, 3, 200), (600, 1, 500)])
def test_modes_smaller_than_the_rank(method, shape):
    x = planted(shape, 4)
    assert model_error(x, FITS[method](x, rank=4, **({"starts": 4} if method == "als" else {}))) < 1e-5


@each_fit
@pytest.mark.parametrize("shape", [(20, 18, 16), (120, 110, 100)])
def test_reported_error_holds_at_a_millionth_in_single_precision(method, shape):
    x = planted(shape, 3, 1e-6, np.float32)
    with budget(max(0.9 * x.nbytes, 2**20)):
        model = FITS[method](da.from_array(x, chunks=20), rank=3)
    assert model.info.relative_error == pytest.approx(model_error(x, model), rel=0.01)
    assert model.info.relative_error < 2e-6


@each_fit
@pytest.mark.parametrize(("value", "words"), [(np.inf, "infinite")])
def test_a_bad_cell_is_named_by_its_coordinates(method, value, words):
    days = np.arange("2020-01-01", "2020-01-07", dtype="M8[D]")
    x = xr.DataArray(np.ones((6, 3, 4)), {"time": days, "site": list("abc")}, ("time", "site", "depth"))
    x[4, 1, 2] = value
    with pytest.raises(tnd.InputError, match=f"{words}.* time=2020-01-05.*, site=b, depth=2"):
        FITS[method](x.chunk(time=2), rank=1)


def test_a_bad_cell_on_a_worker_is_named_too(client):
    x = np.ones((300, 200, 100), np.float32)
    x[250, 3, 7] = -np.inf
    with pytest.raises(tnd.InputError, match="infinite value at dim_0=250, dim_1=3, dim_2=7"):
        tnd.cp(da.from_array(x, chunks=100), rank=1)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("hooi", {"rank": (2, 2, 4)}, "rank 4 .* dim 'dim_2', which is 3"),
        ("hooi", {"rank": (2, 2)}, "2 values.* 3 dims"),
        ("hooi", {"rank": {"dim_3": 2}}, "unknown dim 'dim_3'"),
        ("hooi", {"rank": 2, "mode_order": [0, 1]}, "mode_order must list"),
        ("hooi", {"rank": 2, "max_error": 0.1}, "either rank or max_error"),
        ("hooi", {}, "either rank or max_error"),
        ("hooi", {"max_error": 1e-17}, "finer than float64"),
        ("hosvd", {"rank": 2, "init": "random"}, "leave out init"),
        ("tt", {"rank": (7, 2)}, "rank 7 between 'dim_0'.* more than the 6"),
        ("svd", {"rank": 7}, "6 × 15 matrix"),
        ("svd", {"rank": 2, "rows": [0, 1, 2]}, "leave at least one"),
        ("svd", {"rank": 2, "rows": [0, "dim_0"]}, "names a dim twice"),
        ("cp", {"rank": 0}, "rank cannot be 0"),
        ("cp", {"rank": 2.5}, "rank cannot be 2.5"),
        ("cp", {"rank": True}, "rank cannot be True"),
        ("cp", {}, "rank is required"),
        ("cp", {"rank": 2, "start": 3}, "did you mean 'starts'"),
        ("cp", {"rank": 2, "init": [np.ones((6, 2))] * 3}, r"'dim_1' must be .* \(5, 2\)"),
    ],
)
def test_bad_options_name_the_cause(method, options, message):
    with pytest.raises(tnd.InputError, match=message):
        FITS[method](np.ones((6, 5, 3)), **options)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones(5), "two or more dims"),
        (np.ones((3, 0)), "'dim_1' has size 0"),
        (np.full((2, 2), "a"), "not numbers"),
        (xr.Dataset({"a": (("x", "y"), np.ones((2, 2)))}), "choose one variable"),
    ],
)
def test_bad_tensors_name_the_cause(x, message):
    with pytest.raises(tnd.InputError, match=message):
        tnd.svd(x, rank=1)


def test_an_integer_rank_is_clipped_to_what_each_mode_allows():
    x = planted((6, 5, 3), 4)
    assert tnd.tucker(x, np.int64(4)).rank == (4, 4, 3)
    assert tnd.tt(x, 10).rank == (6, 3)
    assert tnd.tucker(x, (5, 2, 2)).core.shape == (5, 2, 2)


@pytest.mark.parametrize("magnitude", [1e200, 1e-200])
def test_the_rms_error_of_scaled_data_of_extreme_magnitude(magnitude):
    x = np.random.default_rng(0).standard_normal((20, 8, 6))
    model = tnd.svd(magnitude * x, rank=3, scale="dim_0")
    expected = np.sqrt(np.mean((model.reconstruct().values / magnitude - x) ** 2))
    assert model.info.details["rms_error"] / magnitude == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(11, 16, 17, 19, 17), (4, 3, 5, 4, 3, 4), (3,) * 9])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_cp_of_zeros_at_high_orders(shape, nonnegative):
    model = tnd.cp(np.zeros(shape, np.float32), rank=4, nonnegative=nonnegative)
    assert model.info.relative_error == 0
    assert not model.reconstruct().values.any()
