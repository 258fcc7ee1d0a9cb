"""Drawing cells in the shapes of the missing ones."""

import numpy as np
import pytest

from tnd.kernels.shapes import cover, shape_modes

SHAPE = (30, 24, 20)


def draw_shapes(missing, observed, count, rng):
    return observed & cover(missing, observed, count, rng)


def _missing(kind, share):
    rng = np.random.default_rng(0)
    coarse = {"cells": SHAPE, "fibres": (30, 1, 20), "clouds": (30, 3, 2), "blocks": (5, 3, 2)}[kind]
    return np.kron(rng.random(coarse) < share, np.ones(np.floor_divide(SHAPE, coarse), bool))


@pytest.mark.parametrize("share", [0.05, 0.5])
@pytest.mark.parametrize(
    ("kind", "modes"), [("cells", ()), ("fibres", (1,)), ("clouds", (1, 2)), ("blocks", (0, 1, 2))]
)
def test_drawn_cells_are_observed_and_hang_together_as_the_missing_ones_do(kind, modes, share):
    missing = _missing(kind, share)
    drawn = draw_shapes(missing, ~missing, 1000, np.random.default_rng(1))
    assert drawn.sum() == 1000
    assert shape_modes(missing, ~missing) == shape_modes(drawn, ~missing & ~drawn) == modes


def test_one_fibre_is_copied_whole_and_often():
    missing = np.zeros(SHAPE, bool)
    missing[3, :, 4] = True
    counts = draw_shapes(missing, ~missing, 24 * 50, np.random.default_rng(0)).sum(axis=1)
    assert np.bincount(counts.ravel())[[0, 24]].tolist() == [550, 50]


def test_land_is_no_shape():
    sea = np.broadcast_to(np.arange(20) >= 8, SHAPE)
    missing = _missing("cells", 0.3)
    assert shape_modes(missing & sea, ~missing & sea) == ()
