"""Reads are counted at the store, with the memory budget below the tensor's size."""

import pickle

import dask.array as da
import numpy as np
import pytest
import zarr

import tnd
from tests.support import oracles
from tests.support.oracles import model_error, planted, smooth
from tests.support.stores import FITS, assert_same_parts, budget, counted, stored
from tnd.budget import Resources
from tnd.decomposition.svd.unfolding import Unfolding
from tnd.engine.passes import Pass, PassSpec, Total
from tnd.engine.tensors.execution import Graph
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Aligned
from tnd.kernels.linalg import gaussian
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.arrays.zarr_array import ZarrArray


@pytest.fixture(scope="module")
def cube():
    return planted((384, 192, 192), 8, 0.1, np.float32)


def streamed(path, x, chunks, method, share=0.6, **options):
    tensor, reads = counted(path, x, chunks)
    with budget(share * x.nbytes):
        model = FITS[method](tensor, **options)
    assert set(reads.values()) == {model.info.passes}
    return model


@pytest.mark.parametrize(
    "chunks", [(48, 96, 96), (4, 192, 192), (384, 16, 16)], ids=["cubes", "slices", "pencils"]
)
@pytest.mark.parametrize(("method", "limit"), [("svd", 4), ("hooi", 4), ("sthosvd", 4), ("tt", 4), ("cp", 5)])
def test_planted_data_takes_few_passes(tmp_path, cube, chunks, method, limit):
    model = streamed(tmp_path, cube, chunks, method, rank=8)
    assert 1 < model.info.passes <= limit
    assert model.info.relative_error < 0.1


@pytest.mark.parametrize("method", ["sthosvd", "tt", "hooi"])
def test_smooth_data_by_error_takes_few_passes(tmp_path, method):
    x = smooth((64,) * 4).astype(np.float32)
    model = streamed(tmp_path, x, (16, 32, 32, 32), method, 0.95, max_error=1e-3)
    assert 1 < model.info.passes <= 4
    assert model_error(x, model) <= 1e-3


def test_hosvd_shares_its_passes_between_modes(tmp_path, cube):
    assert streamed(tmp_path, cube, (48, 96, 96), "hosvd", 0.95, rank=8).info.passes == 4


def test_collinear_cp_takes_few_passes(tmp_path):
    rng = np.random.default_rng(0)
    factors = [
        np.linalg.qr(rng.standard_normal((160, 8))).Q @ np.linalg.cholesky(0.9 + 0.1 * np.eye(8)).T
        for _ in "abc"
    ]
    x = np.einsum("ir,jr,kr->ijk", *factors, optimize=True)
    x += 0.01 * np.sqrt(np.mean(x**2)) * rng.standard_normal(x.shape)
    model = streamed(tmp_path, x, (40, 40, 40), "cp", rank=8)
    assert model.info.passes <= 5
    assert model.info.relative_error < 0.01


