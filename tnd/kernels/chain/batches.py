"""Lay a batch of rows out for the compiled walk: merged columns, fixed shapes, rows grouped by symbol."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

#: What a row carries along the chain: amplitudes, or the matrix ρ, either flat (doubled) or as it is.
States = Literal["vector", "doubled", "matrix"]

_GATHER_UP_TO = 10  # wider states gain from grouping rows by symbol
_WIDEST_DOUBLED = 144  # beyond it, rank³ by the operators beats rank⁴ by a matrix
_TABLE_CELLS = 2**24  # the memory allowed for a table of maps
_PIECE_CELLS = 2**22  # the states that one piece keeps for its backward pass


@dataclass(frozen=True)
class Form:
    """The shape and kind of a chain in training. A complex matrix is held as a real one of twice the size."""

    sizes: tuple[int, ...]
    rank: int
    purification: int = 1
    squared: bool = False
    is_complex: bool = False

    @property
    def real_rank(self) -> int:
        return self.rank * (1 + self.is_complex)

    @property
    def offsets(self) -> np.ndarray:
        """Where each column's categories start among all categories."""
        return np.cumsum((0, *self.sizes[:-1]))

    @property
    def owners(self) -> np.ndarray:
        """The column of each category."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @property
    def end(self) -> np.ndarray:
        """The vector that closes both ends.

        Ones make a positive chain start as a mixture. With amplitudes they would let all entries of a core
        push the same way, which flips signs that then stay wrong.
        """
        return np.eye(self.rank)[0] if self.squared else np.ones(self.rank)

    def width(self, states: States) -> int:
        if states == "doubled":
            return self.rank**2 if self.is_complex else self.rank * (self.rank + 1) // 2
        return self.real_rank if states == "vector" else self.real_rank**2

    def states(self, has_missing: bool) -> States:
        """The cheapest states that carry rows with or without missing cells."""
        if not self.squared or (self.purification == 1 and not has_missing):
            return "vector"
        width = self.width("doubled")
        is_small = width <= _WIDEST_DOUBLED and sum(self.sizes) * width**2 <= _TABLE_CELLS
        return "doubled" if is_small else "matrix"


def runs_within(sizes: Sequence[int], most: int) -> list[range]:
    """Consecutive runs whose sizes multiply to `most` or less; a larger size stands alone."""
    runs, start, product = [], 0, 1
    for position, size in enumerate(sizes):
        if position > start and (product * size > most or position - start == 8):
            runs.append(range(start, position))
            start, product = position, 1
        product *= size
    return [*runs, range(start, len(sizes))]


@lru_cache(maxsize=64)
def pages(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Columns cut into pages of equal width, so that one wide column does not pad all the others.

    Returns each page's categories (padded with one past the last), its column, and whether it ends it.
    """
    total, counts = sum(sizes), np.array(sizes)
    width = min(set(sizes), key=lambda w: ((w + 2) * (-(-counts // w)).sum(), w))
    offsets = np.cumsum((0, *sizes))
    column, start = np.array([(c, s) for c, size in enumerate(sizes) for s in range(0, size, width)]).T
    local = start[:, None] + np.arange(width)
    slots = np.where(local < counts[column, None], offsets[column, None] + local, total)
    # JAX remembers how it converted an array, so a cached one must suit both its 32- and 64-bit modes.
    return slots.astype(np.int32), column.astype(np.int32), start + width >= counts[column]


@dataclass(frozen=True, eq=False)
class WalkPlan:
    """How rows walk the chain. A step takes a run of columns, whose codes together make one symbol."""

    states: States
    has_missing: bool
    #: The table grows by one column a level. Each level lists, for each of its entries, the entry of the
    #: level before and the map that multiplies it, among [categories, column sums, identity].
    levels: tuple[np.ndarray, ...]
    columns: np.ndarray  # (depth, steps)
    strides: np.ndarray  # (depth, steps): what a column's code adds to its step's symbol
    starts: np.ndarray  # (steps + 1,): each step's first symbol

    def local_symbols(self, codes: np.ndarray) -> np.ndarray:
        """Each row's symbol within each step, (steps, rows)."""
        dtype = np.min_scalar_type(int(np.diff(self.starts).max()))
        digits = (codes if self.has_missing else codes - 1).astype(dtype, copy=False)
        return (digits[self.columns] * self.strides.astype(dtype)[:, :, None]).sum(axis=0, dtype=dtype)


@lru_cache(maxsize=64)  # compiled code is looked up by the plan's identity
def _plan(form: Form, has_missing: bool, runs: tuple[range, ...]) -> WalkPlan:
    total, offsets = sum(form.sizes), form.offsets
    depth = max(map(len, runs))
    columns, strides = np.zeros((2, depth, len(runs)), np.intp)
    levels: list[list[np.ndarray]] = [[] for _ in range(depth)]
    filled = [0] * depth
    for step, run in enumerate(runs):
        maps = [np.r_[[total + c] * has_missing, offsets[c] + np.arange(form.sizes[c])] for c in run]
        columns[: len(run), step] = run
        strides[: len(run), step] = [math.prod(map(len, maps[at + 1 :])) for at in range(len(run))]
        entries = np.arange(1)
        for level, factors in enumerate([np.array([total + len(form.sizes)])] * (depth - len(run)) + maps):
            pairs = np.stack(np.meshgrid(entries, factors, indexing="ij")).reshape(2, -1).astype(np.int32)
            levels[level].append(pairs)
            entries = filled[level] + np.arange(pairs.shape[1])
            filled[level] += len(entries)
    starts = np.cumsum([0, *(pairs.shape[1] for pairs in levels[-1])], dtype=np.int32)
    tables = tuple(map(np.hstack, levels))
    return WalkPlan(form.states(has_missing), has_missing, tables, columns, strides, starts)


@lru_cache(maxsize=256)
def _cheapest_plan(form: Form, has_missing: bool, rows: int, most: int) -> WalkPlan:
    """Merging saves a step for every row, and costs a matrix product for every merged symbol."""
    width = form.width(form.states(has_missing))
    sizes = [size + has_missing for size in form.sizes]
    row_cost = 12 + width**2 / 3 if width <= _GATHER_UP_TO else 40 + width**2 / 12  # nanoseconds, roughly
    product_cost = 300 + 2 * width**2 + width**3 / 10

    def cost(runs: list[range]) -> float:
        symbols = sum(math.prod(sizes[run.start : run.stop]) for run in runs)
        return len(runs) * (rows + 200) * row_cost + (len(runs) < len(sizes)) * 1.5 * symbols * product_cost

    limits = [0, *(2**power for power in range(2, 9) if 2**power <= most)]
    return _plan(form, has_missing, tuple(min((runs_within(sizes, limit) for limit in limits), key=cost)))


class Pieces(NamedTuple):
    """Rows in pieces of one size, along the first axis of each array. Padding rows have no weight."""

    weights: Any  # (pieces, rows); None while the steps are scanned
    symbols: np.ndarray  # (pieces, steps, rows or tiles)
    slot_rows: np.ndarray | None = None  # (pieces, steps, slots): the row in each slot of the tiles
    row_slots: np.ndarray | None = None  # (pieces, steps, rows): the inverse
    missing_rows: np.ndarray | None = None  # (pieces, steps, some): rows that miss this step's column


#: A batch as the walk takes it: one group of rows, or the complete rows and the others.
ChainBatch = list[tuple[WalkPlan, Pieces]]


def _tiles(local: np.ndarray, symbols: int, tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort each line of `local` into tiles of one symbol: the tiles' symbols, `slot_rows`, `row_slots`."""
    lines, rows = local.shape
    count = (rows + symbols * (tile - 1)) // tile
    line = np.arange(lines, dtype=np.int32)[:, None]
    tallies = np.stack([np.bincount(values, minlength=symbols) for values in local])
    tiles = -(-tallies // tile)
    shifts = tile * (tiles.cumsum(axis=1) - tiles) - (tallies.cumsum(axis=1) - tallies)
    slots = np.repeat(shifts.astype(np.int32), tallies.ravel()).reshape(lines, rows)
    slots += np.arange(rows, dtype=np.int32)
    order = np.argsort(local, axis=1, kind="stable")
    row_slots = np.empty((lines, rows), np.int32)
    row_slots.ravel()[order + line * rows] = slots
    slot_rows = np.full((lines, count * tile), rows, np.int32)
    slot_rows.ravel()[slots + line * (count * tile)] = order
    tiles[:, -1] += count - tiles.sum(axis=1)
    tile_symbols = np.repeat(np.tile(np.arange(symbols, dtype=np.int32), lines), tiles.ravel())
    return tile_symbols.reshape(lines, count), slot_rows, row_slots


class Arranger:
    """Arranges batches, reusing the shapes it has made, since each new shape is compiled anew."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self._capacities: dict[object, list[int]] = {}

    def __reduce__(self) -> tuple[type, tuple[Form]]:
        return Arranger, (self.form,)  # a checkpoint's key must not depend on the shapes made so far

    def __call__(self, codes: np.ndarray, weights: np.ndarray) -> ChainBatch:
        complete = codes.all(axis=0)
        if self.form.states(True) != self.form.states(False) and 0 < complete.sum() < len(weights):
            groups = ((complete, False), (~complete, True))
            return [self._arrange(codes[:, rows], weights[rows], has_missing) for rows, has_missing in groups]
        return [self._arrange(codes, weights, not complete.all())]

    def _capacity(self, kind: object, needed: int) -> int:
        """A size of at least `needed`: one used before, if that wastes little."""
        known = self._capacities.setdefault(kind, [])
        fitting = [size for size in known if needed <= size <= 1.5 * needed + 64]
        if fitting:
            return min(fitting)
        near = any(size < needed < 1.5 * size + 64 for size in known)
        known.append(needed + (4 * math.isqrt(needed) if near else 0) + -needed % 8)
        return known[-1]

    def _arrange(self, codes: np.ndarray, weights: np.ndarray, has_missing: bool) -> tuple[WalkPlan, Pieces]:
        states = self.form.states(has_missing)
        width = self.form.width(states)
        capacity = self._capacity(has_missing, len(weights))
        by_tiles = states != "matrix" and width > _GATHER_UP_TO
        kept_a_row = len(codes) * (width if by_tiles or states == "matrix" else width**2)
        count = -(-capacity // min(4096 if by_tiles else 1024, max(256, _PIECE_CELLS // kept_a_row)))
        rows = -(-capacity // count)

        most = min(rows // 96 if by_tiles else 256, _TABLE_CELLS // (width**2 * len(codes)))
        plan = _cheapest_plan(self.form, has_missing, capacity, 0 if states == "matrix" else most)

        padding = count * rows - len(weights)
        weights = np.concatenate([weights, np.zeros(padding, weights.dtype)]).reshape(count, rows)
        codes = np.concatenate([codes, codes[:, :1].repeat(padding, axis=1)], axis=1)
        if states == "matrix":
            return plan, self._paged(codes.reshape(-1, count, rows).swapaxes(0, 1), weights, has_missing)
        local = plan.local_symbols(codes).reshape(-1, count, rows).swapaxes(0, 1)
        symbols = int(np.diff(plan.starts).max())
        tile = min(64, 2 ** (rows // symbols).bit_length() // 2)
        if not by_tiles or tile < 4:
            return plan, Pieces(weights, local + plan.starts[:-1, None])
        tiled = _tiles(local.reshape(-1, rows), symbols, tile)
        tile_symbols, slot_rows, row_slots = (part.reshape(*local.shape[:2], -1) for part in tiled)
        tile_symbols = np.minimum(tile_symbols + plan.starts[:-1, None], plan.starts[1:, None] - 1)
        return plan, Pieces(weights, tile_symbols, slot_rows, row_slots)

    def _paged(self, codes: np.ndarray, weights: np.ndarray, has_missing: bool) -> Pieces:
        """One step a page. An observed cell acts on its column's last page, a missing one on each page."""
        _, column, is_last = pages(self.form.sizes)
        codes = codes[:, column].astype(np.int32)
        categories = codes - 1 + self.form.offsets[column, None]
        symbols = np.where((codes > 0) & is_last[:, None], categories, sum(self.form.sizes)).astype(np.int32)
        if not has_missing:
            return Pieces(weights, symbols)
        missing = (codes == 0) & (weights[:, None] > 0)
        some = self._capacity("missing rows", max(1, int(missing.sum(axis=2).max())))
        first = np.argsort(~missing, axis=2, kind="stable")[:, :, :some]
        missing_rows = np.where(np.take_along_axis(missing, first, axis=2), first, codes.shape[2])
        return Pieces(weights, symbols, missing_rows=missing_rows.astype(np.int32))
