"""Variational Bayes for a CP model of the observed cells.

Each factor runs along a group of modes, and has a row a[i] of length `rank` for each of their cells:

    x[i, j, …] ~ Normal(Σᵣ a[i, r] · b[j, r] · …, 1 / (τ · w[i] · v[j] · …)),    a[i] ~ Normal(m, (u[i] P)⁻¹)

A sweep is ALS row by row. With N[i] and M[i] the expected normal matrix and MTTKRP on the row's observed
cells, e[i] their expected squared residual, and d[i] = a[i] − m:

    a[i] = (τ w[i] N[i] + u[i] P)⁻¹ (τ w[i] M[i] + u[i] P m)    S = (τ mean(w[i] N[i]) + P)⁻¹
    w[i] ∝ (count[i] + 10) / (τ e[i] + 10)                      u[i] ∝ 1 / (d[i]ᴴ P d[i] + trace(P S) + 20)
    1 / τ = Σ w[i] e[i] / Σ count[i]                            m = mean(u[i] a[i])
                                                                P⁻¹ = mean(u[i] d[i] d[i]ᴴ) + S

The prior shrinks what the data leaves undecided, and removes spare components. The weights w follow noise
that grows with the values, and u lets a few rows be far larger than the rest. The rows of a factor share the
covariance S, which keeps the posterior no larger than the factors.
Zhao, Zhang and Cichocki, 2015; Ilin and Raiko, 2010.

Real residuals are not independent, so the posterior can be too sure of itself far from the observed cells.
Two things answer that. Each missing cell counts as a very noisy observation of the mean, which bounds what
the observed cells hardly determine. Shrinking multiplies each P, which draws the model towards a constant.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

import numpy as np

from tnd.decomposition.convergence import Momentum
from tnd.decomposition.missing.sample import Indices, shortest_first
from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.source import Source
from tnd.kernels import cp
from tnd.kernels.block_statistics import zero_missing
from tnd.kernels.boxes import Aligned, Box, Modes, Shape, cells, others, pick, slab, split, whole
from tnd.kernels.least_squares import damped_solve
from tnd.kernels.linalg import eps, gaussian, left_singular, norm, peak_phases, unfold
from tnd.kernels.preparation import Expand

# For the first sweeps the noise is taken to be at most this share of the variance, and the priors and weights
# stay as they are. Otherwise weak components would be removed before they had been found.
_WARM_UP, _FIRST_NOISE = 10, 1 / 300
# The degrees of freedom of w and u. With fewer, rows beside a missing block are free to extrapolate wildly.
_NOISE_FREEDOM, _PRIOR_FREEDOM = 10, 20
# A row's noise is at least this share of the average. Rows of zeros would otherwise raise τ without end.
_LEAST_NOISE = 1e-4
# Each step of shrinking makes the priors this many times as strong.
_SHRINKING_STEP = 4
# A missing cell is taken to lie within five standard deviations of the mean. Where most cells are missing,
# that belief is weakened, so that all of it weighs no more against the observed ones.
_TRUST_IN_MEAN = 1 / 5**2
# A residual below this share of a row's energy is lost in rounding.
_LEAST_RESIDUAL = 30 * eps(float)
# A prior has at least this share of its variance in every direction, so that it can be inverted.
_LEAST_SPREAD = 1e-8
# Arrays with an entry for each pair of components are made in pieces of this many numbers.
_PIECE = 2**20
# The factors as they are, were, will be with momentum, and travel to a pass.
_FACTOR_COPIES = 4
# A tile's values, mask and squares, and the arrays for the pairs.
_SCRATCH = 6


@dataclass(frozen=True)
class _Factor:
    modes: Modes
    #: a, of shape (*the modes' sizes, rank).
    means: np.ndarray
    #: w, which is 0 until a row has been fitted; and u.
    weights: np.ndarray
    prior_weights: np.ndarray
    #: S, m and P.
    covariance: np.ndarray
    centre: np.ndarray
    prior: np.ndarray


@cache
def _pairs(rank: int) -> tuple[np.ndarray, ...]:
    """The entries that determine a Hermitian matrix."""
    return np.triu_indices(rank)


def _hermitian(entries: np.ndarray, rank: int) -> np.ndarray:
    rows, columns = _pairs(rank)
    matrices = np.empty((*entries.shape[:-1], rank, rank), entries.dtype)
    matrices[..., columns, rows] = entries.conj()
    matrices[..., rows, columns] = entries
    return matrices


def _merged(array: np.ndarray, groups: Sequence[Modes]) -> np.ndarray:
    """With one axis for each group of modes."""
    return array.transpose([m for modes in groups for m in modes]).reshape(
        [cells(array.shape, g) for g in groups]
    )


def _moments(means: np.ndarray, weights: np.ndarray, covariance: np.ndarray) -> list[np.ndarray]:
    """What the values, the mask and the squares are summed against. The mask's last sum is a count."""
    rows, columns = _pairs(len(covariance))
    means = np.ascontiguousarray(means.T)
    weighted = means * weights
    second = np.empty((len(rows) + 1, len(weights)), means.dtype)
    np.multiply(weighted[rows], means.conj()[columns], out=second[:-1])
    second[:-1] += covariance[rows, columns, None] * weights
    second[-1] = weights > 0
    return [weighted, second, weights[None]]


