"""The sparse steps: their gradient, their cost, on workers, and across an interruption."""

import dask
import numpy as np
import optax
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import tnd
from tests.support.embedding import QUICK, incomplete
from tests.support.processes import write_yaml
from tnd.embedding.fit import _best_or_last
from tnd.embedding.objective import Regression, _compiled_gradient
from tnd.engine.training.loop import TrainingState
from tnd.engine.training.pools import WorkerPool
from tnd.engine.training.rows import WeightedRows
from tnd.engine.training.sparse import (
    AdamWSettings,
    SparseLearner,
    SparseParams,
    TouchedParams,
    _summed_gradients,
    first_sparse_state,
)

BATCHED = QUICK | {"epochs": 40, "batch_size": 100}


@pytest.mark.parametrize("rows", [50, 2500])  # in one piece, and in several
def test_the_gradient_is_the_slope_of_the_cost(rows):
    rng, objective = np.random.default_rng(0), Regression("concat", 3, 2, (7,), 2, noise=0, seed=0)
    numbers, values = rng.integers(20, size=(rows, 2)) + np.array([0, 20]), rng.normal(size=(rows, 2))
    values[::3, 0], weights, start = np.nan, rng.random(rows), objective.random_start(40)

    start = start._replace(network=np.append(start.network[:65], rng.normal(size=8)).astype("f4"))

    def squares_and_cost(network, vectors):
        w1, b1, w2, b2, head, offset = np.split(network.astype(float), [42, 49, 63, 65, 72])
        z = vectors[numbers].reshape(rows, 6) @ w1.reshape(7, 6).T + b1
        z = z / (1 + np.exp(-z))
        squares, spread = (
            (z @ w2.reshape(2, 7).T + b2 - values) ** 2,
            0.03 + np.logaddexp(0, z @ head + offset),
        )
        return [
            weights @ np.nansum(terms, axis=1) / 2
            for terms in (squares, squares / spread[:, None] + spread[:, None])
        ]

    batch = objective.prepare(
        WeightedRows(np.hstack([numbers.astype("u4"), values.astype("f4").view("u4")]), weights)
    )
    found, gradient = objective.gradient(TouchedParams(start.network, start.vectors[batch.touched], 0), batch)
    network, vectors = (1e-6 * rng.normal(size=array.shape) for array in start)
    slope = gradient.network @ network + (gradient.vectors * vectors[batch.touched]).sum()
    (squares, cost), (_, moved) = (
        squares_and_cost(*start),
        squares_and_cost(start.network + network, start.vectors + vectors),
    )
    assert (found, slope) == pytest.approx((squares, moved - cost), rel=1e-3)


def test_every_matrix_product_asks_for_full_precision():
    objective = Regression("concat", 3, 2, (7,), 2, noise=0, seed=0)
    arguments = (*objective.random_start(4), np.zeros((64, 6), "u4"), np.zeros((8, 6), "f4"), np.uint32(0))
    lines = _compiled_gradient.lower(objective, *arguments).as_text().splitlines()
    assert {"HIGHEST" in line for line in lines if "dot_general" in line} == {True}


@pytest.mark.parametrize(
    ("cells", "offset", "is_last"), [(2000, 0.01, True), (2000, 0.3, False), (50, 0.01, False)]
)
def test_the_last_model_is_kept_unless_the_best_is_clearly_better(cells, offset, is_last):
    objective, values = (
        Regression("concat", 1, 1, (), 1, noise=0, seed=0),
        np.resize(np.float32([1, -1]), (cells, 1)),
    )
    best, last = (SparseParams(np.float32([0, bias, 0, 0]), np.zeros((1, 1), "f4")) for bias in (0, offset))
    held = WeightedRows(np.hstack([np.zeros((cells, 1), "u4"), values.view("u4")]))
    assert _best_or_last(objective, TrainingState(last, None, best), held) is (last if is_last else best)


