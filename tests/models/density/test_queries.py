"""What a fitted model answers, against enumeration."""

import itertools
import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.stats import chisquare

import tnd
from tests.support.density import MODELS, dense_joint, observed, survey


def every_row(model):
    return pd.DataFrame(itertools.product(*model.categories.values()), columns=model.columns)


def assert_drawn_from(rows, model, joint):
    index = pd.MultiIndex.from_product(list(model.categories.values()))
    counts = rows.value_counts(list(model.columns)).reindex(index, fill_value=0).to_numpy()
    expected = len(rows) * joint.ravel() / joint.sum()
    assert counts[expected == 0].sum() == 0
    common = expected > 5
    assert counts[~common].sum() <= 3 * expected[~common].sum() + 10
    assert chisquare(counts[common], expected[common], sum_check=False).pvalue > 1e-4


@pytest.mark.parametrize("kind", MODELS)
def test_probabilities_marginals_and_conditionals(fitted, kind):
    model = fitted(kind)
    joint = dense_joint(model)
    np.testing.assert_allclose(np.exp(model.log_prob(every_row(model))), joint.ravel(), atol=1e-12)
    marginal = model.marginal(["retired", "age"])
    np.testing.assert_allclose(marginal, joint.sum(axis=(1, 2)).T, atol=1e-12)
    assert marginal.sel(retired="yes", age="60+") == pytest.approx(0.3, abs=0.06)
    given = joint[:, 2, 1]
    conditional = model.marginal("age", given={"cars": 20, "smokes": True})
    np.testing.assert_allclose(conditional, given.sum(axis=1) / given.sum(), atol=1e-12)


@pytest.mark.parametrize("kind", MODELS)
def test_sample_frequencies(fitted, kind):
    model = fitted(kind)
    joint = dense_joint(model)
    assert_drawn_from(model.sample(50_000, seed=1), model, joint)
    only = joint * (np.arange(3) == 1)[:, None, None]
    assert_drawn_from(model.sample(50_000, given={"cars": 10}, seed=2), model, only)
    blank = pd.DataFrame({"age": None, "cars": [10] * 20_000, "smokes": None, "retired": None})
    assert_drawn_from(model.impute(blank, draw=True, seed=3), model, only)


@pytest.mark.parametrize("kind", MODELS)
def test_save_load_and_init(fitted, kind, tmp_path):
    model, rows = fitted(kind), survey(50, seed=5, missing=0.2)
    model.save(tmp_path / "model.zarr")
    loaded = tnd.load_model(tmp_path / "model.zarr")
    np.testing.assert_array_equal(loaded.log_prob(rows), model.log_prob(rows))
    pd.testing.assert_frame_equal(loaded.sample(20, seed=0), model.sample(20, seed=0))
    assert loaded.summary() == model.summary()
    assert "60+" in xr.open_zarr(tmp_path / "model.zarr")["label"].values.tolist()
    again = tnd.fit_density(
        survey(), model=kind, rank=3, init=tmp_path / "model.zarr", epochs=1, learning_rate=1e-6
    )
    np.testing.assert_allclose(dense_joint(again), dense_joint(model), atol=2e-3 if kind == "hmm" else 1e-5)


def test_samples_have_the_users_labels_and_types(fitted):
    model = fitted()
    rows = model.sample(300, seed=0)
    assert rows.dtypes.to_dict() == survey().dtypes.to_dict()
    assert set(rows["cars"]) == {0, 10, 20}
    assert not model.sample(300).equals(model.sample(300))
    pd.testing.assert_frame_equal(model.sample(300, seed=0, lazy=True).compute(), rows)


@pytest.mark.usefixtures("unoptimized")
def test_dates_and_categoricals_survive_a_save(tmp_path):
    frame = pd.DataFrame(
        {
            "day": pd.to_datetime(["2020-01-01", "2020-02-01"] * 15),
            "zoned": pd.to_datetime(["2020-01-01 10:30", "2020-06-01 00:00"] * 15).tz_localize(
                "Europe/Paris"
            ),
            "size": pd.Categorical(["s", "m", "l"] * 10),
            "dose": np.float32([0.1, 2.5] * 15),
        }
    )
    tnd.fit_density(frame, rank=2, epochs=5).save(tmp_path / "model.zarr")
    model = tnd.load_model(tmp_path / "model.zarr")
    pd.testing.assert_frame_equal(model.impute(frame), frame)
    assert model.marginal("size", given={"day": "2020-01-01", "dose": 0.1}).sum() == pytest.approx(1)


