"""Least squares on the observed cells, for one part of a model at a time and for each of its rows.

Filling the gaps and refitting is slow for a row that is seldom observed, or only where its patterns look
alike. The row's own normal equations take it there in one step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from tnd.decomposition.convergence import Momentum, negligible, remaining_gain, report_error
from tnd.decomposition.missing.pattern import MissingPattern
from tnd.decomposition.problem import Problem, Solution
from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.source import Source
from tnd.kernels.block_statistics import zero_missing
from tnd.kernels.boxes import Aligned, Box, Modes, Shape, cells, extent, others, pick, slab, split, whole
from tnd.kernels.linalg import adjoint, squared_norm
from tnd.kernels.tucker import expand, multiply, project
from tnd.models.decompositions.base import DesignMatrices

# A row with more unknowns than this takes the step of plain imputation.
_MOST_UNKNOWNS = 512
_LEAST_DAMPING, _BOUNDED_CYCLES = 1e-12, 5
# The parts as they were, are, will be with momentum, and are after a step.
_PART_COPIES = 4
# However slowly the error falls, no more than this many times its last fall is still to come.
_MOST_TO_COME = 200
_SLAB_COUNTS = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class _Equations:
    """The squared error, each row's gradient, each frame's Gram matrix, and each row's normal matrix."""

    frames: Callable[..., DesignMatrices]
    modes: list[Modes]
    slot: int
    exact: bool

    def __call__(self, block: np.ndarray, *parts: np.ndarray) -> Sums:
        rows = self.modes[self.slot]
        (_, first), *more = self._frames(whole([1] * block.ndim), parts)
        # A single frame is as long as a row's cells, and its pairs of columns must not outweigh the block.
        room = max(block.size, 2**16) * cells(block.shape, rows) // first.shape[1] ** (1 + self.exact)
        boxes = split(whole(block.shape), slab(block.shape, block.size if more else room, rows))
        sums = (self._of(block[box], self._frames(box, parts), parts[self.slot]) for box in boxes)
        return reduce(lambda a, b: list(map(np.add, a, b)), sums)

    def _frames(self, box: Box, parts: Sequence[np.ndarray]) -> DesignMatrices:
        return self.frames([Aligned(a[pick(box, m)], m) for a, m in zip(parts, self.modes, strict=True)])

    def _of(self, block: np.ndarray, frames: DesignMatrices, part: np.ndarray) -> Sums:
        order = [*self.modes[self.slot], *(mode for modes, _ in frames for mode in modes)]
        bases = {axis: frame for axis, (_, frame) in enumerate(frames, 1)}
        data = block.transpose(order).reshape(-1, *map(len, bases.values()))
        rows = part.reshape(len(data), *(frame.shape[1] for frame in bases.values()))
        residual = zero_missing(data - expand(rows, bases))
        grams = [adjoint(frame) @ frame * (data.size / len(frame)) for frame in bases.values()]
        sums = [np.array(squared_norm(residual)), project(residual, bases), *grams]
        if not self.exact:
            return sums
        pairs = {n: (f.conj()[:, :, None] * f[:, None]).reshape(len(f), -1) for n, f in bases.items()}
        return [*sums, multiply((~np.isnan(data)).astype(data.dtype), pairs)]


