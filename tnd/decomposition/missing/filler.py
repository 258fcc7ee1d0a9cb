"""Fits the Bayesian CP model that fills missing cells: on a sample first, and with the mean along with it."""

import math
from collections.abc import Sequence

import numpy as np

from tnd.decomposition.missing.bayesian_cp import BayesianCp
from tnd.decomposition.missing.sample import Sample
from tnd.decomposition.preprocessing import Preprocessor
from tnd.decomposition.problem import Problem
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Aligned, cells
from tnd.kernels.preparation import Adjustment, Modelled
from tnd.storage.arrays.opened import OpenArray

# The filler has spare components, since one that cannot fit the observed cells extrapolates wildly.
_RANK_SHARE, _SPARE_RANK = 1.5, 2
# Its work grows with the square of its rank.
_HIGHEST_RANK = 48
# The most sweeps, the least gain in evidence, and the sweeps that this is judged by.
_FROM_SCRATCH, _WITH_MORE_CELLS = (500, 3e-4, 3), (10, 1e-3, 1)
# With so many observations for each unknown, a sample gives the whole tensor's components.
_AMPLE_SAMPLE = 10


class Filler:
    def __init__(self, preprocessor: Preprocessor, units: Sequence[Adjustment]) -> None:
        """It models the data after a correction of its mean, and the scale and weights in `units`."""
        self._preprocessor = preprocessor
        self._units = units
        self._corrections: list[Adjustment] = []

    def fit(self, problem: Problem, source: Source, sample: Sample, observed: int) -> Modelled:
        groups, sample = problem.factor_modes(), sample.adjusted(self._units)
        sizes = [cells(source.shape, modes) for modes in groups]
        wanted = math.ceil(_RANK_SHARE * problem.components) + _SPARE_RANK
        rank = min(wanted, _HIGHEST_RANK, math.prod(sizes) // max(sizes))
        rows = sum(cells(sample.values.shape, modes) for modes in groups)
        needed = rows * min(_AMPLE_SAMPLE * rank, observed / sum(sizes) / 2)
        self._posterior = BayesianCp(sample.values, groups, rank, problem.options.seed)
        limits = _FROM_SCRATCH
        if sample.values.shape != source.shape and np.count_nonzero(~np.isnan(sample.values)) >= needed:
            in_memory = Source.of(OpenArray(sample.values)).masked()
            self._posterior.fit(lambda: in_memory, *limits)
            limits = _WITH_MORE_CELLS
        self._posterior.spread(sample.grid, source.shape)
        return self.refit(source, limits)

    def refit(self, source: Source, limits: tuple[int, float, int] = _WITH_MORE_CELLS) -> Modelled:
        """Go on with the cells of this source, and return the posterior mean."""
        posterior, source = self._posterior, source.masked()
        source.promote()  # normal equations square the data's condition
        everywhere = tuple(range(source.order))
        view = source.adjusted(*self._corrections, *self._units)

        def recentred() -> Source:
            """The view whose mean is that of the model's residual."""
            if not (self._preprocessor.is_centring and posterior.is_warm):
                return view
            model = Aligned(Modelled(*posterior.model(source.dtype), self._units), everywhere)
            self._corrections = self._preprocessor.corrections(source.adjusted(Adjustment("mean", model)))
            return source.adjusted(*self._corrections, *self._units)

        posterior.fit(recentred, *limits)
        return Modelled(*posterior.model(source.result_dtype), [*self._corrections, *self._units])
