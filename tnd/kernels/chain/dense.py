"""A chain's values on a whole box of cells at once, in JAX: two halves, expanded and joined."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from tnd.kernels.chain.batches import Form
from tnd.kernels.chain.walk import ends, sandwich, side_by_side


def _expand(first: Array, cores: Sequence[Array], purified: bool, backwards: bool) -> Array:
    """The state of every combination of the cores' categories, in C order, from the columns of `first`."""
    states = (first @ first.T if purified else first.T)[None]
    for core in reversed(cores) if backwards else cores:
        core = core.mT if backwards else core
        if purified:
            grown = jax.vmap(jax.vmap(sandwich, (None, 0)), (0, None))(states, side_by_side(core))
        else:
            grown = jnp.einsum("sei,cij->scej", states, core[:, 0])
        states = (grown.swapaxes(0, 1) if backwards else grown).reshape(-1, *grown.shape[2:])
    return states


def masses(cores: Sequence[Array], form: Form) -> Array:
    """T on the box whose categories' operators are `cores`."""
    shape = [len(core) for core in cores]
    cut = min(range(len(shape) + 1), key=lambda at: math.prod(shape[:at]) + math.prod(shape[at:]))
    first, last = (jnp.asarray(end, cores[0].dtype) for end in ends(form))
    purified = form.purification > 1
    left = _expand(first[:, None], cores[:cut], purified, backwards=False)
    right = _expand(last, cores[cut:], purified, backwards=True)
    if purified or not form.squared:
        return (left.reshape(len(left), -1) @ right.reshape(len(right), -1).T).reshape(shape)
    return sum((left[:, 0] @ right[:, part].T) ** 2 for part in range(right.shape[1])).reshape(shape)  # type: ignore[union-attr]


def weighted_log_mass(cores: Sequence[Array], form: Form, weights: Array) -> Array:
    """Σ weights · log T over the box. Cells without weight may have no mass."""
    values = jnp.abs(masses(cores, form)) + jnp.finfo(weights.dtype).tiny
    return (weights * jnp.log(jnp.where(weights > 0, values, 1))).sum()
