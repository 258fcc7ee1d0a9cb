"""Fits in one process: what they learn, and what they refuse."""

import itertools

import dask
import numpy as np
import pandas as pd
import pytest

import tnd
from tests.support.density import MODELS, dense_joint, markov_nll, markov_rows, survey


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("columns", [300, 2000])
def test_long_chains_neither_overflow_nor_underflow(kind, columns):
    rows = markov_rows(64, columns)
    model = tnd.fit_density(rows, model=kind, rank=2, epochs=40, validation=None, column_order="given")
    assert model.info.history[-1] < model.info.history[0]
    # One call scores them all, since a call's cost follows the columns.
    asked = [rows, markov_rows(20, columns, seed=1), np.arange(columns) % 2, model.sample(3, seed=0)]
    trained, fresh, (alternating,), sampled = np.split(model.log_prob(np.vstack(asked)), [64, 84, 85])
    if kind != "hmm":  # whose history includes its pseudo-counts
        assert -trained.mean() == pytest.approx(min(model.info.history), rel=0.01)
    assert -fresh.mean() < columns * np.log(2)
    # An alternating row is far below the smallest double, and its score has no floor.
    assert -np.inf < alternating < -0.75 * columns
    assert np.isfinite(sampled).all()


@pytest.mark.parametrize("kind", ["complex-born", "hmm"])
def test_defaults_find_a_shuffled_markov_chain(kind):
    shuffle = np.random.default_rng(0).permutation(24)
    model = tnd.fit_density(markov_rows(20_000, 24, stay=0.8)[:, shuffle], model=kind, rank=2)
    found = [shuffle[int(name[1:])] for name in model.column_order]
    assert found in (list(range(24)), list(range(24))[::-1])
    assert model.nll(markov_rows(20_000, 24, 1, 0.8)[:, shuffle]) == pytest.approx(
        markov_nll(24, 0.8), abs=0.06
    )
    assert (model.info.details["rows"], model.info.details["held_out_rows"]) == (18_000, 2000)
    assert model.info.details["epochs"] < model.info.details["steps"]
    assert model.info.stop_reason == "converged"


@pytest.mark.parametrize("missing", [0, 0.2])
def test_baum_welch_never_lowers_its_objective(missing):
    history = tnd.fit_density(
        survey(missing=missing), model="hmm", rank=3, validation=None, tol=0, epochs=200
    ).info.history
    assert len(history) > 50
    assert np.diff(history).max() < 2e-6  # single-precision rounding
    assert history[-1] < history[0] - 0.3


@pytest.mark.parametrize("kind", ["born", "hmm"])
@pytest.mark.usefixtures("unoptimized")
def test_missing_cells_are_summed_out_in_training(kind):
    # Dropping incomplete rows would give P(a=1) = 1/6, since b is mostly missing where a is 1.
    rows = pd.DataFrame([(0, 0)] * 400 + [(0, 1)] * 100 + [(1, 0)] * 20 + [(1, 1)] * 80 + [(1, None)] * 400)
    model = tnd.fit_density(rows, model=kind, rank=2, validation=None, starts=2)
    np.testing.assert_allclose(model.marginal([0, 1]), [[0.4, 0.1], [0.1, 0.4]], atol=3e-3)


@pytest.mark.usefixtures("unoptimized")
def test_plain_sgd_takes_the_batches_asked_for():
    options = {"optimizer": "sgd", "batch_size": 20, "learning_rate": 0.1, "epochs": 10, "validation": None}
    model = tnd.fit_density(markov_rows(1000, 6), model="born", rank=2, column_order="given", **options)
    assert (model.info.method, model.info.details["steps"]) == ("sgd", 500)
    assert model.info.loss == pytest.approx(markov_nll(6), abs=0.12)


def test_counts_stand_for_repeated_rows():
    rows = survey(3000)
    counted = rows.value_counts().rename("n").reset_index()
    plain = tnd.fit_density(rows, model="hmm", rank=3, validation=None)
    weighted = tnd.fit_density(counted, model="hmm", rank=3, validation=None, counts="n")
    np.testing.assert_allclose(dense_joint(weighted), dense_joint(plain), atol=1e-6)
    assert weighted.nll(counted) == pytest.approx(plain.nll(rows))
    held = tnd.fit_density(counted, model="hmm", rank=3, counts="n").info.details
    assert held["held_out_rows"] == pytest.approx(300, abs=60)
    assert held["validation_nll"] == pytest.approx(plain.info.loss, abs=0.2)


def test_held_out_rows_never_enter_the_fit():
    rows = pd.DataFrame({"site": np.repeat(np.arange(10), 30), "a": np.repeat(np.arange(10), 30)})
    model = tnd.fit_density(rows, model="hmm", rank=1, split_by="site", validation=0.4)
    assert model.columns == ("a",)
    held = model.marginal("a") < 0.001
    assert 0 < 30 * held.sum() == model.info.details["held_out_rows"]
    assert np.isfinite(model.log_prob(rows)).all()


