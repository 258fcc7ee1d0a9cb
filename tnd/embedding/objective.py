"""The network's error on rows of cells, and the gradient that trains it, compiled by JAX.

After Roy Lederman's DeepTensor, a network f predicts the channels y of a cell from one vector for each of its
indices, rows of a table (indices of all modes, rank). In training, a spread head h beside f's last layer
learns the size s of each cell's error:

    z = combine(vectors + noise · ε),    ε ~ N(0, 1),    s = 0.03 + softplus(h(z))
    cost = Σ over cells of weight · Σ over observed channels of ((f(z) − y)² / s + s) / channels

That is least where f is the cell's mean and s its RMS error, so a few rough regions do not outweigh the
smooth ones. Absolute errors would do that too, but would predict medians. The loss that is reported and
validated is the plain squared error.
"""

import math
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tnd.engine.training.rows import WeightedRows
from tnd.engine.training.sparse import SparseParams, TouchedParams
from tnd.kernels.network import Layers, features, input_width, paired
from tnd.options.embedding import Combine

_STARTING_SIZE = 0.3  # the standard deviation of a vector's entries
_LEAST_SPREAD = 0.03  # in standard deviations of the data; it bounds the weight of an exact cell
_NOISE_ROWS = 2**13  # each cell picks one of so many rows of noise, anew at each step
_PIECE = 1024  # a large batch goes through the network in pieces of so many rows, which stay in the cache


class CellBatch(NamedTuple):
    #: The numbers of the vectors that the cells use, ascending.
    touched: np.ndarray
    #: Padded, as 32-bit words: a cell's slots in `touched`, its values, its weight and its row of noise.
    cells: np.ndarray


@dataclass(frozen=True)
class Regression:
    """The training objective. The network is one flat array, so that a step moves few objects."""

    combine: Combine
    rank: int
    order: int
    hidden: tuple[int, ...]
    channels: int
    noise: float
    #: Compiled code does not depend on it.
    seed: int = field(compare=False)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of each layer's weights and biases, and then of the spread head's."""
        widths = [input_width(self.combine, self.rank, self.order), *self.hidden, self.channels]
        sides = [*pairwise(widths), (widths[-2], 1)]
        return [shape for ins, outs in sides for shape in ((outs, ins), (outs,))]

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def origin(self) -> float:
        """Where vectors start and what they decay to. A product of many factors near 0 would vanish."""
        return float(self.combine in ("product", "outer"))

    def all_layers(self, network: Any) -> Layers:
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        pieces = network.__array_namespace__().split(network, ends[:-1])
        return paired([piece.reshape(shape) for piece, shape in zip(pieces, self.shapes, strict=True)])

    def layers(self, network: np.ndarray) -> Layers:
        return self.all_layers(network)[:-1]

    def _flat(self, arrays: list[np.ndarray]) -> np.ndarray:
        """The flat network of these layers, with a head that gives all cells one spread."""
        return np.concatenate([*arrays, *map(np.zeros, self.shapes[-2:])], axis=None, dtype=np.float32)

    def random_start(self, indices: int) -> SparseParams:
        """Weights of variance 1 / inputs, and biases of zero."""
        rng = np.random.default_rng([self.seed, 3])
        arrays = [(len(s) - 1) * rng.normal(size=s) / math.sqrt(s[-1]) for s in self.shapes[:-2]]
        vectors = rng.standard_normal((indices, self.rank), np.float32) * np.float32(_STARTING_SIZE)
        return SparseParams(self._flat(arrays), vectors)

    def start_from(self, tables: list[np.ndarray], layers: Layers) -> SparseParams:
        network = self._flat([array for layer in layers for array in layer])
        return SparseParams(network, (np.concatenate(tables) - self.origin).astype(np.float32))

    def prepare(self, rows: WeightedRows) -> CellBatch:
        count = len(rows.cells)
        numbers = rows.cells[:, : self.order]
        touched, slots = _distinct(numbers)
        cells = np.zeros((_padded(count), rows.cells.shape[1] + 2), np.uint32)
        cells[:count, :-2] = rows.cells
        cells[:count, : self.order] = slots
        cells.view(np.float32)[:count, -2] = 1 if rows.weights is None else rows.weights
        # By the cell and not by its place in a shard, so that the number of workers makes no difference.
        cells[:count, -1] = numbers @ _noise_factors(self.order)
        return CellBatch(touched, cells)

    def loss(self, params: TouchedParams, batch: CellBatch) -> float:
        return float(_compiled_loss(self, params.network, _padded_table(params.vectors), batch.cells))

    def gradient(self, params: TouchedParams, batch: CellBatch) -> tuple[float, SparseParams]:
        noise = _noise_table(self.seed, self.order * self.rank)
        table = _padded_table(params.vectors)
        step = np.uint32(params.step)
        found = np.asarray(_compiled_gradient(self, params.network, table, batch.cells, noise, step))
        network, vectors = found[1 : 1 + len(params.network)], found[1 + len(params.network) :]
        return float(found[0]), SparseParams(network, vectors.reshape(table.shape)[: len(batch.touched)])


def _distinct(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique` with its inverse. Marking beats sorting while the numbers are not much sparser."""
    if (size := int(numbers.max()) + 1) > 16 * numbers.size:
        return np.unique(numbers, return_inverse=True)
    is_used, slots = np.zeros(size, bool), np.empty(size, np.uint32)
    is_used[numbers] = True
    touched = np.flatnonzero(is_used).astype(np.uint32)
    slots[touched] = np.arange(len(touched))
    return touched, slots[numbers]


