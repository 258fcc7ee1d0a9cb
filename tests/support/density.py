"""Small tables and chains, and dense answers worked out without the library's own walk."""

import itertools
from functools import cache, reduce

import numpy as np
import pandas as pd
import pytest

import tnd
from tnd.storage.tables import base, text

MODELS = ["positive", "born", "complex-born", "lps", "complex-lps", "hmm"]


def dense_masses(cores, squared):
    """T for every row, from the definition."""
    masses = np.zeros([len(core) for core in cores])
    for row in np.ndindex(masses.shape):
        for path in itertools.product(*(range(core.shape[1]) for core in cores)):
            value = reduce(
                np.matmul, [core[x, k] for core, x, k in zip(cores, row, path, strict=True)]
            ).item()
            masses[row] += abs(value) ** 2 if squared else value
    return masses


def dense_joint(model):
    """The model's probabilities, with an axis for each of `model.columns`."""
    masses = dense_masses(model.chain.cores, model.model not in ("positive", "hmm"))
    return masses.transpose([model.column_order.index(name) for name in model.columns]) / masses.sum()


def observed(joint, codes):
    """The part of `joint` that agrees with a row of codes, in which 0 is a missing cell."""
    return joint[tuple(slice(code - 1, code) if code else slice(None) for code in map(int, codes))]


def survey(rows=600, seed=0, missing=0.0):
    rng = np.random.default_rng(seed)
    age = rng.integers(3, size=rows)
    frame = pd.DataFrame(
        {
            "age": np.array(["young", "middle", "60+"])[age],
            "cars": (age + (rng.random(rows) < 0.3)) % 3 * 10,
            "smokes": rng.random(rows) < 0.5,
            "retired": np.where(rng.random(rows) < 0.1 + 0.8 * (age == 2), "yes", "no"),
        }
    )
    return frame.convert_dtypes().mask(rng.random(frame.shape) < missing) if missing else frame


def markov_rows(rows, columns, seed=0, stay=0.9):
    """Binary columns, each of which repeats the one before with probability `stay`."""
    flips = np.random.default_rng(seed).random((rows, columns)) > np.r_[0.5, np.full(columns - 1, stay)]
    return flips.cumsum(axis=1, dtype=np.uint8) % 2


def markov_nll(columns, stay=0.9):
    return np.log(2) - (columns - 1) * (stay * np.log(stay) + (1 - stay) * np.log(1 - stay))


def cells(table):
    """All of a lazy table's cells, as lists by column."""
    parts = [[column.to_pylist() for column in part.read(table.columns)] for part in table.parts]
    return {name: [cell for part in parts for cell in part[at]] for at, name in enumerate(table.columns)}


@pytest.fixture(scope="session")
def fitted():
    """A model of the survey table, by kind."""
    return cache(lambda model="lps": tnd.fit_density(survey(), model=model, rank=3, epochs=100))


@pytest.fixture
def unoptimized():
    """JAX compiles a third faster and runs slower, which suits a short fit in shapes of its own."""
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def small_parts(monkeypatch):
    """Small tables come in many parts."""
    monkeypatch.setattr(base, "_PART_CELLS", 1)
    monkeypatch.setattr(text, "_PART_BYTES", 2000)
