"""Baum-Welch for a hidden Markov model with its own transitions and emissions at each position.

The parameters are expected counts a row. The E-step is the gradient of the chain's log-likelihood with
respect to the log-probabilities. `gradient` returns the old counts less the new, so a plain descent step
at rate 1 on all rows is one Baum-Welch iteration, and a smaller one on a batch is stepwise EM.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tnd.density.cores import Batch, Likelihood, closed, opened
from tnd.engine.training.shards import Params
from tnd.kernels.chain import walk
from tnd.kernels.chain.batches import Form, Pieces, Route
from tnd.kernels.chain.exact import Chain

_PSEUDO_ROWS = 0.05  # for each state, spread over its transitions and again over its emissions
_LEAK = 0.1

Pair = tuple[Any, Any]  # transitions (columns, from, to) and emissions (categories, state)


def _probabilities(counts: Pair, prior: Pair, form: Form) -> Pair:
    transitions, emissions = (own + pseudo for own, pseudo in zip(counts, prior, strict=True))
    totals = jax.ops.segment_sum(emissions, form.owners, len(form.sizes), indices_are_sorted=True)
    return transitions / transitions.sum(axis=2, keepdims=True), emissions / totals[form.owners]


def _cores(probabilities: Pair, form: Form) -> Any:
    transitions, emissions = probabilities
    return (transitions[form.owners] * emissions[:, None, :])[:, None]


def _log_likelihood(
    probabilities: Pair, form: Form, routes: tuple[Route, ...], groups: tuple[Pieces, ...]
) -> Array:
    with jax.default_matmul_precision("highest"):
        start = sum(pieces.weights.sum() for pieces in groups) * np.log(form.rank).item()
        return walk.log_mass(_cores(probabilities, form), form, routes, groups) - start


@partial(jax.jit, static_argnums=(2, 3))
def _loss(
    counts: Pair, prior: Pair, form: Form, routes: tuple[Route, ...], groups: tuple[Pieces, ...]
) -> Array:
    return -_log_likelihood(_probabilities(counts, prior, form), form, routes, groups)


@partial(jax.jit, static_argnums=(2, 3))
def _expectation(
    counts: Pair, prior: Pair, form: Form, routes: tuple[Route, ...], groups: tuple[Pieces, ...]
) -> tuple[Array, Pair]:
    probabilities = _probabilities(counts, prior, form)
    value, slopes = jax.value_and_grad(_log_likelihood)(probabilities, form, routes, groups)
    weight = sum(pieces.weights.sum() for pieces in groups)
    log_prior = sum((pseudo * jnp.log(p)).sum() for pseudo, p in zip(prior, probabilities, strict=True))
    change = jax.tree.map(lambda old, p, slope: weight * old - p * slope, counts, probabilities, slopes)
    return -(value + weight * log_prior), change


class Markov(Likelihood):
    """Pseudo-counts keep every row of known categories possible. The loss of `gradient` includes them."""

    def __init__(self, form: Form, frequencies: np.ndarray, order: np.ndarray, rows: float) -> None:
        super().__init__(form, frequencies, order)
        self._rows = rows
        each = max(_PSEUDO_ROWS / rows, 1e-7 / form.rank)
        self._prior = (np.float32(each / form.rank), (each * frequencies[:, None]).astype(np.float32))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (*super().__reduce__()[1], self._rows)

    def _counts(self, transitions: np.ndarray, emissions: np.ndarray) -> Params:
        totals = np.add.reduceat(emissions, self.form.offsets)[self.form.owners]
        pair = (transitions / transitions.sum(axis=2, keepdims=True), emissions / totals)
        return tuple((values / self.form.rank).astype(np.float32) for values in pair)

    def random_start(self, rng: np.random.Generator) -> Params:
        """Sticky transitions, so that states carry information far along the chain from the start."""
        rank = self.form.rank
        transitions = rng.dirichlet(np.ones(rank), (len(self.form.sizes), rank)) * _LEAK + np.eye(rank)
        emissions = self.frequencies[:, None] * rng.gamma(2, size=(len(self.frequencies), rank))
        return self._counts(transitions, emissions)

    def start_from(self, chain: Chain) -> Params:
        cores = opened(chain, self.form)[:, 0] + 1e-30
        transitions, emissions = np.add.reduceat(cores, self.form.offsets), cores.sum(axis=1)
        if len(chain.cores) > 1:  # the last core has its states summed out, so let each state stay
            last = slice(self.form.offsets[-1], None)
            transitions[-1], emissions[last] = np.eye(self.form.rank), cores[last].sum(axis=2)
        return self._counts(transitions, emissions)

    def chain(self, params: Params) -> Chain:
        pair = jax.jit(_probabilities, static_argnums=2)(params, self._prior, self.form)
        return closed(_cores((np.asarray(pair[0], float), np.asarray(pair[1], float)), self.form), self.form)

    def loss(self, params: Params, batch: Batch) -> float:
        return float(_loss(params, self._prior, self.form, *batch))

    def gradient(self, params: Params, batch: Batch) -> tuple[float, Params]:
        loss, change = _expectation(params, self._prior, self.form, *batch)
        return float(loss), tuple(map(np.asarray, change))
