"""Lets a killed fit go on where it was. Code reports to `current()`, which keeps nothing outside a pipeline.

A solver is deterministic given the totals of its passes. So a journal stores those, and a rerun replays
the solver on them without reading the data. Totals are filed under a digest of the pass's kernel and
operands: a rerun that asks for anything else, as it may with other resources, computes it.
"""

import io
import logging
import math
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.utils import parse_bytes

from tnd.engine.passes import Pass, Sums
from tnd.errors import TndError
from tnd.kernels.boxes import Box
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.files.locations import Location, children, remove, write_whole
from tnd.storage.files.urls import Url

#: Work is saved only where saving is expected to take under this share of its time.
_OVERHEAD = 0.05
_SECONDS_A_FILE, _BYTES_A_SECOND = 0.001, 500e6
_SECONDS_A_REQUEST, _BYTES_A_SECOND_REMOTE = 0.025, 100e6
_LEAST_ROOM, _SHARE_OF_DATA = 2**30, 0.25

log = logging.getLogger("tnd")


class Checkpoints:
    """Keeps nothing."""

    def totals(self, array: OpenArray, work: Pass, region: Box, compute: Callable[[], Sums]) -> Sums:
        """The totals of a pass over a region of the array."""
        return compute()

    def condensed(self, array: OpenArray, asked: Any, compute: Callable[[], Sums]) -> Sums:
        """What `compute` makes of some passes, which is kept in place of their larger totals."""
        return compute()

    def is_due(self, seconds: float, nbytes: int) -> bool:
        """Whether work that took so long is worth saving so many bytes for."""
        return False

    def load(self, name: str) -> list[np.ndarray] | None:
        return None

    def save(self, name: str, arrays: Sequence[np.ndarray]) -> None:
        """Keep `arrays` in place of any earlier ones of this name."""


class Journal(Checkpoints):
    """Checkpoints in the folder of one fit of one input. `arrays` names the input's dask arrays."""

    def __init__(self, folder: Location, arrays: Sequence[str | None]) -> None:
        self._folder, self._arrays = folder, list(arrays)
        self._stored = {place.name.removesuffix(".npz") for place in children(folder)}
        self._stored_passes = {int(name.split("-")[1]) for name in self._stored if name.startswith("pass-")}
        #: The bytes of each file of totals that this run has written or used.
        self._kept: dict[str, int] = {}
        self._passes, self._room = 0, math.inf
        self._failed = False
        self.replayed = 0

    def totals(self, array: OpenArray, work: Pass, region: Box, compute: Callable[[], Sums]) -> Sums:
        # What a solver derived from the input could differ from run to run.
        if array.name not in self._arrays or not work.spec.totals:
            return compute()
        self._passes += 1
        asked = (work.kernel, list(work.operands), list(work.spec.totals), work.spec.spanning)
        name = partial(self._name, self._passes, array, region, asked)
        if self._passes in self._stored_passes:
            if (sums := self.load(name())) is not None:
                self._kept[name()] = _nbytes(sums)
                return sums
            self._forget_rest()
        started = time.perf_counter()
        # In the order in which they would be loaded, since that decides how later sums are rounded.
        sums = [total if total.flags.f_contiguous else np.asarray(total, order="C") for total in compute()]
        space = dask.config.get("tnd.checkpoint-space", None)
        default = max(_LEAST_ROOM, _SHARE_OF_DATA * array.values.nbytes)
        self._room = default if space is None else parse_bytes(space)
        self._keep(name, sums, time.perf_counter() - started, replaced=())
        return sums

    def condensed(self, array: OpenArray, asked: Any, compute: Callable[[], Sums]) -> Sums:
        if array.name not in self._arrays:
            return compute()
        first, earlier = self._passes + 1, len(self._kept)
        name = partial(self._name, first, array, asked)
        if first in self._stored_passes and (stored := self.load(name())) is not None:
            self._kept[name()], self._passes = _nbytes(stored), int(stored[0])
            return stored[1:]
        started = time.perf_counter()
        # In the order in which they would be loaded, since that decides how later sums are rounded.
        results = [np.asarray(result, order="C") for result in compute()]
        inner = list(self._kept)[earlier:]
        self._keep(name, [np.array(self._passes), *results], time.perf_counter() - started, inner)
        return results

    def _name(self, number: int, array: OpenArray, *asked: Any) -> str:
        return f"pass-{number}-{dask.base.tokenize(self._arrays.index(array.name), asked)}"

    def _keep(self, name: Callable[[], str], arrays: Sums, seconds: float, replaced: Sequence[str]) -> None:
        """Save the arrays if that pays and there is room, in place of the files `replaced`."""
        nbytes = _nbytes(arrays)
        if not (replaced or self.is_due(seconds, nbytes)):
            return
        if sum(self._kept.values()) - sum(map(self._kept.__getitem__, replaced)) + nbytes <= self._room:
            self.save(label := name(), arrays)
            self._kept[label] = nbytes
            for old in () if self._failed else replaced:
                remove(self._folder / f"{old}.npz")
                del self._kept[old]

    def _forget_rest(self) -> None:
        """The run has left the stored one's path, so later totals are of no use."""
        for name in self._stored:
            if name.startswith("pass-") and int(name.split("-")[1]) >= self._passes:
                remove(self._folder / f"{name}.npz")
        self._stored_passes.clear()

    def is_due(self, seconds: float, nbytes: int) -> bool:
        if isinstance(self._folder, Url):
            cost = _SECONDS_A_REQUEST + nbytes / _BYTES_A_SECOND_REMOTE
        else:
            cost = _SECONDS_A_FILE + nbytes / _BYTES_A_SECOND
        share = float(dask.config.get("tnd.checkpoint-overhead", _OVERHEAD))
        return not self._failed and (math.isinf(share) or cost < share * seconds)

    def load(self, name: str) -> list[np.ndarray] | None:
        if name not in self._stored:
            return None
        with (
            suppress(FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, RuntimeError),
            zipfile.ZipFile(io.BytesIO((self._folder / f"{name}.npz").read_bytes())) as stored,
        ):
            # Reading a member whole checks its CRC, before NumPy parses any of it.
            arrays = [np.load(io.BytesIO(stored.read(key)), allow_pickle=False) for key in stored.namelist()]
            self.replayed += 1
            return arrays
        return None

    def save(self, name: str, arrays: Sequence[np.ndarray]) -> None:
        content = io.BytesIO()
        np.savez(content, *arrays)
        try:
            write_whole(self._folder / f"{name}.npz", content.getbuffer())
        except (OSError, TndError) as error:
            self._failed = True
            log.warning("going on without checkpoints: %s", error)


def _nbytes(arrays: Sums) -> int:
    return sum(array.nbytes for array in arrays)


_NONE = Checkpoints()
_current: ContextVar[Checkpoints] = ContextVar("checkpoints", default=_NONE)
current = _current.get


@contextmanager
def keeping(checkpoints: Checkpoints) -> Iterator[None]:
    token = _current.set(checkpoints)
    try:
        yield
    finally:
        _current.reset(token)
