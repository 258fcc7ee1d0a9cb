"""Choosing a rank, truncating, and scoring new samples."""

import numpy as np
import pytest
import tensorly as tl
import xarray as xr

import tnd
from tests.support.oracles import model_error, planted, smooth
from tests.support.stores import FITS, assert_same_parts, budget, counted
from tnd.evaluation.diagnostics import core_consistency, factor_match
from tnd.evaluation.holdout import ScatteredCells
from tnd.kernels.boxes import whole

each_model = pytest.mark.parametrize("method", ["svd", "hooi", "tt", "cp"])


def test_three_amino_acids(public_data, cli):
    printed = cli("select-rank", public_data / "amino_acids.npy", "--ranks", "1-6")
    assert printed["suggested"] == 3
    assert printed["error"][2] == pytest.approx(0.02505, rel=0.01)
    assert printed["core_consistency"][2] > 99


@pytest.mark.parametrize(
    ("shape", "weights", "noise", "options"),
    [
        ((30, 25, 20), [1] * 4, 1.0, {}),
        ((60, 50, 40), [1, 0.5, 0.2, 0.1], 0.3, {}),
        ((15, 12, 10, 8), [1] * 5, 0.3, {}),
        ((30, 25, 20), [1] * 3, 0.1, {"validation": None}),
        ((50, 25, 20), [1] * 3, 0.3, {"split_by": "dim_0"}),
        ((30, 25, 20), [1] * 3, 0.1, {"center": "dim_0", "dim_weights": {"dim_2": np.arange(1, 21)}}),
    ],
)
def test_the_planted_rank_is_suggested(shape, weights, noise, options):
    x = planted(shape, weights, noise)
    found, rank = tnd.select_rank(x, ranks=range(1, 8), **options), len(weights)
    assert found.suggested == rank
    errors = [model.info.relative_error for model in found.models[rank]]
    assert len(errors) == 5
    assert [errors[0], found.table.loc[rank, "error"]] == pytest.approx([min(errors)] * 2, rel=1e-4)


def test_diagnostics_tell_the_right_rank_from_a_higher_one():
    rng = np.random.default_rng(0)
    x = tl.cp_to_tensor((None, [rng.random((size, 3)) for size in (30, 25, 20)]))
    # Some of the error is itself structured: components of pure noise need no interactions.
    x += 0.02 * tl.tucker_to_tensor((rng.normal(size=(3, 3, 3)), [rng.random((n, 3)) for n in x.shape]))
    table = tnd.select_rank(x + rng.normal(0, 0.01, x.shape), ranks=[3, 7]).table
    assert table.core_consistency[3] > 95 > 70 > table.core_consistency[7]
    assert table.agreement[3] > 0.99 > table.agreement[7]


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


def test_ranks_and_starts_share_their_passes(tmp_path):
    x = planted((200, 160, 150), 4, 0.2, np.float32)
    tensor, reads = counted(tmp_path, x, (25, 80, 75))
    with budget(0.9 * x.nbytes):
        assert tnd.select_rank(tensor, ranks=range(1, 8)).suggested == 4
    assert 1 < max(reads.values()) <= 10


def test_diagnostics_against_their_definitions():
    rng = np.random.default_rng(0)
    factors = [f / np.linalg.norm(f, axis=0) for f in rng.standard_normal((3, 6, 2))]
    core = np.zeros((2, 2, 2))
    core[0, 0, 0], core[1, 1, 1], core[0, 1, 0] = 1, 1, 0.5
    assert core_consistency(tl.tucker_to_tensor((core, factors)), np.ones(2), factors) == pytest.approx(87.5)
    swapped = [np.array([1.0, 1.0]), *(-factor[:, ::-1] for factor in factors)]
    assert factor_match([np.array([2.0, 1.0]), *factors], swapped) == pytest.approx(0.75)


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
@pytest.mark.parametrize("gaps", [False, True])
def test_transform_is_the_least_squares_projection(method, gaps, series):
    training, new = series.isel(time=slice(10)), series.isel(time=slice(10, 15)).copy()
    model = FITS[method](training, rank=2, center="time", **({"rows": "time"} if method == "svd" else {}))
    if gaps:
        new[2, 1:, 3:] = np.nan
    scores = model.transform(
        new.transpose("depth", "time", "site").isel(site=slice(None, None, -1)).chunk(depth=3)
    )
    assert scores.indexes["time"].equals(new.indexes["time"])
    design = patterns_of(model).reshape(-1, 42).T
    rows = (new - training.mean("time")).transpose("time", ...).values.reshape(5, 42)
    expected = [np.linalg.lstsq(design[~np.isnan(row)], row[~np.isnan(row)])[0] for row in rows]
    np.testing.assert_allclose(scores.transpose("time", ...).values.reshape(5, -1), expected, atol=1e-10)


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
  fit:    {do: tucker, input: data, rank: 3, center: dim_0}
  low:    {do: truncate, model: fit, rank: 2}
  filled: {do: impute, model: low, input: data}
  scores: {do: transform, model: low, input: data}
