"""A pass reads every block once: a NumPy function of one block, and the totals that its results join."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tnd.kernels.boxes import Aligned, Box, Grid, Modes, Shape, cells, extent, pick, split, within

Sums = list[np.ndarray]
#: What a kernel returns for a total that the first block of its strip has already given.
NOTHING = np.empty(0)


@dataclass(frozen=True)
class Total:
    """One result of a pass: an array along `modes` of the tensor, followed by axes of size `extra`."""

    modes: Modes = ()
    extra: Shape = ()
    #: How the results of two blocks combine. Totals start from zero.
    merge: np.ufunc = np.add
    #: Sum in double precision. A large total with few terms a cell can do without.
    wide: bool = True

    def nbytes(self, shape: Sequence[int], dtype: np.dtype) -> int:
        itemsize = np.promote_types(dtype, np.float64).itemsize if self.wide else dtype.itemsize
        return cells(shape, self.modes) * math.prod(self.extra) * itemsize


@dataclass(frozen=True)
class PassSpec:
    """What a pass needs, from shapes alone."""

    totals: Sequence[Total] = ()
    #: Modes that each block must cover from end to end.
    spanning: Modes = ()
    #: Bytes that the driver holds meanwhile, besides the totals and its working copies of them.
    held: int = 0
    #: Modes that blocks should cover where that is free, as it is in memory.
    preferred: Modes = ()
    #: Temporary arrays of a block's size beyond the usual few.
    scratch: int = 0
    #: The shapes of the operands that must travel to workers.
    sent: Sequence[Total] = ()
    #: The total of a `Pass.prelude`. A strip is all the blocks that share a part of it.
    interim: Total | None = None

    @property
    def reads(self) -> int:
        return 2 if self.interim else 1

    def nbytes(self, shape: Sequence[int], dtype: np.dtype) -> int:
        return sum(total.nbytes(shape, dtype) for total in self.totals)

    @staticmethod
    def join(specs: Sequence["PassSpec"]) -> "PassSpec":
        totals = tuple(total for spec in specs for total in spec.totals)
        spanning = {mode for spec in specs for mode in spec.spanning}
        preferred = {mode for spec in specs for mode in spec.preferred}
        held, scratch = sum(each.held for each in specs), max(each.scratch for each in specs)
        sent = tuple(operand for spec in specs for operand in spec.sent)
        interim = next((spec.interim for spec in specs if spec.interim), None)
        return PassSpec(
            totals, tuple(sorted(spanning)), held, tuple(sorted(preferred)), scratch, sent, interim
        )


@dataclass(frozen=True)
class Pass:
    #: `(block, *the block's parts of the operands) -> one array for each total`. It never changes the block,
    #: and does not keep it.
    kernel: Callable[..., Sequence[np.ndarray]]
    operands: Sequence[Aligned]
    spec: PassSpec
    #: A kernel that goes over each strip first. Its total stays in the task, as `kernel`'s last operand.
    prelude: Callable[..., Sequence[np.ndarray]] | None = None

    @staticmethod
    def join(passes: Sequence["Pass"]) -> "Pass":
        """One pass that does the work of several; its totals are theirs, in order."""
        kernel = partial(_run_each, [(each.kernel, len(each.operands)) for each in passes])
        operands = [operand for each in passes for operand in each.operands]
        return Pass(kernel, operands, PassSpec.join([each.spec for each in passes]))

    def spec_on_cluster(self) -> PassSpec:
        arrays = (each for each in self.operands if isinstance(each.array, np.ndarray))
        sent = [Total(each.modes, each.array.shape[len(each.modes) :], wide=False) for each in arrays]
        return replace(self.spec, sent=sent)

    def with_operands(self, operands: Sequence[Aligned]) -> "Pass":
        return replace(self, operands=operands)


def position(order: int) -> Aligned:
    """An operand whose part for a block is the block's box."""
    return Aligned(np.s_, tuple(range(order)))


def _run_each(kernels: list[tuple[Callable[..., Any], int]], block: np.ndarray, *operands: Any) -> Sums:
    results: Sums = []
    for kernel, count in kernels:
        results += kernel(block, *operands[:count])
        operands = operands[count:]
    return results


def accumulate(
    totals: Sequence[Total], outer: Box, parts: Iterable[tuple[Box, Sequence[np.ndarray]]]
) -> Sums:
    """The totals over `outer`, from the results for boxes inside it, merged in the order given."""
    sums: Sums = []
    for box, results in parts:
        for index, (total, result) in enumerate(zip(totals, results, strict=True)):
            if result is NOTHING:
                continue
            result = result.reshape(extent(pick(box, total.modes)) + total.extra)
            if index == len(sums):
                dtype = np.promote_types(result.dtype, np.float64) if total.wide else result.dtype
                # In the results' own memory order, which spares transposing each of them.
                sums.append(
                    np.zeros_like(result, dtype, shape=extent(pick(outer, total.modes)) + total.extra)
                )
            place: Any = (*pick(within(box, outer), total.modes), ...)
            target = sums[index][place]
            with np.errstate(all="ignore"):
                total.merge(target, result, out=target)
    return sums


def run_blocks(work: Pass, blocks: Grid, read: Callable[[Box], np.ndarray], tile: Shape) -> Sums:
    """The totals over the blocks. They reach the kernel in tiles, which bounds its temporary arrays."""

    def by_tiles() -> Iterable[tuple[Box, Sequence[np.ndarray]]]:
        for box in blocks:
            block = read(box)
            for inner in split(within(box, box), tile):
                part = tuple(
                    slice(b.start + i.start, b.start + i.stop) for b, i in zip(box, inner, strict=True)
                )
                yield part, work.kernel(block[inner], *(operand.take(part) for operand in work.operands))
            del block  # before the next one is read

    def by_strips(prelude: Pass) -> Iterable[tuple[Box, Sums]]:
        (interim,) = prelude.spec.totals
        for strip in blocks.strips(interim.modes):
            (found,) = run_blocks(prelude, strip, read, tile)
            operands = [*work.operands, Aligned(found, interim.modes, pick(strip.box, interim.modes))]
            yield strip.box, run_blocks(Pass(work.kernel, operands, work.spec), strip, read, tile)

    if work.prelude and work.spec.interim:
        results = by_strips(Pass(work.prelude, work.operands, PassSpec([work.spec.interim])))
        return accumulate(work.spec.totals, blocks.box, results)
    return accumulate(work.spec.totals, blocks.box, by_tiles())
