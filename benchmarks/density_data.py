"""Synthetic tables for the density benchmarks: rows from a random hidden Markov model."""

import numpy as np

import tnd
from tnd.kernels.chain.exact import Chain
from tnd.models.base import FitInfo
from tnd.storage.tables.labels import Categories


def hidden_markov(columns: int, categories: int, states: int = 32, seed: int = 0) -> "tnd.DensityModel":
    rng = np.random.default_rng(seed)
    cores = []
    for _ in range(columns):
        transitions = 0.8 * np.eye(states) + 0.2 * rng.dirichlet(np.full(states, 0.1), states)
        emissions = rng.dirichlet(np.full(categories, 0.3), states).T
        cores.append((transitions * emissions[:, None, :])[:, None])
    cores[0], cores[-1] = cores[0].mean(axis=2, keepdims=True), cores[-1].sum(axis=3, keepdims=True)
    names = tuple(f"x{column}" for column in range(columns))
    return tnd.DensityModel(
        model="hmm",
        rank=states,
        chain=Chain(cores, squared=False),
        chain_categories=tuple(Categories(name, tuple(map(str, range(categories))), "uint8") for name in names),
        columns=names,
        info=FitInfo(method="planted", passes=0, seconds=0, stop_reason="exact"),
    )
