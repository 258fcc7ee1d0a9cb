"""The differentiable walk along a chain, in JAX.

`operators` K has shape (categories of all columns, purification, real rank, real rank). A row's state goes
through its columns from left to right: a vector as v ← v K[x], or a matrix as ρ ← Σₖ K[x, k]ᵀ ρ K[x, k].
A missing cell sums that over x. States are rescaled at each step, and the scales' logs add up to log T.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tnd.kernels.chain.batches import ChainBatch, Form, Pieces, WalkPlan, pages

jax.tree_util.register_static(WalkPlan)  # so that a batch is one argument of compiled code


def real_operators(parts: Array) -> Array:
    """One real part as it is; a real and an imaginary part as real matrices of twice the size."""
    if len(parts) == 1:
        return parts[0]
    return jnp.block([[parts[0], parts[1]], [-parts[1], parts[0]]])


def ends(form: Form) -> tuple[np.ndarray, np.ndarray]:
    """The first vector of amplitudes, and the columns that read the last one's real and imaginary parts."""
    last = np.kron(np.eye(1 + form.is_complex), form.end[:, None])
    return last[:, 0], last


def _rescaled(arrays: Array) -> tuple[Array, Array]:
    """Each of the arrays divided by its largest magnitude, which counts as a constant, and those divisors."""
    largest = jnp.abs(lax.stop_gradient(arrays)).max(axis=range(1, arrays.ndim), keepdims=True)
    scales = jnp.where(largest > 0, largest, 1)
    return arrays * (1 / scales), scales.ravel()


def _rescaled_scan(step: Callable[[Array, Any], Array], states: Array, inputs: Any) -> tuple[Array, Array]:
    """Apply `step` along `inputs` to (rows, …) states: the last states and the logs of their lost scales."""
    states, scales = lax.scan(lambda states, at: _rescaled(step(states, at)), states, inputs)
    return states, jnp.log(scales).sum(axis=0)


def _log(mass: Array) -> Array:
    # A rescaled mass below rounding is noise, and an exact zero would make the whole gradient NaN.
    return jnp.log(jnp.abs(mass) + jnp.finfo(mass.dtype).eps ** 2)


@jax.custom_vjp
def _move(states: Array, sources: Array, targets: Array) -> Array:
    """Reorder rows. Knowing the inverse order makes the gradient a gather too, not a slow scatter."""
    return states.at[sources].get(mode="fill", fill_value=0)


_move.defvjp(
    lambda states, sources, targets: (_move(states, sources, targets), (sources, targets)),
    lambda orders, cotangent: (_move(cotangent, orders[1], orders[0]), None, None),
)


@jax.custom_vjp
def _times(tiles: Array, maps: Array) -> Array:
    return tiles @ maps


# Without the barrier XLA folds the transpose into the product, which then takes a slower routine.
_times.defvjp(
    lambda tiles, maps: (tiles @ maps, (tiles, maps)),
    lambda given, cotangent: (cotangent @ given[1].mT, lax.optimization_barrier(given[0].mT) @ cotangent),
)


def _doubled(operators: Array, form: Form) -> Array:
    """The maps ρ ↦ Σ K† ρ K as real matrices: on Re ρ + Im ρ, or on the upper triangle of a real ρ."""
    rank = form.rank
    real, imaginary = operators[:, :, :rank, :rank], operators[:, :, :rank, rank:]

    def outer(left: Array, right: Array) -> Array:
        """Σ_k left[k, i, a] right[k, j, b], indexed by [category, i, a, j, b]."""
        flat = (len(left), -1, rank**2)
        return (left.reshape(flat).mT @ right.reshape(flat)).reshape(-1, rank, rank, rank, rank)

    if form.is_complex:
        both = jnp.concatenate([real, imaginary], axis=1)
        crossed = outer(both, jnp.concatenate([imaginary, -real], axis=1))
        maps = outer(both, both).transpose(0, 1, 3, 2, 4) + crossed.transpose(0, 3, 1, 2, 4)
        return maps.reshape(-1, rank**2, rank**2)
    i, j = np.triu_indices(rank)
    basis = np.eye(rank**2, dtype=operators.dtype)
    upper, lower = basis[i * rank + j], basis[j * rank + i]
    maps = outer(real, real).transpose(0, 1, 3, 2, 4).reshape(-1, rank**2, rank**2)
    return np.maximum(upper, lower) @ (maps @ upper.T)


def _column_sums(maps: Array, form: Form) -> Array:
    return jax.ops.segment_sum(maps, form.owners, len(form.sizes), indices_are_sorted=True)


