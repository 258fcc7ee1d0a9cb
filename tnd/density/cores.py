"""The parameters of the five gradient-trained chains, and their likelihood."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from tnd.engine.training.shards import Params, Rows
from tnd.kernels.chain import walk
from tnd.kernels.chain.batches import Arranger, Form, Pieces, Route
from tnd.kernels.chain.exact import Chain

Batch = tuple[tuple[Route, ...], tuple[Pieces, ...]]


def closed(cores: np.ndarray, form: Form) -> Chain:
    """The chain that square cores make between their end vectors."""
    columns = np.split(cores, form.offsets[1:])
    columns[0] = form.end[None] @ columns[0]
    columns[-1] = columns[-1] @ form.end[:, None]
    return Chain(columns, form.squared)


def opened(chain: Chain, form: Form) -> np.ndarray:
    """Square cores that `closed` turns back into the chain."""
    columns, end = list(chain.cores), form.end / form.end.sum()
    columns[0] = end[:, None] @ columns[0]
    columns[-1] = columns[-1] @ end[None]
    return np.concatenate(columns)


def operators(params: Array, scales: Array, form: Form) -> Array:
    scaled = walk.real_operators(params * scales)
    return scaled if form.squared else scaled**2


def _loss(
    params: Array, scales: Array, form: Form, routes: tuple[Route, ...], groups: tuple[Pieces, ...]
) -> Array:
    with jax.default_matmul_precision("highest"):
        chain = operators(params, scales, form)
        weight = sum(pieces.weights.sum() for pieces in groups)
        return weight * walk.log_partition(chain, form) - walk.log_mass(chain, form, routes, groups)


_compiled = partial(jax.jit, static_argnums=(2, 3))
_compiled_loss, _compiled_gradient = _compiled(_loss), _compiled(jax.value_and_grad(_loss))


class Likelihood:
    """The negative log-likelihood of rows of codes. `order` picks the chain's columns from a row.

    A core is the root of its category's frequency times the parameters. Identity matrices then give
    independent columns, and one learning rate suits common and rare categories.
    """

    def __init__(self, form: Form, frequencies: np.ndarray, order: np.ndarray) -> None:
        self.form, self.frequencies, self._order = form, frequencies, order
        self.scales = np.sqrt(frequencies / form.purification).astype(np.float32)[:, None, None, None]
        self._arrange = Arranger(form)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.form, self.frequencies, self._order)

    @property
    def calm(self) -> float:
        """Changes to all cores compound along the chain, so a long one starts closer and steps shorter."""
        return min(1, 32 / len(self.form.sizes)) ** 0.25

    @property
    def has_signs(self) -> bool:
        """A real amplitude cannot change sign without ruling a row out, so a wrong sign tends to stay."""
        return self.form.squared and self.form.purification == 1 and not self.form.is_complex

    def random_start(self, rng: np.random.Generator) -> Params:
        form = self.form
        shape = (1 + form.is_complex, sum(form.sizes), form.purification, form.rank, form.rank)
        noise = 0.05 if self.has_signs else 0.3
        params = rng.normal(scale=noise * self.calm / np.sqrt(form.rank * shape[0]), size=shape)
        params[0] += np.eye(form.rank)
        return params.astype(np.float32)

    def start_from(self, chain: Chain) -> Params:
        cores = opened(chain, self.form)
        parts = (
            [cores.real, cores.imag][: 1 + self.form.is_complex] if self.form.squared else [np.sqrt(cores)]
        )
        return np.stack(parts) / self.scales

    def chain(self, params: Params) -> Chain:
        parts = np.asarray(params, float) * self.scales
        cores = parts[0] + 1j * parts[1] if self.form.is_complex else parts[0]
        return closed(cores if self.form.squared else cores**2, self.form)

    def prepare(self, rows: Rows) -> Batch:
        weights = (
            np.ones(len(rows.cells), np.float32) if rows.weights is None else rows.weights.astype(np.float32)
        )
        return self._arrange(np.ascontiguousarray(rows.cells.T)[self._order], weights)

    def loss(self, params: Params, batch: Batch) -> float:
        return float(_compiled_loss(params, self.scales, self.form, *batch))

    def gradient(self, params: Params, batch: Batch) -> tuple[float, Params]:
        loss, gradient = _compiled_gradient(params, self.scales, self.form, *batch)
        return float(loss), np.asarray(gradient)
