"""One pass over a tensor with missing cells: where they are, a sample of the tensor, and a first guess."""

import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from tnd.decomposition.missing.sample import Sample, gathering, sample_grid
from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.block_statistics import zero_missing
from tnd.kernels.boxes import Aligned, Modes, others
from tnd.kernels.preparation import Adjustment, Modelled

# The share of a fit's energy that may be sampling noise, for two or three rounds to be rid of it.
_SAMPLING_NOISE = 0.04


@dataclass(frozen=True)
class MissingPattern:
    observed: int
    #: False at the rows of factors that have no observation. Zeros stand in for those exactly.
    rows: list[Aligned]
    #: False on land, if there is any.
    land: list[Aligned]
    #: The share of the cells of the other rows that are observed.
    rate: float
    #: Whether the missing cells fall on all those rows alike, as far as chance allows.
    is_even: bool
    sample: Sample
    #: The overall mean plus each index's departure from it.
    guess: Modelled
    warnings: list[str]

    @property
    def unfilled(self) -> list[Adjustment]:
        """Masks the cells that stay missing."""
        return [Adjustment("observed", mask) for mask in (*self.rows, *self.land)]

    def is_ample_for(self, unknowns: int) -> bool:
        """Whether the observed cells, stretched by 1 / rate, stand for all of them in a fit of this size.

        That adds noise of (1 − rate) · unknowns / observed of the energy, and more where tails are heavy.
        """
        noise = (1 - self.rate) * unknowns * max(1.0, self.sample.kurtosis / 3)
        return self.is_even and noise <= _SAMPLING_NOISE * (self.observed - unknowns)


def _kernel(groups: list[Modes], block: np.ndarray) -> Sums:
    singles: list[Modes] = [(mode,) for mode in range(block.ndim)]
    observed = (~np.isnan(block)).astype(np.float32)
    return [*_margins(zero_missing(block.copy()), singles), *_margins(observed, groups)]


def _margins(block: np.ndarray, groups: list[Modes]) -> Sums:
    # Two sums over the whole block serve all the single modes.
    cut = block.ndim // 2
    left = block.sum(tuple(range(cut, block.ndim)), keepdims=True)
    right = block.sum(tuple(range(cut)), keepdims=True)
    wide = np.promote_types(block.dtype, np.float64)
    return [
        (left if max(g) < cut else right if min(g) >= cut else block).sum(others(block.ndim, g), dtype=wide)
        for g in groups
    ]


def _additive(*effects: np.ndarray) -> np.ndarray:
    return reduce(np.add.outer, effects)


def _is_even(counts: np.ndarray, rate: float) -> bool:
    """Whether the counts' variance is at most twice that of binomial ones, to five standard errors."""
    variance = counts.mean() * (1 - rate)
    return bool(counts.var() <= 2 * variance + 5 * math.sqrt((2 * variance**2 + variance) / counts.size))


def _land(counts: Aligned, rows: list[Aligned], size: int) -> tuple[list[Aligned], list[str]]:
    """The mask of the fibres with these counts, unless chance explains the empty ones; and any warning."""
    seen = counts.array > 0
    along = [mask.array.mean() for mask in rows if mask.modes[0] not in counts.modes]
    across = [mask.array.mean() for mask in rows if mask.modes[0] in counts.modes]
    length = size / seen.size * math.prod(along)
    by_chance = seen.size * max(0.0, 1 - counts.array[seen].mean() / length) ** length
    empty = seen.size * math.prod(across) - seen.sum()
    if empty > by_chance + 6 * math.sqrt(by_chance) + 0.5:
        return [Aligned(seen, counts.modes)], []
    warning = f"{empty:.0f} places have no observation, as by chance they may, so they do not count as land"
    return [], [warning] if empty > 0.5 else []


def find_missing(source: Source, factor_modes: list[Modes], land_modes: Modes, seed: int) -> MissingPattern:
    """`factor_modes` are those that each factor runs along. Land is missing all along `land_modes`."""
    singles = [(mode,) for mode in range(source.order)]
    fibres = [others(source.order, land_modes)] if 0 < len(land_modes) < source.order else []
    groups = list(dict.fromkeys([*singles, *factor_modes, *fibres]))
    grid = sample_grid(source, factor_modes, seed)
    margins = Pass(partial(_kernel, groups), [], PassSpec([*map(Total, singles), *map(Total, groups)]))
    *sums, values = source.run(Pass.join([margins, gathering(grid)]))
    counts = dict(zip(groups, sums[source.order :], strict=True))
    if not (observed := round(counts[(0,)].sum())):
        raise InputError("every cell is missing")
    rows = [Aligned(counts[modes] > 0, modes) for modes in factor_modes if not counts[modes].all()]
    rate = observed / math.prod(int(np.count_nonzero(counts[modes])) for modes in factor_modes)
    land: list[Aligned] = []
    warnings: list[str] = []
    if fibres and fibres[0] not in factor_modes and rate < 1:
        land, warnings = _land(Aligned(counts[fibres[0]], fibres[0]), rows, source.size)
    overall = sums[0].sum() / observed
    effects = []
    for modes, total in zip(singles, sums, strict=False):
        departures = np.where(counts[modes] > 0, total / np.maximum(counts[modes], 1) - overall, 0)
        effect = source.rescale.undo(departures + overall / source.order)
        effects.append(Aligned(effect.astype(source.result_dtype), modes))
    return MissingPattern(
        observed,
        rows,
        land,
        rate,
        is_even=all(_is_even(counts[modes][counts[modes] > 0], rate) for modes in factor_modes),
        sample=Sample(grid, source.rescale.undo(values)),
        guess=Modelled(_additive, effects),
        warnings=warnings,
    )