def _table(operators: Array, form: Form, plan: WalkPlan) -> tuple[Array, Array | None]:
    """What the walk looks up for each symbol and, if that is scaled, the log of what it leaves out."""
    if plan.states == "matrix":
        return operators, None
    maps = operators[:, 0] if plan.states == "vector" else _doubled(operators, form)
    if len(plan.levels) == 1 and not plan.has_missing:
        return maps, None
    identity = jnp.eye(maps.shape[1], dtype=maps.dtype)[None]
    # Unscaled, the product of a few rare categories' maps would underflow.
    maps, scales = _rescaled(jnp.concatenate([maps, _column_sums(maps, form), identity]))
    first = plan.levels[0][1]
    logs = jnp.log(scales)
    table, table_logs = maps[first], logs[first]
    for entries, factors in plan.levels[1:]:
        table, table_logs = table[entries] @ maps[factors], table_logs[entries] + logs[factors]
    return table, table_logs * (2 if form.squared and plan.states == "vector" else 1)


def _summed_over_rows(values: Array, pieces: Pieces) -> Array:
    """The weighted sum, over rows and steps, of a value for each symbol."""
    found = values.at[pieces.symbols].get(mode="promise_in_bounds")
    if pieces.slot_rows is not None and pieces.row_slots is not None:
        tile = np.int32(pieces.slot_rows.shape[2] // found.shape[2])
        found = jnp.take_along_axis(found, lax.div(pieces.row_slots, tile), 2, mode="promise_in_bounds")
    return (pieces.weights * found.sum(axis=1)).sum()


def _vector_walk(table: Array, form: Form, plan: WalkPlan, piece: Pieces) -> Array:
    width = table.shape[1]

    @partial(jax.checkpoint, prevent_cse=False)  # looking the maps up again is quicker than keeping them
    def step(states: Array, at: Pieces) -> Array:
        maps = table.at[at.symbols].get(mode="promise_in_bounds")
        if at.slot_rows is None:
            return jnp.einsum("ri,rij->rj", states, maps)
        tiles = _move(states, at.slot_rows, at.row_slots).reshape(len(maps), -1, width)
        return _move(_times(tiles, maps).reshape(-1, width), at.row_slots, at.slot_rows)

    first, last = ends(form)
    if plan.states == "doubled":
        last = np.eye(width, 1)  # the end vector's own outer product, in either basis
        first = last[:, 0]
    states = jnp.broadcast_to(first.astype(table.dtype), (len(piece.weights), width))
    states, logs = _rescaled_scan(step, states, piece._replace(weights=None))
    values = states @ last.astype(table.dtype)
    if form.squared and plan.states == "vector":
        return 2 * logs + _log((values**2).sum(axis=1))
    return logs + _log(values[:, 0])


def side_by_side(operators: Array) -> Array:
    """Stacks of operators, (stacks, …, rank, rank), as (stacks, rank, operators × rank)."""
    rank = operators.shape[-1]
    return operators.reshape(len(operators), -1, rank, rank).swapaxes(1, 2).reshape(len(operators), rank, -1)


def sandwich(rho: Array, operators: Array) -> Array:
    """Σ Kᵀ ρ K over operators that stand side by side, as two plain products."""
    rank = len(rho)
    return operators.reshape(-1, rank).T @ (rho @ operators).reshape(-1, rank)


def _padded(operators: Array) -> Array:
    """The operators, and then the zero operator that fills up pages."""
    return jnp.concatenate([operators, jnp.zeros_like(operators[:1])])


def _matrix_walk(operators: Array, form: Form, piece: Pieces) -> Array:
    """Walk on the matrices ρ, a page at a time."""
    slots, _, is_last = pages(form.sizes)
    operators = _padded(operators)
    by_category = side_by_side(operators)
    paged = not is_last.all()

    def step(states: Array, at: tuple[Array, Array, Pieces]) -> Array:
        page, ends_column, cells = at
        rho = states[:, 0]
        added = jax.vmap(sandwich)(rho, by_category[cells.symbols])
        if cells.missing_rows is not None:
            lacking = rho.at[cells.missing_rows].get(mode="fill", fill_value=0)
            summed = jax.vmap(sandwich, in_axes=(0, None))(lacking, page)
            added = added.at[cells.missing_rows].add(summed, mode="drop")
        if not paged:
            return added[:, None]
        total = states[:, 1] + added
        return jnp.stack([jnp.where(ends_column, total, rho), jnp.where(ends_column, 0, total)], axis=1)

    first, last = (end.astype(operators.dtype) for end in ends(form))
    start = np.stack([np.outer(first, first), 0 * np.outer(first, first)][: 1 + paged])
    states = jnp.broadcast_to(start, (len(piece.weights), *start.shape))
    cells = piece._replace(weights=None)
    states, logs = _rescaled_scan(step, states, (side_by_side(operators[slots]), is_last, cells))
    return logs + _log((states[:, 0] * (last @ last.T)).sum(axis=(1, 2)))


def _environments(start: Any, paged: Array, ends_column: np.ndarray) -> tuple[Array, Array, Array]:
    """With every cell missing: ρ before each page, ρ at the end, and the log of the scale that it lost."""

    def step(states: Any, at: Any) -> Any:
        (rho, total), (page, is_end) = states, at
        total = sandwich(rho, page) + (0 if ends_column.all() else total)
        scale = jnp.maximum(jnp.trace(total), jnp.finfo(total.dtype).tiny)
        if ends_column.all():
            return (total / scale, states[1]), (rho, scale)
        states = jnp.where(is_end, total / scale, rho), jnp.where(is_end, 0, total)
        return states, (rho, jnp.where(is_end, scale, 1))

    (last, _), (before, scales) = lax.scan(step, (start, 0 * start), (side_by_side(paged), ends_column))
    return before, last, jnp.log(scales).sum()


def _squared_log_partition(operators: Array, form: Form) -> Array:
    """log Z. With Lᵢ and Rᵢ the states on each side of column i, its gradient at Kᵢ is 2 Lᵢ Kᵢ Rᵢ / Z.

    That is quicker than differentiating the walk. There is no second derivative.
    """
    slots, columns, is_last = pages(form.sizes)
    first, last = (end.astype(operators.dtype) for end in ends(form))
    paged = _padded(operators)[slots]
    fixed = lax.stop_gradient(paged)
    closing = last @ last.T
    rank = form.real_rank
    left, rho, logs = _environments(np.outer(first, first), fixed, is_last)
    right = _environments(closing, fixed[::-1].mT, np.roll(is_last, 1)[::-1])[0][::-1]
    slopes = ((left @ side_by_side(fixed)).reshape(len(left), -1, rank) @ right).reshape(len(left), rank, -1)
    masses = jax.ops.segment_sum((slopes * side_by_side(paged)).sum(axis=(1, 2)), columns, len(form.sizes))
    change = 2 * jnp.log(jnp.abs(masses) + jnp.finfo(masses.dtype).tiny).sum()
    return logs + _log((rho * closing).sum()) + (change - lax.stop_gradient(change))


def log_partition(operators: Array, form: Form) -> Array:
    """log Z, which is log T of a row whose cells are all missing."""
    if form.squared:
        return _squared_log_partition(operators, form)
    start = jnp.ones((1, form.rank), operators.dtype)
    states, logs = _rescaled_scan(jnp.matmul, start, _column_sums(operators[:, 0], form))
    return logs[0] + jnp.log(states.sum())


def _piece_log_mass(table: Array, form: Form, plan: WalkPlan, piece: Pieces) -> Array:
    if plan.states == "matrix":
        return piece.weights @ _matrix_walk(table, form, piece)
    return piece.weights @ _vector_walk(table, form, plan, piece)


def _log_mass(table: Array, form: Form, plan: WalkPlan, pieces: Pieces) -> Array:
    return lax.map(lambda piece: _piece_log_mass(table, form, plan, piece), pieces).sum()


def _log_mass_with_gradient(table: Array, form: Form, plan: WalkPlan, pieces: Pieces) -> tuple[Array, Array]:
    def add(gradient: Array, piece: Pieces) -> tuple[Array, Array]:
        value, own = jax.value_and_grad(_piece_log_mass)(table, form, plan, piece)
        return gradient + own, value

    gradient, values = lax.scan(add, jnp.zeros_like(table), pieces)
    return values.sum(), gradient


def log_mass(operators: Array, form: Form, batch: ChainBatch) -> Array:
    """The weighted sum of log T over arranged rows."""
    total = jnp.zeros((), operators.dtype)
    for plan, pieces in batch:
        table, logs = _table(operators, form, plan)
        of_scaled = _by_pieces(table, form, plan, pieces)
        total += of_scaled + (0 if logs is None else _summed_over_rows(logs, pieces))
    return total


def total_weight(batch: ChainBatch) -> Any:
    return sum(pieces.weights.sum() for _, pieces in batch)


# Differentiating each piece as soon as it is walked keeps one piece's states in memory, not the batch's.
_by_pieces = jax.custom_vjp(_log_mass, nondiff_argnums=(1, 2))
_by_pieces.defvjp(_log_mass_with_gradient, lambda form, plan, gradient, scale: (scale * gradient, None))