def _row_sums(
    groups: Sequence[Modes],
    covariances: Sequence[np.ndarray],
    mean: complex,
    trust: float,
    block: np.ndarray,
    *operands: np.ndarray,
) -> Sums:
    """For each row of the first group: M, the entries of N, the count, and the weighted energy.

    A missing cell counts as `trust` of a cell whose value is `mean`.
    """
    tensor = _merged(block, groups)
    rank = len(covariances[0])
    others = [
        (a.reshape(-1, rank), w.ravel().real) for a, w in zip(operands[::2], operands[1::2], strict=True)
    ]
    pairs = len(_pairs(rank)[0]) + 1
    sums = np.zeros((rank + pairs + 1, len(tensor)), tensor.dtype)
    for box in split(whole(tensor.shape), _piece(tensor.shape, max(tensor.size, _PIECE) // pairs)):
        missing = np.isnan(tensor[box])
        values = zero_missing(tensor[box].copy()) + mean * missing
        weights = 1 - (1 - trust) * missing
        weighted = weights * values
        arrays = [weighted, weights, (weighted * values.conj()).real]
        moments = [
            _moments(a[side], w[side], s)
            for (a, w), side, s in zip(others, box[1:], covariances, strict=True)
        ]
        sums[:, box[0]] += np.vstack(
            [cp.mttkrp(x, factors) for x, *factors in zip(arrays, *moments, strict=True)]
        )
    return [sums.T]


def _piece(shape: Shape, limit: int) -> Shape:
    """A box whose sides, cut in two groups, have at most `limit` cells in each."""
    cut = cp.balanced_cut(shape)
    return (*slab(shape[:cut], limit), *slab(shape[cut:], limit))


def _expand(groups: Sequence[Modes], weights: np.ndarray, *means: np.ndarray) -> np.ndarray:
    merged = cp.expand(weights, *(factor.reshape(-1, len(weights)) for factor in means))
    sizes = [size for factor in means for size in factor.shape[:-1]]
    return merged.reshape(sizes).transpose(np.argsort([mode for modes in groups for mode in modes]))


class BayesianCp:
    """The posterior. It models the data divided by its `rms`."""

    def __init__(self, values: np.ndarray, groups: Sequence[Modes], rank: int, seed: int) -> None:
        """It starts at the HOSVD of the `values`, with their mean in the missing cells."""
        self.rank = rank
        self._groups = list(groups)
        self._sweeps = 0
        self._is_shrunk = False
        seen = values[~np.isnan(values)]
        self.rms = norm(seen) / math.sqrt(seen.size or 1) or 1.0
        seen = seen / self.rms if seen.size else np.zeros(1)
        self._mean, self._variance = seen.mean(), max(seen.var(), _LEAST_RESIDUAL)
        self._most_trust = _TRUST_IN_MEAN * min(1, seen.size / max(values.size - seen.size, 1))
        self.precision = self._first_precision = 1 / max(_FIRST_NOISE * self._variance, _LEAST_RESIDUAL)
        filled = np.where(np.isnan(values), self._mean, values / self.rms)
        rng = np.random.default_rng([seed, 6])
        self._factors = {}
        for number in shortest_first([cells(values.shape, modes) for modes in groups]):
            matrix = unfold(filled, groups[number])
            means = gaussian(rng, (len(matrix), rank), values.dtype)
            vectors, _ = left_singular(matrix, min(rank, *matrix.shape))
            means[:, : vectors.shape[1]] = vectors / peak_phases(vectors) * math.sqrt(len(matrix))
            sizes = [values.shape[mode] for mode in groups[number]]
            means = means.reshape(*sizes, rank) * rank ** (-0.5 / len(groups))
            self._factors[number] = _Factor(
                groups[number],
                means,
                np.ones(sizes),
                np.ones(sizes),
                np.zeros((rank, rank)),
                np.zeros(rank),
                np.eye(rank),
            )

    @property
    def is_warm(self) -> bool:
        """Whether the warm-up is over, and every row has been fitted."""
        return self._sweeps >= _WARM_UP and all(factor.weights.all() for factor in self._factors.values())

    def model(self, dtype: np.dtype) -> tuple[Expand, list[Aligned]]:
        """The posterior mean."""
        factors = (self._factors[number] for number in range(len(self._groups)))
        weights = Aligned(np.full(self.rank, self.rms, dtype))
        return partial(_expand, self._groups), [
            weights,
            *(Aligned(f.means.astype(dtype), f.modes) for f in factors),
        ]

    def spread(self, grid: Indices, shape: Shape) -> None:
        """From the grid that it was fitted on to the whole tensor, whose other rows the next sweep finds."""
        for number, factor in self._factors.items():
            sizes = [shape[mode] for mode in factor.modes]
            means, weights = np.zeros((*sizes, self.rank), factor.means.dtype), np.zeros(sizes)
            prior_weights, at = np.ones(sizes), np.ix_(*pick(grid, factor.modes))
            means[at], weights[at], prior_weights[at] = factor.means, factor.weights, factor.prior_weights
            # Shrinking answers errors that do not average out, so it grows with a row's cells.
            growth = math.prod(shape[mode] / len(grid[mode]) for mode in others(len(shape), factor.modes))
            prior = factor.prior * growth if self._is_shrunk else factor.prior
            self._factors[number] = replace(
                factor, means=means, weights=weights, prior_weights=prior_weights, prior=prior
            )

    def shrunk(self) -> Self:
        """A copy with stronger priors, which sweeps then leave as they are."""
        shrunk = copy(self)
        shrunk._factors = {
            n: replace(each, prior=_SHRINKING_STEP * each.prior) for n, each in self._factors.items()
        }
        shrunk._is_shrunk = True
        return shrunk

    def fit(self, view: Callable[[], Source], most_sweeps: int, tol: float, span: int) -> None:
        """Sweep over `view()` until a cell's evidence rises by less than `tol` a sweep, over a span."""

        def sweep(means: list[np.ndarray]) -> tuple[list[np.ndarray], float]:
            self._move_to(means)
            evidence = self._sweep(view())
            return [factor.means for factor in self._factors.values()], -evidence

        momentum = Momentum([factor.means for factor in self._factors.values()])
        history = []
        for _ in range(most_sweeps):
            if momentum.step(sweep) and self._sweeps > _WARM_UP:
                history.append(momentum.error)
                if len(history) > span and history[-1 - span] - history[-1] < span * tol:
                    break
        self._move_to(momentum.arrays)

    def _move_to(self, means: list[np.ndarray]) -> None:
        for (number, factor), array in zip(self._factors.items(), means, strict=True):
            self._factors[number] = replace(factor, means=array)

    def _sweep(self, source: Source) -> float:
        """Update everything once, and return the bound on the evidence, for each observed cell."""
        self._sweeps += 1
        evidence = 0.0
        for number in self._factors:
            counts, residuals = self._update(source, number)
            evidence += _evidence(self._factors[number], counts)
        count = max(counts.sum(), 1)
        self.precision = count / max(self._factors[number].weights.ravel() @ residuals, 1e-20 * count)
        evidence += count * math.log(self.precision)
        if self._sweeps <= _WARM_UP:
            self.precision = max(self.precision, self._first_precision)
        return evidence / (2 * count)

    def _equations(self, source: Source, number: int) -> Iterator[tuple[np.ndarray, ...]]:
        """From one pass, for a few of a factor's rows at a time: their numbers, N, M, counts and energies."""
        factor, rank = self._factors[number], self.rank
        rest = [each for other, each in self._factors.items() if other != number]
        groups = [factor.modes, *(each.modes for each in rest)]
        trust = self._most_trust * min(1, 1 / (self.precision * self._variance))
        covariances = [each.covariance for each in rest]
        row_cells = math.prod(np.count_nonzero(each.weights) for each in rest)
        operands = [Aligned(array, each.modes) for each in rest for array in (each.means, each.weights)]
        width = rank + len(_pairs(rank)[0]) + 2
        held = _FACTOR_COPIES * sum(each.means.nbytes for each in self._factors.values())
        spec = PassSpec([Total(factor.modes, (width,))], held=held, preferred=factor.modes, scratch=_SCRATCH)
        regions = _regions(source, spec, factor.modes)
        numbers = np.arange(factor.weights.size).reshape(factor.weights.shape)
        for region in regions:
            unit = None
            while unit != source.rescale(self.rms):  # a pass over extreme values changes their units
                unit = source.rescale(self.rms)
                kernel = partial(_row_sums, groups, covariances, unit * self._mean, trust)
                (totals,) = source.run(Pass(kernel, operands, spec), region if len(regions) > 1 else None)
            rows, totals = numbers[pick(region, factor.modes)].ravel(), totals.reshape(-1, width)
            for (piece,) in split(whole(rows.shape), [max(1, _PIECE // (8 * rank**2))]):
                sums = totals[piece]
                normals = _hermitian(sums[:, rank:-2], rank)
                yield (
                    rows[piece],
                    normals,
                    sums[:, :rank] / unit,
                    np.rint((sums[:, -2].real - trust * row_cells) / (1 - trust)),
                    sums[:, -1].real / unit**2,
                )

    def _update(self, source: Source, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Update one factor, and return each row's count and e."""
        factor = self._factors[number]
        weights = np.where(factor.weights > 0, factor.weights, 1).ravel()
        least_noise = _LEAST_NOISE * np.mean(1 / weights)
        means = np.empty((len(weights), self.rank), source.dtype)
        counts, residuals = np.empty((2, len(weights)))
        normal_sum = np.zeros_like(factor.prior, source.dtype)
        for rows, normals, targets, observed, energies in self._equations(source, number):
            counts[rows] = observed
            ratios = factor.prior_weights.ravel()[rows] / (self.precision * weights[rows])
            pulled = targets + ratios[:, None] * (factor.prior @ factor.centre)
            solved = damped_solve(normals + ratios[:, None, None] * factor.prior, pulled[..., None])
            means[rows] = solved[..., 0]
            explained = np.vecdot(solved[..., 0], 2 * targets - (normals @ solved)[..., 0])
            uncertain = normals.reshape(len(rows), -1) @ factor.covariance.T.ravel()
            residuals[rows] = np.maximum(energies + (uncertain - explained).real, _LEAST_RESIDUAL * energies)
            if self._sweeps > _WARM_UP:
                noise = (self.precision * residuals[rows] + _NOISE_FREEDOM) / (observed + _NOISE_FREEDOM)
                weights[rows] = 1 / np.maximum(noise, least_noise)
            normal_sum += np.tensordot(weights[rows], normals, 1)
        seen = counts > 0
        covariance = np.linalg.inv(self.precision * normal_sum / max(seen.sum(), 1) + factor.prior)
        # Only the product of τ and w matters, and the weights' own prior is best where their mean is 1.
        level = weights[seen].mean() if seen.any() else 1.0
        self.precision *= level
        weights[:] = np.where(seen, weights / level, 1)
        factor = replace(
            factor,
            means=means.reshape(factor.means.shape),
            weights=weights.reshape(factor.weights.shape),
            covariance=covariance,
        )
        learns_prior = self._sweeps > _WARM_UP and seen.any() and not self._is_shrunk
        self._factors[number] = _with_new_prior(factor, seen) if learns_prior else factor
        return counts, residuals


def _regions(source: Source, spec: PassSpec, modes: Modes) -> list[Box]:
    """The fewest slabs of whole rows for each of which the pass fits."""
    share = 1.0
    while True:
        sides = slab(source.shape, share * source.size, others(source.order, modes))
        if source.fits(spec, whole(sides)) or cells(sides, modes) == 1:
            return list(split(whole(source.shape), sides))
        share /= 2


def _distances(factor: _Factor) -> np.ndarray:
    """Each row's expected (a − m)ᴴ P (a − m)."""
    offsets = factor.means.reshape(factor.weights.size, -1) - factor.centre
    distances = np.vecdot(offsets, offsets @ factor.prior.T) + np.trace(factor.prior @ factor.covariance)
    return np.maximum(distances.real, 0)  # on exact data, P is nearly singular and they can round below zero


def _with_new_prior(factor: _Factor, seen: np.ndarray) -> _Factor:
    means = factor.means.reshape(len(seen), -1)[seen]
    weights = 1 / (_distances(factor) + _PRIOR_FREEDOM)
    weights /= weights[seen].mean()
    centre = weights[seen] @ means / len(means)
    offsets = means - centre
    second = offsets.T * weights[seen] @ offsets.conj() / len(means) + factor.covariance
    sizes = np.diag(np.diagonal(second) + _LEAST_SPREAD**4)
    # Few rows tell the size of each component, but not how the components go together.
    spread = second + _LEAST_SPREAD * sizes if len(means) >= 2 * len(sizes) else sizes
    return replace(
        factor,
        prior_weights=weights.reshape(factor.weights.shape),
        centre=centre,
        prior=np.linalg.inv(spread),
    )


def _evidence(factor: _Factor, counts: np.ndarray) -> float:
    """Twice a factor's share of the bound on the evidence, up to a constant."""
    seen = counts > 0
    w, u = factor.weights.ravel()[seen], factor.prior_weights.ravel()[seen]
    noise = (counts[seen] + _NOISE_FREEDOM) @ np.log(w)
    entropy = len(u) * np.linalg.slogdet(factor.prior @ factor.covariance)[1]
    prior = (len(factor.prior) + _PRIOR_FREEDOM) * np.log(u).sum() - u @ _distances(factor)[seen]
    return float(noise + entropy + prior)