def test_missing_cells_are_summed_out_and_filled(fitted):
    model, rows = fitted(), survey(60, seed=3, missing=0.3).set_axis(range(500, 560))
    joint, scores, filled = dense_joint(model), model.score(rows), model.impute(rows)
    codes = np.stack(
        [labels.get_indexer(rows[name].astype(object)) + 1 for name, labels in model.categories.items()]
    )
    np.testing.assert_allclose(np.exp(scores["log_prob"]), [observed(joint, row).sum() for row in codes.T])
    assert scores["n_missing"].to_dict() == rows.isna().sum(axis=1).to_dict()
    assert filled.notna().all(axis=None)
    assert (filled.astype(object).where(rows.notna(), 0) == rows.astype(object).fillna(0)).all(axis=None)
    assert set(filled["retired"][rows["retired"].isna() & (rows["age"] == "60+")]) == {"yes"}


def test_columns_are_matched_by_name(fitted):
    model, rows = fitted(), survey(20)
    np.testing.assert_array_equal(model.log_prob(rows.iloc[:, ::-1].assign(other=1.5)), model.log_prob(rows))
    with pytest.raises(tnd.InputError, match="unknown column 'cars'"):
        model.log_prob(rows.drop(columns="cars"))


def test_a_category_not_seen_in_training(fitted):
    model, rows = fitted(), survey(3)
    rows.loc[1, "age"] = "secret"
    scores = model.score(rows)
    assert (scores["n_unknown"].tolist(), scores["n_missing"].tolist()) == ([0, 1, 0], [0, 0, 0])
    assert np.isinf(scores["log_prob"]).tolist() == [False, True, False]
    for refused in (model.nll, model.impute, lambda rows: model.score(rows, unknown="error")):
        with pytest.raises(tnd.InputError, match=r"column 'age'.* row 1 ") as error:
            refused(rows)
        assert "secret" not in str(error.value)
    assert model.nll(rows, unknown="missing") == pytest.approx(model.nll(rows.replace("secret", None)))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda model: model.sample(5, given={"age": "old"}), "not one of its 3 categories"),
        (lambda model: model.sample(5, given={"ages": "young"}), "did you mean 'age'"),
        (lambda model: model.sample(10**10), "lazy=True"),
        (lambda model: model.sample(0), "rows cannot be 0"),
        (lambda model: model.marginal(["age", "age"]), "each once"),
        (lambda model: model.marginal("age", given={"age": "young"}), "none of those in given"),
        (lambda model: model.score(survey(3), keep="id"), "unknown column 'id'"),
        (lambda model: model.score(survey(3).assign(log_prob=1), keep="log_prob"), "column of the result"),
        (lambda model: model.nll(survey(3)[:0]), "no rows"),
    ],
)
def test_bad_questions(fitted, ask, message):
    with pytest.raises(tnd.InputError, match=message):
        ask(fitted())


@pytest.mark.parametrize("kind", ["csv", "parquet", "zarr", "dask"])
def test_lazy_scores_join_back_to_their_rows(fitted, kind, tmp_path, small_parts, client):
    model, rows = fitted(), survey(900, seed=4, missing=0.1).assign(id=np.arange(900) + 2**55)
    rows.to_csv(tmp_path / "t.csv", index=False)
    rows.to_parquet(tmp_path / "t.parquet", row_group_size=700)
    if kind == "zarr":
        tnd.ingest(tmp_path / "t.csv", tmp_path / "t.zarr", keep="id")
    table = (
        dd.from_pandas(rows, npartitions=3).persist()
        if kind == "dask"
        else tnd.open_table(tmp_path / f"t.{kind}")
    )
    scores = model.score(table, keep=["id"])
    assert scores.npartitions > 2
    pd.testing.assert_frame_equal(scores.compute(), model.score(rows, keep=["id"]), check_index_type=False)
    np.testing.assert_allclose(model.log_prob(table).compute(), model.log_prob(rows))
    assert model.nll(table) == pytest.approx(-model.log_prob(rows).mean())
    assert model.impute(table, keep="id").compute().equals(model.impute(rows, keep="id"))


def test_using_a_saved_model_loads_no_jax(fitted, tmp_path):
    fitted().save(tmp_path / "model.zarr")
    script = (
        "import sys, tnd; m = tnd.load_model(sys.argv[1]); m.score(m.sample(3)); print('jax' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.zarr"], text=True)
        == "False\n"
    )
