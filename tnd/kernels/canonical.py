"""One form for each kind of model, so that equal fits give equal arrays.

The largest entry of each vector is made positive, except along the `free` mode, which takes up the signs.
"""

from collections.abc import Sequence

import numpy as np

from tnd.kernels.cp import unit_rows
from tnd.kernels.linalg import left_singular, peak_phases, unfold
from tnd.kernels.tucker import Factors, mode_product


def cp_form(
    weights: np.ndarray, factors: Sequence[np.ndarray], signed: Sequence[int] = ()
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Unit columns, and non-negative weights in falling order.

    Signs are fixed only along the `signed` modes, the first of which is the free one.
    """
    lengths, rows = unit_rows([factor.T for factor in factors])
    rows[0] = rows[0] * np.where(weights == 0, 1, np.sign(weights))[:, None]
    weights = np.abs(weights) * lengths
    order = np.argsort(-weights, kind="stable")
    units = [factor[order].T for factor in rows]
    for mode in signed[1:]:
        phases = peak_phases(units[mode])
        units[mode] = units[mode] / phases
        units[signed[0]] = units[signed[0]] * phases
    return weights[order], units


def tucker_form(
    core: np.ndarray, factors: Factors, free: int, rotate: bool
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """With `rotate`, the core's slices are made orthogonal and put in falling order."""
    result = dict(sorted(factors.items()))
    for mode in sorted(result, key=lambda mode: mode == free):
        if rotate:
            rotation, _ = left_singular(unfold(core, (mode,)), core.shape[mode])
            core, result[mode] = mode_product(core, rotation.conj(), mode), result[mode] @ rotation
        phases = peak_phases(unfold(core, (mode,)).T).conj() if mode == free else peak_phases(result[mode])
        result[mode] = result[mode] / phases
        core = core * phases.reshape(-1, *[1] * (core.ndim - 1 - mode))
    return core, result


def train_form(cores: list[np.ndarray], free: int) -> list[np.ndarray]:
    cores = list(cores)
    for mode in range(free):
        phases = peak_phases(cores[mode].reshape(-1, cores[mode].shape[2]))
        cores[mode], cores[mode + 1] = cores[mode] / phases, cores[mode + 1] * phases[:, None, None]
    for mode in range(len(cores) - 1, free, -1):
        phases = peak_phases(cores[mode].reshape(len(cores[mode]), -1).T)
        cores[mode], cores[mode - 1] = cores[mode] / phases[:, None, None], cores[mode - 1] * phases
    return cores
