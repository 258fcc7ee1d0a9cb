"""Least-squares scores of samples against patterns that are made block by block."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.source import Source
from tnd.kernels.block_statistics import zero_missing
from tnd.kernels.boxes import Aligned, Box, Modes, Shape, cells, others, slab, split, whole
from tnd.kernels.linalg import adjoint, double, eps, unfold
from tnd.kernels.preparation import Expand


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
        products: np.ndarray | float = 0.0
        normals: np.ndarray | float = 0.0
        for box in split(whole(block.shape), slab(block.shape, room, self.samples)):
            patterns, matrix = self._patterns(box, operands, block.dtype), unfold(block[box], self.samples)
            if self.has_missing:
                pairs = (patterns[:, None] * patterns.conj()).reshape(count**2, -1)
                normals = normals + double((~np.isnan(matrix)).astype(pairs.dtype) @ pairs.T)
                matrix = zero_missing(matrix.copy())
            else:
                normals = normals + double(patterns) @ adjoint(double(patterns))
            products = products + double(matrix @ adjoint(patterns))
        # Where no cell is missing, each block repeats its columns' share for each of its samples.
        return [np.asarray(products), np.asarray(normals if self.has_missing else normals * rows)]


def project_samples(
    source: Source, expand: Expand, parts: Sequence[Aligned], slot: int, masks: Sequence[Aligned]
) -> np.ndarray:
    """What `parts[slot]` should be for the source's samples. One with no observed cell gets NaN."""
    samples = parts[slot].modes
    extra = parts[slot].array.shape[len(samples) :]
    operands, count = [*masks, *parts[:slot], *parts[slot + 1 :]], math.prod(extra)
    # Patterns are squared, so no part may bring the data's magnitude into them.
    has_missing, size = source.has_missing, 1.0
    for number in range(len(masks), len(operands)):
        if isinstance(array := operands[number].array, np.ndarray) and (peak := float(np.abs(array).max())):
            operands[number], size = Aligned(double(array) / peak, operands[number].modes), size * peak
    kernel = _Products(
        expand, [each.modes for each in operands], samples, slot, extra, len(masks), has_missing
    )
    totals = [Total(samples, (count,)), Total(samples if has_missing else (), (count, count))]
    products, normals = source.run(Pass(kernel, operands, PassSpec(totals, preferred=samples, scratch=3)))
    normals = normals if has_missing else normals / cells(source.shape, samples)
    lengths = np.sqrt(np.einsum("...ii->...i", normals).real)
    observed = lengths.any(axis=-1, keepdims=True) | (not has_missing)
    # A pattern that is only rounding gets a score of zero.
    lengths = np.where(
        lengths > 30 * eps(source.result_dtype) * lengths.max(-1, keepdims=True), lengths, np.inf
    )
    scaled = normals / lengths[..., None] / lengths[..., None, :]
    inverse = np.linalg.pinv(scaled, rcond=10 * eps(source.dtype if has_missing else float), hermitian=True)
    scores = ((products / lengths)[..., None, :] @ inverse)[..., 0, :] / lengths
    return source.rescale.undo(np.where(observed, scores / size, np.nan)).reshape(
        *products.shape[:-1], *extra
    )
