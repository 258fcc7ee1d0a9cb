"""The two walks, against enumeration and against each other."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.density import dense_masses, observed
from tnd.density.cores import Likelihood, _compiled_gradient
from tnd.density.hmm import BaumWelch, _expectation
from tnd.engine.training.rows import WeightedRows
from tnd.kernels.chain import draws
from tnd.kernels.chain.batches import Form
from tnd.kernels.chain.exact import Chain
from tnd.kernels.chain.order import mutual_information

KINDS = [(1, False, False), (1, True, False), (1, True, True), (2, True, False), (2, True, True)]


def random_chain(sizes, rank, kind, rng):
    purification, squared, is_complex = kind
    bonds, cores = [1, *[rank] * (len(sizes) - 1), 1], []
    for size, left, right in zip(sizes, bonds, bonds[1:], strict=False):
        real, imaginary = rng.normal(size=(2, size, purification, left, right))
        cores.append(real + 1j * imaginary if is_complex else real if squared else real**2)
    return Chain(cores, squared)


def random_codes(sizes, rows, missing, rng):
    codes = np.stack([rng.integers(1, size + 1, rows) for size in sizes]).astype(np.uint8)
    return codes * (rng.random(codes.shape) >= missing)


chains = st.tuples(
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
    st.sampled_from([1, 2, 5, 13]),
    st.sampled_from(KINDS),
)


@given(chains, st.sampled_from([3, 3000]), st.integers(0, 9))
def test_log_prob_matches_enumeration(shape, rows, seed):
    rng = np.random.default_rng(seed)
    chain = random_chain(*shape, rng)
    masses, codes = dense_masses(chain.cores, chain.squared), random_codes(shape[0], rows, 0.2, rng)
    expected = [np.log(observed(masses, row).sum() / masses.sum()) for row in codes.T[:40]]
    np.testing.assert_allclose(chain.log_prob(codes)[:40], expected, atol=1e-8)


@given(chains, st.integers(0, 9))
def test_fill_takes_each_cells_likeliest_category(shape, seed):
    rng = np.random.default_rng(seed)
    chain = random_chain(*shape, rng)
    masses, codes = dense_masses(chain.cores, chain.squared), random_codes(shape[0], 20, 0.5, rng)
    for row, filled in zip(codes.T, draws.fill(chain, codes).T, strict=True):
        part = observed(masses, row)
        modes = [
            np.moveaxis(part, at, 0).reshape(part.shape[at], -1).sum(axis=1).argmax() + 1
            for at in range(len(row))
        ]
        assert filled.tolist() == np.where(row > 0, row, modes).tolist()


def test_merged_columns_of_exactly_256_symbols():
    rng = np.random.default_rng(0)
    sizes = [16, 16, 1, 255]
    chain, codes = random_chain(sizes, 2, KINDS[0], rng), random_codes(sizes, 20_000, 0.01, rng)
    one_by_one = [chain.log_prob(codes[:, [row]])[0] for row in range(300)]
    np.testing.assert_allclose(chain.log_prob(codes)[:300], one_by_one)


@pytest.mark.parametrize(
    ("sizes", "rank", "kind", "rows"),
    [
        ((2, 3, 2, 2, 2), 3, KINDS[0], 3000),  # merged columns, gathered
        ((2, 40, 1, 3), 12, KINDS[0], 1500),  # tiles of uneven columns
        ((2, 3, 2, 2), 6, KINDS[2], 5000),  # amplitudes, and doubled maps for rows with missing cells
        ((2, 3, 2, 2), 5, KINDS[3], 700),
        ((2, 40, 1, 3), 13, KINDS[4], 100),  # matrices, in pages
    ],
)
def test_training_gradient_matches_differences_of_the_exact_loss(sizes, rank, kind, rows):
    rng, form = np.random.default_rng(0), Form(sizes, rank, *kind)
    objective = Likelihood(form, 1 / np.repeat(sizes, sizes), np.arange(len(sizes)))
    codes, weights = random_codes(sizes, rows, 0.1, rng), rng.random(rows)
    params = objective.random_start(rng)
    loss, gradient = objective.gradient(params, objective.prepare(WeightedRows(codes.T, weights)))

    def exact(params):
        return -weights @ objective.chain(params).log_prob(codes)

    assert loss == pytest.approx(exact(params), rel=1e-5)
    for direction in (
        gradient / np.linalg.norm(gradient),
        rng.normal(size=params.shape) / np.sqrt(params.size),
    ):
        step = 1e-6 * direction.astype(float)
        slope = (exact(params + step) - exact(params - step)) / 2e-6
        assert (gradient * direction).sum() == pytest.approx(
            slope, abs=1e-4 * float(np.linalg.norm(gradient))
        )
    assert not jax.config.jax_enable_x64


def test_a_row_of_very_rare_categories_does_not_underflow_in_merged_columns():
    objective = Likelihood(Form((2,) * 16, 2), np.tile([1, 1e-9], 16), np.arange(16))
    params, codes = objective.random_start(np.random.default_rng(0)), np.full((16, 40_000), 2, np.uint8)
    loss = objective.loss(params, objective.prepare(WeightedRows(codes.T))) / 40_000
    assert loss == pytest.approx(-objective.chain(params).log_prob(codes[:, :1])[0], rel=1e-4)


def test_mutual_information_of_a_copy_and_of_an_independent_column():
    codes = np.array([[1, 1, 2, 2], [2, 2, 1, 1], [1, 2, 1, 2]], np.uint8)
    information = mutual_information(codes, np.full(4, 1e6), [2, 2, 2])
    np.testing.assert_allclose(information[0, 1:], [np.log(2), 0], atol=1e-5)


@pytest.mark.parametrize("kind", ["positive", "complex-born", "complex-lps", "hmm"])
def test_every_matrix_product_asks_for_full_precision(kind):
    """A GPU would otherwise round the factors to ten bits."""
    sizes, rng, is_complex = (3, 8, 8, 8, 8, 2), np.random.default_rng(0), kind.startswith("complex")
    form = Form(sizes, 16, 1 + kind.endswith("lps"), is_complex, is_complex)
    given = form, 1 / np.repeat(sizes, sizes), np.arange(len(sizes))
    objective = BaumWelch(*given, rows=100) if kind == "hmm" else Likelihood(*given)
    compiled, fixed = (
        (_expectation, objective._prior) if kind == "hmm" else (_compiled_gradient, objective.scales)
    )
    batch = objective.prepare(WeightedRows(random_codes(sizes, 2000, 0.02, rng).T))
    program = compiled.lower(objective.random_start(rng), fixed, form, batch).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []
