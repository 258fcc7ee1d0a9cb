"""Training on a real cluster, forced on small tables."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import tnd
from tests.support.density import dense_joint, markov_rows, survey
from tnd.cluster.resources import current_resources
from tnd.density.cores import Likelihood
from tnd.density.parts import data_parts
from tnd.engine.tables.categories import find_categories
from tnd.engine.training.pools import ClusterPool, WorkerPool
from tnd.engine.training.rows import join
from tnd.engine.training.shards import Batching
from tnd.kernels.chain.batches import Form
from tnd.options.density import DensityOptions

SIZES = (3, 3, 2, 2)
OPTIONS = {"model": "lps", "rank": 2, "batch_size": 256, "epochs": 10}


def parts_of(frame):
    table, options = tnd.open_table(frame), DensityOptions()
    return data_parts(table, None, find_categories(table, options).categories, None, options)


def begun(pool, batching):
    objective = Likelihood(Form(SIZES, 3, squared=True), 1 / np.repeat(SIZES, SIZES), np.arange(4))
    pool.ask("stage")
    pool.ask("begin", objective, batching)
    return objective


@pytest.mark.parametrize("rows", [500, 4000])  # every other row of the same parts, and parts dealt out
def test_the_merged_gradient_equals_the_one_process_gradient(rows, client, small_parts):
    parts, merged = parts_of(survey(rows, missing=0.05)), []
    for pool in (WorkerPool(parts, 0, 1, 2**30), ClusterPool(parts, 0, current_resources())):
        with pool:
            params = begun(pool, Batching(2, 2, "validation", 1)).random_start(np.random.default_rng(0))
            answers = pool.ask("gradient", params, 7)
        merged.append([sum(parts) for parts in zip(*answers, strict=True)])
    assert len(answers) == 2
    for alone, together in zip(*merged, strict=True):
        np.testing.assert_allclose(together, alone, atol=1e-5 * np.abs(alone).max())


@pytest.mark.parametrize("memory", [0, 2**30])  # on disk and in memory
def test_an_epoch_visits_each_training_row_once_in_batches_spread_over_a_sorted_table(memory, small_parts):
    rows = survey(20_000).sort_values("age")
    with WorkerPool(parts_of(rows), 0, 3, memory) as pool:
        begun(pool, Batching(4, 5, "validation", 1))
        epochs = [[join(pool.ask("batch", step)) for step in range(start, start + 20)] for start in (0, 20)]
        held = join(pool.ask("sample", "validation", 1))
    for batches in epochs:
        assert sorted(join([*batches, held]).distinct().weights) == sorted(rows.value_counts())
        fractions = [np.bincount(batch.cells[:, 0], minlength=4)[1:] / len(batch.cells) for batch in batches]
        np.testing.assert_allclose(fractions, 1 / 3, atol=0.03)
    assert not np.array_equal(epochs[0][0].cells, epochs[1][0].cells)


def test_a_sorted_table_trains_as_well_as_a_shuffled_one(client, small_parts, tmp_path):
    def table(seed):
        key = np.random.default_rng(seed).integers(40, size=12_000)
        return pd.DataFrame(markov_rows(12_000, 8, seed) ^ (key[:, None] >> np.arange(8) & 1)).assign(key=key)

    scores = []
    for name, rows in {"shuffled": table(0), "sorted": table(0).sort_values("key")}.items():
        rows.rename(columns=str).to_parquet(tmp_path / f"{name}.parquet", row_group_size=256)
        options = {"model": "hmm", "rank": 4, "batch_size": 512, "epochs": 8, "column_order": "given"}
        scores.append(
            tnd.fit_density(tmp_path / f"{name}.parquet", train_on="workers", **options).nll(table(1))
        )
    assert scores[1] == pytest.approx(scores[0], abs=0.05)
    assert scores[1] < 8 * np.log(2) + np.log(40) - 0.5  # well below independent columns


@pytest.mark.parametrize("options", [OPTIONS, {"model": "hmm", "rank": 2, "epochs": 30}])
def test_workers_and_driver_give_the_same_model(options, client, small_parts):
    rows = dd.from_pandas(survey(3000), npartitions=10).persist()
    on_workers, on_driver = (
        tnd.fit_density(rows, train_on=place, **options) for place in ("workers", "driver")
    )
    assert (on_workers.info.details["workers"], on_driver.info.details.get("workers")) == (2, None)
    np.testing.assert_allclose(dense_joint(on_workers), dense_joint(on_driver), atol=1e-5)


def test_a_table_beyond_the_drivers_memory_goes_to_the_workers(client):
    with dask.config.set({"tnd.memory": "100kB"}):
        assert (
            tnd.fit_density(markov_rows(20_000, 16, stay=0.5), model="hmm", rank=2, epochs=1).info.details[
                "workers"
            ]
            == 2
        )


def test_an_error_on_a_worker_reaches_the_user(client, fitted):
    with pytest.raises(tnd.InputError, match="column 'age' has a category that init has not seen"):
        tnd.fit_density(
            survey().replace("young", "new"), model="lps", rank=3, init=fitted(), train_on="workers"
        )
