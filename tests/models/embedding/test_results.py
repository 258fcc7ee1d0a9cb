"""What a fitted embedding answers, in Python, by commands and in pipelines."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import skimage.data
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

import tnd
from tests.plots.test_report import page
from tests.support.embedding import QUICK, field, incomplete, long_form, rms
from tests.support.processes import ROOT, write_yaml
from tnd.kernels import arrangement, profiles
from tnd.labels.lookup import locate

SAMPLE = ROOT / "storage/samples/v1/embedding.zarr"


def test_results_are_labelled_and_an_unobserved_index_is_reported(embedding):
    vectors, whole = embedding.embeddings["site"], embedding.reconstruct()
    assert (vectors.dims, vectors.shape) == (("site", "component"), (24, 4))
    assert vectors.site[vectors.isnull().any("component")].values.tolist() == ["s3"]
    assert (whole.name, whole.attrs, whole.chunks is not None) == ("level", {"units": "m"}, True)
    assert whole.isnull().sum() == whole.sel(site="s3").isnull().sum() == 30
    assert embedding.summary()["unobserved_indices"] == {"site": 1}
    assert (embedding.ordering("site")[-1], embedding.clusters("site", 3).sel(site="s3")) == (3, -1)
    assert embedding.compression_ratio == pytest.approx(720 / (54 * 4 + 9 * 24 + 25 * 24 + 25 + 2))


def test_predictions_are_the_reconstructions_cells(embedding):
    expected = embedding.reconstruct().sel(day="2020-01-05", site=["s7", "s3", "s0"])
    rows = [["2020-01-05", site] for site in expected.site.values]
    frame = pd.DataFrame(rows, columns=["day", "site"])
    for cells in (
        rows,
        frame,
        frame.astype("category"),
        {"site": frame.site, "day": expected.day.values[()]},
    ):
        np.testing.assert_allclose(embedding.predict(cells), expected, rtol=1e-6)
    assert embedding.predict(frame).site.values.tolist() == ["s7", "s3", "s0"]
    assert embedding.predict(frame[:0]).shape == (0,)


DAYS = pd.date_range("2020-01-12", periods=3)


@pytest.mark.parametrize(
    ("labels", "wanted", "positions"),
    [
        (DAYS, ["13.01.2020", "12.01.2020", "13.01.2020"], [1, 0, 1]),
        (DAYS, [" 14 Jan 2020"], [2]),
        (DAYS, [pd.Timestamp("2020-01-13 09:00", tz="Asia/Tokyo")], [1]),
        (DAYS, xr.DataArray(DAYS)[2], [2]),
        (DAYS.tz_localize("Asia/Tokyo"), ["2020-01-13", "2020-01-13T15:00Z"], [1, 2]),
        (np.float32([0.1, 1.5]), ["1,5", "0,1"], [1, 0]),
        ([1, 2**60 + 1, 2**60], [str(2**60 + 1)], [1]),
        (["a", " b", "é", "12"], ["a ", "b", " b", "e\u0301", 12], [0, 1, 1, 2, 3]),
        ([False, True], ["True"], [1]),
        (pd.MultiIndex.from_product([[1, 2], ["a", "b"]]), (2, "a"), [2]),
    ],
)
def test_labels_are_found_as_people_spell_them(labels, wanted, positions):
    index = labels if isinstance(labels, pd.Index) else pd.Index(labels)
    assert locate(index, wanted, "dim").tolist() == positions


def test_a_point_among_whole_labels_is_not_guessed_at():
    with pytest.raises(tnd.InputError, match="decimals or thousands"):
        locate(pd.Index([1, 1000]), ["1.000"], "dim")


def test_predict_reads_a_table_as_the_fit_did(cli):
    frame = long_form(field()[:5]).assign(site=np.tile(np.arange(24) / 2, 5))
    frame.to_csv("x.csv", index=False, sep=";", decimal=",", date_format="%d/%m/%Y")
    fit = [
        "--variable",
        "level",
        "--date-format",
        "%d/%m/%Y",
        "--rank",
        4,
        "--hidden",
        "24,24",
        "--epochs",
        2,
    ]
    cli("embed", "x.csv", "-o", "m.zarr", *fit)
    cli("predict", "m.zarr", "x.csv", "-o", "p.parquet")
    expected = tnd.load_model("m.zarr").reconstruct().values.ravel()
    np.testing.assert_allclose(pd.read_parquet("p.parquet").predicted, expected, rtol=1e-6)


def test_the_plot_shows_the_first_observed_channel():
    x = xr.concat([field() * np.nan, field()], pd.Index(["a", "b"], name="band"))
    figure = tnd.fit_embedding(x, channel="band", **QUICK | {"epochs": 1}).plot(x)
    pyplot.close(figure)
    assert figure.axes[0].get_title() == "Data in the given order\nband = b"
    assert figure.axes[0].images[0].get_array().count() == 720


def test_the_hidden_order_and_neighbours_come_back(embedding):
    for dim, observed in {"day": 30, "site": 23}.items():
        truth = field()[f"true_{dim}"].values
        assert abs(spearmanr(truth[embedding.ordering(dim)[:observed]], range(observed))[0]) > 0.98
    slices, near = embedding.reconstruct().dropna("site"), embedding.neighbours("day", 3)
    distances = cdist(slices, slices, "cityblock") / 23 / float(embedding.scale)
    np.testing.assert_array_equal(near.position, np.argsort(distances)[:, 1:4])
    np.testing.assert_allclose(near.distance, np.sort(distances)[:, 1:4], atol=1e-3)
    one = embedding.neighbours("site", 2, of="s9")
    assert (abs(field().true_site.sel(site=one.label.values) - field().true_site[9]) <= 3).all()


def test_a_long_dim_is_ordered_by_way_of_groups(embedding, monkeypatch):
    embedding.save("m.zarr")
    monkeypatch.setattr(profiles, "MOST_PAIRED", 28)
    order = field().true_day.values[tnd.load_model("m.zarr").ordering("day")]
    assert abs(spearmanr(order, range(30))[0]) > 0.95
    turn = np.random.default_rng(0).uniform(3, 15, 20_000)
    spiral = np.stack([turn * np.cos(turn), turn * np.sin(turn)], axis=1)
    assert abs(spearmanr(turn[arrangement.ordering(spiral)], range(20_000))[0]) > 0.999


def test_the_neighbours_in_a_long_dim_are_the_exact_ones():
    rng = np.random.default_rng(0)
    points, asked = rng.standard_normal((5000, 8), np.float32), rng.integers(5000, size=300)
    distances, found = arrangement.nearest(points, asked, 3, threads=2)
    expected = cdist(points[asked], points)
    np.testing.assert_array_equal(found, np.argsort(expected)[:, 1:4])
    np.testing.assert_allclose(distances, np.sort(expected)[:, 1:4], rtol=1e-5)


def test_too_many_pairs_are_refused_where_no_tree_helps(embedding, monkeypatch):
    monkeypatch.setattr("tnd.models.embedding.model._MOST_PAIRS", 100)
    assert embedding.neighbours("day", 2).sizes["day"] == 30
    monkeypatch.setattr(arrangement, "MOST_FOR_A_TREE", 3)
    with pytest.raises(tnd.InputError, match="up to 3 labels at a time"):
        embedding.neighbours("day", 2)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=12))
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning", "ignore::hypothesis.errors.HypothesisWarning")
def test_few_and_equal_points_are_arranged_too(rows):
    points = np.array(rows, np.float32)
    assert sorted(arrangement.ordering(points)) == list(range(len(points)))
    assert np.isfinite(arrangement.plane(points, "diffusion")).sum() == 2 * len(points)
    if len(points) > 1:
        assert (arrangement.nearest(points, np.arange(len(points)), 1)[1].ravel() != range(len(points))).all()


def test_errors_on_a_tensor_and_on_its_table_are_the_dense_ones(embedding):
    residual = (incomplete() - embedding.reconstruct()).compute()
    long_form(incomplete()).dropna().to_csv("x.csv", index=False)
    for data in (
        incomplete().T,
        long_form(incomplete()),
        tnd.open_tensor("x.csv", "level", dim_names=["site", "day"]),
    ):
        found = tnd.evaluate(embedding, data, along="site")
        np.testing.assert_allclose(found.rms_error_along, np.sqrt((residual**2).mean("day")), rtol=1e-3)
        assert found.largest_error == pytest.approx(float(abs(residual).max()), rel=1e-3)
        assert found.relative_error == pytest.approx(
            rms(residual) / rms(incomplete() - incomplete().mean()), rel=1e-3
        )


@pytest.mark.parametrize("layout", ["diffusion", "tsne"])
def test_the_plot_shows_the_data_before_and_after_reordering(embedding, layout):
    figure = embedding.plot(incomplete(), layout)
    shown = {axes.get_title(): axes for axes in figure.axes}
    pyplot.close(figure)
    orders = {dim: embedding.ordering(dim) for dim in embedding.dims}
    for title, expected in {
        "Data in the given order": incomplete(),
        "Data reordered": incomplete().isel(orders),
    }.items():
        picture = shown[title].images[0].get_array()
        np.testing.assert_array_equal(picture.mask, expected.isnull())
        assert np.corrcoef(picture.compressed(), expected.values[~picture.mask])[0, 1] > 0.999
    assert len(shown["Vectors of site (23 of 24)"].collections[0].get_offsets()) == 23


def test_the_commands(cli):
    incomplete().to_netcdf("x.nc")
    long_form(field()).assign(id="a")[:30].to_csv("cells.csv", index=False)
    assert cli("embed", "x.nc", "--dry-run")["dims"] == {"day": 30, "site": 24}
    fitted = cli("embed", "x.nc", "-o", "m.zarr", "--rank", 4, "--hidden", "24,24", "--epochs", 20)
    model = tnd.load_model("m.zarr")
    assert cli("info", "m.zarr")["validation_rms_error"] == fitted["validation_rms_error"]
    assert cli("evaluate", "m.zarr", "x.nc")["rms_error"] == pytest.approx(
        rms(model.residual(incomplete())), 1e-3
    )
    cli("reconstruct", "m.zarr", "-o", "whole.zarr")
    np.testing.assert_array_equal(tnd.open_tensor("whole.zarr"), model.reconstruct())
    cli("impute", "m.zarr", "x.nc", "-o", "filled.zarr")
    np.testing.assert_allclose(tnd.open_tensor("filled.zarr"), incomplete().fillna(model.reconstruct()), 1e-6)
    assert cli("predict", "m.zarr", "cells.csv", "-o", "p.csv", "--keep", "id")["unobserved_rows"] == 2
    written = pd.read_csv("p.csv")
    assert list(written) == ["day", "site", "id", "predicted"]
    np.testing.assert_allclose(written.predicted, model.reconstruct().values.ravel()[:30], 1e-6)
    assert "embedding_site.csv" in cli("export", "m.zarr", "-o", "vectors")["files"]
    cli("report", "m.zarr", "-o", "m.html")
    assert {"Model reordered", "Vectors of day"} <= set(page("m.html").pictures[0])


def test_a_pipeline_sweeps_a_table(tmp_path):
    long_form(incomplete()).to_parquet("x.parquet")
    fit = {"do": "embed", "input": "x.parquet", "variable": "level", "rank": 4, "hidden": [24, 24]}
    steps = {
        "fit": fit | {"sweep": {"epochs": [2, 100]}},
        "score": {"do": "evaluate", "model": "fit", "input": "x.parquet", "variable": "level"},
        "cells": {"do": "predict", "model": "fit", "input": "x.parquet"},
    }
    errors = tnd.run(write_yaml(tmp_path / "p.yaml", steps=steps))["score"].set_index("epochs")["rms_error"]
    assert errors[100] < errors[2] / 2


def test_the_example_pipeline_draws_its_picture(tmp_path):
    Image.fromarray(skimage.data.astronaut()[::16, ::16]).save("small.png")
    settings = {"image": str(tmp_path / "small.png"), "epochs": 5, "output": str(tmp_path / "out")}
    tnd.run(ROOT / "pipelines/unshuffle.py", set=settings, cluster="threads")
    assert Image.open("out/unshuffle.jpg").width == 1200
    assert tnd.load_model("out/model.zarr").shape == (32, 32, 3)


def test_the_manuals_code_runs():
    names = {}
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/embeddings.md").read_text(), re.S)), names
    )
    pyplot.close("all")
    assert abs(spearmanr(names["depth"][names["order"]], range(len(names["order"])))[0]) > 0.98


def test_the_frozen_sample_gives_its_values_without_jax():
    code = f"import sys, tnd; m = tnd.load_model({str(SAMPLE)!r}); m.reconstruct().to_netcdf('x.nc'); "
    subprocess.run(
        [sys.executable, "-c", code + "assert not {'jax', 'sklearn'} & set(sys.modules)"], check=True
    )
    found, stored = xr.load_dataarray("x.nc"), xr.open_zarr(SAMPLE).compute()
    # By the formula of storage/embedding.md, from what plain xarray reads.
    z = xr.concat(xr.broadcast(stored.embedding_day, stored.embedding_site), "component")
    z = xr.dot(z.rename(component="units_0"), stored.weights_1, dim="units_0") + stored.biases_1
    z = xr.dot(z / (1 + np.exp(-z)), stored.weights_2, dim="units_1") + stored.biases_2
    np.testing.assert_allclose(found, (z * stored["scale"] + stored["mean"]).transpose(*found.dims), 1e-5)
    np.testing.assert_allclose(found[0, :, 1], [9.95322, 18.19206, np.nan, 11.36811], 1e-5)
