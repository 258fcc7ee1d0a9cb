"""The few-pass routes against exact dense algorithms, on tensors too large for tnd's own dense path."""

from functools import cache

import dask.array as da
import numpy as np
import pytest
import tensorly as tl
from tensorly.datasets import load_indian_pines
from tensorly.decomposition import parafac, partial_tucker, tucker

import tnd
from tests.support import oracles
from tests.support.oracles import at_most, model_error, planted, smooth
from tests.support.stores import FITS, budget, stored
from tnd.decomposition.cp.core import _pruned

SHAPE = (80, 70, 60)
INDEX = np.arange(1, 61)
INPUTS = {
    "noise": lambda: np.random.default_rng(0).standard_normal(SHAPE),
    "planted": lambda: planted(SHAPE, 6, 0.1, np.float32),
    "more rank than needed": lambda: planted(SHAPE, 3, 0.1),
    "less rank than needed": lambda: planted(SHAPE, 11, 0.1),
    "slow decay": lambda: planted(SHAPE, INDEX**-0.5),
    "fast decay": lambda: planted(SHAPE, 0.2**INDEX, dtype=np.float32),
    "one dominant component": lambda: planted(SHAPE, 1, 0.04, np.float32),
    "tiny noise": lambda: planted(SHAPE, 4, 1e-10),
    "complex": lambda: planted(SHAPE, 1 / INDEX, 0.05, np.complex128),
    "single complex": lambda: planted(SHAPE, 6, 0.05, np.complex64),
    "matrix": lambda: planted((600, 500), INDEX**-0.5, 0.3),
    "thin": lambda: planted((7, 300, 200), 1 / INDEX, 0.1),
    "order 4": lambda: smooth((25, 24, 23, 22)).astype(np.float32),
    "order 6": lambda: planted((9, 8) * 3, 1 / INDEX[:20], 0.1),
}
EXACT = {
    "svd": oracles.svd_error,
    "hosvd": oracles.hosvd_error,
    "sthosvd": oracles.sthosvd_error,
    "hooi": oracles.hooi_error,
    "tt": oracles.tt_error,
}


@cache
def tensor(name):
    return INPUTS[name]()


def check_reported_error(x, model):
    found = model_error(x, model)
    assert model.info.relative_error == pytest.approx(found, rel=0.01, abs=10 * float(np.finfo(x.dtype).eps))
    assert model.reconstruct().dtype == x.dtype
    return found


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("method", EXACT)
def test_error_is_within_a_thousandth_of_the_exact_algorithm(method, name):
    x = tensor(name)
    model = FITS[method](x, rank=6)
    assert model.info.stop_reason == "converged"
    assert at_most(check_reported_error(x, model), EXACT[method](x, 6), x.dtype)


@pytest.mark.parametrize("seed", range(6))
def test_hooi_tells_nearly_equal_components_apart(seed):
    x = planted((600, 500), INDEX**-0.5, 0.3, seed=seed)
    values = np.linalg.svdvals(x)
    rank = 4 + int(np.argmax(values[4:12] / values[3:11]))
    best = np.linalg.norm(values[rank:]) / np.linalg.norm(values)
    assert at_most(tnd.tucker(x, rank).info.relative_error, best)


@pytest.mark.parametrize("name", [name for name in INPUTS if "complex" not in name])
def test_cp_is_as_good_as_tensorlys_best_of_five(name):
    x = tensor(name)
    best = 0.001888138 if name == "order 4" else oracles.cp_error(x, 6)  # that one takes it 2,300 sweeps
    assert at_most(check_reported_error(x, tnd.cp(x, rank=6)), best, x.dtype)


