"""An order of columns that puts those that depend on each other side by side."""

from collections.abc import Sequence

import numpy as np

_LEVELS = 16  # a column's commonest categories, which a sample can tell apart
_ONE_HOT_CELLS, _MOST_ONE_HOT_COLUMNS = 2**23, 8192  # bound the memory of the one-hot rows and of their Gram
_OPTIMAL_LEAVES_UP_TO = 600  # the optimal leaf order takes cubic time


def mutual_information(codes: np.ndarray, weights: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """The mutual information of each pair of columns, over the rows that hold both, less that of chance.

    A column's rarer categories count as one.
    """
    most = max(2, min(_LEVELS, _MOST_ONE_HOT_COLUMNS // len(sizes)))
    levels = np.minimum(sizes, most)
    starts, total = np.cumsum(levels) - levels, int(levels.sum())
    slots = np.empty(codes.shape, np.min_scalar_type(total))
    for column, size in enumerate(sizes):
        by_frequency = np.argsort(-np.bincount(codes[column], weights, size + 1)[1:], kind="stable")
        slot_of_code = np.r_[total, starts[column] + np.minimum(np.argsort(by_frequency), most - 1)]
        slots[column] = slot_of_code[codes[column]]

    joint = np.zeros((total, total), np.float32)
    roots = np.sqrt(weights / weights.sum())
    step = max(1, _ONE_HOT_CELLS // total)
    for start in range(0, len(weights), step):
        part = slots[:, start : start + step]
        one_hot = np.zeros((total + 1, part.shape[1]), np.float32)
        one_hot[part, np.arange(part.shape[1])] = roots[start : start + step]
        joint += one_hot[:-1] @ one_hot[:-1].T

    def x_log_x(values: np.ndarray) -> np.ndarray:
        return values * np.log(np.maximum(values, 1e-30))

    margins = np.add.reduceat(joint, starts, axis=1)
    shared = np.add.reduceat(margins, starts, axis=0)
    own = np.add.reduceat(x_log_x(margins), starts, axis=0)
    together = np.add.reduceat(np.add.reduceat(x_log_x(joint), starts, axis=1), starts, axis=0)
    information = together + x_log_x(shared) - own - own.T
    chance = np.outer(levels - 1, levels - 1) / (2 * max(weights.sum(), np.count_nonzero(weights)))
    return np.maximum(information - chance, 0).astype(float)


def _two_opt(order: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """Reverse stretches of the order while that raises the summed gain between neighbours (2-opt)."""
    gain = np.pad(gain, (0, 1))
    path = np.r_[len(order), order, len(order)]
    for _ in range(20):
        before = path.copy()
        for first in range(1, len(path) - 2):
            inner, outer = path[first:-1], path[first + 1 :]
            change = gain[path[first - 1], inner] + gain[path[first], outer] - gain[inner, outer]
            length = int(change.argmax())
            if change[length] > gain[path[first - 1], path[first]] + 1e-9:
                path[first : first + length + 1] = path[first : first + length + 1][::-1]
        if np.array_equal(path, before):
            break
    return path[1:-1]


def _bond_cost(order: np.ndarray, information: np.ndarray) -> float:
    """A dependence has to pass through every bond between its two columns, so distance costs."""
    places = np.argsort(order)
    return float((information * np.log1p(np.abs(places[:, None] - places))).sum())


def _clustered(information: np.ndarray) -> np.ndarray:
    from scipy.cluster import hierarchy

    pairs = information[np.triu_indices(len(information), 1)]
    optimal = len(information) <= _OPTIMAL_LEAVES_UP_TO
    tree = hierarchy.linkage(pairs.max() - pairs, "average", optimal_ordering=optimal)
    leaves = hierarchy.leaves_list(tree)
    return min(leaves, _two_opt(leaves, information), key=lambda order: _bond_cost(order, information))


def dependence_order(codes: np.ndarray, weights: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """The leaf order of a clustering by mutual information, or the given order where that is as good.

    An order fitted to noise always looks better on its own rows, so it is judged on other rows.
    """
    given = np.arange(len(sizes))
    if len(sizes) < 3 or len(weights) < 2:
        return given
    first_half = np.where(weights > 1, 0.5, np.random.default_rng(0).permutation(len(weights)) % 2)
    halves = [mutual_information(codes, weights * half, sizes) for half in (first_half, 1 - first_half)]
    if _bond_cost(_clustered(halves[0]), halves[1]) >= _bond_cost(given, halves[1]):
        return given
    return _clustered(mutual_information(codes, weights, sizes))
