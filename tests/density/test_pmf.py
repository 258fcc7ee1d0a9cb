"""Fitting a given tensor."""

import os

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from scipy.special import rel_entr

import tnd
from tests.support.density import MODELS, dense_joint
from tnd.density import pmf

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def dense_kl(x, model):
    return rel_entr(x / x.sum(), dense_joint(model)).sum()


@pytest.mark.parametrize(
    ("kind", "rank", "exact"),
    [
        ("complex-lps", 6, True),
        ("complex-born", 8, True),
        ("lps", 8, True),
        ("born", 8, False),
        ("positive", 8, False),
    ],
)
def test_random_matrices_as_in_the_paper(kind, rank, exact):
    x = np.random.default_rng(11).random((20, 20))
    kl = dense_kl(x, tnd.fit_pmf(x, model=kind, rank=rank))
    assert kl < 1e-10 if exact else kl > 1e-3


@pytest.mark.parametrize("kind", MODELS[:5])
@pytest.mark.parametrize("shape", [(4, 3), (3, 4), (2, 5, 1, 3), (6,)])
@pytest.mark.usefixtures("unoptimized")
def test_kl_is_the_dense_one_with_zero_cells(kind, shape):
    x = np.random.default_rng(0).integers(3, size=shape)
    model = tnd.fit_pmf(x, model=kind, rank=2, max_iter=30)
    assert model.kl(x) >= 0
    assert [model.kl(x), model.info.loss] == pytest.approx([dense_kl(x, model)] * 2, abs=1e-9)


@pytest.mark.usefixtures("unoptimized")
def test_labels_and_extreme_values(tmp_path):
    x = xr.DataArray([[1.0, 2, 3], [6, 5, 3]], {"sex": ["m", "f"], "year": [2021, 2020, 2019]})
    tnd.fit_pmf(x * 1e200, rank=2).save(tmp_path / "model.zarr")
    model = tnd.load_model(tmp_path / "model.zarr")
    assert model.marginal("year", given={"sex": "f"}).sel(year=2020) == pytest.approx(5 / 14, abs=1e-5)
    assert model.kl(x.T.sortby("year")) < 1e-10
    assert set(model.sample(200, seed=0)["year"]) == {2019, 2020, 2021}


def test_blocks_on_workers_give_the_fit_in_one_piece(client, monkeypatch):
    x = np.random.default_rng(0).random((6, 8, 4))
    whole = tnd.fit_pmf(x, model="lps", rank=2, max_iter=12)
    monkeypatch.setattr(pmf, "_IN_ONE_PIECE", 0)
    monkeypatch.setattr("tnd.engine.tensors.cache._GATHER_BYTES", 0)
    client.run(lambda name: os.environ.pop(name, None), PREALLOCATE)
    blocked = tnd.fit_pmf(da.from_array(x, (3, 4, 4)), model="lps", rank=2, max_iter=12)
    np.testing.assert_allclose(blocked.info.history, whole.info.history, rtol=1e-7)
    assert "false" in client.run(os.getenv, PREALLOCATE).values()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[1, -1], [1, 1]], "1 of the tensor's cells are negative"),
        ([[1, np.nan], [1, 1]], "dim_0=0, dim_1=1"),
        ([[0, 0], [0, 0]], "zero everywhere"),
        ([[1j, 1], [1, 1]], "complex"),
        (xr.DataArray(np.ones((2, 2)), {"a": [1, 1], "b": [1, 2]}), "dim 'a' has empty or repeated labels"),
    ],
)
def test_refusals(x, message):
    with pytest.raises(tnd.InputError, match=message):
        tnd.fit_pmf(x, rank=2)
