"""Choosing a rank."""

import numpy as np
import pytest
from tensorly import datasets

import tnd
from tests.support.holdout import select_with_training
from tests.support.oracles import planted
from tests.support.stores import budget, counted, stored

MODELS = ["svd", "tucker", "tt", "cp"]


def _serology(missing):
    x = np.array(datasets.load_covid19_serology().tensor)
    draws = np.random.default_rng(0).random(x.shape if missing == "cells" else x.shape[:2])
    x[draws < (0.6 if missing == "cells" else 0.3)] = np.nan
    return x


def _held_out_error(model, x, training):
    residual = x - model.reconstruct().values
    cells = np.isnan(training) & ~np.isnan(residual)
    return np.linalg.norm(residual[cells]) / np.linalg.norm(x[cells])


@pytest.mark.parametrize("missing", ["cells", "fibres"])
@pytest.mark.parametrize("model", MODELS)
def test_with_few_observations_each_rank_is_the_fit_of_the_models_own_function(model, missing):
    x = _serology(missing)
    found, training = select_with_training(x, model=model, ranks=[1, 3, 6])
    expected = [_held_out_error(getattr(tnd, model)(training, rank), x, training) for rank in (1, 3, 6)]
    assert found.table.held_out_error.tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("model", MODELS)
def test_ranks_that_share_a_fill_have_the_errors_of_their_own_fits(model):
    x = sum(0.6**k * planted((90, 50, 40), 2, 0.1, seed=k) for k in range(4))
    found, training = select_with_training(x, model=model, ranks=[1, 3, 5])
    expected = [_held_out_error(getattr(tnd, model)(training, rank), x, training) for rank in (1, 3, 5)]
    assert found.table.held_out_error.tolist() == pytest.approx(expected, rel=0.025)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "svd"},
        {"model": "svd", "rows": ["dim_0", "dim_2"], "center": True, "split_by": "dim_0"},
        {"model": "svd", "validation": None},
        {"model": "svd", "split_by": "dim_1"},
        {"model": "tucker", "scale": ["dim_0", "dim_1"]},
        {"model": "tucker", "dims": ["dim_1", "dim_2"], "split_by": "dim_0"},
        {"model": "tucker", "nonnegative": True},
        {"model": "tt", "validation": None},
        {"model": "tt", "split_by": "dim_1"},
    ],
    ids=str,
)
def test_other_models_find_the_planted_rank(options):
    rng = np.random.default_rng(0)
    x = np.einsum("ir,jr,kr->ijk", *(rng.random((size, 3)) ** 3 for size in (40, 25, 20)))
    found = tnd.select_rank(x + rng.normal(0, 0.005, x.shape), ranks="1-5", **options)
    assert (found.suggested, list(found.table)) == (3, ["error", "held_out_error"])
    (model,) = found.models[3]
    assert (model.kind, model.info.relative_error) == (options["model"], pytest.approx(found.table.error[3]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 0}, "rows applies to model svd, and not to cp"),
        ({"model": "svd", "starts": 5}, "starts applies to model cp, and not to svd"),
        ({"model": "tt", "nonnegative": True}, "nonnegative applies to model tucker or cp, and not to tt"),
        ({"model": "tt", "center": True}, "center cannot be True"),
        ({"model": "svd", "ranks": [7, 8]}, "rank 7 is more than a 6 × 20 matrix can have"),
    ],
)
def test_an_option_that_the_model_lacks_is_refused_before_any_read(options, message, tmp_path):
    tensor, reads = counted(tmp_path, np.ones((6, 5, 4)), (3, 5, 4))
    with pytest.raises(tnd.InputError, match=message):
        tnd.select_rank(tensor, **options)
    assert not reads


def test_ranks_end_at_the_highest_that_the_shape_allows():
    assert tnd.select_rank(planted((4, 9, 8), 2, 0.1), model="svd").table.index.tolist() == [1, 2, 3, 4]


def test_spike_counts_get_one_answer_whatever_the_lowest_rank(public_data):
    first, second = (tnd.select_rank(public_data / "spikes.nc", ranks=ranks) for ranks in ("1-8", "2-8"))
    assert first.suggested == second.suggested == first.table.index[first.table.core_consistency > 50].max()
    assert first.table[1:].equals(second.table)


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
    assert 1 < max(reads.values()) <= 12


@pytest.mark.parametrize("model", ["svd", "tt"])
def test_lower_ranks_of_an_svd_or_a_train_cost_no_passes(tmp_path, model):
    x = planted((120, 100, 90), 4, 0.2, np.float32)
    tensor, reads = counted(tmp_path, x, (15, 50, 45))
    with budget(0.9 * x.nbytes):
        tnd.select_rank(tensor, ranks=4, model=model)
        for_one = max(reads.values())
        assert tnd.select_rank(tensor, ranks="1-4", model=model).suggested == 4
    assert max(reads.values()) == 2 * for_one > 2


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
    found, training = select_with_training(x, ranks=range(1, 7), starts=3)
    assert found.suggested == 4
    assert found.table.error[4] == pytest.approx(0.05, rel=0.06)
    assert found.models[4][0].info.relative_error == pytest.approx(
        found.models[4][0].relative_error(training)
    )
    for model in (*found.models[2], *found.models[4]):
        assert model.info.relative_error == pytest.approx(model.relative_error(training), rel=0.03)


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


@pytest.mark.parametrize("model", MODELS)
def test_zeros_have_rank_one(model):
    found = tnd.select_rank(np.zeros((14, 12, 10)), model=model, ranks="1-3")
    assert (found.suggested, found.table.error.max()) == (1, 0)


@pytest.mark.parametrize(("model", "ranks"), [("svd", 2), ("cp", "1-2")])
def test_a_cluster_gives_the_same_table(tmp_path, request, monkeypatch, model, ranks):
    x = planted((30, 26, 22), 2, 0.1)
    if model == "svd":
        x[6:14, 5:20, 4:17] = np.nan
    expected = tnd.select_rank(x, model=model, ranks=ranks).table
    request.getfixturevalue("client")
    monkeypatch.setattr("tnd.engine.tensors.cache._GATHER_BYTES", 0)
    table = tnd.select_rank(stored(tmp_path / "x.zarr", x, (15, 26, 22)), model=model, ranks=ranks).table
    np.testing.assert_allclose(table.iloc[:, :2], expected.iloc[:, :2], rtol=0.01)
