"""Tensor trains, with cores of shape (left rank, size, right rank)."""

import numpy as np

from tnd.kernels.cp import balanced_cut
from tnd.kernels.linalg import adjoint, left_singular, rank_within


def chain(cores: list[np.ndarray]) -> np.ndarray:
    """Neighbouring cores joined into one."""
    joined = cores[0]
    for core in cores[1:]:
        product = joined.reshape(-1, len(core)) @ core.reshape(len(core), -1)
        joined = product.reshape(len(joined), -1, core.shape[2])
    return joined


def expand(cores: list[np.ndarray]) -> np.ndarray:
    """Each half is joined from its outer end, where the rank is 1, and one product joins the halves."""
    shape = [core.shape[1] for core in cores]
    cut = balanced_cut(shape)
    left = chain(cores[:cut])[0]
    right = chain([core.T for core in reversed(cores[cut:])])[0]
    right = right.reshape(*shape[cut:][::-1], -1).T
    return (left @ right.reshape(len(right), -1)).reshape(shape)


def rounded(
    cores: list[np.ndarray], ranks: list[int] | None, allowed: float
) -> tuple[list[np.ndarray], float]:
    """TT-SVD of a train, to these ranks or else to a squared error of `allowed`; and its error."""
    cores, lost = list(cores), 0.0
    for mode in range(len(cores) - 1, 0, -1):
        basis, triangle = np.linalg.qr(cores[mode].reshape(len(cores[mode]), -1).T)
        cores[mode] = basis.T.reshape(-1, *cores[mode].shape[1:])
        cores[mode - 1] = cores[mode - 1] @ triangle.T
    for mode in range(len(cores) - 1):
        matrix = cores[mode].reshape(-1, cores[mode].shape[2])
        vectors, energies = left_singular(matrix, ranks[mode] if ranks else None)
        rank = ranks[mode] if ranks else rank_within(energies, (allowed - lost) / (len(cores) - 1 - mode))
        lost += float(energies[rank:].sum())
        cores[mode] = vectors[:, :rank].reshape(*cores[mode].shape[:2], rank)
        cores[mode + 1] = np.tensordot(adjoint(vectors[:, :rank]) @ matrix, cores[mode + 1], 1)
    return cores, lost
