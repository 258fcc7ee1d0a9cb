"""Other libraries, each from the same zarr store to a result, with a search for its fastest settings."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
import pyttb
import teneva
import tensorly as tl
import zarr
from sklearn.utils.extmath import randomized_svd
from tensorly import decomposition

#: How long the search for a peer's settings may go on.
SEARCH_SECONDS = 30


def load(path):
    return zarr.open_array(path, mode="r")[...]


def relative_error(x, modelled):
    pairs = zip(x, modelled.reshape(x.shape), strict=True)
    lost, total = np.sum(
        [(np.nansum(np.square(a - b, dtype=float)), np.nansum(np.square(a, dtype=float))) for a, b in pairs],
        0,
    )
    return float(np.sqrt(lost / total))


@dataclass(frozen=True)
class Peer:
    name: str
    #: `(path, **settings) -> function that gives the dense model`; only the call itself is timed.
    fit: Callable
    #: `(path, target error) -> settings to try`, from fastest to most exact.
    candidates: Callable


def ladder(*settings):
    return lambda path, target: settings


def sklearn_svd(rank):
    def fit(path, **settings):
        x = load(path)
        u, s, vh = randomized_svd(x.reshape(len(x), -1), rank, random_state=0, **settings)
        return lambda: (u * s) @ vh

    steps = [{"n_iter": count, "n_oversamples": extra} for count in range(5) for extra in (0, 10)]
    return Peer("scikit-learn randomized_svd", fit, ladder(*steps))


def dask_svd(rank):
    def fit(path, **settings):
        x = da.from_zarr(path)
        # This reshape moves no data. It permutes the columns, which changes neither u nor the error.
        matrix = da.reshape_blockwise(x, (x.shape[0], x.size // x.shape[0]))
        u, _, _ = dask.compute(*da.linalg.svd_compressed(matrix, rank, seed=0, **settings))
        return lambda: u @ (u.T @ load(path).reshape(len(u), -1))

    return Peer("dask svd_compressed", fit, ladder(*({"n_power_iter": count} for count in range(4))))


def tensorly_hooi(rank):
    def fit(path, **settings):
        model = decomposition.tucker(load(path), rank, init="random", tol=0, random_state=0, **settings)
        return lambda: tl.tucker_to_tensor(model)

    return Peer("TensorLy tucker", fit, ladder(*({"n_iter_max": count} for count in (1, 2, 3, 5, 10))))


def pyttb_sthosvd(rank=None, max_error=0.0):
    def fit(path):
        tensor = pyttb.tensor(np.asfortranarray(load(path)), copy=False)
        model = pyttb.hosvd(tensor, max_error, verbosity=0, ranks=rank)
        return lambda: tl.tucker_to_tensor((model.core.data, model.factor_matrices))

    return Peer("pyttb hosvd", fit, ladder({}))


def tensorly_tt(rank):
    def fit(path, **settings):
        model = decomposition.tensor_train(load(path), [1, *rank, 1], **settings)
        return lambda: tl.tt_to_tensor(model)

    return Peer("TensorLy tensor_train", fit, ladder({"svd": "randomized_svd"}, {"svd": "truncated_svd"}))


def teneva_tt(max_error):
    def fit(path, tighten):
        x = load(path)
        norm = np.sqrt(sum(float(np.vdot(row, row)) for row in x.reshape(-1, x.shape[-1] ** 2)))
        cores = teneva.svd(x, max_error * norm / np.sqrt(x.ndim - 1) / tighten)
        return lambda: tl.tt_to_tensor(cores)

    # Its bound is for each bond, and applies to a rescaled remainder, so it needs tightening.
    return Peer("teneva svd", fit, ladder({"tighten": 100}, {"tighten": 1000}))


def tensorly_cp(rank, linesearch):
    def parafac(x, **settings):
        return decomposition.parafac(x, rank, init="random", linesearch=linesearch, **settings)

    def fit(path, **settings):
        model = parafac(load(path), tol=1e-300 if linesearch else 0, **settings)
        return lambda: tl.cp_to_tensor(model)

    def candidates(path, target):
        """The first start that reaches the target, with just the sweeps that it takes; else the best."""
        x, deadline, tried = load(path), time.monotonic() + SEARCH_SECONDS, []
        for seed in range(5):
            errors = []

            def watch(model, error, errors=errors):
                errors.append(error)
                stuck = len(errors) > 10 and errors[-10] - error < 1e-6 * error
                return bool(error <= target or stuck or time.monotonic() > deadline)

            parafac(x, n_iter_max=1000, tol=1e-300, random_state=seed, callback=watch)
            tried.append((max(errors[-1], target), len(errors) - 1, seed))
            if errors[-1] <= target or time.monotonic() > deadline:
                break
        _, sweeps, seed = min(tried)
        yield {"n_iter_max": sweeps, "random_state": seed}

    return Peer("TensorLy parafac" + (", line search" if linesearch else ""), fit, candidates)


def _sweeps():
    return ladder(*({"n_iter_max": round(10 * 1.7**power)} for power in range(9)))


def tensorly_nonnegative_cp(rank):
    def fit(path, **settings):
        model = decomposition.non_negative_parafac_hals(
            load(path), rank, init="random", tol=0, random_state=0, **settings
        )
        return lambda: tl.cp_to_tensor(model)

    return Peer("TensorLy HALS", fit, _sweeps())


def tensorly_masked_cp(rank):
    def fit(path, **settings):
        x = load(path)
        mask = ~np.isnan(x)
        filled = np.where(mask, x, np.nanmean(x))
        model = decomposition.parafac(
            filled, rank, init="random", mask=mask, tol=0, random_state=0, **settings
        )
        return lambda: tl.cp_to_tensor(model)

    return Peer("TensorLy parafac, mask", fit, _sweeps())
