"""Tensor trains, with cores of shape (left rank, size, right rank)."""

import numpy as np

from tnd.kernels.cp import balanced_cut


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
