import dask
import numpy as np
import pytest
import tensorly as tl
import xarray as xr

import tnd

RANDOM = {
    "cp": lambda: tl.random.random_cp((12, 6, 8), 3, normalise_factors=False, random_state=0),
    "tucker": lambda: tl.random.random_tucker((12, 6, 8), (4, 3, 2), random_state=0),
    "tt": lambda: tl.random.random_tt((12, 6, 8), (1, 4, 3, 1), random_state=0),
}


@pytest.mark.parametrize("phase", [1, 1j])
def test_tensorly_rebuilds_the_same_tensor(fit, x, phase):
    model = fit(x + phase * x.roll(time=1))
    rebuilt = model.to_tensorly().to_tensor()
    np.testing.assert_allclose(rebuilt.reshape(x.shape), model.reconstruct(), atol=1e-10)


def test_the_converted_arrays_are_copies(fit, x):
    model = fit(x)
    before = model.reconstruct().values
    for factor in model.to_tensorly().factors:
        factor[...] = 0
    np.testing.assert_array_equal(model.reconstruct(), before)


def test_centring_is_not_dropped_silently(fit, x):
    model = fit(x, center="time")
    with pytest.raises(tnd.InputError, match="preprocessed=True"):
        model.to_tensorly()
    anomalies = model.to_tensorly(preprocessed=True).to_tensor().reshape(x.shape)
    np.testing.assert_allclose(anomalies + x.mean("time").values, model.reconstruct(), atol=1e-10)


def test_a_land_mask_is_not_dropped_silently(fit, x):
    x[:, 2, 3] = np.nan
    model = fit(x)
    with pytest.raises(tnd.InputError, match="mask"):
        model.to_tensorly()
    rebuilt = x.copy(data=model.to_tensorly(preprocessed=True).to_tensor().reshape(x.shape))
    xr.testing.assert_allclose(rebuilt.where(x.notnull()), model.reconstruct())


def test_a_model_over_the_budget_is_refused(x):
    model = tnd.cp(x, 3)
    with dask.config.set({"tnd.memory": 100}), pytest.raises(tnd.MemoryBudgetError):
        model.to_tensorly()


@pytest.mark.parametrize("kind", RANDOM)
def test_a_tensorly_model_gets_labels_and_can_be_saved(kind, x):
    given = RANDOM[kind]()
    tnd.from_tensorly(given, like=x).save("m.zarr")
    model = tnd.load_model("m.zarr")
    assert model.kind == kind
    xr.testing.assert_allclose(model.reconstruct(), x.copy(data=given.to_tensor()))
    assert model.relative_error(x) == pytest.approx(np.linalg.norm(x - given.to_tensor()) / np.linalg.norm(x))
    assert model.plot().axes


def test_converted_models_have_tnds_form():
    given = RANDOM["cp"]()
    given.weights = np.array([1.0, -7.0, 0.0])
    model = tnd.from_tensorly(given)
    np.testing.assert_allclose(model.reconstruct(), given.to_tensor(), atol=1e-12)
    np.testing.assert_allclose(model.weights, np.sort(abs(tl.cp_normalize(given).weights))[::-1])
    for factor in model.factors.values():
        np.testing.assert_allclose(np.linalg.norm(factor, axis=0), 1)
    bases = [factor.values for factor in tnd.from_tensorly(RANDOM["tucker"]()).factors.values()]
    bases += [core.values.reshape(-1, core.shape[2]) for core in tnd.from_tensorly(RANDOM["tt"]()).cores[:-1]]
    for basis in bases:
        np.testing.assert_allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-12)


@pytest.mark.parametrize("method", [tnd.cp, tnd.tucker, tnd.tt])
def test_a_round_trip_keeps_parts_and_precision(method, x):
    model = method(x.astype("float32"), rank=3)
    back = tnd.from_tensorly(model.to_tensorly(), like=model)
    assert back.dtype == np.float32
    xr.testing.assert_allclose(back.to_saved()[0], model.to_saved()[0], atol=1e-4)


def test_what_cannot_be_converted_is_named(x):
    with pytest.raises(tnd.InputError, match="not a tuple"):
        tnd.from_tensorly(tuple(RANDOM["cp"]()))
    with pytest.raises(tnd.InputError, match=r"like has shape \(8, 6, 12\)"):
        tnd.from_tensorly(RANDOM["cp"](), like=x.T)