def _padded(count: int) -> int:
    """`count` rounded up to one of few sizes, since each size is compiled."""
    unit = max(64, 2 ** (count.bit_length() - 4))
    unit = max(unit, _PIECE // 2) if count > _PIECE + unit else unit
    return -(-count // unit) * unit


def _padded_table(vectors: np.ndarray) -> np.ndarray:
    table = np.zeros((max(1024, 2 ** len(vectors).bit_length()), vectors.shape[1]), np.float32)
    table[: len(vectors)] = vectors
    return table


@cache
def _noise_factors(order: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**32, size=order, dtype=np.uint32) | 1


@cache
def _noise_table(seed: int, width: int) -> Any:
    """Looking noise up costs a small part of drawing it."""
    return jnp.asarray(np.random.default_rng([seed, 4]).standard_normal((_NOISE_ROWS, width), np.float32))


_dot = partial(jnp.matmul, precision="highest")


@jax.custom_vjp
def _inner(x: Any, weights: Any) -> Any:
    return _dot(x, weights.T)


def _inner_backward(inputs: tuple[Any, Any], slopes: Any) -> tuple[Any, Any]:
    """On a CPU, transposing the narrower matrix by itself beats what XLA would fuse, by a sixth of a step."""
    x, weights = inputs
    apart = jax.lax.optimization_barrier
    if x.shape[1] > slopes.shape[1]:
        return _dot(slopes, weights), _dot(apart(slopes.T), x)
    return _dot(slopes, weights), apart(_dot(apart(x.T), slopes)).T


_inner.defvjp(lambda *inputs: (_inner(*inputs), inputs), _inner_backward)


def _cost_and_error(model: Regression, network: Any, vectors: Any, cells: Any) -> tuple[Any, Any]:
    """The cost and the squared error of `cells`, whose vectors are (cells, modes, rank)."""
    numbers = jax.lax.bitcast_convert_type(cells[:, model.order : -1], jnp.float32)
    values, weights = numbers[:, :-1], numbers[:, -1]
    *hidden, last, head = model.all_layers(network)
    # Without hidden layers all cells have one spread, or the head would take a component from the fit.
    outputs = jnp.concatenate([last[0], head[0] * bool(hidden)])
    x = features(jnp.unstack(vectors + model.origin, axis=1), hidden, model.combine, _inner)
    found = _inner(x, outputs) + jnp.concatenate([last[1], head[1]])
    is_seen = ~jnp.isnan(values)
    squares = jnp.mean(jnp.where(is_seen, found[:, :-1] - values, 0) ** 2, axis=1)
    spread = _LEAST_SPREAD + jax.nn.softplus(found[:, -1])
    costs = squares / spread + spread * is_seen.mean(axis=1, dtype=jnp.float32)
    return _dot(weights, costs), _dot(weights, squares)


def _in_pieces(cells: Any) -> Any:
    rows = len(cells) if len(cells) < 2 * _PIECE else math.gcd(len(cells), _PIECE)
    return cells.reshape(-1, rows, cells.shape[1])


@partial(jax.jit, static_argnums=0)
def _compiled_loss(model: Regression, network: Any, table: Any, cells: Any) -> Any:
    def error(piece: Any) -> Any:
        return _cost_and_error(model, network, table[piece[:, : model.order]], piece)[1]

    return jax.lax.map(error, _in_pieces(cells)).sum()


@partial(jax.jit, static_argnums=0)
def _compiled_gradient(model: Regression, network: Any, table: Any, cells: Any, noise: Any, step: Any) -> Any:
    """The squared error, the network's gradient and the table's, in one array."""
    slopes = jax.grad(partial(_cost_and_error, model), (0, 1), has_aux=True)

    def add(totals: Any, piece: Any) -> Any:
        key = (piece[:, -1] + step * np.uint32(0x9E3779B9)) * np.uint32(0x85EBCA6B)
        rows = ((key ^ (key >> 15)) * np.uint32(0xC2B2AE35)) >> (33 - _NOISE_ROWS.bit_length())
        slots = piece[:, : model.order]
        vectors = table[slots] + model.noise * noise[rows].reshape(-1, model.order, model.rank)
        (of_network, of_vectors), loss = slopes(network, vectors, piece)
        return (totals[0] + loss, totals[1] + of_network, totals[2].at[slots].add(of_vectors)), None

    zeros = (jnp.zeros(()), jnp.zeros_like(network), jnp.zeros_like(table))
    totals = jax.lax.scan(add, jax.tree.map(jnp.float32, zeros), _in_pieces(cells))[0]
    return jnp.concatenate([total.ravel() for total in totals])
