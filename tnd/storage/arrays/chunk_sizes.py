"""Sizes of chunks that divide a shape almost evenly.

zarr pads each chunk at an edge to full size, and that compounds: with chunks of 2 along eleven dims of 3,
it stores 24 times the cells.
"""

import math
from collections.abc import Sequence

from tnd.kernels.boxes import Shape

_MOST_PADDING = 0.05


def merged_evenly(unit: Sequence[int], shape: Sequence[int], limit: float) -> Shape:
    """Merge `unit`s into a near cube of at most `limit` cells: the shortest side grows first."""
    sides = list(map(min, unit, shape))
    growing = [mode for mode in reversed(range(len(shape))) if sides[mode] < shape[mode]]
    while growing:
        mode = min(growing, key=sides.__getitem__)
        longer = _next_side(sides[mode], unit[mode], shape[mode])
        if fits := math.prod(sides) // sides[mode] * longer <= limit:
            sides[mode] = longer
        if not fits or longer == shape[mode]:
            growing.remove(mode)
    return tuple(sides)


def _next_side(side: int, unit: int, size: int) -> int:
    """About twice `side`, in whole units, or as much more as it takes to need little padding."""
    for count in range(math.ceil(size / (2 * side)), 1, -1):
        longer = unit * math.ceil(size / (count * unit))
        if longer > side and -size % longer <= _MOST_PADDING * size:
            return longer
    return size
