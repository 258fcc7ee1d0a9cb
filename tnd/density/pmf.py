"""Fits a chain to a given non-negative tensor, by L-BFGS (Liu and Nocedal 1989) in double precision.

With p the tensor scaled to sum to 1, and T, Z and the parameters as in `cores`, the loss is

    KL(p ‖ T / Z) = log Z − Σₓ p(x) log T(x) − entropy(p).

Only the middle term needs the data. For a large tensor, a pass adds it and its gradient up block by block.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import OptimizeResult, minimize

from tnd.density.cores import Likelihood, operators
from tnd.density.plans import TensorFit, gradient_spec
from tnd.engine import progress
from tnd.engine.blas import single_threaded_blas
from tnd.engine.dask_settings import share_the_machine
from tnd.engine.passes import Pass, Sums
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Aligned
from tnd.kernels.chain import dense, walk
from tnd.kernels.chain.batches import Form
from tnd.models.base import FitInfo
from tnd.models.density.model import DensityModel
from tnd.models.density.pmf import Totals, measure
from tnd.options.density import PmfOptions

_IN_ONE_PIECE = 2**18  # cells; up to so many, one compiled call is quicker than a pass
_EXACT = 1e-13  # below this, KL is rounding
_LOOK_BACK = 25  # one iteration can gain next to nothing, so `tol` applies to so many together
_CORRECTIONS = 30  # the past steps from which L-BFGS estimates the curvature

Loss = Callable[[np.ndarray], tuple[float, np.ndarray]]


@contextmanager
def _double_precision() -> Iterator[None]:
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # where older releases have it
    with home.enable_x64(True), jax.default_matmul_precision("highest"):  # both hold for this thread only
        yield


@partial(jax.jit, static_argnums=2)
@jax.value_and_grad
def _cross_entropy(params: Array, scales: Array, form: Form, probabilities: Array) -> Array:
    chain = operators(params, scales, form)
    cores = jnp.split(chain, form.offsets[1:])
    return walk.log_partition(chain, form) - dense.weighted_log_mass(cores, form, probabilities)


_block_gradient = jax.jit(jax.value_and_grad(dense.weighted_log_mass), static_argnums=1)
_operators = jax.jit(operators, static_argnums=2)


def _block_kernel(form: Form, on_workers: bool, block: np.ndarray, *cores: np.ndarray) -> Sums:
    if on_workers:
        share_the_machine()
    with _double_precision():
        value, slopes = _block_gradient(list(cores), form, block)
        return [np.asarray(value), *map(np.asarray, slopes)]


@partial(jax.jit, static_argnums=2)
@jax.value_and_grad
def _normaliser(params: Array, scales: Array, form: Form, slopes: Array) -> Array:
    """log Z, with the gradient of the cross-entropy whose data term has these slopes."""
    chain = operators(params, scales, form)
    return walk.log_partition(chain, form) - (slopes * (chain - jax.lax.stop_gradient(chain))).sum()


def _divergence(source: Source, totals: Totals, objective: Likelihood) -> Loss:
    form, scales = objective.form, objective.scales
    probabilities = jnp.asarray(source.dense() / totals.total) if source.size <= _IN_ONE_PIECE else None

    def loss(params: np.ndarray) -> tuple[float, np.ndarray]:
        if probabilities is not None:
            value, gradient = _cross_entropy(params, scales, form, probabilities)
            return float(value) - totals.entropy, np.asarray(gradient)
        cores = np.split(np.asarray(_operators(params, scales, form)), form.offsets[1:])
        operands = [Aligned(core, (mode,)) for mode, core in enumerate(cores)]
        kernel = partial(_block_kernel, form, source.resources.client is not None)
        with progress.reporting_to(progress.Progress()):
            log_mass, *slopes = source.run(Pass(kernel, operands, gradient_spec(form)))
        value, gradient = _normaliser(params, scales, form, np.concatenate(slopes) / totals.total)
        return float(value) - float(log_mass) / totals.total - totals.entropy, np.asarray(gradient)

    return loss


def _descend(loss: Loss, start: np.ndarray, options: PmfOptions) -> tuple[OptimizeResult, list[float]]:
    history: list[float] = []
    report = progress.current()
    report.begin("L-BFGS", options.max_iter, "iterations")

    def flat_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(flat.reshape(start.shape))
        return value, gradient.ravel()

    def check(intermediate_result: OptimizeResult) -> None:
        history.append(kl := float(intermediate_result.fun))
        report.note(f"KL {kl:.5g}")
        report.advance(1)
        if kl < _EXACT or (len(history) > _LOOK_BACK and history[-1 - _LOOK_BACK] - kl < options.tol * kl):
            raise StopIteration

    limits = {"maxiter": options.max_iter, "maxfun": 20 * options.max_iter + 40, "maxcor": _CORRECTIONS}
    limits |= {"ftol": 0, "gtol": 0}  # `check` decides when to stop
    result = minimize(flat_loss, start.ravel(), jac=True, method="L-BFGS-B", callback=check, options=limits)
    return result, history


def fit_pmf(x: Any, options: PmfOptions) -> DensityModel:
    started = time.perf_counter()
    prepared = TensorFit(x, options)
    source = prepared.source
    totals = measure(source, prepared.labels)
    frequencies = np.maximum(np.concatenate(totals.margins) / totals.total, 1e-12)
    objective = Likelihood(prepared.form, frequencies, np.arange(source.order))

    fits = []
    with _double_precision(), single_threaded_blas:
        loss = _divergence(source, totals, objective)
        for number in range(options.starts):
            start = objective.start(number, options.seed, prepared.init)
            fits.append(_descend(loss, start.astype(float), options))
            if fits[-1][0].fun < _EXACT:
                break
    best, history = min(fits, key=lambda fit: fit[0].fun)
    unfinished = len(history) >= options.max_iter
    details: dict[str, Any] = {"iterations": len(history)}
    if unfinished and "max_iter" not in options.model_fields_set:
        details["warnings"] = [f"KL was still falling after {options.max_iter} iterations; raise max_iter"]
        logging.getLogger("tnd").warning(details["warnings"][0])
    info = FitInfo(
        method="l-bfgs",
        loss=max(0.0, float(best.fun)),
        passes=source.executor.passes,
        seconds=time.perf_counter() - started,
        stop_reason="max_iter" if unfinished else "converged",
        history=tuple(history),
        details=details,
        options=options.record(),
        inputs=source.origin.paths,
    )
    return DensityModel(
        model=options.model,
        rank=options.rank,
        chain=objective.chain(best.x.reshape(start.shape)),
        chain_categories=prepared.categories,
        columns=tuple(column.column for column in prepared.categories),
        info=info,
    )
