"""One pass over a tensor with gaps: how many there are, what was never observed, and a first guess."""

import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.engine.tensors.source import Source, Term
from tnd.errors import InputError
from tnd.kernels.block_statistics import zero_missing
from tnd.kernels.boxes import Aligned, Modes, cells, others
from tnd.kernels.linalg import eps

_AMPLE = 200


@dataclass(frozen=True)
class MissingPattern:
    observed: int
    energy: float
    #: False at the rows of factors, and at the places, that have no observation.
    masks: list[Aligned]
    #: Whether there are gaps besides whole rows of factors, which zeros stand in for exactly.
    needs_filling: bool
    #: The share of cells that are observed where any are.
    rate: float
    #: Whether the gaps fall on all indices and places alike, as far as chance allows.
    scattered: bool
    #: The overall mean plus each index's departure from it.
    guess: Term
    warnings: list[str]

    def is_ample_for(self, unknowns: int) -> bool:
        return self.observed >= _AMPLE * unknowns

    def is_even_for(self, unknowns: int) -> bool:
        """Whether the gaps are scattered, and leave each unknown so many cells that all rows fare alike."""
        return self.scattered and self.is_ample_for(unknowns)

    def close_enough(self, source: Source) -> float:
        """On exact data the error falls by a steady factor a pass, and further digits are not worth it."""
        return max(eps(source.result_dtype), 1e-11) ** 2 * self.energy


def _kernel(groups: list[Modes], block: np.ndarray) -> Sums:
    values, observed = zero_missing(block.copy()), (~np.isnan(block)).astype(np.float32)
    return [*_margins(values, [(mode,) for mode in range(block.ndim)]), *_margins(observed, groups)]


def _margins(block: np.ndarray, groups: list[Modes]) -> Sums:
    # Two sums over the whole block serve all the single modes.
    cut, wide = block.ndim // 2, np.promote_types(block.dtype, np.float64)
    halves = [
        block.sum(tuple(range(cut, block.ndim)), keepdims=True),
        block.sum(tuple(range(cut)), keepdims=True),
    ]
    sources = (halves[0] if max(g) < cut else halves[1] if min(g) >= cut else block for g in groups)
    return [
        each.sum(others(block.ndim, group), dtype=wide) for each, group in zip(sources, groups, strict=True)
    ]


def _additive(masked: list[Modes], *parts: np.ndarray) -> np.ndarray:
    guess = reduce(np.add.outer, parts[len(masked) :])
    for modes, mask in zip(masked, parts, strict=False):
        guess *= np.expand_dims(mask, others(guess.ndim, modes))
    return guess


def _is_even(counts: np.ndarray, size: int, observed: int) -> bool:
    """Whether the counts' variance is at most twice that of binomial ones, to five standard errors."""
    each, share = size / counts.size, observed / size
    variance = each * share * (1 - share)
    spread = np.mean((counts - each * share) ** 2)
    return bool(spread <= 2 * variance + 5 * math.sqrt((2 * variance**2 + variance) / counts.size))


def find_missing(source: Source, factor_modes: list[Modes], places: Modes) -> MissingPattern:
    """`factor_modes` are those that each factor runs along; `places` are all modes but the samples'."""
    singles = [(mode,) for mode in range(source.order)]
    groups, warnings = list(dict.fromkeys([*singles, *factor_modes, places])), []
    sums = source.run(
        Pass(partial(_kernel, groups), [], PassSpec([*map(Total, singles), *map(Total, groups)]))
    )
    counts = dict(zip(groups, sums[source.order :], strict=True))
    observed = round(counts[(0,)].sum())
    if observed == 0:
        raise InputError("every cell is missing")
    masks = [Aligned(counts[modes] > 0, modes) for modes in factor_modes if not counts[modes].all()]
    reachable = source.size * math.prod(mask.array.mean() for mask in masks)
    grand = sums[0].sum() / observed
    effects = [
        Aligned(
            np.where(counts[modes] > 0, total / np.maximum(counts[modes], 1) - grand, 0)
            + grand / source.order,
            modes,
        )
        for modes, total in zip(singles, sums, strict=False)
    ]
    guess = (1.0, partial(_additive, [mask.modes for mask in masks]), [*masks, *effects])
    needs_filling, rate = observed < round(reachable), observed / reachable
    if places not in factor_modes and needs_filling:
        samples = source.size // cells(source.shape, places)
        live = samples * math.prod(mask.array.mean() for mask in masks if mask.modes[0] not in places)
        seen = counts[places] > 0
        rate = min(1.0, observed / (live * seen.sum()))
        # Scattered gaps empty a few places by chance; those are gaps like any other.
        by_chance = seen.size * (1 - rate) ** live
        empty = reachable / live - seen.sum()
        if empty > by_chance + 6 * math.sqrt(by_chance) + 0.5:
            masks = [*masks, Aligned(seen, places)]
        elif empty > 0.5:
            warnings.append(
                f"{empty:.0f} places have no observation, as by chance they may; they were filled"
            )
    scattered = all(_is_even(counts[modes], source.size, observed) for modes in groups)
    return MissingPattern(observed, source.energy, masks, needs_filling, rate, scattered, guess, warnings)
