"""Runs the passes over one tensor, and counts them. Every view of the tensor shares it."""

import math
from functools import lru_cache, partial

import numpy as np

from tnd.budget import Resources
from tnd.engine import checkpoint, progress
from tnd.engine.passes import Pass, Sums
from tnd.engine.tensors import execution
from tnd.engine.tensors.cache import Cache
from tnd.engine.tensors.schedule import Schedule, require_room, schedule_pass
from tnd.kernels.boxes import extent
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.files import changes


class Executor:
    def __init__(self, origin: OpenArray, resources: Resources, is_derived: bool = False) -> None:
        self.origin = origin
        self.cache = Cache(origin.data, resources)
        #: Whether the tensor was computed from another one, whose units it must keep.
        self.is_derived = is_derived
        #: The cells that were read from the origin, and those that passes went over.
        self.counts = np.zeros(2, np.int64)
        #: Sweeps repeat their passes, and on a small tensor scheduling one takes longer than running it.
        self.schedule_pass = lru_cache(maxsize=32)(schedule_pass)

    @property
    def passes(self) -> int:
        """Full reads of the origin."""
        return max(1, math.ceil(self.counts[0] / self.origin.values.size))

    def fill_cache(self) -> None:
        if not self.counts.any():  # before the first read, which may be the only one
            changes.glance(self.origin.stamps)
        self.counts[0] += self.origin.values.size * self.cache.fill()

    def run(self, work: Pass, schedule: Schedule, is_numbered: bool = True) -> Sums:
        require_room(schedule)
        data = self.cache.data
        visited = work.spec.reads * math.prod(extent(schedule.region))
        label = "finishing" if self.is_derived else f"pass {self.counts[1] // self.origin.values.size + 1}"
        progress.current().begin(label, visited * schedule.layout.itemsize)
        is_read = not (self.cache.is_kept or isinstance(data, np.ndarray))
        if is_read:
            changes.glance(self.origin.stamps)
        self.counts += visited * is_read, visited * is_numbered
        execute = partial(execution.execute, data, work, schedule)
        return checkpoint.current().totals(self.origin, work, schedule.region, execute)
