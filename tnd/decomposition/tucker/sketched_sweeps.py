"""HOOI sweeps from a random start, which a gap in the spectrum lets stop after one and a half.

The first sweep has spare columns, so it is a sketch that sees each mode's gap σ²[rank] / σ²[rank − 1].
Where all are clean there is one optimum, and each further pass gains at most the gap's share of what the one
before it gained.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from typing import Self

import numpy as np

from tnd.decomposition.convergence import negligible
from tnd.decomposition.tucker import compression
from tnd.decomposition.tucker.compression import CLEAN_GAP, Compression, Widths
from tnd.decomposition.tucker.hosvd import Tucker, project_on_each, project_source
from tnd.decomposition.tucker.sweeps import streamed_fits, update_window, window_choices, window_spec
from tnd.engine.passes import PassSpec
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Modes
from tnd.kernels.linalg import double, leading_subspace, left_singular, squared_norm, unfold
from tnd.kernels.tucker import project_all_but_one, without

# A window's projection goes to the driver, so it must be far smaller than the data, and quick to send.
_LIGHT_SHARE, _LIGHT_BYTES = 1 / 12, 128 * 2**20


def _windows(source: Source, widths: Widths) -> Iterator[list[Modes]]:
    """Each choice of windows that fits, with its largest window first."""

    def nbytes(window: Modes) -> int:
        return window_spec(source.order, widths, window).nbytes(source.shape, source.dtype)

    for windows in window_choices(tuple(widths), nbytes):
        if all(source.fits(window_spec(source.order, widths, window)) for window in windows):
            yield sorted(windows, key=nbytes, reverse=True)


class SketchedSweeps:
    """Its `bases` keep their spare columns until the first sweep has ended."""

    def __init__(self, source: Source, ranks: Widths, windows: Sequence[Modes], rng: np.random.Generator):
        self.source, self.ranks, self.windows, self.rng = source, ranks, windows, rng
        self.widths = compression.narrow(source, ranks)
        self.bases = compression.random_bases(source, self.widths, rng)
        #: The least clean of the gaps that have been seen.
        self.gap = 0.0
        self._unseen = list(windows)

    @classmethod
    def if_room(cls, source: Source, ranks: Widths, rng: np.random.Generator) -> Self | None:
        windows = next(_windows(source, compression.narrow(source, ranks)), None)
        return None if windows is None else cls(source, ranks, windows, rng)

    @classmethod
    def if_light(cls, source: Source, ranks: Widths, rng: np.random.Generator) -> Self | None:
        """Only where two windows serve, and their projections are light or of about the size of a sketch."""
        widths = compression.narrow(source, ranks)
        windows = next(_windows(source, widths), [])
        if len(windows) != 2:
            return None
        both = PassSpec.join([window_spec(source.order, widths, window) for window in windows])
        room = max(
            min(_LIGHT_SHARE * source.size * source.dtype.itemsize, _LIGHT_BYTES),
            2 * compression.spec(source.order, widths).nbytes(source.shape, source.dtype),
        )
        light = both.nbytes(source.shape, source.dtype) <= room and source.fits(both)
        return cls(source, ranks, windows, rng) if light else None

    @property
    def is_clean(self) -> bool:
        return self.gap <= CLEAN_GAP

    def sketch_unless_clean(self) -> Compression | None:
        """Visit the first window. If it shows no gap, the same read gives the sketch that is needed then."""
        random = dict(self.bases)
        by_window = project_on_each(self.source, [without(random, *window) for window in self.windows])
        first = next(by_window)
        self._first_visit(first)
        if self.is_clean:
            return None
        projections = {}
        for window, projected in zip(self.windows, (first, *by_window), strict=True):
            found = project_all_but_one(projected, {m: random[m].astype(projected.dtype) for m in window})
            projections.update({mode: double(projection) for mode, projection in found.items()})
        return Compression(self.source, random, projections)

    def _project(self, window: Modes) -> np.ndarray:
        return project_source(self.source, without(self.bases, *window))

    def _update(self, projected: np.ndarray, widths: Widths) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        return update_window(projected, self.bases, widths, partial(leading_subspace, rng=self.rng))

    def _first_visit(self, projected: np.ndarray) -> None:
        widths = {mode: self.widths[mode] for mode in self._unseen.pop(0)}
        core, spectra = self._update(projected, widths)
        gaps = (compression.gap(spectra[m], self.ranks[m], self.source.shape[m]) for m in widths)
        self.gap = max(self.gap, *gaps)
        # The window's first factor was fitted against random ones.
        self.core = self._update(projected, widths)[0] if len(widths) > 1 else core

    def finds_clean_gaps(self) -> bool:
        """End the first sweep, and look at its core."""
        while self._unseen:
            self._first_visit(self._project(self._unseen[0]))
        # At a high order a sketch blurs the gaps, which the core then shows.
        spectra = ((m, left_singular(unfold(self.core, (m,)))[1]) for m in self.ranks)
        gaps = (compression.gap(energies, self.ranks[m], self.source.shape[m]) for m, energies in spectra)
        return self.is_clean or all(gap <= CLEAN_GAP for gap in gaps)

    def rounds(self, tol: float) -> Iterator[Tucker]:
        """Where the gaps are clean: the fit after the first sweep, and after each further window."""
        source = self.source
        self.bases = {mode: factor[:, : self.ranks[mode]] for mode, factor in self.bases.items()}

        def cores() -> Iterator[np.ndarray]:
            core = self.core[tuple(slice(self.ranks.get(mode)) for mode in range(source.order))]
            for window in cycle(self.windows):
                yield core
                if source.energy - squared_norm(core) <= source.floor:
                    return
                core, _ = self._update(self._project(window), {m: self.ranks[m] for m in window})

        def has_converged(errors: list[float]) -> bool:
            # The error must be known to the precision that it is judged by.
            if len(errors) < 2 or errors[-1] <= source.floor:
                return False
            return abs(errors[-2] - errors[-1]) * self.gap <= negligible(source, errors[-1], tol / 4)

        return streamed_fits(source, cores(), self.bases, has_converged)
