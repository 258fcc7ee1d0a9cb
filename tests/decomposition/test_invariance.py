"""Layout, chunking and scheduler do not change the answer."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import tnd
from tests.support.oracles import model_error, planted
from tests.support.stores import FITS, assert_same_parts, budget, stored


@st.composite
def chunkings(draw, shape):
    cuts = (sorted(draw(st.sets(st.integers(1, size), max_size=3)) | {0, size}) for size in shape)
    return tuple(tuple(np.diff(each).tolist()) for each in cuts)


@st.composite
def problems(draw, cells):
    """A noisy low-rank tensor of about this many cells, its rank, and uneven chunks."""
    order, rank = draw(st.integers(2, 4)), draw(st.integers(1, 3))
    side = round(cells ** (1 / order))
    shape = tuple(draw(st.integers(side, side + side // 3)) for _ in range(order))
    dtype = draw(st.sampled_from([np.float64, np.complex128]))
    x = planted(shape, 0.6 ** np.arange(rank), 0.05, dtype, draw(st.integers(0, 99)))
    return x, rank, draw(chunkings(shape))


def assert_same_model(first, second):
    assert second.info.relative_error == pytest.approx(first.info.relative_error, rel=1e-8)
    assert_same_parts(first, second, 1e-5)


@pytest.mark.parametrize("method", FITS)
@settings(max_examples=6)
@given(problems(300_000))
def test_streaming_uneven_chunks(method, problem):
    x, rank, chunks = problem
    expected = FITS[method](x, rank=rank)
    with budget(12 * x.nbytes), pytest.MonkeyPatch.context() as patch:
        patch.setattr("tnd.engine.tensors.source.Source.keep_if_room", lambda self, specs: None)
        model = FITS[method](da.from_array(x, chunks=chunks), rank=rank)
    assert model.info.passes > 1
    assert_same_model(expected, model)
    assert model.info.relative_error == pytest.approx(model_error(x, model))


@pytest.mark.parametrize("method", FITS)
@settings(max_examples=6)
@given(problems(1_000))
def test_memory_layouts_of_small_tensors(method, problem):
    x, rank, chunks = problem
    original = x.copy()
    expected = FITS[method](x, rank=rank)
    for other in (np.asfortranarray(x), np.repeat(x, 2, axis=-1)[..., ::2], da.from_array(x, chunks=chunks)):
        assert_same_model(expected, FITS[method](other, rank=rank))
    np.testing.assert_array_equal(x, original)


@pytest.mark.parametrize("method", FITS)
@settings(max_examples=2)
@given(problem=problems(2_200_000), kept=st.booleans())
def test_a_cluster_gives_what_threads_give(method, problem, kept, client, tmp_path_factory):
    x, rank, chunks = problem
    options = {"rank": rank, "seed": 3, **({"max_iter": 3} if method == "als" else {})}
    tensor = stored(tmp_path_factory.mktemp("x"), x, [max(sizes) for sizes in chunks])
    with pytest.MonkeyPatch.context() as patch:
        if not kept:
            patch.setattr("tnd.engine.tensors.source.Source.keep_if_room", lambda self, specs: None)
        model = FITS[method](tensor, **options)
    assert (model.info.passes == 1) == kept
    assert_same_model(FITS[method](x, **options), model)


@pytest.mark.parametrize("cluster", [False, True])
def test_lazily_computed_input(tmp_path, cluster, request):
    x = planted((200, 160, 150), 3, 0.1) + 5
    selection = stored(tmp_path, x, (30, 50, 150)).isel(dim_0=slice(7, None)).transpose("dim_2", ...)
    dense = x[7:].transpose(2, 0, 1)
    if cluster:
        request.getfixturevalue("client")
    with budget(0.9 * x.nbytes):
        model = tnd.tucker(selection - selection.mean("dim_0"), rank=3)
    assert_same_model(tnd.tucker(dense - dense.mean(1, keepdims=True), rank=3), model)


def test_a_file_opened_without_dask_is_not_loaded_whole(tmp_path):
    x = planted((200, 160, 150), 3, 0.1)
    xr.DataArray(x, name="v").to_netcdf(tmp_path / "x.nc")
    with xr.open_dataarray(tmp_path / "x.nc") as opened, budget(0.5 * x.nbytes):
        model = tnd.cp(opened, rank=3)
    assert model.info.passes > 1
    assert_same_model(tnd.cp(x, rank=3), model)


def test_the_seed_chooses_the_start():
    x = np.random.default_rng(0).standard_normal((12, 11, 10))
    first, again, other = (tnd.cp(x, 4, init="random", starts=1, seed=seed) for seed in (1, 1, 2))
    assert first.info.history == again.info.history != other.info.history
