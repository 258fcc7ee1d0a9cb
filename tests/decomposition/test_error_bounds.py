"""`max_error` is met and errors are truly reported, on tensors too large for tnd's own dense path."""

from functools import cache

import numpy as np
import pytest

import tnd
from tests.support.oracles import model_error, planted
from tests.support.stores import FITS

SHAPES = [(2, 3, 150, 300), (70, 64, 60), (3, 2, 2, 130, 180), (12, 160, 140)]
BY_ERROR = ["svd", "hooi", "hosvd", "sthosvd", "tt"]


@cache
def field(shape, slope, noise, dtype):
    """A random field whose amplitudes fall as a power of the wave number, and white noise."""
    rng = np.random.default_rng(shape)
    waves = np.meshgrid(*(np.fft.fftfreq(size, 1 / size) for size in shape), indexing="ij", sparse=True)
    amplitudes = (1 + sum(wave**2 for wave in waves)) ** (-slope / 2)
    x = np.fft.ifftn(amplitudes * np.fft.fftn(rng.standard_normal(shape))).real
    return (x / np.sqrt(np.mean(x**2)) + noise * rng.standard_normal(shape)).astype(dtype)


def true_error(x, model):
    found = model_error(x, model)
    assert model.info.relative_error == pytest.approx(found, rel=0.01, abs=10 * float(np.finfo(x.dtype).eps))
    return found


def test_tt_with_short_leading_dims():
    x = field(SHAPES[0], 2, 0, "f4")
    assert true_error(x, tnd.tt(x, max_error=0.02)) <= 0.02


@pytest.mark.parametrize(("shape", "ratio"), [*zip(SHAPES, [2.3, 2.4, 1.3, 4], strict=True)])
@pytest.mark.parametrize(("dtype", "slope"), [("f4", 3), ("f8", 8)])
@pytest.mark.parametrize("method", BY_ERROR)
def test_max_error_is_met_and_truly_reported(method, dtype, slope, shape, ratio):
    """The noise is just too faint to be found as a difference of energies, and the bound is not."""
    noise = 25 * float(np.finfo(dtype).eps) ** 0.5
    x = field(shape, slope, noise, dtype)
    bound = ratio * noise
    assert true_error(x, FITS[method](x, max_error=bound)) <= bound


@pytest.mark.parametrize(("dtype", "weakest", "noise"), [("f4", 0.04, 0.009), ("f8", 1e-6, 4e-7)])
@pytest.mark.parametrize(
    ("method", "rank"), [("cp", 3), ("hooi", 3), ("hosvd", 3), ("sthosvd", (4, 4, 3)), ("tt", (4, 3))]
)
def test_faint_noise_counts_in_the_error_at_a_given_rank(method, rank, dtype, weakest, noise):
    x = planted((70, 64, 60), [1, 1, 1, weakest], noise, dtype)
    true_error(x, FITS[method](x, rank=rank))


@pytest.mark.parametrize(("method", "bound"), [("tt", 0.005), ("hooi", 0.02)])
def test_era_interim(public_data, method, bound):
    x = tnd.open_tensor(public_data / "eraint_uvz.nc", "u").values.astype("f4")
    assert true_error(x, FITS[method](x, max_error=bound)) <= bound
