"""Fits the Bayesian CP model that fills missing cells: on a sample first, and with the mean along with it."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np

from tnd.decomposition.missing.bayesian_cp import BayesianCp
from tnd.decomposition.missing.held_out import HeldOut
from tnd.decomposition.preprocessing import Preprocessor
from tnd.decomposition.problem import Problem
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Aligned, cells, whole
from tnd.kernels.preparation import Adjustment, Modelled, restore
from tnd.storage.arrays.opened import OpenArray

# The filler has spare components, since one that cannot fit the observed cells extrapolates wildly.
_RANK_SHARE, _SPARE_RANK = 1.5, 2
# Its work grows with the square of its rank.
_HIGHEST_RANK = 48
# The most sweeps, the least gain in evidence, and the sweeps that this is judged by.
_FROM_SCRATCH, _GOING_ON = (500, 3e-4, 3), (10, 1e-3, 1)
# With so many observations for each unknown, a sample gives the whole tensor's components.
_AMPLE_SAMPLE = 10
# After so many steps of shrinking, a fill is about the mean.
_MOST_STEPS = 5


class Filler:
    """A posterior without the held-out cells: at first from the sample alone, if that is ample."""

    def __init__(
        self,
        problem: Problem,
        preprocessor: Preprocessor,
        units: Sequence[Adjustment],
        source: Source,
        held_out: HeldOut,
        observed: int,
    ) -> None:
        """It models the `source` after a correction of its mean, and the scale and weights in `units`."""
        self._preprocessor = preprocessor
        self._units = units
        self._held_out = held_out
        self._corrections: list[Adjustment] = []
        groups, sample = problem.factor_modes(), held_out.rest.adjusted(units).values
        sizes = [cells(source.shape, modes) for modes in groups]
        wanted = math.ceil(_RANK_SHARE * problem.components) + _SPARE_RANK
        rank = min(wanted, _HIGHEST_RANK, math.prod(sizes) // max(sizes))
        rows = sum(cells(sample.shape, modes) for modes in groups)
        needed = rows * min(_AMPLE_SAMPLE * rank, observed / sum(sizes) / 2)
        self._posterior = BayesianCp(sample, groups, rank, problem.options.seed)
        self._is_on_sample = sample.shape != source.shape and np.count_nonzero(~np.isnan(sample)) >= needed
        if self._is_on_sample:
            self._use(Source.of(OpenArray(sample)))
        else:
            self._posterior.spread(held_out.grid, source.shape)
            self._use(source.adjusted(held_out.hiding))
        self._posterior.fit(self._view, *_FROM_SCRATCH)

    def on_grid(self) -> np.ndarray:
        """The posterior mean, at the sample's cells."""
        grid, model = self._held_out.grid, Modelled(*self._posterior.model(self._source.dtype))
        values = model[whole(self._source.shape) if self._is_on_sample else grid]
        return restore(values, [*self._corrections, *self._units], grid)

    def shrunk(self) -> Self:
        """A copy that is drawn one step further towards the mean."""
        shrunk = copy(self)
        shrunk._posterior = self._posterior.shrunk()
        shrunk._posterior.fit(shrunk._view, *_GOING_ON)
        return shrunk

    def best_shrunk(self) -> tuple[Self, int]:
        """After the steps of shrinking that bring it closer to its held-out cells, and their number."""
        best = self
        for steps in range(_MOST_STEPS):
            shrunk = best.shrunk()
            if not self._held_out.prefers(shrunk.on_grid(), best.on_grid()):
                return best, steps
            best = shrunk
        return best, _MOST_STEPS

    def fill(self, source: Source, has_new_cells: bool) -> Modelled:
        """Go on with the cells of the whole `source`, and return the posterior mean."""
        if self._is_on_sample:
            self._posterior.spread(self._held_out.grid, source.shape)
        if self._is_on_sample or has_new_cells:
            self._is_on_sample = False
            self._use(source)
            self._posterior.fit(self._view, *_GOING_ON)
        return Modelled(*self._posterior.model(source.result_dtype), [*self._corrections, *self._units])

    def _use(self, source: Source) -> None:
        self._source = source.masked()
        self._source.promote()  # normal equations square the data's condition

    def _view(self) -> Source:
        """What the next sweep fits: the cells less the mean of the model's residual, in the model's units."""
        source = self._source
        if self._is_on_sample:
            return source
        if self._preprocessor.is_centring and self._posterior.is_warm:
            model = Modelled(*self._posterior.model(source.dtype), self._units)
            residual = source.adjusted(Adjustment("mean", Aligned(model, tuple(range(source.order)))))
            self._corrections = self._preprocessor.corrections(residual)
        return source.adjusted(*self._corrections, *self._units)
