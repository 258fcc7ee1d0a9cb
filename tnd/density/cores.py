"""The likelihood of the five chains that gradients train (Glasser et al., NeurIPS 2019, arXiv:1907.03741).

    loss = Σ over rows of weight · (log Z − log T(x)),    Z = Σₓ T(x)

    positive MPS    T(x) = A₁[x₁] ⋯ A_N[x_N], where each entry of A is a square
    Born machine    T(x) = |A₁[x₁] ⋯ A_N[x_N]|², real or complex
    LPS             T(x) = Σ over k₁ … k_N of |A₁[x₁, k₁] ⋯ A_N[x_N, k_N]|², real or complex

The parameters have shape (1, or 2 if complex; categories of all columns; purification; rank; rank).
"""

import jax
import numpy as np
from jax import Array

from tnd.engine.training.rows import WeightedRows
from tnd.engine.training.shards import Params
from tnd.kernels.chain import walk
from tnd.kernels.chain.batches import Arranger, ChainBatch, Form
from tnd.kernels.chain.exact import Chain
from tnd.models.density.model import DensityModel


def closed(cores: np.ndarray, form: Form) -> Chain:
    """The chain that square cores make between their end vectors."""
    columns = np.split(cores, form.offsets[1:])
    columns[0] = form.end[None] @ columns[0]
    columns[-1] = columns[-1] @ form.end[:, None]
    return Chain(columns, form.squared)


def opened(chain: Chain, form: Form) -> np.ndarray:
    """Square cores that `closed` turns back into the chain."""
    columns = list(chain.cores)
    end = form.end / form.end.sum()
    columns[0] = end[:, None] @ columns[0]
    columns[-1] = columns[-1] @ end[None]
    return np.concatenate(columns)


def operators(params: Array, scales: Array, form: Form) -> Array:
    scaled = walk.real_operators(params * scales)
    return scaled if form.squared else scaled**2


def _loss(params: Array, scales: Array, form: Form, batch: ChainBatch) -> Array:
    with jax.default_matmul_precision("highest"):
        chain = operators(params, scales, form)
        return walk.total_weight(batch) * walk.log_partition(chain, form) - walk.log_mass(chain, form, batch)


_compiled_loss = jax.jit(_loss, static_argnums=2)
_compiled_gradient = jax.jit(jax.value_and_grad(_loss), static_argnums=2)


class Likelihood:
    """The negative log-likelihood of rows of codes. `order` picks the chain's columns from a row.

    A core is the root of its category's frequency times the parameters. Identity matrices then give
    independent columns, and one learning rate suits common and rare categories.
    """

    def __init__(self, form: Form, frequencies: np.ndarray, order: np.ndarray) -> None:
        self.form, self.frequencies, self._order = form, frequencies, order
        self.scales = np.sqrt(frequencies / form.purification).astype(np.float32)[:, None, None, None]
        self._arrange = Arranger(form)

    @property
    def damping(self) -> float:
        """The factor on the starting noise and on the rate. Changes compound along a long chain."""
        return min(1, 32 / len(self.form.sizes)) ** 0.25

    @property
    def has_real_amplitudes(self) -> bool:
        """Whether it is a real Born machine, whose amplitudes cannot change sign without ruling rows out."""
        return self.form.squared and self.form.purification == 1 and not self.form.is_complex

    def start(self, number: int, seed: int, init: DensityModel | None) -> Params:
        """The parameters that start `number` begins with: random, or for the first those of `init`."""
        if init is not None and number == 0:
            return self.start_from(init.chain)
        return self.random_start(np.random.default_rng([seed, number]))

    def random_start(self, rng: np.random.Generator) -> Params:
        form = self.form
        shape = (1 + form.is_complex, sum(form.sizes), form.purification, form.rank, form.rank)
        noise = 0.05 if self.has_real_amplitudes else 0.3
        params = rng.normal(scale=noise * self.damping / np.sqrt(form.rank * shape[0]), size=shape)
        params[0] += np.eye(form.rank)
        return params.astype(np.float32)

    def start_from(self, chain: Chain) -> Params:
        cores = opened(chain, self.form)
        parts = [cores.real, cores.imag] if self.form.squared else [np.sqrt(cores)]
        return np.stack(parts[: 1 + self.form.is_complex]) / self.scales

    def chain(self, params: Params) -> Chain:
        parts = np.asarray(params, float) * self.scales
        cores = parts[0] + 1j * parts[1] if self.form.is_complex else parts[0]
        return closed(cores if self.form.squared else cores**2, self.form)

    def prepare(self, rows: WeightedRows) -> ChainBatch:
        codes = np.ascontiguousarray(rows.cells.T)[self._order]
        return self._arrange(codes, rows.row_weights().astype(np.float32))

    def loss(self, params: Params, batch: ChainBatch) -> float:
        return float(_compiled_loss(params, self.scales, self.form, batch))

    def gradient(self, params: Params, batch: ChainBatch) -> tuple[float, Params]:
        loss, gradient = _compiled_gradient(params, self.scales, self.form, batch)
        return float(loss), np.asarray(gradient)
