"""A matrix A whose rows are some modes of the tensor, and its products. A is never formed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from toolz import partition

from tnd.engine.passes import NOTHING, Pass, PassSpec, Sums, Total, position
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Aligned, Box, Modes, Shape, cells, others, pick
from tnd.kernels.linalg import adjoint, gram, squared_norm
from tnd.kernels.sketch import RandomRows
from tnd.kernels.tucker import project

# How many arrays of the basis's size the driver holds while it iterates.
BASIS_COPIES = 16


@dataclass(frozen=True)
class Unfolding:
    shape: Shape
    rows: Modes
    #: Modes that are first projected on these orthonormal bases.
    reduced: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def columns(self) -> Modes:
        return others(len(self.shape), (*self.rows, *self.reduced))

    @property
    def depth(self) -> int:
        """Columns for each cell of the column modes."""
        return math.prod(basis.shape[1] for basis in self.reduced.values())

    @property
    def height(self) -> int:
        return cells(self.shape, self.rows)

    @property
    def largest_rank(self) -> int:
        return min(self.height, cells(self.shape, self.columns) * self.depth)

    def dense(self, tensor: np.ndarray) -> np.ndarray:
        return _matrix(self.rows, tuple(self.reduced), tensor, list(self.reduced.values()))

    def _pass(self, kernel: Callable[..., Sums], operand: Aligned, spec: PassSpec) -> Pass:
        bases = [Aligned(basis, (mode,)) for mode, basis in self.reduced.items()]
        return Pass(partial(_on_matrix, kernel, self.rows, tuple(self.reduced)), [operand, *bases], spec)

    def fold(self, basis: np.ndarray) -> np.ndarray:
        """Columns as long as A's, with an axis for each row mode."""
        return basis.reshape(*(self.shape[mode] for mode in self.rows), -1)

    def left_spec(self, width: int) -> PassSpec:
        held = BASIS_COPIES * 8 * self.height * width
        return PassSpec([Total(self.rows, (width,))], held=held, preferred=self.rows)

    def right_spec(self, width: int) -> PassSpec:
        return PassSpec([Total(self.columns, (self.depth * width,), wide=False)], preferred=self.rows)

    def both_spec(self, width: int, keep: bool = False) -> PassSpec:
        left, kept = self.left_spec(width), self.right_spec(width).totals if keep else []
        totals = [*left.totals, Total((), (width, width)), *kept]
        return PassSpec(totals, (*self.rows, *self.reduced), left.held)

    def sketch(self, width: int, seed: int) -> Pass:
        """A Ω for a random Ω, and the energy of A where that is not the tensor's."""
        rows = RandomRows(tuple(self.shape[mode] for mode in self.columns), width, seed, self.depth)
        spec = PassSpec.join([self.left_spec(width), PassSpec([Total()])])
        return self._pass(partial(_sketch, bool(self.reduced)), Aligned(rows, self.columns), spec)

    def coefficients(self, basis: np.ndarray) -> Pass:
        """Z = (Qᴴ A)ᵀ, with a row for each column of A."""
        return self._pass(
            _coefficients, Aligned(self.fold(basis), self.rows), self.right_spec(basis.shape[1])
        )

    def image(self, coefficients: np.ndarray, region: Box, width: int) -> Pass:
        """A Z̄ over a region, which is A Aᴴ Q."""
        operand = Aligned(coefficients, self.columns, pick(region, self.columns))
        return self._pass(_image, operand, self.left_spec(width))

    def both(self, basis: np.ndarray, keep: bool = False) -> Pass:
        """A Aᴴ Q and Qᴴ A Aᴴ Q, and Z if it is to be kept, from one read of blocks that span the rows."""
        operand = Aligned(self.fold(basis), self.rows)
        return self._pass(partial(_both, keep), operand, self.both_spec(basis.shape[1], keep))

    def both_by_strips(self, basis: np.ndarray, keep: bool = False) -> Pass:
        """The same from two reads of each strip of columns, so that Z need not travel between them."""
        first = self.coefficients(basis)
        spec = replace(self.both_spec(basis.shape[1], keep), spanning=(), interim=first.spec.totals[0])
        kernel = partial(_after_coefficients, keep, self.rows, tuple(self.reduced))
        operands = [position(len(self.shape)), *first.operands]
        return Pass(kernel, operands, spec, partial(_anywhere, first.kernel))


@dataclass(frozen=True)
class Products:
    """For an unfolding A and a basis Q."""

    #: A Aᴴ Q
    image: np.ndarray
    #: Qᴴ A Aᴴ Q
    inner: np.ndarray
    #: (Qᴴ A)ᵀ, if it was asked for and there was room.
    coefficients: np.ndarray | None = None


#: Unfoldings, each with its basis Q.
Jobs = Sequence[tuple[Unfolding, np.ndarray]]


def _matrix(rows: Modes, reduced: Modes, block: np.ndarray, bases: Sequence[np.ndarray]) -> np.ndarray:
    block = project(block, dict(zip(reduced, bases, strict=True)))
    order = (*rows, *others(block.ndim, (*rows, *reduced)), *reduced)
    return block.transpose(order).reshape(cells(block.shape, rows), -1)


