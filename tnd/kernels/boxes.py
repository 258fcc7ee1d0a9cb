"""Boxes: the rectangular parts of a tensor, and arrays that can be cut to match them."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Shape = tuple[int, ...]
Modes = tuple[int, ...]
Box = tuple[slice, ...]

#: The share of a mode that padding may add. It compounds over the modes, so it is small.
_MAX_PADDING = 0.05


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def cells(shape: Sequence[int], modes: Collection[int]) -> int:
    return math.prod(shape[mode] for mode in modes)


def pick(box: Box, modes: Sequence[int]) -> Box:
    return tuple(box[mode] for mode in modes)


def others(order: int, modes: Collection[int]) -> Modes:
    return tuple(mode for mode in range(order) if mode not in modes)


def within(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def split(box: Box, step: Sequence[int]) -> Iterator[Box]:
    """Cut `box` at every multiple of `step`, in C order."""
    sides = [
        [
            slice(max(start, side.start), min(start + size, side.stop))
            for start in range(side.start - side.start % size, side.stop, size)
        ]
        for side, size in zip(box, step, strict=True)
    ]
    return itertools.product(*sides)


def grow(unit: Sequence[int], shape: Sequence[int], limit: float, evenly: bool = False) -> Shape:
    """Merge `unit`s into a near cube of at most `limit` cells: the shortest side doubles first.

    With `evenly`, each side also divides its mode almost evenly, at the price of a smaller box. That is for
    chunks, since zarr pads those at an edge: with chunks of 2 along eleven dims of 3, to 24 times the cells.
    """
    sides = list(map(min, unit, shape))
    growing = [mode for mode in reversed(range(len(shape))) if sides[mode] < shape[mode]]
    while growing:
        mode = min(growing, key=sides.__getitem__)
        side, size = sides[mode], shape[mode]
        longer = _next_even_side(side, unit[mode], size) if evenly else min(2 * side, size)
        if fits := math.prod(sides) // side * longer <= limit:
            sides[mode] = longer
        if not fits or longer == size:
            growing.remove(mode)
    return tuple(sides)


def _next_even_side(side: int, unit: int, size: int) -> int:
    """About twice `side`, in whole units, or as much more as it takes to need little padding."""
    for count in range(math.ceil(size / (2 * side)), 1, -1):
        longer = unit * math.ceil(size / (count * unit))
        if longer > side and -size % longer <= _MAX_PADDING * size:
            return longer
    return size


def slab(shape: Sequence[int], limit: float, spanning: Collection[int] = ()) -> Shape:
    """The most contiguous part of a C-ordered array that has about `limit` cells and spans `spanning`."""
    sides = [size if mode in spanning else 1 for mode, size in enumerate(shape)]
    for mode in reversed(others(len(shape), spanning)):
        room = max(1, int(limit // math.prod(sides)))
        sides[mode] = math.ceil(shape[mode] / math.ceil(shape[mode] / room))
    return tuple(sides)


@dataclass(frozen=True)
class Grid:
    """The boxes between these cuts along each mode. Far smaller to send than a list of them."""

    cuts: Sequence[Sequence[int]]

    @property
    def box(self) -> Box:
        return tuple(slice(cuts[0], cuts[-1]) for cuts in self.cuts)

    def __iter__(self) -> Iterator[Box]:
        return itertools.product(*(list(map(slice, cuts, cuts[1:])) for cuts in self.cuts))

    def strips(self, modes: Modes) -> Iterator["Grid"]:
        """The parts that are one box thick along each of `modes`."""
        sides = [itertools.pairwise(cuts) if m in modes else [cuts] for m, cuts in enumerate(self.cuts)]
        return map(Grid, itertools.product(*sides))


@dataclass(frozen=True)
class Aligned:
    """An array whose leading axes run along `modes` of a tensor, such as a factor matrix.

    `array` may be lazy: anything that can be sliced and then converted to NumPy.
    """

    array: Any
    modes: Modes = ()
    covers: Box | None = None

    def _index(self, box: Box) -> Box:
        part = pick(box, self.modes)
        return part if self.covers is None else within(part, self.covers)

    def take(self, box: Box) -> np.ndarray:
        """The part that belongs to `box` of the tensor. Arrays of indices may stand for its slices."""
        index: Any = self._index(box)
        if isinstance(self.array, np.ndarray) and index and not isinstance(index[0], slice):
            index = np.ix_(*index)
        part = self.array[index] if self.modes else self.array
        # This runs inside tasks, where a lazy part must not go back to the scheduler.
        return part.compute(scheduler="sync") if hasattr(part, "compute") else part

    def restrict(self, box: Box) -> "Aligned":
        """A copy that is small to send, and serves every box inside `box`."""
        if not (self.modes and isinstance(self.array, np.ndarray)):
            return self
        return replace(self, array=self.array[self._index(box)], covers=pick(box, self.modes))
