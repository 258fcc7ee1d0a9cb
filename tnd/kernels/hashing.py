"""Random bits that follow from integers."""

import numpy as np


def scrambled(positions: np.ndarray, seed: int) -> np.ndarray:
    """64 random bits for each row of integers, which depend on nothing but the row and the seed."""
    bits = np.full(len(positions), np.random.default_rng(seed).integers(2**63), np.uint64)
    for column in positions.T:
        bits += column.astype(np.uint64)
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # those of SplitMix64
            bits ^= bits >> np.uint64(29)
            bits *= np.uint64(factor)
    return bits
