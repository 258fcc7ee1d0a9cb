"""The parameters of the five gradient-trained chains, and their likelihood."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from dask.utils import format_bytes
from jax import Array

from tnd.cluster.resources import Resources
from tnd.engine.training_rows import Params, Rows
from tnd.errors import InputError, MemoryBudgetError
from tnd.kernels.chain import walk
from tnd.kernels.chain.batches import Arranger, Form, Pieces, Route
from tnd.kernels.chain.exact import Chain
from tnd.models.density import DensityModel, as_density
from tnd.options.density import ChainOptions

_COPIES_OF_PARAMETERS = 24  # moments, gradients, the best so far, and the walk's own tables

Batch = tuple[tuple[Route, ...], tuple[Pieces, ...]]


def form_of(options: ChainOptions, sizes: Sequence[int], resources: Resources) -> Form:
    form = Form(
        tuple(sizes),
        options.rank,
        purification=(options.purification or 2) if options.model.endswith("lps") else 1,
        squared=options.model not in ("positive", "hmm"),
        is_complex=options.model.startswith("complex"),
    )
    need = 4 * _COPIES_OF_PARAMETERS * sum(sizes) * form.purification * form.real_rank**2
    if need > (have := min(resources.driver_memory, resources.worker_memory)):
        raise MemoryBudgetError(
            f"rank {form.rank} with {sum(sizes):,} categories needs {format_bytes(need)} and the budget is "
            f"{format_bytes(have)}; lower the rank, or give more memory (--memory, or dask's tnd.memory)"
        )
    return form


def starting_model(options: ChainOptions) -> DensityModel | None:
    if options.init is None:
        return None
    init = as_density(options.init)
    purification = init.chain.cores[0].shape[1]
    if (init.model, init.rank, options.purification or purification) != (
        options.model,
        options.rank,
        purification,
    ):
        raise InputError(f"init is a {init.model} model of rank {init.rank}; ask for the same model and rank")
    return init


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
