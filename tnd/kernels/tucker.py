"""Products of a tensor with one matrix for each of some modes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tnd.kernels.boxes import Modes

Factors = Mapping[int, np.ndarray]


def mode_product(tensor: np.ndarray, matrix: np.ndarray, mode: int) -> np.ndarray:
    """Sum axis `mode` against the rows of `matrix`; its columns take the axis's place."""
    before, size, after = tensor.shape[:mode], tensor.shape[mode], tensor.shape[mode + 1 :]
    if math.prod(after) == 1:
        product = tensor.reshape(-1, size) @ matrix
    elif math.prod(after) < 8:
        # Too many tiny products otherwise.
        return np.ascontiguousarray(np.moveaxis(np.tensordot(tensor, matrix, (mode, 0)), -1, mode))
    else:
        product = matrix.T @ tensor.reshape(math.prod(before), size, -1)
    return product.reshape(*before, matrix.shape[1], *after)


def _most_shrinking_first(matrices: Factors) -> list[int]:
    return sorted(matrices, key=lambda mode: matrices[mode].shape[1] / matrices[mode].shape[0])


def multiply(tensor: np.ndarray, matrices: Factors) -> np.ndarray:
    for mode in _most_shrinking_first(matrices):
        tensor = mode_product(tensor, matrices[mode], mode)
    return tensor


def project(tensor: np.ndarray, bases: Factors) -> np.ndarray:
    """The tensor's coordinates in orthonormal bases."""
    return multiply(tensor, {mode: basis.conj() for mode, basis in bases.items()})


def expand(core: np.ndarray, factors: Factors) -> np.ndarray:
    return multiply(core, {mode: factor.T for mode, factor in factors.items()})


def without(factors: Factors, *modes: int) -> dict[int, np.ndarray]:
    return {mode: factor for mode, factor in factors.items() if mode not in modes}


def project_all_but_one(tensor: np.ndarray, bases: Factors) -> dict[int, np.ndarray]:
    """For each mode, the tensor projected on the bases of all the others.

    A dimension tree: only two of the products touch the whole tensor.
    """
    modes = _most_shrinking_first(bases)
    if len(modes) == 1:
        return {modes[0]: tensor}
    first, second = without(bases, *modes[1::2]), without(bases, *modes[::2])
    return project_all_but_one(project(tensor, first), second) | project_all_but_one(
        project(tensor, second), first
    )


def to_front(tensor: np.ndarray, modes: Sequence[int]) -> np.ndarray:
    return np.moveaxis(tensor, modes, range(len(modes)))


def from_front(tensor: np.ndarray, modes: Sequence[int]) -> np.ndarray:
    return np.moveaxis(tensor, range(len(modes)), modes)


def projection_kernel(modes: Modes, kept: Modes, block: np.ndarray, *bases: np.ndarray) -> list[np.ndarray]:
    return [to_front(project(block, dict(zip(modes, bases, strict=True))), kept)]
