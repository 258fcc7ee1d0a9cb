"""Synthetic tables for the density benchmarks: rows from a random hidden Markov model with sticky states."""

import dask.dataframe as dd
import numpy as np
import pandas as pd

STATES = 32
PART_ROWS = 2**19


def hidden_markov_rows(rows: int, columns: int, categories: int, part: int = 0) -> pd.DataFrame:
    """Every `part` has other rows from the same distribution."""
    emissions = np.random.default_rng(0).dirichlet(np.full(categories, 0.3), (columns, STATES))
    # A random byte picks a category from its state's 256 slots.
    slots = (emissions.cumsum(axis=2)[..., :-1, None] < (np.arange(256) + 0.5) / 256).sum(
        axis=2, dtype=np.uint8
    )
    rng = np.random.default_rng([1, part])
    state, table = rng.integers(STATES, size=rows, dtype=np.uint16), {}
    for column in range(columns):
        draw, jump = rng.bit_generator.random_raw(rows // 2 + 1).view(np.uint16)[: 2 * rows].reshape(2, rows)
        state ^= (state ^ (jump % STATES)) * (jump < 2**13)
        table[f"x{column}"] = slots[column].ravel().take(state * 256 + draw % 256)
    return pd.DataFrame(table, copy=False)


def lazy_rows(rows: int, columns: int, categories: int) -> dd.DataFrame:
    def part(start: int) -> pd.DataFrame:
        return hidden_markov_rows(min(PART_ROWS, rows - start), columns, categories, start // PART_ROWS)

    return dd.from_map(part, range(0, rows, PART_ROWS), meta=hidden_markov_rows(0, columns, categories))
