"""The pass that HOOI and CP share: the tensor projected on a basis for every mode but one.

Given orthonormal bases Qₘ of shape (size, width), it gives Yₙ = X ×ₘ Qₘᴴ over all m ≠ n, for each n. They
hold a small core Yₙ ×ₙ Qₙᴴ to fit a model to, and for that model the exact update of each full-size factor.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tnd.decomposition.tucker.sweeps import random_factors
from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Aligned, Modes, others
from tnd.kernels.linalg import adjoint, leading_subspace, orthonormal, squared_norm, unfold
from tnd.kernels.tucker import Factors, from_front, project, project_all_but_one, to_front

Widths = Mapping[int, int]
# With a drop this steep after the rank, iteration converges at once and needs few spare columns.
CLEAN_GAP = 0.03


def spec(order: int, widths: Widths) -> PassSpec:
    whole, modes = others(order, list(widths)), sorted(widths)
    return PassSpec([Total((mode, *whole), tuple(widths[m] for m in modes if m != mode)) for mode in modes])


def _kernel(modes: Modes, block: np.ndarray, *bases: np.ndarray) -> Sums:
    projections = project_all_but_one(block, dict(zip(modes, bases, strict=True)))
    return [to_front(projections[mode], (mode, *others(block.ndim, modes))) for mode in modes]


def narrow(source: Source, ranks: Widths) -> dict[int, int]:
    """Room for the factor, and enough spare columns to show a spectral gap."""
    return {mode: min(rank + max(4, rank // 4), source.shape[mode]) for mode, rank in ranks.items()}


def gap(energies: np.ndarray, rank: int, size: int) -> float:
    """The first energy beyond the rank, as a share of the last within it; 1 where that cannot be told."""
    if rank >= size:
        return 0.0
    return float(energies[rank] / energies[rank - 1]) if rank < len(energies) and energies[rank - 1] else 1.0


def random_bases(source: Source, widths: Widths, rng: np.random.Generator) -> dict[int, np.ndarray]:
    return dict(random_factors(source.shape, dict(sorted(widths.items())), source.dtype, rng))


def is_cheap(source: Source, widths: Widths) -> bool:
    """Whether the projections, which grow as a power of the order, stay well below the data in size."""
    return spec(source.order, widths).nbytes(source.shape, np.dtype(float)) <= max(2 * source.size, 2**25)


def shrunk(source: Source, wanted: Widths, least: Widths, serves: Callable[[Widths], bool]) -> dict[int, int]:
    """The wanted widths, shrunk towards the least ones until they serve."""
    widths = {mode: min(max(width, least[mode]), source.shape[mode]) for mode, width in wanted.items()}
    while widths != least and not serves(widths):
        widths = {mode: max(least[mode], math.floor(0.85 * width)) for mode, width in widths.items()}
    return widths


def affordable(source: Source, wanted: Widths, least: Widths) -> dict[int, int]:
    """Widths at which the pass is cheap and fits."""
    return shrunk(source, wanted, least, lambda w: is_cheap(source, w) and source.fits(spec(source.order, w)))


def ample(source: Source, ranks: Widths) -> dict[int, int]:
    """Room for the factor, its update, and some of the projection's leading vectors, whatever the budget."""
    wanted = {mode: 2 * rank + 10 for mode, rank in ranks.items()}
    return shrunk(source, wanted, narrow(source, ranks), partial(is_cheap, source))


def wide(source: Source, ranks: Widths) -> dict[int, int]:
    """The ample widths, as far as memory allows."""
    return affordable(source, ample(source, ranks), narrow(source, ranks))


@dataclass(frozen=True)
class Compression:
    source: Source
    bases: dict[int, np.ndarray]
    #: For each mode, the tensor projected on the bases of the other modes.
    projections: dict[int, np.ndarray]

    @classmethod
    def take(cls, source: Source, bases: Factors) -> "Compression":
        modes, whole = tuple(sorted(bases)), others(source.order, list(bases))
        operands = [Aligned(bases[mode], (mode,)) for mode in modes]
        needs = spec(source.order, {mode: basis.shape[1] for mode, basis in bases.items()})
        sums = source.run(Pass(partial(_kernel, modes), operands, needs))
        projections = {mode: from_front(y, (mode, *whole)) for mode, y in zip(modes, sums, strict=True)}
        return cls(source, dict(bases), projections)

    @classmethod
    def sketch(cls, source: Source, widths: Widths, rng: np.random.Generator) -> "Compression":
        return cls.take(source, random_bases(source, widths, rng))

    @cached_property
    def core(self) -> np.ndarray:
        mode = min(self.bases)
        return project(self.projections[mode], {mode: self.bases[mode]})

    def matrix(self, mode: int) -> np.ndarray:
        return unfold(self.projections[mode], (mode,))

    def beyond(self, mode: int, matrix: np.ndarray) -> np.ndarray:
        """The part of full-size columns that the mode's basis misses."""
        return matrix - self.bases[mode] @ (adjoint(self.bases[mode]) @ matrix)

    def outside(self, inside: float = 0.0) -> float:
        """The energy that the core lacks, to be added to a model's squared error `inside` the core."""
        difference = self.source.energy - squared_norm(self.core)
        if difference + inside > self.source.floor:
            return max(difference, 0.0)
        # The whole error is lost in rounding. This sum misses what lies beyond two or more bases.
        return sum(squared_norm(self.beyond(mode, self.matrix(mode))) for mode in self.bases)

    def first_bases(self, ranks: Widths, rng: np.random.Generator) -> dict[int, np.ndarray]:
        """From a sketch: bases whose widths follow each mode's spectrum."""
        least = narrow(self.source, ranks)
        widest = wide(self.source, ranks)
        vectors, clean, tails = {}, {}, []
        for mode, rank in ranks.items():
            matrix = self.matrix(mode)
            vectors[mode], energies = leading_subspace(matrix, least[mode], rng)
            clean[mode] = gap(energies, rank, len(matrix)) <= CLEAN_GAP
            tails.append(1 - energies[:rank].sum() / (squared_norm(matrix) or 1))
        self.source.promote_if_close(max(tails) * self.source.energy)
        return {m: self.next_basis(m, [vectors[m]], (least if clean[m] else widest)[m], rng) for m in ranks}

    def next_basis(
        self, mode: int, wanted: Sequence[np.ndarray], width: int, rng: np.random.Generator
    ) -> np.ndarray:
        """As many of the `wanted` blocks as fit, and then the projection's leading vectors."""
        blocks = list(wanted)
        while len(blocks) > 1 and sum(block.shape[1] for block in blocks) > width < self.source.shape[mode]:
            blocks.pop()
        basis = orthonormal(np.hstack(blocks))[:, :width]
        if basis.shape[1] == width:
            return basis
        matrix = self.matrix(mode)
        extra, _ = leading_subspace(matrix - basis @ (adjoint(basis) @ matrix), width - basis.shape[1], rng)
        return orthonormal(np.hstack([basis, extra]))
