"""Fits recover what was planted, from every kind of input."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import skimage.data
import xarray as xr
from sklearn.metrics import adjusted_rand_score

import tnd
from tests.support.embedding import QUICK, field, incomplete, long_form, rms
from tnd.embedding.parts import data_parts
from tnd.embedding.statistics import cell_statistics
from tnd.labels.observations import observe
from tnd.options.embedding import EmbeddingOptions
from tnd.storage.cells.sorted_cells import SortedCells

BRIEF = QUICK | {"epochs": 20}


def test_hidden_cells_come_back(embedding):
    hidden = (embedding.reconstruct() - field()).where(incomplete().isnull())
    assert rms(hidden) < 0.1 * field().std()
    assert 0.3 < embedding.info.details["validation_rms_error"] / rms(hidden) < 3
    assert embedding.info.details["cells"] + embedding.info.details["held_out_cells"] == incomplete().count()


def test_planted_blocks_come_back_on_every_mode():
    rng, counts = np.random.default_rng(0), (4, 3, 3)
    groups = [
        rng.permutation(np.arange(size) % count) for count, size in zip(counts, (32, 24, 18), strict=True)
    ]
    x = rng.normal(size=counts)[np.ix_(*groups)] + rng.normal(size=(32, 24, 18))
    model = tnd.fit_embedding(np.where(rng.random(x.shape) < 0.5, x, np.nan))
    assert model.info.stop_reason == "converged"
    for mode, count in enumerate(counts):
        assert adjusted_rand_score(groups[mode], model.clusters(mode, count)) >= 0.95


def test_few_and_very_noisy_cells_are_not_overfitted():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 1)) + rng.normal(size=100)
    seen = rng.random(x.shape) < 0.1
    given = np.where(seen, x + 2 * rng.normal(size=x.shape), np.nan)
    model = tnd.fit_embedding(given, **QUICK)
    assert rms((model.reconstruct().values - x)[~seen]) < 0.75 * x.std()


def test_repeated_skewed_measurements_give_their_mean_and_not_their_median():
    ones = np.array([[1, 2, 3], [8, 9, 0]])
    rows = [(i, j, float(draw < ones[i, j])) for i, j, draw in np.ndindex(2, 3, 10)] * 20
    model = tnd.fit_embedding(pd.DataFrame(rows, columns=[*"ijv"]), variable="v", validation=None, **QUICK)
    np.testing.assert_allclose(model.reconstruct(), ones / 10, atol=0.04)


def test_a_product_without_hidden_layers_is_cp():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 2)) @ rng.normal(size=(2, 24))
    options = {"combine": "product", "hidden": None, "noise": 0, "weight_decay": 0, "epochs": 400}
    model = tnd.fit_embedding(np.where(rng.random(x.shape) < 0.7, x, np.nan), rank=2, **options)
    assert rms(model.reconstruct().values - x) < 0.02 * x.std()


def test_a_noisy_image_gets_closer_to_the_clean_one():
    clean = skimage.data.astronaut()[100:164, 180:244] / 255
    noisy = clean + np.random.default_rng(0).normal(scale=0.15, size=clean.shape)
    model = tnd.fit_embedding(noisy, channel=-1, epochs=300, hidden=(32, 32))
    assert rms(model.reconstruct().values - clean) < 0.6 * rms(noisy - clean)


@pytest.mark.parametrize("combine", ["sum", "product", "outer"])
def test_each_way_to_combine_learns_and_is_saved(combine):
    model = tnd.fit_embedding(incomplete(), combine=combine, **QUICK)
    assert rms(model.reconstruct() - field()) < 0.25 * field().std()
    model.save("m.zarr")
    xr.testing.assert_identical(tnd.load_model("m.zarr").reconstruct(), model.reconstruct())


def test_one_mode_without_hidden_layers_learns_each_value():
    x = np.array([3.0, -1.0, 4.0, np.nan])
    model = tnd.fit_embedding(x, hidden=None, noise=0, weight_decay=0, epochs=800)
    np.testing.assert_allclose(model.reconstruct(), x, atol=0.02)
    assert model.info.details["held_out_cells"] == 0  # each is its index's only cell


@pytest.mark.parametrize(("shift", "factor"), [(0, 1e-310), (0, 1e200), (1e9, 1)])
def test_the_scale_of_the_values_makes_no_difference(shift, factor):
    plain, scaled = (tnd.fit_embedding(x, **BRIEF) for x in (incomplete(), incomplete() * factor + shift))
    xr.testing.assert_allclose((scaled.reconstruct() - shift) / factor, plain.reconstruct(), atol=2e-3)
    assert scaled.info.details["rms_error"] / factor == pytest.approx(
        plain.info.details["rms_error"], rel=0.01
    )


@pytest.mark.parametrize("value", [0, 7e-60, 3])
def test_a_constant_comes_back(value):
    model = tnd.fit_embedding(incomplete() * 0 + value, **BRIEF)
    np.testing.assert_allclose(model.reconstruct().dropna("site"), value, rtol=1e-9, atol=1e-300)


def test_a_table_in_any_form_gives_the_tensors_model(monkeypatch):
    expected, frame = tnd.fit_embedding(incomplete(), **BRIEF), long_form(incomplete())
    shuffled = frame.sample(frac=1, random_state=0)
    shuffled.to_parquet("x.parquet")
    shuffled.to_csv("x.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    monkeypatch.setattr(SortedCells, "read", lambda *_: pytest.fail("the table was made dense"))
    models = [
        tnd.fit_embedding(table, variable="level", **BRIEF)
        for table in (frame, "x.parquet", "x.csv", dd.from_pandas(frame, npartitions=11))
    ]
    for model in [*models, tnd.fit_embedding(tnd.open_tensor("x.csv", "level"), **BRIEF)]:
        assert model.unobserved["site"].tolist() == ["s3"]
        np.testing.assert_allclose(model.predict(frame), expected.predict(frame), atol=1e-3)


def test_a_frames_named_index_holds_labels():
    expected, frame = tnd.fit_embedding(incomplete(), **BRIEF), long_form(incomplete())
    for table in (frame.set_index(["day", "site"]), dd.from_pandas(frame.set_index("day"), npartitions=2)):
        model = tnd.fit_embedding(table, variable="level", **BRIEF)
        np.testing.assert_allclose(model.predict(frame.set_index("site")), expected.predict(frame), atol=1e-3)


def test_a_long_tables_dims_are_told_from_its_other_columns_across_parts():
    rng, options = np.random.default_rng(0), EmbeddingOptions(variable="v")
    cells = np.argwhere(rng.random((8, 200, 150)) < 0.25)
    table = pd.DataFrame(cells, columns=list("ijk")).assign(v=1.0, batch=rng.integers(3, size=len(cells)))
    table = dd.from_pandas(pd.concat([table, table[:500].assign(batch=3)], ignore_index=True), npartitions=9)
    assert cell_statistics(observe(table[[*"ijk", "v"]], options, None)).cells == len(cells) + 500
    with pytest.raises(tnd.InputError, match="without 'batch'; name those"):
        cell_statistics(observe(table, options, None))
    assert observe(pd.DataFrame({"i": range(30), "v": 1.0}), options, None).labels.shape == (30,)


def test_a_large_lazy_tensor_is_read_in_parts(monkeypatch):
    expected = tnd.fit_embedding(incomplete(), **BRIEF)
    monkeypatch.setattr("tnd.storage.cells.observed._GATHERED_VALUES", 0)
    monkeypatch.setattr("tnd.storage.cells.observed._PART_VALUES", 100)
    model = tnd.fit_embedding(incomplete().chunk(day=(7, 23), site=(10, 3, 11)), **BRIEF)
    xr.testing.assert_allclose(model.reconstruct(), expected.reconstruct(), atol=1e-3)


def test_channels_may_be_a_dim_or_columns_and_each_may_have_missing_cells():
    x = xr.concat([field(), 1000 * np.cos(field()), field() * np.nan], pd.Index(["a", "b", "c"], name="band"))
    seen = x.where(np.random.default_rng(2).random(x.shape) < 0.7)
    wide = seen.reset_coords(drop=True).to_dataset("band").to_dataframe().reset_index()
    models = [
        tnd.fit_embedding(seen, channel="band", **QUICK),
        tnd.fit_embedding(long_form(seen), variable="level", channel="band", **QUICK),
        tnd.fit_embedding(wide, channel=["a", "b", "c"], **QUICK),
    ]
    for model, table in zip(models, (long_form(seen), long_form(seen), wide), strict=True):
        found = model.reconstruct().transpose(model.channel, ...).values
        assert set(model.embeddings) == {"day", "site"}
        assert max(rms(found[band] - x[band].values) / x[band].std() for band in (0, 1)) < 0.3
        assert np.isnan(found[2]).all()
        assert tnd.evaluate(model, table)["rms_error"] == pytest.approx(rms(found - seen.values), rel=1e-3)


def test_held_out_data_is_validated_on_and_never_fitted():
    held = long_form(field().where(incomplete().isnull())).dropna()[::3]
    held = held[held.site != "s0"]
    model = tnd.fit_embedding(incomplete(), validation=held, **BRIEF)
    assert model.info.details["validation_rms_error"] == pytest.approx(
        rms(model.predict(held).values - held.level), rel=1e-3
    )
    other = tnd.fit_embedding(incomplete(), validation=held.assign(level=-held.level), **BRIEF)
    assert other.info.details["rms_error"] == model.info.details["rms_error"]


def test_split_by_holds_out_contiguous_runs():
    options = EmbeddingOptions(split_by="dim_1", validation=0.2)
    data = observe(np.ones((40, 250)), options, None)
    (part,) = data_parts(data, None, cell_statistics(data), options)
    held = (part.load(part.part)[1] < 0.2).reshape(40, 25, 10)
    assert (held == held[..., :1]).all()
    assert 0.15 < held.mean() < 0.25


def test_init_goes_on_from_a_saved_model_in_any_units(embedding):
    embedding.save("m.zarr")
    further = tnd.fit_embedding(
        1e6 * incomplete(), init="m.zarr", **QUICK | {"epochs": 2, "learning_rate": 1e-6}
    )
    xr.testing.assert_allclose(further.reconstruct() / 1e6, embedding.reconstruct(), atol=1e-3)


def test_a_tensor_of_10_to_the_15_cells_is_never_dense():
    rng, size = np.random.default_rng(0), 10**5
    table = pd.DataFrame({dim: rng.permutation(size) for dim in "ijk"}).assign(v=rng.random(size))
    model = tnd.fit_embedding(table, dim_names=list("ijk"), variable="v", **QUICK | {"epochs": 1})
    assert model.shape == (size, size, size)
    with pytest.raises(tnd.InputError, match="use predict"):
        model.reconstruct()
    assert tnd.evaluate(model, table)["rms_error"] == pytest.approx(rms(model.predict(table) - table.v), 1e-3)