@pytest.mark.usefixtures("unoptimized")
def test_a_held_out_table_is_scored_exactly(tmp_path):
    held = survey(200, seed=1, missing=0.1)
    held.to_csv(tmp_path / "held.csv", index=False)
    model = tnd.fit_density(survey(), rank=2, validation=tmp_path / "held.csv")
    assert model.info.details["rows"] == 600
    assert model.info.details["validation_nll"] == pytest.approx(model.nll(held), rel=1e-5)


@pytest.mark.parametrize("kind", ["positive", "complex-lps", "hmm"])
@pytest.mark.parametrize("columns", [["spaced"], ["constant", "two", "many", "spaced"]])
@pytest.mark.usefixtures("unoptimized")
def test_odd_columns_sum_to_one(kind, columns):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "constant": "c",
            "two": rng.integers(2, size=600),
            "many": np.arange(600) % 200,
            "spaced": [0, 3, 70] * 200,
        }
    )
    model = tnd.fit_density(rows, columns=columns, model=kind, rank=2, epochs=20)
    assert model.categories["spaced"].tolist() == [0, 3, 70]
    assert dense_joint(model).size == rows[columns].nunique().prod()
    every_row = pd.DataFrame(itertools.product(*model.categories.values()), columns=model.columns)
    assert np.exp(model.log_prob(every_row)).sum() == pytest.approx(1)
    np.testing.assert_allclose(model.marginal("spaced"), 1 / 3, atol=0.05)


def test_min_count_pools_rare_categories_and_saves_none_of_them(tmp_path):
    rows = pd.DataFrame(
        {"job": ["cook"] * 60 + ["nurse"] * 36 + ["spy", "spy", "monarch", "poet"], "b": [0, 1] * 50}
    )
    model = tnd.fit_density(rows, model="hmm", rank=1, min_count=5, validation=None)
    assert model.marginal("job").to_series().to_dict() == pytest.approx(
        {"cook": 0.6, "nurse": 0.36, "(other)": 0.04}, abs=1e-3
    )
    assert model.impute(rows)["job"].tolist() == rows["job"].tolist()
    with pytest.raises(tnd.InputError, match="not one of its 3"):
        model.sample(1, given={"job": "coko"})
    assert "spy" not in repr(model.to_saved())


def test_the_same_seed_gives_the_same_model_and_leaves_the_input(fitted):
    rows = survey()
    np.testing.assert_array_equal(
        dense_joint(tnd.fit_density(rows, model="lps", rank=3, epochs=100)), dense_joint(fitted())
    )
    assert rows.equals(survey())


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"id": np.arange(600)}, {}, "column 'id' .* like an id.*exclude"),
        ({"kg": np.arange(600) % 150 / 7}, {}, "column 'kg' .* like a measurement"),
        ({}, {"max_categories": 2}, "column 'age' has 3 different values"),
        ({"n": -1}, {"counts": "n"}, "count of 0 or more"),
        ({"n": "many"}, {"counts": "n"}, "count of 0 or more"),
        ({"none": None}, {"columns": ["age", "none"]}, "empty in every row"),
        ({"lists": [[1]] * 600}, {}, "cannot be labels"),
        ({}, {"columns": ["agee"]}, "did you mean 'age'"),
        ({}, {"validation": 1.5}, "validation cannot be"),
        ({}, {"validation": None, "split_by": "age"}, "split_by needs"),
        ({}, {"model": "born", "purification": 3}, "purification applies"),
        ({}, {"model": "hmm", "optimizer": "sgd"}, "Baum-Welch"),
        ({}, {"train_on": "workers"}, "no cluster"),
        ({}, {"model": "lps", "rank": 256, "purification": 64}, "lower the rank"),
        ({}, {"optimizer": "sgd", "learning_rate": 1e30, "model": "positive"}, "diverged"),
    ],
)
@pytest.mark.usefixtures("unoptimized")
def test_refusals(change, options, message):
    with dask.config.set({"tnd.memory": "1GiB"}), pytest.raises(tnd.InputError, match=message):
        tnd.fit_density(survey().assign(**change), **options)


@pytest.mark.parametrize(
    ("data", "kind", "rank", "paper"),
    [("votes", "hmm", 4, 9.6), ("tumor", "born", 8, 7.2), ("spect", "lps", 4, 10.6)],
)
def test_the_papers_training_nll(public_data, data, kind, rank, paper):
    path = public_data / "categorical" / f"{data}.csv"
    model = tnd.fit_density(path, model=kind, rank=rank, validation=None, column_order="given", starts=3)
    assert model.nll(path) <= paper + 0.1


def test_nltcs(public_data):
    folder = public_data / "nltcs"
    model = tnd.fit_density(folder / "train.csv", model="hmm", rank=32, validation=folder / "valid.csv")
    assert model.nll(folder / "test.csv") <= 6.01


@pytest.mark.usefixtures("unoptimized")
def test_a_table_trains_after_a_tensor_of_its_shape_was_fitted_in_double_precision():
    rows = np.random.default_rng(0).integers(0, [2, 7], (200, 2))
    tnd.fit_pmf(np.ones((2, 7)), model="born", rank=2)
    model = tnd.fit_density(rows, model="born", rank=2, validation=None, column_order="given", epochs=100)
    assert model.nll(rows) < np.log(14)