@pytest.mark.parametrize(
    ("method", "shape", "components", "rank", "seed", "memory", "route"),
    [
        ("hooi", (80, 75, 70), 30, 4, 3, "1GB", "hooi"),
        ("hooi", (24, 23, 22, 25), 20, 4, 4, "3MB", "hooi"),
        ("hooi", (9, 8) * 3, 6, 3, 1, "6MB", "hooi-sweeps"),
        ("cp", (24, 23, 22, 25), 20, 4, 3, "3MB", "compressed-als"),
        ("cp", (6, 5, 6, 5, 6, 5, 4, 4), 4, 2, 2, "6MB", "als"),
    ],
)
def test_the_strongest_of_many_like_components_are_kept(
    tmp_path, method, shape, components, rank, seed, memory, route
):
    x = planted(shape, components, 0.1, np.float32, seed)
    with budget(memory):
        model = FITS[method](stored(tmp_path, x, [(size + 1) // 2 for size in shape]), rank)
    assert model.info.method == route
    best = oracles.cp_error(x, rank) if method == "cp" else oracles.hooi_error(x, rank, sweeps=10)
    assert at_most(check_reported_error(x, model), best, x.dtype)


@pytest.mark.parametrize(("share", "route"), [(100, "compressed-als"), (0.5, "compressed-als"), (0.3, "als")])
def test_cp_of_indian_pines_is_as_good_in_any_memory(share, route):
    """0.07648 is the least error found without a penalty; other optima lie up to 0.55% above it."""
    x = np.asarray(load_indian_pines().tensor, np.float32)
    with budget(share * x.nbytes):
        model = tnd.cp(da.from_array(x, chunks=(36, 36, 50)), rank=10)
    assert model.info.method == route
    assert at_most(check_reported_error(x, model), 0.07648)
    assert model.weights.max() < np.linalg.norm(oracles.wide(x))


def test_cp_of_indian_pines_keeps_its_sketch_in_nearly_ample_memory(tmp_path):
    """0.06493 is the least error found without a penalty."""
    x = np.asarray(load_indian_pines().tensor, np.float64)
    with budget(0.9 * x.nbytes):
        model = tnd.cp(stored(tmp_path, x, (37, 37, 200)), rank=16)
    assert model.info.passes <= 6
    assert at_most(check_reported_error(x, model), 0.06493)
    assert "warnings" not in model.summary()


def test_a_start_that_has_no_room_is_refused():
    """Sweeps at rank 1 fit in this budget, but the HOSVD that they need for their start does not."""
    x = np.random.default_rng(0).standard_normal((4000, 12, 10))
    with budget("3MB"):
        tnd.tucker(x, rank=1, method="hooi-sweeps", max_iter=1)
        with pytest.raises(tnd.MemoryBudgetError):
            tnd.tucker(x, rank=1)


@pytest.mark.parametrize("method", ["cp", "als"])
def test_complex_cp_reaches_the_noise(method):
    x = tensor("single complex")
    assert check_reported_error(x, FITS[method](x, rank=6, starts=4)) < 0.05


@pytest.mark.parametrize("name", ["noise", "slow decay", "complex", "matrix"])
def test_singular_values_and_orthonormal_vectors(name):
    x = tensor(name)
    model = tnd.svd(x, rank=6)
    np.testing.assert_allclose(model.s, oracles.left_vectors(x, 0)[1][:6], rtol=2e-3)
    for side in (model.u.values.T, model.vh.values.reshape(6, -1)):
        np.testing.assert_allclose(side @ side.conj().T, np.eye(6), atol=1e-10)


def test_hosvd_factors_are_the_singular_vectors_of_the_unfoldings():
    x = tensor("slow decay")
    for mode, factor in enumerate(tnd.tucker(x, rank=4, method="hosvd").factors.values()):
        overlaps = np.sum(factor.values * oracles.left_vectors(x, mode)[0][:, :4], axis=0)
        np.testing.assert_allclose(np.abs(overlaps), 1, atol=1e-3)


def test_mode_order_is_followed():
    x = tensor("less rank than needed")
    errors = [oracles.sthosvd_error(x, 4, order) for order in ((0, 1, 2), (2, 0, 1))]
    model = tnd.tucker(x, rank=4, method="sthosvd", mode_order=["dim_2", "dim_0", "dim_1"])
    assert model.info.relative_error == pytest.approx(errors[1], rel=1e-4)
    assert model.info.relative_error != pytest.approx(errors[0], rel=1e-3)


@pytest.mark.parametrize("method", ["hooi", "hooi-sweeps", "sthosvd"])
@pytest.mark.parametrize("ranks", [{0: 6, 2: 6}, {1: 6}])
def test_some_dims_only(method, ranks):
    x = oracles.wide(tensor("planted"))
    (core, factors), _ = partial_tucker(x, list(ranks.values()), list(ranks))
    model = FITS[method](x, rank={f"dim_{mode}": rank for mode, rank in ranks.items()})
    assert model.rank == model.core.shape == core.shape
    best = oracles.error(x, tl.tenalg.multi_mode_dot(core, factors, list(ranks)))
    assert at_most(check_reported_error(x, model), best)


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("order 4", 1e-3),
        ("order 4", 1e-5),
        ("fast decay", 3e-6),
        ("tiny noise", 1e-9),
        ("slow decay", 0.3),
        ("planted", 0.15),
        ("noise", 0.5),
        ("complex", 0.1),
        ("matrix", 0.4),
        ("order 6", 0.3),
    ],
)
@pytest.mark.parametrize("method", EXACT)
def test_max_error_is_met_and_not_by_far(method, name, bound):
    x = tensor(name)
    model = FITS[method](x, max_error=bound)
    assert check_reported_error(x, model) <= bound
    # The textbook rule spreads the error evenly over the modes, and gives these ranks.
    values = [oracles.left_vectors(oracles.wide(x), mode)[1] for mode in range(x.ndim)]
    textbook = [np.sum(np.cumsum(v[::-1] ** 2) > bound**2 / x.ndim * np.sum(v**2)) for v in values]
    ranks = np.atleast_1d(model.rank)[: 1 if method in ("svd", "tt") else None]
    assert np.prod(ranks) <= np.prod(np.add(textbook, 2)[: len(ranks)])


def test_tt_at_order_twenty():
    x = planted((2,) * 20, 1 / INDEX[:30], 0.05)
    model = tnd.tt(x, rank=8)
    assert model.rank == (2, 4, *[8] * 15, 4, 2)
    assert at_most(check_reported_error(x, model), oracles.tt_error(x, 8))
    assert check_reported_error(x, tnd.tt(x, max_error=0.2)) <= 0.2


@pytest.mark.parametrize("method", ["cp", "hooi"])
def test_high_orders_fall_back_on_sweeps(method):
    x = planted((6,) * 8, 2, 0.05)
    model = FITS[method](x, rank=2)
    assert model.info.method in ("als", "hooi-sweeps")
    assert check_reported_error(x, model) < 0.05


def test_plain_als_takes_tensorlys_steps():
    x, rng = tensor("slow decay"), np.random.default_rng(1)
    start = [rng.standard_normal((size, 4)) for size in SHAPE]
    expected = parafac(x, 4, init=(np.ones(4), [f.copy() for f in start]), n_iter_max=3, tol=0)
    model = tnd.cp(x, rank=4, method="als", init=start, max_iter=3)
    assert model.info.stop_reason == "max_iter"
    np.testing.assert_allclose(model.reconstruct(), tl.cp_to_tensor(expected), atol=1e-8)


def test_plain_hooi_takes_tensorlys_steps():
    x, rng = tensor("slow decay"), np.random.default_rng(1)
    start = [np.linalg.qr(rng.standard_normal((size, 4))).Q for size in SHAPE]
    expected = tucker(x, [4] * 3, init=(np.ones((4, 4, 4)), list(start)), n_iter_max=2, tol=0)
    model = tnd.tucker(x, rank=4, method="hooi-sweeps", init=start, max_iter=2)
    np.testing.assert_allclose(model.reconstruct(), tl.tucker_to_tensor(expected), atol=1e-8)


@pytest.mark.parametrize("method", ["cp", "hooi"])
def test_a_given_start_is_improved_and_left_unchanged(method, tmp_path):
    x = tensor("slow decay")
    rough = FITS[method](x, rank=5, method="als" if method == "cp" else "hooi-sweeps", max_iter=1)
    rough.save(tmp_path / "rough.zarr")
    before = [part.array.copy() for part in rough.parts]
    model = FITS[method](x, rank=5, init=rough)
    assert model.info.history[0] < rough.info.relative_error
    assert FITS[method](x, rank=5, init=tmp_path / "rough.zarr").info.history == pytest.approx(
        model.info.history
    )
    for part, copy in zip(rough.parts, before, strict=True):
        np.testing.assert_array_equal(part.array, copy)


def test_cp_finds_every_component_at_a_high_rank():
    x = planted((110, 100, 90), 64, 0.1, np.float32)
    assert check_reported_error(x, tnd.cp(x, rank=64)) < 0.0995


def test_pruning_joins_a_component_that_is_split_along_one_mode():
    rng = np.random.default_rng(0)
    factors = [rng.standard_normal((3, size)) for size in (9, 8, 7)]
    split = [factor[[0, 1, 2, 2]] for factor in factors]
    split[1][2:] = factors[1][2] / 2 + np.outer([1, -1], 5 * rng.standard_normal(8))
    whole, pruned = (np.einsum("ri,rj,rk->ijk", *rows) for rows in (factors, _pruned(split, 3)))
    np.testing.assert_allclose(pruned, whole, atol=1e-3)


def two_clean_modes():
    """Of Tucker rank (3, 3, 9), and noise."""
    rng = np.random.default_rng(0)
    x = tl.tucker_to_tensor(
        (rng.standard_normal((3, 3, 9)), [rng.standard_normal((120, r)) for r in (3, 3, 9)])
    )
    return x + 0.05 * x.std() * rng.standard_normal(x.shape)


@pytest.mark.parametrize(
    "make",
    [
        lambda: planted((130, 120, 110), 3, 0.1, np.float32),
        lambda: planted((130, 120, 110), 3, 1e-5, np.float32),
        lambda: planted((130, 120, 110), 3, 0.05, np.complex128),
        lambda: planted((130, 120, 110), [1, 1, 1, 0.1, 0.1], 0.01),
        lambda: planted((130, 120, 110), 1 / INDEX),
        two_clean_modes,
        lambda: two_clean_modes().T,
    ],
)
def test_hooi_on_tensors_that_are_large_beside_their_rank(make):
    x = make()
    model = tnd.tucker(x, rank=3)
    assert model.info.stop_reason == "converged"
    assert at_most(check_reported_error(x, model), oracles.hooi_error(x, 3, sweeps=5), x.dtype)


@pytest.mark.parametrize(
    ("method", "shape", "route"),
    [
        ("svd", (20, 10, 8), "dense"),
        ("svd", (100, 60, 50), "krylov"),
        ("cp", (70_000, 6, 7), "compressed-als, long mode folded away"),
        ("tucker", (200_000, 6, 7), "hooi, long mode folded away"),
    ],
)
def test_the_route_that_was_taken_is_named(method, shape, route):
    assert getattr(tnd, method)(planted(shape, 2, 0.1, np.float32), 2).info.method == route
