"""Scores of samples against patterns that are made block by block.

With G the patterns' Gram matrix and b their products with a sample, its scores s minimise sᴴ G s − 2 Re sᴴ b.
A sample with missing cells is completed first, by the posterior mean of scores like those of the model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.source import Source
from tnd.kernels.block_statistics import zero_missing
from tnd.kernels.boxes import Aligned, Box, Modes, Shape, cells, others, slab, split, whole
from tnd.kernels.least_squares import nonnegative_solve
from tnd.kernels.linalg import adjoint, double, eps, unfold
from tnd.kernels.preparation import Expand

# Enough of a long factor to tell how its rows are spread.
_PRIOR_ROWS = 2**16


@dataclass(frozen=True)
class _Products:
    """The patterns are the model with a unit array in place of the samples' part."""

    expand: Expand
    modes: list[Modes]
    samples: Modes
    #: Which part is the samples', and its shape after their modes.
    slot: int
    extra: Shape
    #: The first operands are masks of the cells that the model knows.
    masks: int
    has_missing: bool

    def _patterns(self, box: Box, operands: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
        count = math.prod(self.extra)
        arrays = [Aligned(array, modes).take(box) for array, modes in zip(operands, self.modes, strict=True)]
        masks, parts = arrays[: self.masks], arrays[self.masks :]
        parts.insert(
            self.slot, np.eye(count, dtype=dtype).reshape(count, *[1] * (len(self.samples) - 1), *self.extra)
        )
        patterns = self.expand(*parts)
        for mask, modes in zip(masks, self.modes, strict=False):
            patterns = patterns * np.expand_dims(mask, others(len(box), modes))
        return unfold(patterns, self.samples)

    def __call__(self, block: np.ndarray, *operands: np.ndarray) -> Sums:
        count, rows = math.prod(self.extra), cells(block.shape, self.samples)
        room = max(block.size, 2**16) * rows // (count**2 if self.has_missing else count)
        sums: list[Any] = [0.0] * (2 + self.has_missing)
        for box in split(whole(block.shape), slab(block.shape, room, self.samples)):
            patterns, matrix = self._patterns(box, operands, block.dtype), unfold(block[box], self.samples)
            if self.has_missing:
                pairs = (patterns[:, None] * patterns.conj()).reshape(count**2, -1)
                sums[2] += double((~np.isnan(matrix)).astype(pairs.dtype) @ pairs.T)
                matrix = zero_missing(matrix.copy())
            sums[0] += double(matrix @ adjoint(patterns))
            # Each block repeats its columns' share for each of its samples.
            sums[1] += double(patterns) @ adjoint(double(patterns)) * rows
        return sums


def project_samples(
    source: Source,
    expand: Expand,
    parts: Sequence[Aligned],
    slot: int,
    masks: Sequence[Aligned],
    noise: float,
    nonnegative: bool = False,
) -> np.ndarray:
    """What `parts[slot]` should be for the source's samples. One with no observed cell gets NaN.

    `noise` is the model's RMS error in the adjusted data's units.
    """
    samples = parts[slot].modes
    extra = parts[slot].array.shape[len(samples) :]
    count = math.prod(extra)
    operands = [*masks, *parts[:slot], *parts[slot + 1 :]]
    # Patterns are squared, so no part may bring the data's magnitude into them.
    size = 1.0
    for number in range(len(masks), len(operands)):
        if isinstance(array := operands[number].array, np.ndarray) and (peak := float(np.abs(array).max())):
            operands[number] = Aligned(double(array) / peak, operands[number].modes)
            size *= peak
    kernel = _Products(
        expand, [each.modes for each in operands], samples, slot, extra, len(masks), source.has_missing
    )
    totals = [
        Total(samples, (count,)),
        Total((), (count, count)),
        *[Total(samples, (count, count))] * source.has_missing,
    ]
    products, normal, *observed = source.run(
        Pass(kernel, operands, PassSpec(totals, preferred=samples, scratch=3))
    )
    normal /= cells(source.shape, samples)
    lengths = np.sqrt(np.diagonal(normal).real)
    # A pattern that is only rounding gets a score of zero.
    lengths = np.where(lengths > 30 * eps(source.result_dtype) * lengths.max(), lengths, np.inf)
    normal, products = normal / np.outer(lengths, lengths), products / lengths
    is_observed: Any = True
    if observed:
        seen = observed[0] / np.outer(lengths, lengths)
        is_observed = seen.any(axis=(-2, -1))[..., None]
        known = double(np.asarray(parts[slot].array[:_PRIOR_ROWS])).reshape(-1, count)
        known = source.rescale(size * known[known.any(axis=1)]) * np.nan_to_num(lengths, posinf=0)
        # Few samples tell the size of each score, but not how the scores go together.
        prior = known if len(known) >= 2 * count else np.diag(np.linalg.norm(known, axis=0))
        variance = len(known) * source.rescale(noise) ** 2
        products = products + _times(
            _posterior_means(products, seen, prior, variance, source.dtype), normal - seen
        )
    scores = _times(products, np.linalg.pinv(normal, rcond=10 * eps(float), hermitian=True))
    if nonnegative:
        scores = nonnegative_solve(normal, products.reshape(-1, count), scores.reshape(-1, count)).reshape(
            scores.shape
        )
    scores = np.where(is_observed, scores / lengths / size, np.nan)
    return source.rescale.undo(scores).reshape(*products.shape[:-1], *extra)


def _times(rows: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    return (rows[..., None, :] @ matrices)[..., 0, :]


def _posterior_means(
    products: np.ndarray, normals: np.ndarray, prior: np.ndarray, variance: float, dtype: np.dtype
) -> np.ndarray:
    """Of scores that are random sums of the `prior`'s rows, where the noise has this variance."""
    root = np.asarray(np.linalg.qr(prior, mode="r"))
    systems = root @ normals @ adjoint(root) + variance * np.eye(len(root))
    return (
        _times(products @ adjoint(root), np.linalg.pinv(systems, rcond=10 * eps(dtype), hermitian=True))
        @ root
    )