@given(st.lists(st.sets(st.integers(0, 12), min_size=1), min_size=1, max_size=5))
def test_the_shards_gradients_add_up(shards):
    rng, expected = np.random.default_rng(0), np.zeros((13, 3))
    touched = [np.array(sorted(rows)) for rows in shards]
    gradients = [rng.random((len(rows), 3), np.float32) for rows in touched]
    np.add.at(expected, np.concatenate(touched), np.concatenate(gradients))
    rows, total = _summed_gradients(touched, gradients)
    assert rows.tolist() == sorted(set.union(*shards))
    np.testing.assert_allclose(total, expected[rows], rtol=1e-5)


def test_a_vector_follows_adamw_over_the_steps_that_touch_it():
    touches, slopes = [[0, 1], [1], [0, 1], [1], [0], [0]], np.random.default_rng(0).normal(size=(5, 3, 1))

    class Scripted:
        def ask(self, method, step):
            return [np.array(touches[step])]

        def ask_each(self, method, asked):
            step = asked[0][1]
            gradient = SparseParams(np.zeros(1, "f4"), slopes[step, touches[step]].astype("f4"))
            return [((1.0, 0.0, gradient), np.array(touches[step + 1]))]

    state = first_sparse_state(SparseParams(np.zeros(1, "f4"), np.ones((3, 1), "f4")))
    learner = SparseLearner(AdamWSettings(10, 0, 0.3, np.zeros(3, "f4")), Scripted(), state)
    for step in range(5):
        learner.step(step, 0.01)
    adamw = optax.adamw(0.1, b2=0.99, weight_decay=0.3)
    for row in range(3):
        moments = adamw.init(vector := np.ones(1, "f4"))
        for step in (step for step in range(5) if row in touches[step]):
            change, moments = adamw.update(slopes[step, row], moments, vector)
            vector = vector + change
        np.testing.assert_allclose(learner.params.vectors[row], vector, rtol=1e-4)
    assert (state.params.vectors == 1).all()


def test_a_step_sends_only_what_its_batch_touches(monkeypatch):
    sent, ask = [], WorkerPool.ask_each

    def counted(pool, method, arguments):
        if method == "gradient_and_next":
            sent.append(sum(len(params.vectors) for params, _ in arguments))
        return ask(pool, method, arguments)

    monkeypatch.setattr(WorkerPool, "ask_each", counted)
    table = pd.DataFrame({"i": np.arange(40_000) // 2, "j": np.arange(40_000) % 7, "v": 1.0})
    tnd.fit_embedding(table, variable="v", validation=None, **BATCHED | {"epochs": 1})
    assert len(sent) == 400
    assert max(sent) <= 107


@pytest.mark.parametrize("overhead", ["inf", 1e-9], ids=["every check", "only on the signal"])
def test_an_interrupted_step_of_a_pipeline_ends_as_an_unbroken_one(tmp_path, monkeypatch, overhead):
    tnd.ingest(incomplete(), "x.zarr")
    fit = {"do": "embed", "input": "x.zarr", **BATCHED, "hidden": [24, 24]}
    path, step, steps, limit = (
        write_yaml(tmp_path / "p.yaml", steps={"fit": fit}),
        SparseLearner.step,
        [],
        None,
    )

    def counted(learner, number, rate):
        if number == limit:
            raise KeyboardInterrupt
        steps.append(number)
        return step(learner, number, rate)

    monkeypatch.setattr(SparseLearner, "step", counted)
    unbroken, limit = tnd.run(path, set={"output": "unbroken"})["fit"], 130
    with dask.config.set({"tnd.checkpoint-overhead": overhead}), pytest.raises(KeyboardInterrupt):
        tnd.run(path)
    steps, limit = [], None
    resumed = tnd.run(path)["fit"]
    assert steps[0] == 100
    xr.testing.assert_identical(resumed.reconstruct(), unbroken.reconstruct())
