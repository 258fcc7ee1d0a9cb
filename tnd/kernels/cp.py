"""Products of a tensor with CP factors.

Here a factor has one row for each component, so that several starts stack into one matrix product.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tnd.kernels.boxes import Modes


def khatri_rao(factors: Sequence[np.ndarray]) -> np.ndarray:
    """(components, size of each factor) -> (components, product of the sizes), in C order."""
    product = factors[0]
    for factor in factors[1:]:
        product = np.einsum("ri,rj->rij", product, factor).reshape(len(factor), -1)
    return product


def balanced_cut(shape: Sequence[int]) -> int:
    """Where to cut the modes in two so that the larger side has the fewest cells."""
    return min(range(1, len(shape)), key=lambda cut: max(math.prod(shape[:cut]), math.prod(shape[cut:])))


def expand(weights: np.ndarray, *factors: np.ndarray) -> np.ndarray:
    """The tensor of factors with one column for each component."""
    shape, rows = [len(factor) for factor in factors], [factor.T for factor in factors]
    cut = balanced_cut(shape)
    return (khatri_rao([weights[:, None], *rows[:cut]]).T @ khatri_rao(rows[cut:])).reshape(shape)


def contract_outside(tensor: np.ndarray, window: Modes, factors: Sequence[np.ndarray]) -> np.ndarray:
    """Sum each component's conjugate against all modes but the consecutive `window`.

    `factors` are those of the other modes. The result has shape (components, *window's sizes).
    """
    before, after = factors[: window[0]], factors[window[0] :]
    sizes = tensor.shape[window[0] : window[-1] + 1]
    left, right = (khatri_rao(side).conj() if side else None for side in (before, after))
    if right is not None and (left is None or right.shape[1] >= left.shape[1]):
        result = right @ tensor.reshape(-1, right.shape[1]).T
        if left is not None:
            result = left[:, None, :] @ result.reshape(*left.shape, -1)
    else:
        assert left is not None
        result = left @ tensor.reshape(left.shape[1], -1)
        if right is not None:
            result = result.reshape(len(right), -1, right.shape[1]) @ right[:, :, None]
    return result.reshape(-1, *sizes)


def contract_inside(partial: np.ndarray, factors: Sequence[np.ndarray], keep: int) -> np.ndarray:
    """Finish `contract_outside` for one mode of the window, whose factors are `factors`: the MTTKRP."""
    components = len(partial)
    if keep + 1 < len(factors):
        right = khatri_rao(factors[keep + 1 :]).conj()
        partial = partial.reshape(components, -1, right.shape[1]) @ right[:, :, None]
    if keep > 0:
        left = khatri_rao(factors[:keep]).conj()
        partial = left[:, None, :] @ partial.reshape(components, left.shape[1], -1)
    return partial.reshape(components, -1)


def mttkrp(tensor: np.ndarray, factors: Sequence[np.ndarray]) -> np.ndarray:
    """The tensor summed against the conjugated factors of all modes but the first: (components, its size)."""
    cut = balanced_cut(tensor.shape)
    contracted = contract_outside(tensor, tuple(range(cut)), factors[cut - 1 :])
    return contract_inside(contracted, [factors[0], *factors[: cut - 1]], 0)  # the first is not looked at


def row_gram(factor: np.ndarray) -> np.ndarray:
    return factor.conj() @ factor.mT


def normal_matrix(grams: Sequence[np.ndarray], mode: int) -> np.ndarray:
    """The elementwise product of the other modes' Gram matrices."""
    return reduce(np.multiply, (gram for other, gram in enumerate(grams) if other != mode))


def unit_rows(factors: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each component's weight, and its factors at unit length."""
    lengths = [np.linalg.norm(factor, axis=-1, keepdims=True) for factor in factors]
    units = [
        np.where(length > 0, factor / np.where(length > 0, length, 1), factor.shape[-1] ** -0.5)
        for factor, length in zip(factors, lengths, strict=True)
    ]
    return np.prod(lengths, axis=0)[..., 0], units