def _as_matrices(pairs: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """From an axis for each frame's pairs of columns to a matrix for each row."""
    split_up = pairs.reshape(-1, *np.repeat(widths, 2))
    count, axes = math.prod(widths), range(1, split_up.ndim)
    return split_up.transpose(0, *axes[::2], *axes[1::2]).reshape(-1, count, count)


def _unknowns(part: Aligned) -> int:
    return math.prod(part.array.shape[len(part.modes) :])


def has_small_rows(parts: Sequence[Aligned]) -> bool:
    return max(map(_unknowns, parts)) <= _MOST_UNKNOWNS


def _bounded_steps(normals: np.ndarray, gradient: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Coordinate descent that keeps the rows non-negative."""
    steps = np.zeros_like(rows)
    for k in [*range(rows.shape[1])] * _BOUNDED_CYCLES:
        free = steps[:, k] + (gradient[:, k] - np.vecdot(normals[:, k], steps)) / normals[:, k, k]
        steps[:, k] = np.maximum(free, -rows[:, k])
    return steps


def _solved_steps(
    normals: np.ndarray, damping: np.ndarray, gradient: np.ndarray, bounded: np.ndarray | None
) -> tuple[np.ndarray, float]:
    """Each row's step, which keeps any `bounded` rows non-negative, and the fall in the squared error."""
    damped = normals + np.diag(np.where(damping > 0, damping, 1))
    if bounded is None:
        steps = np.linalg.solve(damped, gradient[..., None])[..., 0]
    else:
        steps = _bounded_steps(damped, gradient, bounded)
    return steps, float(np.vdot(steps, 2 * gradient - (normals @ steps[..., None])[..., 0]).real)


def _imputing_steps(grams: list[np.ndarray], gradient: np.ndarray) -> tuple[np.ndarray, float]:
    """The steps as if every cell were observed, and the least that they gain."""
    inverses = {axis: np.linalg.pinv(gram, hermitian=True).T for axis, gram in enumerate(grams, 1)}
    steps = multiply(gradient.reshape(-1, *map(len, grams)), inverses).reshape(gradient.shape)
    return steps, float(np.vdot(steps, gradient).real)


class RowFitter:
    def __init__(self, problem: Problem, source: Source, missing: MissingPattern) -> None:
        self.problem, self.source, self.missing = problem, source, missing
        #: The least share of a component's energy that the last sweep found in the observed cells.
        self.least_seen = 1.0

    def _regions(self, spec: PassSpec, rows: Modes) -> list[Box] | None:
        """The fewest slabs of whole rows for each of which the spec fits."""
        source = self.source
        for count in _SLAB_COUNTS:
            sides = slab(source.shape, source.size / count, others(source.order, rows))
            regions = list(split(whole(source.shape), sides))
            if all(source.fits(spec, region) for region in regions):
                return regions
        return None

    def _work(self, parts: list[Aligned], slot: int, widths: Shape) -> tuple[Pass, list[Box]]:
        """The pass for a part, and the regions to take it over: those whose normal matrices fit at once."""
        source, rows = self.source, parts[slot].modes
        totals = [Total(), Total(rows, widths), *(Total((), (width, width)) for width in widths)]
        held = _PART_COPIES * sum(part.array.nbytes for part in parts)
        plain = PassSpec(totals, held=held, preferred=rows, scratch=1)
        spec = replace(plain, totals=[*totals, Total(rows, tuple(width**2 for width in widths))])
        regions = self._regions(spec, rows) if has_small_rows([parts[slot]]) else None
        frames = partial(self.problem.model_type.design_matrices, slot)
        kernel = _Equations(frames, [part.modes for part in parts], slot, regions is not None)
        return Pass(kernel, parts, spec if regions else plain), regions or [whole(source.shape)]

    def _refit(self, parts: list[Aligned], slot: int, variance: float) -> tuple[Aligned, float]:
        """The part after its step, and the squared error then."""
        source, part, count = self.source, parts[slot], _unknowns(parts[slot])
        corner = whole([1] * source.order)
        frames = self.problem.model_type.design_matrices(
            slot, [Aligned(p.take(corner), p.modes) for p in parts]
        )
        widths = tuple(frame.shape[1] for _, frame in frames)
        work, regions = self._work(parts, slot, widths)
        is_bounded = bool(set(part.modes) & set(getattr(self.problem, "nonnegative", ())))
        sizes = np.mean(np.abs(part.array.reshape(-1, count)) ** 2, axis=0)
        refitted, error, seen = part.array.copy(), 0.0, np.zeros(count)
        for region in regions:
            before, gradient, *rest = source.run(work, region if len(regions) > 1 else None)
            rows, gradient = part.take(region).reshape(-1, count), gradient.reshape(-1, count)
            visited = math.prod(extent(region))
            grams = [g * cells(source.shape, m) / visited for g, (m, _) in zip(rest, frames, strict=False)]
            lengths = reduce(np.kron, [np.diagonal(gram).real for gram in grams])
            if is_bounded or len(rest) > len(frames):
                normals = _as_matrices(rest[-1], widths) if len(rest) > len(frames) else grams[0][None]
                seen += np.sum(np.abs(rows) ** 2 * np.einsum("rkk->rk", normals).real, axis=0)
                # What the noise leaves undecided in a row stays near where it is.
                damping = lengths * (variance / (variance + sizes * lengths + 1e-300) + _LEAST_DAMPING)
                steps, gain = _solved_steps(normals, damping, gradient, rows if is_bounded else None)
            else:
                steps, gain = _imputing_steps(grams, gradient)
            refitted[pick(region, part.modes)] += steps.reshape(part.take(region).shape)
            error += max(float(before) - gain, 0.0)
        if len(frames) == 1:
            full = sizes * lengths * cells(source.shape, part.modes)
            self.least_seen = min(self.least_seen, float(np.min(seen / (full + 1e-300))))
        return Aligned(refitted, part.modes), error

    def _sweep(self, parts: list[Aligned], error: float) -> tuple[list[Aligned], float]:
        parts, self.least_seen = list(parts), 1.0
        for slot in range(self.problem.model_type.has_weights, len(parts)):
            parts[slot], error = self._refit(parts, slot, error / self.missing.observed)
        return parts, error

    def fit(self, start: Solution, tol: float, span: int = 1) -> Solution:
        """Sweeps with momentum, judged by the last `2·span`. The errors go on from the start's."""
        source = self.source
        source.promote()
        source.show_missing()
        modes = [part.modes for part in start.parts]
        fit = Momentum([np.asarray(part.array, source.dtype) for part in start.parts])
        errors, reason = start.errors[-1:], "max_iter"

        def sweep(arrays: list[np.ndarray]) -> tuple[list[np.ndarray], float]:
            parts, error = self._sweep(list(map(Aligned, arrays, modes)), errors[-1])
            return [part.array for part in parts], error

        for _ in range(self.problem.options.sweeps):
            if not fit.step(sweep):
                continue
            error = fit.error
            errors.append(error)
            report_error(source, error)
            judged, enough = len(errors) > max(3, 2 * span), negligible(source, error, tol)
            if (
                error <= self.missing.close_enough(source)
                or (len(errors) > 2 and _MOST_TO_COME * abs(errors[-3] - error) < enough)
                or (judged and remaining_gain(errors, span) < enough)
            ):
                reason = "converged"
                break
        return Solution(
            list(map(Aligned, fit.arrays, modes)), [*start.errors, *errors[1:]], reason, exact=False
        )
