"""Products of a tensor with one matrix for each of some modes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tnd.kernels.boxes import Modes
from tnd.kernels.linalg import left_singular, unfold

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
    found = project_all_but_one(project(tensor, first), second)
    return found | project_all_but_one(project(tensor, second), first)


def to_front(tensor: np.ndarray, modes: Sequence[int]) -> np.ndarray:
    return np.moveaxis(tensor, modes, range(len(modes)))


def from_front(tensor: np.ndarray, modes: Sequence[int]) -> np.ndarray:
    return np.moveaxis(tensor, range(len(modes)), modes)


def projection_kernel(modes: Modes, kept: Modes, block: np.ndarray, *bases: np.ndarray) -> list[np.ndarray]:
    return [to_front(project(block, dict(zip(modes, bases, strict=True))), kept)]


def singular_bases(tensor: np.ndarray, ranks: Mapping[int, int]) -> dict[int, np.ndarray]:
    """The factors of the HOSVD."""
    return {mode: left_singular(unfold(tensor, (mode,)), rank)[0] for mode, rank in ranks.items()}


def trimmed_bases(tensor: np.ndarray, modes: Sequence[int], allowed: float) -> dict[int, np.ndarray]:
    """Singular vectors, less the last ones that save the most parameters for their share of `allowed`."""
    vectors = {mode: left_singular(unfold(tensor, (mode,)))[0] for mode in modes}
    energies = np.abs(project(tensor, vectors)) ** 2
    while True:
        last = {mode: float(energies.take(-1, mode).sum()) for mode in modes if energies.shape[mode] > 1}
        fitting = [mode for mode, energy in last.items() if energy <= allowed]
        if not fitting:
            return {mode: vectors[mode][:, : energies.shape[mode]] for mode in modes}
        mode = min(fitting, key=lambda m: last[m] * energies.shape[m])
        allowed -= last[mode]
        energies = energies[(slice(None),) * mode + (slice(-1),)]