@pytest.mark.parametrize("method", ["als", "hooi-sweeps"])
@pytest.mark.parametrize("shape", [(160, 150, 140), (44, 42, 40, 38), (20, 19, 18, 17, 16)])
def test_plain_sweeps_take_two_passes_each(tmp_path, method, shape):
    x = planted(shape, 6, 0.1)
    model = streamed(tmp_path, x, [size // 2 for size in shape], method, 0.9, rank=3, max_iter=5, tol=0)
    assert (len(model.info.history), model.info.passes) == (5, 10)
    assert model.info.relative_error == pytest.approx(model_error(x, model))


@pytest.mark.parametrize("method", FITS)
def test_a_tensor_that_fits_is_read_once(tmp_path, method):
    assert (
        streamed(tmp_path, planted((90, 80, 70), 9, 0.3), (30, 40, 35), method, 100, rank=4).info.passes == 1
    )


def test_centring_costs_one_pass(tmp_path, cube):
    plain = streamed(tmp_path / "a", cube, (48, 96, 96), "hooi", rank=8)
    assert (
        streamed(tmp_path / "b", cube + 300, (48, 96, 96), "hooi", rank=8, center=0).info.passes
        == plain.info.passes + 1
    )


def test_opening_planning_and_refusing_read_no_chunk(tmp_path, cube):
    x, reads = counted(tmp_path, cube, (48, 96, 96))
    with (
        budget("1MiB"),
        pytest.raises(tnd.MemoryBudgetError, match=r"needs .* budget is 1.00 MiB.* more memory"),
    ):
        tnd.tucker(x, rank=100)
    assert not reads


def test_a_selection_reads_only_its_chunks(tmp_path, cube):
    x, reads = counted(tmp_path, cube, (48, 96, 96))
    np.testing.assert_array_equal(x[50, :, 100:].values, cube[50, :, 100:])
    assert set(reads) == {"c/1/0/1", "c/1/1/1"}


def test_evaluate_takes_one_pass(tmp_path, cube):
    x, reads = counted(tmp_path, cube, (48, 96, 96))
    tnd.evaluate(tnd.cp(cube, rank=2), x, along="dim_1")
    assert set(reads.values()) == {1}


@pytest.mark.parametrize("method", ["svd", "hosvd", "sthosvd"])
def test_the_long_side_is_cut_into_slabs_when_it_does_not_fit(tmp_path, method):
    x = planted((64, 256, 256), 4, 0.1, np.float32)
    tensor = stored(tmp_path, x, (8, 64, 64))
    with budget("2MB"):
        model = FITS[method](tensor, rank=4)
    assert model.info.relative_error == pytest.approx(model_error(x, model), rel=1e-4)
    assert oracles.at_most(model.info.relative_error, FITS[method](x, rank=4).info.relative_error)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("where", ["threads", "client"])
def test_strips_give_the_products_with_an_unfolding(tmp_path, request, monkeypatch, where, keep):
    monkeypatch.setattr("tnd.engine.tensors.schedule.BLOCK_BYTES", 2**12)
    if where == "client":
        request.getfixturevalue(where)
    x, rng = planted((21, 13, 17, 10), 3, 0.5, complex), np.random.default_rng(0)
    reduced, basis = (np.linalg.qr(gaussian(rng, (size, 4), x.dtype)).Q for size in (10, 13))
    source = Source.of(OpenArray.of(stored(tmp_path, x, (5, 4, 6, 4))))
    image, inner, *kept = source.run(Unfolding(x.shape, (1,), {3: reduced}).both_by_strips(basis, keep))
    matrix = np.einsum("ijkl,lr->jikr", x, reduced.conj()).reshape(13, -1)
    coefficients = basis.conj().T @ matrix
    np.testing.assert_allclose(image, matrix @ coefficients.conj().T)
    np.testing.assert_allclose(inner, coefficients @ coefficients.conj().T)
    np.testing.assert_allclose([each.reshape(-1, 4).T for each in kept], [coefficients] * keep)
    assert (source.executor.passes, source.energy) == (2, pytest.approx(np.linalg.norm(x) ** 2))


@pytest.mark.parametrize("method", ["svd", "tt"])
def test_nothing_as_long_as_the_long_side_is_sent_to_a_pass(tmp_path, monkeypatch, cube, method):
    def run(source, work, *region, original=Source.run):
        if not source.is_kept:
            sent.extend(each.modes for each in work.operands if isinstance(each.array, np.ndarray))
        return original(source, work, *region)

    sent = []
    monkeypatch.setattr(Source, "run", run)
    monkeypatch.setattr(Source, "can_span", lambda source, spec: source.is_kept)
    assert streamed(tmp_path, cube, (48, 48, 48), method, 0.4, rank=8).info.relative_error < 0.1
    assert set(sent) == {(0,)}


@pytest.mark.parametrize("method", ["svd", "hooi", "sthosvd", "tt", "cp"])
@pytest.mark.parametrize(("shape", "dtype"), [((300_000, 6, 5), "f4"), ((4, 100_000, 5), "c16")])
def test_a_long_factor_stays_lazy_and_is_saved(tmp_path, method, shape, dtype):
    x = planted(shape, 3, 0.05, dtype)
    long = int(np.argmax(shape))
    options = {"rank": 3, **({"rows": long} if method == "svd" else {})}
    tensor = stored(tmp_path / "x.zarr", x, [min(size, 1000) for size in shape])
    with budget("6MiB"):
        model = FITS[method](tensor, **options)
        assert sum(isinstance(part.array, da.Array) for part in model.parts) == 1
        model.save(tmp_path / "model.zarr")
        loaded = tnd.load_model(tmp_path / "model.zarr")
    assert model_error(x, loaded) == pytest.approx(model.info.relative_error, rel=1e-4)
    assert model.info.relative_error < 0.05
    assert_same_parts(loaded, FITS[method](x, **options), 1e-2)


@pytest.mark.parametrize(("method", "limit"), [("hooi", 5), ("cp", 10)])
def test_high_orders_take_few_passes_even_with_little_memory(tmp_path, method, limit):
    x = planted((13,) * 6, 3, 0.1, np.float32)
    model = streamed(tmp_path, x, [7] * 6, method, 0.9, rank=3)
    assert model.info.method in ("hooi-sweeps", "als")
    assert model.info.passes <= limit
    assert model_error(x, model) < 0.1


def test_a_graph_does_not_grow_with_the_number_of_chunks():
    def graph_bytes(length):
        data = ZarrArray(
            zarr.create_array({}, shape=(length, 4096, 4096), chunks=(128, 256, 256), dtype="f4"), None
        )
        work = Pass(len, [], PassSpec([Total()]))
        schedule = Source.of(OpenArray.of(data), Resources(16, 1, 2**32, 2**32, client=object())).schedule(
            work.spec
        )
        return len(pickle.dumps(Graph(data, work, schedule).tasks))

    assert graph_bytes(2**17) < 2 * graph_bytes(2**12)


def test_runs_on_a_cluster_are_cut_so_that_each_needs_only_part_of_a_large_operand():
    data = ZarrArray(
        zarr.create_array({}, shape=(2**14, 1024, 1024), chunks=(128, 256, 256), dtype="f4"), None
    )
    long_factor = np.broadcast_to(np.float32(1), (1024, 1024, 24))
    work = Pass(len, [Aligned(long_factor, (1, 2))], PassSpec([Total((0,), (24,))]))
    schedule = Source.of(OpenArray.of(data), Resources(16, 1, 2**32, 2**32, client=object())).schedule(
        work.spec_on_cluster()
    )
    assert max(map(schedule.sent_bytes, schedule.all_runs)) <= long_factor.nbytes / 16