def _on_matrix(
    kernel: Callable[..., Sums], rows: Modes, reduced: Modes, block: np.ndarray, *operands: np.ndarray
) -> Sums:
    operand, *bases = operands
    return kernel(_matrix(rows, reduced, block, bases), operand)


def _sketch(measure: bool, matrix: np.ndarray, random: np.ndarray) -> Sums:
    energy = squared_norm(matrix) if measure else 0.0
    return [matrix @ random.astype(matrix.dtype, copy=False), np.array(energy)]


def _coefficients(matrix: np.ndarray, basis: np.ndarray) -> Sums:
    return [(adjoint(basis.reshape(len(matrix), -1)) @ matrix).T]  # twice as fast as matrix.T @ basis


def _image(matrix: np.ndarray, coefficients: np.ndarray) -> Sums:
    return [matrix @ coefficients.reshape(matrix.shape[1], -1).conj()]


def _of_coefficients(keep: bool, coefficients: np.ndarray) -> Sums:
    return [gram(coefficients).conj(), *([coefficients] if keep else [])]


def _both(keep: bool, matrix: np.ndarray, basis: np.ndarray) -> Sums:
    (coefficients,) = _coefficients(matrix, basis)
    return [*_image(matrix, coefficients), *_of_coefficients(keep, coefficients)]


def _anywhere(kernel: Callable[..., Any], block: np.ndarray, box: Box, *operands: np.ndarray) -> Sums:
    return kernel(block, *operands)


def _after_coefficients(
    keep: bool, rows: Modes, reduced: Modes, block: np.ndarray, box: Box, *operands: np.ndarray
) -> Sums:
    _, *bases, coefficients = operands
    matrix = _matrix(rows, reduced, block, bases)
    coefficients = coefficients.reshape(matrix.shape[1], -1)
    is_first = not any(side.start for side in pick(box, (*rows, *reduced)))
    once = _of_coefficients(keep, coefficients) if is_first else [NOTHING] * (1 + keep)
    return [*_image(matrix, coefficients), *once]


def gram_specs(source: Source, unfolding: Unfolding, width: int) -> list[PassSpec]:
    """The least that `apply_gram` needs: the largest of its passes, or its pass over the smallest slab."""
    both = unfolding.both_spec(width)
    if source.can_span(both):
        return [both]
    right = unfolding.right_spec(width)
    return [unfolding.left_spec(width), *([right] if source.fits(right) else [])]


def gram_passes(source: Source, unfolding: Unfolding, width: int) -> int:
    return 1 if source.can_span(unfolding.both_spec(width)) else 2


def apply_gram(source: Source, jobs: Jobs, keep: bool = False) -> list[Products]:
    """The products for each unfolding and basis, in as few reads as memory allows."""
    # In one read, where blocks can span the rows.
    for keeping in dict.fromkeys([keep, False]):
        fused = Pass.join([unfolding.both(basis, keeping) for unfolding, basis in jobs])
        if source.can_span(fused.spec):
            groups = partition(len(fused.spec.totals) // len(jobs), source.run(fused))
            return [Products(_as_matrix(image), *rest) for image, *rest in groups]
    # For one unfolding, where tasks can read their strips twice.
    (unfolding, basis), *more = jobs
    for keeping in () if more else dict.fromkeys([keep, False]):
        work = unfolding.both_by_strips(basis, keeping)
        if source.can_reread(work.spec):
            image, *rest = source.run(work)
            return [Products(_as_matrix(image), *rest)]
    return _in_two_passes(source, jobs, keep)


def _in_two_passes(source: Source, jobs: Jobs, keep: bool) -> list[Products]:
    """The coefficients go by way of the driver, a slab at a time where they do not fit."""
    first = Pass.join([unfolding.coefficients(basis) for unfolding, basis in jobs])
    both = PassSpec.join([unfolding.both_spec(basis.shape[1]) for unfolding, basis in jobs])
    spec = PassSpec.join([first.spec, replace(both, spanning=())])
    if len(jobs) > 1 and (source.layout.kind == "memory" or not source.fits(spec)):
        return [products for job in jobs for products in apply_gram(source, [job], keep)]
    slabs = source.slabs(spec, jobs[0][0].columns)
    sums = [Products(np.zeros(()), np.zeros(()))] * len(jobs)
    for slab in slabs:
        region = slab if len(slabs) > 1 else None
        found = source.run(first, region)
        images = [each.image(z, slab, basis.shape[1]) for (each, basis), z in zip(jobs, found, strict=True)]
        sums = [
            Products(
                so_far.image + _as_matrix(image),
                so_far.inner + gram(z.reshape(-1, image.shape[-1])).conj(),
                z if keep and region is None else None,
            )
            for so_far, z, image in zip(sums, found, source.run(Pass.join(images), region), strict=True)
        ]
    return sums


def _as_matrix(folded: np.ndarray) -> np.ndarray:
    return folded.reshape(-1, folded.shape[-1])