""")
    results = tnd.run(tmp_path / "p.yaml")
    assert results["ranks"]["suggested"] == 2
    assert results["scores"].shape == (30, 2)
    filled = tnd.open_tensor(tmp_path / "runs/p/filled.zarr")
    assert filled.notnull().all()
    xr.testing.assert_equal(filled.where(results["data"].notnull()), results["data"])


def test_a_land_mask_does_not_mislead_the_choice_of_rank():
    x = planted((40, 16, 16), 3, 0.05)
    x[:, 2:11, 3:12] = np.nan
    found = tnd.select_rank(x, ranks=range(1, 6), starts=2)
    assert found.suggested == 3
    assert found.table.error[3] == pytest.approx(tnd.cp(x, 3).info.relative_error, rel=0.05)


@pytest.mark.parametrize("method", ["hooi", "tt"])
@pytest.mark.parametrize("scale", [1e18, 1e-25])
def test_transform_with_gaps_at_extreme_scales(method, scale):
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


@pytest.mark.parametrize("gaps", ["block", "none"])
def test_each_start_reports_its_own_error_and_a_block_of_gaps_does_not_mislead(gaps):
    x = planted((30, 26, 22) if gaps == "block" else (110, 100, 90), [1, 0.9, 0.5, 0.2], 0.05)
    if gaps == "block":
        x[6:24, 5:20, 4:17] = np.nan
    training = np.where(ScatteredCells(x.shape, 0.1, 0)[whole(x.shape)], x, np.nan)
    found = tnd.select_rank(x, ranks=range(1, 7), starts=3)
    assert found.suggested == 4
    assert found.table.error[4] == pytest.approx(
        0.05 if gaps == "none" else tnd.cp(x, 4).info.relative_error, rel=0.02
    )
    for model in (*found.models[2], *found.models[4]):
        assert model.info.relative_error == pytest.approx(model.relative_error(training), rel=0.005)


def test_a_weak_component_is_found_among_many_gaps():
    x = planted((80, 70, 60), [1, 0.3, 0.09], 0.02, seed=3)
    x[np.random.default_rng(0).random(x.shape) < 0.5] = np.nan
    table = tnd.select_rank(x, ranks=[2, 3, 8], starts=2).table
    assert table.held_out_error[2] > 0.05 > 0.021 > max(table.held_out_error[[3, 8]])


@pytest.mark.parametrize("method", ["hooi", "tt", "cp"])
def test_transform_of_the_training_data_is_its_least_squares_projection(method, series):
    model = FITS[method](series, rank=2, center="time")
    rows = (series - series.mean("time")).transpose("time", ...).values.reshape(15, 42)
    expected = np.linalg.lstsq(patterns_of(model).reshape(-1, 42).T, rows.T)[0].T
    scores = model.transform(series).transpose("time", ...).values.reshape(15, -1)
    np.testing.assert_allclose(scores, expected, atol=1e-10)


@pytest.mark.parametrize("method", ["hooi", "cp", "als"])
@pytest.mark.parametrize("gaps", [0, 30])
def test_given_factors_are_left_unchanged(method, gaps):
    x, rng = planted((12, 10, 8), 2, 0.1), np.random.default_rng(0)
    x[0].flat[:gaps] = np.nan
    start = [rng.standard_normal((size, 2)) for size in x.shape]
    copies = [factor.copy() for factor in start]
    FITS[method](x, rank=2, init=start)
    assert all(map(np.array_equal, start, copies))


def test_held_out_cells_fall_evenly_on_a_dim_whose_stride_is_near_the_masks_period():
    shape = (40, 512, 512)
    held = ~ScatteredCells(shape, 0.1, 0)[whole(shape)]
    for modes in ((0, 2), (0, 1), (0,)):
        counts = held.sum(modes)
        assert counts.var() < 1.3 * 0.09 * held.size / counts.size
    box = (slice(7, 9), slice(500, 512), slice(300, 512))
    np.testing.assert_array_equal(~ScatteredCells(shape, 0.1, 0)[box], held[box])
