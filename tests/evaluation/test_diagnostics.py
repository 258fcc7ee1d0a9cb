"""Core consistency, and the agreement between starts."""

import numpy as np
import pandas as pd
import pytest
import tensorly as tl

import tnd
from tnd.evaluation.diagnostics import core_consistency, factor_match, suggest


def test_diagnostics_tell_the_right_rank_from_a_higher_one():
    rng = np.random.default_rng(0)
    x = tl.cp_to_tensor((None, [rng.random((size, 3)) for size in (30, 25, 20)]))
    # Some of the error is itself structured: components of pure noise need no interactions.
    x += 0.02 * tl.tucker_to_tensor((rng.normal(size=(3, 3, 3)), [rng.random((n, 3)) for n in x.shape]))
    table = tnd.select_rank(x + rng.normal(0, 0.01, x.shape), ranks=[3, 7]).table
    assert table.core_consistency[3] > 95 > 70 > table.core_consistency[7]
    assert table.agreement[3] > 0.99 > table.agreement[7]


def test_diagnostics_against_their_definitions():
    rng = np.random.default_rng(0)
    factors = [f / np.linalg.norm(f, axis=0) for f in rng.standard_normal((3, 6, 2))]
    core = np.zeros((2, 2, 2))
    core[0, 0, 0], core[1, 1, 1], core[0, 1, 0] = 1, 1, 0.5
    assert core_consistency(tl.tucker_to_tensor((core, factors)), np.ones(2), factors) == pytest.approx(87.5)
    swapped = [np.array([1.0, 1.0]), *(-factor[:, ::-1] for factor in factors)]
    assert factor_match([np.array([2.0, 1.0]), *factors], swapped) == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("errors", "consistency", "expected"),
    [
        ([0.5, 0.3, 0.299, 0.298], None, 2),
        ([0.5, 0.3, 0.2, 0.1], None, 4),
        ([0.5, 3e-6, 1e-6, 1e-9], None, 2),
        ([0.5, 0.3, 0.2, 0.2], [100, 100, 40, -900], 3),
        ([0.5, 0.3, 0.2, 0.2], [100, 100, -15408, -900], 2),
        ([0.5, 0.3, 0.25, 0.2], [100, 100, 80, 70], 2),
    ],
)
def test_the_suggestion_does_not_depend_on_the_lowest_rank(errors, consistency, expected):
    table = pd.DataFrame({"errors": errors, "consistency": consistency}, [1, 2, 3, 4]).dropna(axis=1)
    assert [suggest(each.errors, each.get("consistency")) for each in (table, table[1:])] == [expected] * 2
