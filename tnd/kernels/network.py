"""The network of an embedding: from a cell's vectors to its values. It runs on NumPy and on JAX arrays."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tnd.options.embedding import Combine

#: Weights (outputs, inputs) and biases (outputs), layer by layer.
Layers = Sequence[tuple[Any, Any]]

_NUMBERS_AT_ONCE = 2**17  # in a layer, so that they stay in the cache


def input_width(combine: Combine, rank: int, order: int) -> int:
    return {"concat": rank * order, "outer": rank**order}.get(combine, rank)


def _outer(left: Any, right: Any) -> Any:
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)


def features(vectors: Sequence[Any], hidden: Layers, combine: Combine, inner: Callable[..., Any]) -> Any:
    """From each mode's (cells, rank) to the last layer's inputs. `inner(x, weights)` is x · weightsᵀ."""
    xp = vectors[0].__array_namespace__()
    if combine == "concat":
        x = xp.concatenate(vectors, axis=1)
    else:
        x = reduce({"sum": operator.add, "product": operator.mul, "outer": _outer}[combine], vectors)
    for weights, biases in hidden:
        half = 0.5 * (inner(x, weights) + biases)
        x = half + half * xp.tanh(half)  # SiLU, x / (1 + exp(−x)), in a form that cannot overflow
    return x


def at_cells(tables: Sequence[np.ndarray], layers: Layers, combine: Combine, cells: Any) -> np.ndarray:
    """(cells, channels) at the positions `cells`: (cells, modes), or a range of all cells in C order."""
    layers = [(np.asarray(weights, "f4"), np.asarray(biases, "f4")) for weights, biases in layers]
    values = np.empty((len(cells), len(layers[-1][1])), np.float32)
    step = max(64, _NUMBERS_AT_ONCE // max(max(weights.shape) for weights, _ in layers))
    for start in range(0, len(cells), step):
        piece = cells[start : start + step]
        if isinstance(piece, range):
            piece = np.unravel_index(np.arange(piece.start, piece.stop), [len(table) for table in tables])
        else:
            piece = piece.T
        vectors = [table[at].astype("f4", copy=False) for table, at in zip(tables, piece, strict=True)]
        x = features(vectors, layers[:-1], combine, np.inner)
        values[start : start + step] = np.inner(x, layers[-1][0]) + layers[-1][1]
    return values


def paired(arrays: Sequence[Any]) -> Layers:
    return list(zip(arrays[::2], arrays[1::2], strict=True))


def expand(combine: Combine, order: int, channel: int | None, *parts: np.ndarray) -> np.ndarray:
    """A block, from the vectors of its `order` modes and then the layers. Its channels lie on `channel`."""
    shape = [len(table) for table in parts[:order]]
    values = at_cells(parts[:order], paired(parts[order:]), combine, range(math.prod(shape)))
    values = values.astype(parts[0].dtype, copy=False).reshape(*shape, -1)
    return values[..., 0] if channel is None else np.moveaxis(values, -1, channel)
