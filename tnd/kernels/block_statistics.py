"""What is learned about a block whenever it is first read: its norm, its magnitude and any bad cell."""

import numpy as np

from tnd.errors import InputError
from tnd.kernels.boxes import Box
from tnd.kernels.linalg import squared_norm


class BadCellError(InputError):
    """A cell is NaN or infinite. The caller knows the labels, and words the message."""

    def __init__(self, index: tuple[int, ...], value: complex) -> None:
        super().__init__(index, value)
        self.index, self.value = index, value


def safe_range(dtype: np.dtype) -> tuple[float, float]:
    """Magnitudes whose squares and long sums neither overflow nor lose digits to underflow."""
    return (1e-8, 1e10) if np.finfo(dtype).bits == 32 else (1e-30, 1e30)


def zero_missing(block: np.ndarray) -> np.ndarray:
    """Set NaN to zero, in place."""
    observed = ~np.isnan(block)
    if block.dtype.kind == "c":
        block[~observed] = 0
    else:
        bits = block.view(f"u{block.itemsize}")
        bits *= observed  # several times faster than a masked assignment, which branches
    return block


def block_statistics(block: np.ndarray, raw: np.ndarray, box: Box, allows_missing: bool) -> list[np.ndarray]:
    """The squared norm of `block`, and a magnitude that is in the safe range if the block's values are."""
    energy = squared_norm(block)
    low, high = safe_range(block.dtype)
    if low**2 * block.size <= energy <= high**2:
        return [np.array(energy), np.array(np.sqrt(energy / block.size))]
    finite = ~np.isinf(raw) if allows_missing else np.isfinite(raw)
    if not finite.all():
        index = np.unravel_index(np.argmin(finite), raw.shape)
        cell = tuple(int(side.start + i) for side, i in zip(box, index, strict=True))
        raise BadCellError(cell, raw[index].item())
    return [np.array(energy), np.array(float(np.abs(block).max()))]
