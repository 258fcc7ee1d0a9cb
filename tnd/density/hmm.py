"""Baum-Welch for a hidden Markov model with its own transitions and emissions at each position.

The parameters c are expected counts a row: transitions (columns, from, to), emissions (categories, state).

    M-step    p = c + pseudo-counts, normalised. The core of column i is A[x][s, t] = pᵢ(t | s) · pᵢ(x | t)
    E-step    ĉ = p · ∂ log L / ∂p, so differentiating the forward pass gives the backward pass

`gradient` returns c − ĉ. A plain descent step at rate 1 on all rows is then one Baum-Welch iteration
(Rabiner, Proc. IEEE 1989), and a smaller one on a batch is stepwise EM (Liang and Klein, NAACL 2009).
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tnd.density.cores import Likelihood, closed, opened
from tnd.engine.training.shards import Params
from tnd.kernels.chain import walk
from tnd.kernels.chain.batches import ChainBatch, Form
from tnd.kernels.chain.exact import Chain

_PSEUDO_ROWS = 0.05  # for each state, spread over its transitions and again over its emissions
_STARTING_SWITCHES = 0.1  # the weight of a random next state, beside 1 for staying

Pair = tuple[Any, Any]  # transitions and emissions


def _probabilities(counts: Pair, prior: Pair, form: Form) -> Pair:
    transitions, emissions = (own + pseudo for own, pseudo in zip(counts, prior, strict=True))
    totals = jax.ops.segment_sum(emissions, form.owners, len(form.sizes), indices_are_sorted=True)
    return transitions / transitions.sum(axis=2, keepdims=True), emissions / totals[form.owners]


def _cores(probabilities: Pair, form: Form) -> Any:
    transitions, emissions = probabilities
    return (transitions[form.owners] * emissions[:, None, :])[:, None]


def _log_likelihood(probabilities: Pair, form: Form, batch: ChainBatch) -> Array:
    with jax.default_matmul_precision("highest"):
        start = walk.total_weight(batch) * np.log(form.rank).item()
        return walk.log_mass(_cores(probabilities, form), form, batch) - start


@partial(jax.jit, static_argnums=2)
def _loss(counts: Pair, prior: Pair, form: Form, batch: ChainBatch) -> Array:
    return -_log_likelihood(_probabilities(counts, prior, form), form, batch)


@partial(jax.jit, static_argnums=2)
def _expectation(counts: Pair, prior: Pair, form: Form, batch: ChainBatch) -> tuple[Array, Pair]:
    probabilities = _probabilities(counts, prior, form)
    value, slopes = jax.value_and_grad(_log_likelihood)(probabilities, form, batch)
    weight = walk.total_weight(batch)
    log_prior = sum((pseudo * jnp.log(p)).sum() for pseudo, p in zip(prior, probabilities, strict=True))
    change = jax.tree.map(lambda old, p, slope: weight * old - p * slope, counts, probabilities, slopes)
    return -(value + weight * log_prior), change


class BaumWelch(Likelihood):
    """Pseudo-counts keep every row of known categories possible. The loss of `gradient` includes them."""

    def __init__(self, form: Form, frequencies: np.ndarray, order: np.ndarray, rows: float) -> None:
        super().__init__(form, frequencies, order)
        each = max(_PSEUDO_ROWS / rows, 1e-7 / form.rank)
        self._prior = (np.float32(each / form.rank), (each * frequencies[:, None]).astype(np.float32))

    def _counts(self, transitions: np.ndarray, emissions: np.ndarray) -> Params:
        totals = np.add.reduceat(emissions, self.form.offsets)[self.form.owners]
        pair = (transitions / transitions.sum(axis=2, keepdims=True), emissions / totals)
        return tuple((values / self.form.rank).astype(np.float32) for values in pair)

    def random_start(self, rng: np.random.Generator) -> Params:
        """Sticky transitions, so that states carry information far along the chain from the start."""
        rank = self.form.rank
        switches = rng.dirichlet(np.ones(rank), (len(self.form.sizes), rank))
        emissions = self.frequencies[:, None] * rng.gamma(2, size=(len(self.frequencies), rank))
        return self._counts(switches * _STARTING_SWITCHES + np.eye(rank), emissions)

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

    def loss(self, params: Params, batch: ChainBatch) -> float:
        return float(_loss(params, self._prior, self.form, batch))

    def gradient(self, params: Params, batch: ChainBatch) -> tuple[float, Params]:
        loss, change = _expectation(params, self._prior, self.form, batch)
        return float(loss), tuple(map(np.asarray, change))
