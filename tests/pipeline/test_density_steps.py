"""Training resumes from its checkpoints, and drawn seeds are kept."""

import json
import shutil

import dask
import numpy as np
import pandas as pd
import pytest

import tnd
from tests.support.processes import ROOT
from tnd.engine.training.pools import WorkerPool

FIT = {"do": "density", "input": "survey.csv", "exclude": "id", "rank": 2}


@pytest.fixture
def survey(tmp_path):
    return pd.read_csv(shutil.copy(ROOT / "pipelines/survey.csv", tmp_path))


@pytest.mark.parametrize(
    "options",
    [
        {"model": "complex-born", "batch_size": 16, "epochs": 4, "starts": 2},
        {"model": "hmm", "epochs": 60, "tol": 0},
    ],
    ids=["minibatches", "baum-welch"],
)
@pytest.mark.parametrize("overhead", ["inf", 1e-9], ids=["every look", "only on the signal"])
def test_an_interrupted_training_ends_as_an_unbroken_one(pipeline, survey, monkeypatch, options, overhead):
    path, ask, steps, limit = pipeline({"fit": FIT | options}), WorkerPool.ask, [], None

    def counted(pool, method, *arguments):
        if method == "gradient":
            if len(steps) == limit:
                raise KeyboardInterrupt
            steps.append(arguments[1])
        return ask(pool, method, *arguments)

    monkeypatch.setattr(WorkerPool, "ask", counted)
    unbroken = tnd.run(path, set={"output": "unbroken"})["fit"]
    total, steps, limit = len(steps), [], len(steps) * 4 // 5
    with dask.config.set({"tnd.checkpoint-overhead": overhead}), pytest.raises(KeyboardInterrupt):
        tnd.run(path)
    steps, limit = [], None
    resumed = tnd.run(path)["fit"]
    assert 0 < len(steps) < total / 2
    assert resumed.info.history == unbroken.info.history
    np.testing.assert_array_equal(resumed.log_prob(survey), unbroken.log_prob(survey))


def test_a_drawn_seed_is_recorded_and_reused_on_resuming(pipeline, survey, tmp_path, monkeypatch):
    path = pipeline({"fit": FIT | {"epochs": 5}, "rows": {"do": "sample", "model": "fit", "rows": 50}})
    with monkeypatch.context() as patch:
        patch.setattr("tnd.storage.tables.output.gather", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tnd.run(path)
    seed = json.loads((tmp_path / "out/.tnd/steps/rows.json").read_text())["begun"]["seed"]
    results = tnd.run(path)
    assert (results.ran, results.summaries["rows"]["seed"]) == (["rows"], seed)
    expected = results["fit"].sample(50, seed=seed)
    np.testing.assert_array_equal(
        pd.read_parquet(tmp_path / "out/rows.parquet").astype(str), expected.astype(str)
    )
    assert tnd.run(path).ran == []
    assert tnd.run(path, overwrite=True).summaries["rows"]["seed"] != seed


def test_a_sweep_of_density_models_with_held_out_rows_runs_on_workers(pipeline, survey, tmp_path, client):
    survey[:200].to_csv(tmp_path / "held.csv", index=False)
    fit = FIT | {
        "input": "coded",
        "validation": "held.csv",
        "epochs": 20,
        "sweep": {"model": ["hmm", "born"]},
    }
    del fit["exclude"]
    results = tnd.run(
        pipeline({"coded": {"do": "ingest", "input": "survey.csv", "exclude": "id"}, "fit": fit})
    )
    for row in results.summaries["fit"]:
        model = tnd.load_model(tmp_path / "out/fit" / row["result"])
        assert row["validation_nll"] == pytest.approx(model.nll(survey[:200]), rel=1e-4)
