"""Choosing a rank."""

import numpy as np
import pytest

import tnd
from tests.support.oracles import planted
from tests.support.stores import budget, counted
from tnd.evaluation.holdout import ScatteredCells
from tnd.kernels.boxes import whole


def test_three_amino_acids(public_data, cli):
    printed = cli("select-rank", public_data / "amino_acids.npy", "--ranks", "1-6")
    assert printed["suggested"] == 3
    assert printed["error"][2] == pytest.approx(0.02505, rel=0.01)
    assert printed["core_consistency"][2] > 99


@pytest.mark.parametrize(
    ("shape", "weights", "noise", "options"),
    [
        ((30, 25, 20), [1] * 4, 1.0, {}),
        ((60, 50, 40), [1, 0.5, 0.2, 0.1], 0.3, {}),
        ((15, 12, 10, 8), [1] * 5, 0.3, {}),
        ((30, 25, 20), [1] * 3, 0.1, {"validation": None}),
        ((50, 25, 20), [1] * 3, 0.3, {"split_by": "dim_0"}),
        ((30, 25, 20), [1] * 3, 0.1, {"center": "dim_0", "dim_weights": {"dim_2": np.arange(1, 21)}}),
    ],
)
def test_the_planted_rank_is_suggested(shape, weights, noise, options):
    x = planted(shape, weights, noise)
    found, rank = tnd.select_rank(x, ranks=range(1, 8), **options), len(weights)
    assert found.suggested == rank
    errors = [model.info.relative_error for model in found.models[rank]]
    assert len(errors) == 5
    assert [errors[0], found.table.loc[rank, "error"]] == pytest.approx([min(errors)] * 2, rel=1e-4)


def test_ranks_and_starts_share_their_passes(tmp_path):
    x = planted((200, 160, 150), 4, 0.2, np.float32)
    tensor, reads = counted(tmp_path, x, (25, 80, 75))
    with budget(0.9 * x.nbytes):
        assert tnd.select_rank(tensor, ranks=range(1, 8)).suggested == 4
    assert 1 < max(reads.values()) <= 10


def test_a_land_mask_does_not_mislead_the_choice_of_rank():
    x = planted((40, 16, 16), 3, 0.05)
    x[:, 2:11, 3:12] = np.nan
    found = tnd.select_rank(x, ranks=range(1, 6), starts=2)
    assert found.suggested == 3
    assert found.table.error[3] == pytest.approx(tnd.cp(x, 3).info.relative_error, rel=0.05)


@pytest.mark.parametrize("missing", ["block", "none"])
def test_each_start_reports_its_own_error_and_a_missing_block_does_not_mislead(missing):
    x = planted((30, 26, 22) if missing == "block" else (110, 100, 90), [1, 0.9, 0.5, 0.2], 0.05)
    if missing == "block":
        x[6:24, 5:20, 4:17] = np.nan
    training = np.where(ScatteredCells(x.shape, 0.1, 0)[whole(x.shape)], x, np.nan)
    found = tnd.select_rank(x, ranks=range(1, 7), starts=3)
    assert found.suggested == 4
    assert found.table.error[4] == pytest.approx(
        0.05 if missing == "none" else tnd.cp(x, 4).info.relative_error, rel=0.02
    )
    for model in (*found.models[2], *found.models[4]):
        assert model.info.relative_error == pytest.approx(model.relative_error(training), rel=0.005)


def test_a_weak_component_is_found_among_many_missing_cells():
    x = planted((80, 70, 60), [1, 0.3, 0.09], 0.02, seed=3)
    x[np.random.default_rng(0).random(x.shape) < 0.5] = np.nan
    table = tnd.select_rank(x, ranks=[2, 3, 8], starts=2).table
    assert table.held_out_error[2] > 0.05 > 0.021 > max(table.held_out_error[[3, 8]])


def test_the_choice_is_drawn():
    found = tnd.select_rank(planted((12, 10, 8), 2, 0.1), ranks=[1, 2, 3], starts=1)
    figure = found.plot()
    assert figure.get_suptitle() == "Choice of rank: 2 is suggested"
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), found.table.error)
